"""The actors and critics of SAC and TD3."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.errors import SpaceError, brief
from canter.core.records import Arrays, Noise, Observation, Params
from canter.core.spaces import Layout
from canter.nets.encoders import is_lone_cnn, make_encoder
from canter.nets.exploration import Explorable, pick
from canter.nets.inputs import Inputs
from canter.nets.layers import Dense, Initialiser, Mlp
from canter.nets.options import CriticOptions, SoftOptions
from canter.nets.weights import Packing
from canter.ops.distributions import Categorical, Gaussian, expln, tanh_log_slope


class DeterministicHead(eqx.Module):
    dense: Dense

    def __init__(self, inputs: int, size: int, init: Initialiser) -> None:
        self.dense = Dense(inputs, size, init)

    @property
    def noise(self) -> tuple[Noise, ...]:
        return ()

    def choose(self, latent: Array, mask: Array | None = None, noise: Arrays = ()) -> Array:
        return jnp.tanh(self.dense(latent))


class SquashedHead(eqx.Module):
    """tanh of a Gaussian, whose deviation is an output of the network, or gSDE's."""

    dense: Dense  # the mean, and without gSDE the log deviation after it
    log_std: Array | None
    size: int = eqx.field(static=True)
    use_expln: bool = eqx.field(static=True)
    clip_mean: float = eqx.field(static=True)

    def __init__(
        self, inputs: int, size: int, init: Initialiser, options: SoftOptions, sde: bool
    ) -> None:
        self.dense = Dense(inputs, size if sde else 2 * size, init)
        log_std: Any = np.full((inputs, size), options.log_std_init, np.float32)
        self.log_std = log_std if sde else None
        self.size, self.use_expln, self.clip_mean = size, options.use_expln, options.clip_mean

    @property
    def noise(self) -> tuple[Noise, ...]:
        if self.log_std is None:
            return (Noise("normal", (self.size,)),)
        return (Noise("normal", self.log_std.shape, "rollout"),)

    def _sde_std(self) -> Array:
        assert self.log_std is not None
        return expln(self.log_std) if self.use_expln else jnp.exp(self.log_std)

    def _gaussian(self, latent: Array) -> Gaussian:
        outputs = self.dense(latent)
        if self.log_std is None:
            return Gaussian(outputs[:, : self.size], jnp.clip(outputs[:, self.size :], -20, 2))
        mean = jnp.clip(outputs, -self.clip_mean, self.clip_mean) if self.clip_mean else outputs
        return Gaussian(mean, 0.5 * jnp.log(latent**2 @ self._sde_std() ** 2 + 1e-6))

    def choose(self, latent: Array, mask: Array | None, noise: Arrays) -> Array:
        gaussian = self._gaussian(latent)
        if self.log_std is None:
            return jnp.tanh(gaussian.sample(noise[0]))
        return jnp.tanh(gaussian.mean + (latent[:, :, None] * (self._sde_std() * noise[0])).sum(1))

    def sample(self, latent: Array, normal: Array) -> tuple[Array, Array]:
        """An action that gradients pass through, and its log-probability."""
        gaussian = self._gaussian(latent)
        sample = gaussian.sample(normal)
        # From the noise itself: (sample - mean) / std is mostly rounding when std is tiny.
        log_prob = Gaussian(jnp.zeros_like(normal), 0 * normal).log_prob(normal)
        return jnp.tanh(sample), log_prob - gaussian.log_std.sum(-1) - tanh_log_slope(sample)


class GaussianHead(eqx.Module):
    """A Gaussian about a bounded mean, and clipped. Even an action on a bound has a density."""

    dense: Dense
    log_std: Array

    def __init__(self, inputs: int, size: int, init: Initialiser) -> None:
        log_std: Any = np.full(size, -0.5, np.float32)
        self.dense, self.log_std = Dense(inputs, size, init), log_std

    @property
    def noise(self) -> tuple[Noise, ...]:
        return (Noise("normal", self.log_std.shape),)

    def _gaussian(self, latent: Array) -> Gaussian:
        return Gaussian(jnp.tanh(self.dense(latent)), jnp.clip(self.log_std, -5, 1))

    def choose(self, latent: Array, mask: Array | None, noise: Arrays) -> Array:
        return jnp.clip(self._gaussian(latent).sample(noise[0]), -1, 1)

    def log_prob(self, latent: Array, mask: Array | None, choice: Array) -> Array:
        return self._gaussian(latent).log_prob(choice)


class CategoricalHead(eqx.Module):
    dense: Dense

    def __init__(self, inputs: int, size: int, init: Initialiser) -> None:
        self.dense = Dense(inputs, size, init)

    @property
    def noise(self) -> tuple[Noise, ...]:
        return (Noise("gumbel", self.dense.bias.shape),)

    def _distribution(self, latent: Array, mask: Array | None) -> Categorical:
        distribution = Categorical(self.dense(latent))
        return distribution if mask is None else distribution.masked(mask)

    def choose(self, latent: Array, mask: Array | None, noise: Arrays) -> Array:
        return self._distribution(latent, mask).sample(noise[0])

    def log_probs(self, latent: Array, mask: Array | None) -> Array:
        return jax.nn.log_softmax(self._distribution(latent, mask).logits)

    def log_prob(self, latent: Array, mask: Array | None, choice: Array) -> Array:
        return pick(self.log_probs(latent, mask), choice)


class Actor(eqx.Module):
    encoder: Any
    hidden: Mlp
    head: Any


class Critics(eqx.Module):
    encoder: Any  # None where the actor's is shared
    hidden: tuple[Mlp, ...]
    heads: tuple[Dense, ...]

    def __call__(
        self, features: Array, choice: Array | None, key: Array | None = None, count: Any = None
    ) -> Array:
        """[critic, N, atoms or actions], from the first `count` critics."""
        x = features if choice is None else jnp.concatenate([features, choice], axis=1)
        found = []
        for index, (hidden, head) in enumerate(zip(self.hidden[:count], self.heads)):
            found.append(head(hidden(x, None if key is None else jax.random.fold_in(key, index))))
        return jnp.stack(found)


def count_continuous(actions: Layout, owner: str, alternative: str = "") -> int:
    if not all(leaf.is_box and leaf.space.is_bounded() for leaf in actions.leaves):
        raise SpaceError(
            f"{owner} needs Box actions with finite bounds{alternative}, not "
            f"{brief(actions.space)}. PPO takes any."
        )
    return sum(leaf.size for leaf in actions.leaves)


class ActorPolicy(Explorable):
    """An actor with any of the heads above. Its critics' weights are the params' first `others`."""

    temperature: float | None = 0.0  # None where its logarithm is learnt, as the third of those

    def __init__(
        self,
        name: str,
        inputs: Inputs,
        actions: Layout,
        options: CriticOptions,
        init: Initialiser,
        *,
        make_head: Any,
        size: int,
        widths: Sequence[int],
        atoms: int,
        norm: bool,
    ) -> None:
        encoder = make_encoder(name, inputs, options, init)
        default, activation = (
            [256, 256] if is_lone_cnn(encoder) else list(widths),
            options.activation,
        )
        hidden = Mlp(encoder.outputs, options.widths("pi", default), activation, init, norm)
        actor = Actor(encoder, hidden, make_head(hidden.outputs, size, init))
        super().__init__(actor, inputs, actions, actor.head.noise)

        own = (
            None if options.share_features_extractor else make_encoder(name, inputs, options, init)
        )
        seen, outputs = (
            (encoder.outputs + size, atoms) if self.continuous else (encoder.outputs, size)
        )
        layers = options.widths("qf", default), activation, init
        if not layers[0]:
            options.refuse(("layer_norm", "dropout_rate"), "hidden layers in the critics")
        nets = tuple(
            Mlp(seen, *layers, options.layer_norm, options.dropout_rate)
            for _ in range(options.n_critics)
        )
        heads = tuple(Dense(net.outputs, outputs, init) for net in nets)
        self.critics = Packing(Critics(own, nets, heads))

    def latent(self, weights: Array, floats: list[Array]) -> tuple[Any, Array]:
        """The actor's head, and what it reads."""
        actor = self.packing.module(weights)
        return actor.head, actor.hidden(actor.encoder(floats))

    def judge(
        self, weights: Array, actor: Array, floats: list[Array], choice: Array | None, **how: Any
    ) -> Array:
        """What critics with these weights say. Only the actor trains a shared encoder."""
        critics = self.critics.module(weights)
        encoder = critics.encoder or self.packing.module(jax.lax.stop_gradient(actor)).encoder
        return critics(encoder(floats), choice, **how)

    def choose(
        self, params: Params, state: Arrays, observation: Observation, first: Array, noise: Arrays
    ) -> tuple[Array, Arrays]:
        head, latent = self.latent(params.weights, self.inputs(observation.leaves, params))
        return head.choose(latent, observation.mask, noise), state

    def q_values(
        self,
        params: Params,
        state: Arrays,
        observation: Observation,
        first: Array,
        action: Arrays = (),
    ) -> Array:
        """The lowest critic's value of the given action, or else of each action."""
        floats, choice = self.inputs(observation.leaves, params), None
        if self.continuous:
            choice = self.to_choice(action)
        found = self.judge(params.others[0], params.weights, floats, choice)
        return (found.mean(-1) if self.continuous else found).min(0)

    def appraise(
        self, params: Params, state: Arrays, observation: Observation, first: Array, choice: Array
    ) -> Arrays:
        """For Box actions, V(s) is Q(s, choice) and the entropy of a Gaussian at the mode."""
        floats, learnt = self.inputs(observation.leaves, params), self.temperature is None
        alpha = jnp.exp(params.others[2]) if learnt else self.temperature
        head, latent = self.latent(params.weights, floats)
        if self.continuous:
            taken = self.judge(params.others[0], params.weights, floats, choice).mean(-1).min(0)
            _, at_mode = head.sample(latent, np.zeros(choice.shape, np.float32))
            return taken, taken + alpha * (self.size / 2 - at_mode)
        values = self.judge(params.others[0], params.weights, floats, None).min(0)
        log_probs = head.log_probs(latent, observation.mask)
        return pick(values, choice), (jnp.exp(log_probs) * (values - alpha * log_probs)).sum(-1)

    def log_prob(self, params: Params, observation: Observation, choice: Array) -> Array:
        head, latent = self.latent(params.weights, self.inputs(observation.leaves, params))
        return head.log_prob(latent, observation.mask, choice)

    def probabilities(
        self, params: Params, state: Arrays, observation: Observation, first: Array
    ) -> Array:
        head, latent = self.latent(params.weights, self.inputs(observation.leaves, params))
        return jnp.exp(head.log_probs(latent, observation.mask))
