"""A task module that all partners share, and a small module for each (Shih et al. 2021)."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.records import Arrays, Observation, Params
from canter.core.spaces import Layout
from canter.nets.actor_critic import ActorCritic, ActorCriticPolicy, Pair
from canter.nets.heads import ActionHead
from canter.nets.inputs import Inputs
from canter.nets.layers import Dense, Initialiser, Mlp
from canter.nets.options import PartnerOptions
from canter.nets.weights import Packing
from canter.ops.distributions import Categorical


class PartnerModule(eqx.Module):
    """It reads the task module's last features, and adds to its logits and its value."""

    actor: Mlp
    logits: Dense
    critic: Mlp
    value: Dense

    def __init__(self, task: ActorCritic, options: PartnerOptions, init: Initialiser) -> None:
        layers = options.partner_arch, options.activation, init
        self.actor, self.critic = (
            Mlp(task.actor.outputs, *layers),
            Mlp(task.critic.outputs, *layers),
        )
        self.logits = Dense(self.actor.outputs, len(task.action.dense.bias), init, gain=0.01)
        self.value = Dense(self.critic.outputs, 1, init, gain=1.0)


class PartnerNetwork(eqx.Module):
    """It has `ActorCritic`'s methods. Its features end in the partner's number, one-hot."""

    task: ActorCritic
    partners: tuple[PartnerModule, ...]
    memory = None

    def encode(self, floats: list[Array]) -> Pair:
        actor, critic = (
            jnp.concatenate([x, floats[-1]], -1) for x in self.task.encode(floats[:-1])
        )
        return actor, critic

    def _apart(self, features: Array) -> tuple[Array, Array]:
        return features[..., : -len(self.partners)], features[..., -len(self.partners) :]

    def _outputs(self, features: Array) -> tuple[Array, list[Array], Array]:
        """The task module's, those with each partner, and those with the present one."""
        own, chosen = self._apart(features)
        latent = self.task.actor(own)
        alone = self.task.action.dense(latent)
        each = [alone + module.logits(module.actor(latent)) for module in self.partners]
        return alone, each, _pick(each, chosen)

    def actor(self, features: Array) -> Array:
        return self._outputs(features)[2]

    @property
    def action(self) -> ActionHead:
        """The head without its layer, since `actor` has already applied that."""
        return eqx.tree_at(lambda head: head.dense, self.task.action, lambda outputs: outputs)

    def values(self, features: Array) -> Array:
        own, chosen = self._apart(features)
        latent = self.task.critic(own)
        added = _pick([module.value(module.critic(latent)) for module in self.partners], chosen)
        return (self.task.value(latent) + added)[..., 0]

    def judge(self, features: Pair, mask: Array | None, samples: Arrays) -> tuple[Array, ...]:
        """Last, the L1 distance between the task module's distribution and the partners' mean."""
        (alone, each, present), head = self._outputs(features[0]), self.action
        distance = jnp.zeros(len(alone))
        for task, *theirs in zip(*(head.distributions(x, mask) for x in (alone, *each))):
            if isinstance(task, Categorical):
                mean = sum(part.probabilities() for part in theirs) / len(theirs)  # type: ignore[union-attr]
                distance += jnp.abs(task.probabilities() - mean).sum((-2, -1))
        return *head.judge(present, mask, samples), self.values(features[1]), distance


def _pick(each: Sequence[Array], chosen: Array) -> Array:
    return sum((x * chosen[..., i : i + 1] for i, x in enumerate(each)), jnp.float32(0))


class PartnerPolicy(ActorCriticPolicy):
    """On the observations of `envs.partnered`."""

    def __init__(
        self,
        name: str,
        observations: Layout,
        actions: Layout,
        options: PartnerOptions,
        generator: np.random.Generator,
        *,
        normalize: bool,
    ) -> None:
        own = Layout(observations.space[0], "observation")
        super().__init__(name, own, actions, options, generator, normalize=normalize, sde=False)
        task, init = (
            self.packing.module(self.packing.initial),
            Initialiser(generator, options.ortho_init),
        )
        modules = tuple(PartnerModule(task, options, init) for _ in range(observations.space[1].n))
        self.packing = Packing(PartnerNetwork(task, modules))  # type: ignore[arg-type]
        self.inputs = Inputs(observations, normalize, options.normalize_images)
        self.input_dtypes = self.inputs.dtypes

    def trained(self, partners: Sequence[int], task: bool) -> np.ndarray:
        """Whether each weight is in one of these modules."""
        prefixes = (*(f"partners.{index}." for index in partners), *["task."] * task)
        shapes = self.packing.shapes.items()
        return self.packing.pack({k: np.full(x, k.startswith(prefixes)) for k, x in shapes}) > 0


class WithPartner:
    """The policy with one partner, on the environment's own observations."""

    def __init__(self, policy: PartnerPolicy, partner: int) -> None:
        self._policy, self._partner = policy, partner
        self.noise, self.input_dtypes = policy.noise, policy.input_dtypes[:-1]

    def initial_state(self, slots: int) -> Arrays:
        return ()

    def _call(self, name: str, params: Params, state: Arrays, seen: Observation, *rest: Any) -> Any:
        number = jnp.full(len(seen.leaves[0]), self._partner, jnp.int32)
        whole = seen._replace(leaves=(*seen.leaves, number))
        return getattr(self._policy, name)(params, state, whole, *rest)

    def act(self, *arguments: Any) -> Any:
        return self._call("act", *arguments)

    def values(self, *arguments: Any) -> Any:
        return self._call("values", *arguments)

    def probabilities(self, *arguments: Any) -> Any:
        return self._call("probabilities", *arguments)
