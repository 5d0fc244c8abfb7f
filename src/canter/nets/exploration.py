"""Exploration around an off-policy algorithm's policy: action noise and parameter noise."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.action_noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from canter.core.records import Arrays, Noise, Observation, Params
from canter.core.spaces import Layout
from canter.nets.encoders import is_heavy
from canter.nets.heads import centre_and_radius
from canter.nets.inputs import Inputs
from canter.nets.weights import Packing


def pick(values: Array, choice: Array) -> Array:
    """Each row's chosen value."""
    return (values * (choice[:, None] == np.arange(values.shape[-1], dtype=np.int32))).sum(-1)


class Explorable(abc.ABC):
    """A policy that first makes a choice: an index, or a vector within -1 and 1 for all Boxes."""

    gauges: tuple[str, ...] = ()  # keys of the log

    def __init__(
        self, network: Any, inputs: Inputs, actions: Layout, noise: tuple[Noise, ...]
    ) -> None:
        self.packing: Packing[Any] = Packing(network)
        self.inputs, self.input_dtypes, self.noise = inputs, inputs.dtypes, noise
        self.heavy = network.encoder is not None and is_heavy(network.encoder, inputs)
        self._leaves = actions.leaves
        self.continuous = actions.leaves[0].is_box
        self.size = sum(leaf.size for leaf in actions.leaves)

    def initial_state(self, slots: int) -> Arrays:
        return ()

    @abc.abstractmethod
    def choose(
        self, params: Params, state: Arrays, observation: Observation, first: Array, noise: Arrays
    ) -> tuple[Array, Arrays]:
        """The choice, and the next state."""

    def report(self, state: Arrays) -> Arrays:
        """For each of `gauges`, each slot's number, from the state after a step."""
        return ()

    def appraise(
        self, params: Params, state: Arrays, observation: Observation, first: Array, choice: Array
    ) -> Arrays:
        """Q(s, choice) and V(s), from which an actor works out first priorities."""
        raise NotImplementedError

    def act(
        self, params: Params, state: Arrays, observation: Observation, first: Array, noise: Arrays
    ) -> tuple[Arrays, Arrays, Arrays]:
        choice, state = self.choose(params, state, observation, first, noise)
        return self.to_action(choice), state, ()

    def to_action(self, choice: Array) -> Arrays:
        if not self.continuous:
            return (choice,)
        action, at = [], 0
        for leaf in self._leaves:
            (centre, radius), unit = centre_and_radius(leaf), choice[:, at : at + leaf.size]
            action.append((unit * radius + centre).reshape(len(unit), *leaf.shape))
            at += leaf.size
        return tuple(action)

    def to_choice(self, action: Arrays) -> Array:
        """From members of the action space, as a replay holds them."""
        if not self.continuous:
            return action[0].astype(jnp.int32) - int(self._leaves[0].low)
        units = []
        for leaf, values in zip(self._leaves, action):
            centre, radius = centre_and_radius(leaf)
            units.append((values.reshape(len(values), -1) - centre) / np.where(radius, radius, 1))
        return jnp.concatenate(units, axis=1)


class Explorer:
    """The policy that collects.

    With parameter noise (Plappert et al. 2018) each slot acts through a whole episode with the
    weights plus sigma times one normal draw. Sigma is the last of the params' `others`.
    """

    def __init__(
        self,
        policy: Explorable,
        action_noise: NormalActionNoise | None,
        *,
        param_noise: bool,
        keep_state: bool,
        keep_chances: bool = False,
        appraise: bool = False,
    ) -> None:
        self._appraises, self._keep_chances, self.gauges = appraise, keep_chances, policy.gauges
        self._policy, self._action_noise = policy, action_noise
        self._perturbs, self._keep_state = param_noise, keep_state
        self._wanders = isinstance(action_noise, OrnsteinUhlenbeckActionNoise)
        self.input_dtypes, self.noise = policy.input_dtypes, policy.noise
        if param_noise:
            self.noise += (Noise("normal", policy.packing.initial.shape, "episode"),)
            # Layer norm is what lets one sigma suit all layers, so it is left as it is.
            shapes = policy.packing.shapes.items()
            flags = {name: np.full(shape, ".norms." not in name) for name, shape in shapes}
            self._perturbed = policy.packing.pack(flags)
        if action_noise:
            action_noise.check_size(policy.size)
            self.noise += (Noise("normal", (policy.size,)),)

    def initial_state(self, slots: int) -> Arrays:
        own = [np.zeros((slots, self._policy.size), np.float32)] * self._wanders
        return (*self._policy.initial_state(slots), *own)

    def _perturb(self, params: Params, direction: Array) -> Params:
        shift = params.others[-1] * self._perturbed * direction
        return params._replace(weights=params.weights + shift)

    def act(
        self, params: Params, state: Arrays, observation: Observation, first: Array, noise: Arrays
    ) -> tuple[Arrays, Arrays, Arrays]:
        policy, count = self._policy, len(self._policy.noise)
        before = state[: len(state) - self._wanders]
        inputs = before, observation, first, noise[:count]

        def alone(direction: Array, row: Any) -> Any:
            batch = jax.tree.map(lambda x: x[None], row)
            found = policy.choose(self._perturb(params, direction), *batch)
            return jax.tree.map(lambda x: x[0], found)

        if self._perturbs:
            choice, after = jax.vmap(alone)(noise[count], inputs)
        else:
            choice, after = policy.choose(params, *inputs)
        if self._action_noise:
            added = self._added(state[-1] if self._wanders else None, first, noise[-1])
            choice, after = jnp.clip(choice + added, -1, 1), (*after, *[added] * self._wanders)
        kept = (*(before if self._keep_state else ()), *policy.report(after))
        if self._keep_chances:
            kept += (policy.log_prob(params, observation, choice),)  # type: ignore[attr-defined]
        values = policy.appraise(params, *inputs[:3], choice) if self._appraises else ()
        return policy.to_action(choice), after, (*kept, *values)

    def _added(self, previous: Any, first: Array, normal: Array) -> Array:
        noise: Any = self._action_noise
        mean, sigma = np.float32(noise.mean), np.float32(noise.sigma)
        if not self._wanders:
            return mean + sigma * normal
        previous = jnp.where(first[:, None], np.float32(noise.initial_noise), previous)
        return (
            previous + noise.theta * noise.dt * (mean - previous) + sigma * noise.dt**0.5 * normal
        )

    def distance(self, params: Params, observation: Observation, key: Array) -> Array:
        """Between plain and perturbed actions: the root mean square, or the share that differ."""
        rows, policy = len(observation.leaves[0]), self._policy
        calm = tuple(jnp.zeros((rows, *noise.shape)) for noise in policy.noise)
        perturbed = self._perturb(params, jax.random.normal(key, params.weights.shape))
        plain, moved = (
            policy.choose(each, (), observation, jnp.zeros(rows, bool), calm)[0]
            for each in (params, perturbed)
        )
        return (
            jnp.sqrt(((plain - moved) ** 2).mean())
            if policy.continuous
            else (plain != moved).mean()
        )
