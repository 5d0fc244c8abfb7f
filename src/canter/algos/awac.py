"""Advantage-weighted actor-critic (Nair et al. 2020): offline, and then online."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from canter.algos import fields, replay_config
from canter.algos.bundle import Hyper
from canter.algos.descent import Descent
from canter.algos.off_policy import Minibatch, OffPolicy
from canter.core import seeds
from canter.core.records import Progress
from canter.core.settings import real, setting, whole
from canter.core.spaces import Layout
from canter.nets.actors import ActorPolicy, CategoricalHead, GaussianHead, count_continuous
from canter.nets.exploration import pick
from canter.nets.inputs import Inputs
from canter.nets.layers import Initialiser
from canter.nets.options import FEED_FORWARD, CriticOptions
from canter.nets.q_network import count_choices
from canter.ops.devices import Devices


@dataclass(frozen=True)
class AWACConfig(replay_config.ReplayConfig):
    policy: str = fields.policy(FEED_FORWARD)
    learning_starts: int = replay_config.learning_starts(0)
    cloning_steps: int = setting(1000, whole(0), "First gradient steps, with all weights 1.")
    offline_steps: int = setting(10_000, whole(0), "Then so many more before any step is taken.")
    awac_lambda: float = setting(1.0, real(0, above=True), "Weights are exp(advantage / this).")
    max_weight: float = setting(100.0, real(1, 1e30), "Their bound.")
    use_masking: bool | None = fields.use_masking()
    policy_kwargs: CriticOptions = fields.policy_kwargs(CriticOptions)

    def offline_left(self, progress: Progress) -> int:
        return self.cloning_steps + self.offline_steps - progress.gradient_steps

    def shortfall(self, budget: int, progress: Progress, slots: int) -> str | None:
        offline = budget and self.offline_left(progress) > 0
        return None if offline else super().shortfall(budget, progress, slots)

    def hyperparameters(self, progress: Progress) -> dict[str, float]:
        own = {"tau": self.tau, "lambda": self.awac_lambda, "max_weight": self.max_weight}
        return super().hyperparameters(progress) | own

    def gates(self, done: Any) -> dict[str, Any]:
        return {"cloning": done < self.cloning_steps}

    @property
    def scripted_start(self) -> bool:
        return self.prefill is not None


def advantage_weights(advantages: Array, hyper: Hyper) -> Array:
    """The exponent is bounded, and not the result, which could have overflowed."""
    return jnp.exp(jnp.minimum(advantages / hyper["lambda"], jnp.log(hyper["max_weight"])))


class AdvantageWeighting:
    plain = ()

    def __init__(self, config: AWACConfig, policy: ActorPolicy) -> None:
        self.policy, self.needs_key = policy, config.policy_kwargs.dropout_rate > 0
        critic: Any = policy.critics
        self.packings = {"actor": policy.packing, "critic": critic, "critic_target": critic}

    def noise(self, rows: int) -> tuple[tuple[int, ...], ...]:
        return ((2, rows, self.policy.size),) if self.policy.continuous else ()

    def step(
        self, descent: Descent, batch: Minibatch, hyper: Hyper
    ) -> tuple[dict[str, Array], Array]:
        policy, data, weights = self.policy, batch.data, dict(descent.weights)
        now, after = (
            policy.inputs(x.leaves, batch.params) for x in (data.observation, data.next_observation)
        )
        keys = [None] * 3 if batch.key is None else jax.random.split(batch.key, 3)
        actor, taken = weights["actor"], policy.to_choice(data.action)

        def of_taken(critic: Array) -> Array:
            if policy.continuous:
                return policy.judge(critic, actor, now, taken, key=keys[2])[..., 0]
            return jax.vmap(pick, (0, None))(
                policy.judge(critic, actor, now, None, key=keys[2]), taken
            )

        def value(critic: Array, floats: list[Array], mask: Any, index: int) -> Array:
            """The lowest critic's, of the policy: by one sample, or over all Discrete actions."""
            head, latent = policy.latent(actor, floats)
            if policy.continuous:
                choice = head.choose(latent, None, (batch.noise[0][index],))
                return policy.judge(critic, actor, floats, choice, key=keys[index]).min(0)[:, 0]
            values = policy.judge(critic, actor, floats, None, key=keys[index]).min(0)
            return (jnp.exp(head.log_probs(latent, mask)) * values).sum(-1)

        following = value(weights["critic_target"], after, data.next_observation.mask, 0)
        target = data.reward + data.discount * following

        def critic_loss(critic: Array) -> tuple[Array, Array]:
            found = of_taken(critic)
            return (batch.weights * (found - target) ** 2).mean(1).sum(), found

        critic_value, found = descent.minimise("critic", critic_loss, hyper)
        advantages = found.min(0) - value(weights["critic"], now, data.observation.mask, 1)
        favour = jnp.where(batch.gates["cloning"], 1.0, advantage_weights(advantages, hyper))

        def actor_loss(actor: Array) -> tuple[Array, None]:
            """-exp(A / lambda) log pi(a|s): the paper's equation 13."""
            head, latent = policy.latent(actor, now)
            log_prob = head.log_prob(latent, data.observation.mask, taken)
            return -(batch.weights * favour * log_prob).mean(), None

        actor_value, _ = descent.minimise("actor", actor_loss, hyper)
        descent.follow("critic", hyper["tau"])
        terms = {
            "critic_loss": critic_value,
            "actor_loss": actor_value,
            "mean_weight": favour.mean(),
        }
        return terms, jnp.abs(found - target).mean(0)


def assemble(
    config: AWACConfig,
    observations: Layout,
    actions: Layout,
    *,
    seed: int,
    normalize: bool,
    devices: Devices,
) -> OffPolicy:
    options, continuous = config.policy_kwargs, actions.leaves[0].is_box
    policy = ActorPolicy(
        config.policy,
        Inputs(observations, normalize, options.normalize_images),
        actions,
        options,
        Initialiser(seeds.generator(seed, seeds.Stream.WEIGHTS), orthogonal=False),
        make_head=GaussianHead if continuous else CategoricalHead,
        size=(count_continuous if continuous else count_choices)(actions, "AWAC"),
        widths=(256, 256),
        atoms=1,
        norm=bool(config.param_noise),
    )
    return OffPolicy(config, AdvantageWeighting(config, policy), devices)
