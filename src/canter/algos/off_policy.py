"""What the off-policy algorithms share: the plan, and the compiled loop over minibatches.

An algorithm supplies its networks and a `Rule`: one gradient step on one minibatch.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.algos.ahead import Ahead, merged, most_steps
from canter.algos.bundle import Bundled, Hyper
from canter.algos.descent import Descent, repeat
from canter.core.protocols import LearnerState, Outcome
from canter.core.records import (
    CLIP,
    LEAD,
    Arrays,
    Chunk,
    Collect,
    Done,
    Params,
    Progress,
    Replayed,
    Update,
)
from canter.core.schedules import value_at
from canter.data.replay import Replay
from canter.data.ring import Shape
from canter.nets.exploration import Explorable, Explorer
from canter.nets.optimisers import Optimiser
from canter.nets.weights import Packing
from canter.ops.devices import Devices

_EPISODE_CHUNK = 1000  # steps collected at a time when a rollout is measured in episodes
_BLOCK = 64  # most gradient steps in one compiled call
_PRIORITISED_BLOCK = 8  # fewer, since priorities are refreshed only between calls
_AHEAD = 16  # most updates of one gradient step in one compiled call
_FEWEST_AHEAD = 4  # that are worth it
_ADAPT_EVERY = 10  # gradient steps between two changes of the parameter noise's sigma
SKIPPED = np.finfo(np.float32).min
_KEY = (2,)  # the bits of two normal numbers make a JAX key


class Minibatch(NamedTuple):
    data: Any  # Transitions or Sequences, with the rewards scaled
    weights: Any  # importance weights, or 1
    noise: Arrays  # as the rule asked for
    key: Any  # or None, if the rule needs none
    params: Params  # for the observation statistics
    gates: Mapping[str, Any]  # which of the rule's occasional parts run now


class Rule(Protocol):
    policy: Any  # an Explorable
    packings: dict[str, Packing]  # the acting network first; "x_target" starts as a copy of "x"
    needs_key: bool

    @property
    def plain(self) -> tuple[str, ...]:
        """The packings that are no networks, and take plain Adam whatever the user chose."""

    def noise(self, rows: int) -> tuple[tuple[int, ...], ...]:
        """The shapes of the normal numbers that a step needs."""

    def step(
        self, descent: Descent, batch: Minibatch, hyper: Hyper
    ) -> tuple[dict[str, Array], Array]:
        """Returns the log's terms, and each item's error. A term whose gate is shut is SKIPPED."""


class OffPolicy:
    """An `Algorithm`, assembled from a config and a rule."""

    has_env = True  # or else every step of the budget is an offline one

    def __init__(self, config: Any, rule: Rule, devices: Devices) -> None:
        """`config` is a `ReplayConfig`."""
        self.config, self._devices = config, devices
        self._rule, self.policy = rule, rule.policy
        policy: Explorable = rule.policy
        self.behaviour = Explorer(
            policy,
            getattr(config, "action_noise", None),
            param_noise=bool(config.param_noise),
            keep_state=config.recurrent and config.stored_state,
            keep_chances=config.keeps_chances,
            appraise=config.appraisal is not None,
        )
        packings = dict(rule.packings)
        options = config.policy_kwargs
        self._optimisers = {
            name: Optimiser("adam", {}, packing)
            if name in rule.plain
            else Optimiser(options.optimizer_class or "adam", options.optimizer_kwargs, packing)
            for name, packing in packings.items()
            if not name.endswith("_target")
        }
        if config.param_noise:
            sigma = np.array([config.param_noise_sigma], np.float32)
            packings["param_noise"] = Packing({"sigma": sigma})
        self._names = list(packings)
        self.packings = [(f"{name}.", packing) for name, packing in packings.items()]
        self._weight_count = sum(x.size for x in self.initial_weights())
        self._run = Bundled(self._minibatches, _rows, policy.heavy)
        self._ahead = Ahead(self._minibatches, devices, _rows)
        self._adapt = Bundled(self._adapt_sigma, lambda data: len(data[0].leaves[0]))
        self._follow = jax.jit(lambda target, weights, tau: (1 - tau) * target + tau * weights)
        self._terms: list[str] = []  # their names, known once the step has been traced

    def _most_ahead(self) -> int:
        config = self.config
        most = 0 if self.policy.heavy else _PRIORITISED_BLOCK if config.prioritized else _AHEAD
        return min(most, most_steps(config.batch_size, self._weight_count))

    def make_store(self, seed: int, shape: Shape) -> Replay:
        return self.config.replay(seed, shape)

    def initial_weights(self) -> Arrays:
        return tuple(packing.initial for _, packing in self.packings)

    def initial_optimiser(self) -> Arrays:
        return sum((optimiser.initial_state() for optimiser in self._optimisers.values()), ())

    def epsilon(self, progress: Progress) -> float:
        """For `predict`: as training last had it, and none before any training."""
        return self.config.epsilon(progress) if progress.budget else 0.0

    def is_offline(self, progress: Progress) -> bool:
        return not self.has_env or (
            self.config.offline_left(progress) > 0 and not progress.collecting
        )

    def plays_within(self, progress: Progress) -> bool:
        """Whether the budget goes beyond the offline updates."""
        offline = max(self.config.offline_left(progress), 0)
        return self.has_env and (not offline or progress.budget - progress.steps > offline)

    def recorded(self, chunk: Chunk) -> Chunk:
        """With extras for steps that no policy of ours took: no state, and a probability of 1."""
        config, shape = self.config, chunk.reward.shape
        state = self.policy.initial_state(1) if config.recurrent and config.stored_state else ()
        shapes = [*(part.shape[1:] for part in state), *[()] * config.keeps_chances]
        return chunk._replace(extras=tuple(np.zeros((*shape, *x), np.float32) for x in shapes))

    def next(self, progress: Progress) -> Collect | Update | Done:
        config = self.config
        if progress.due:
            return self._next_update(progress)
        if progress.spent:
            return Done()
        if self.is_offline(progress):
            left = config.offline_left(progress) if self.has_env else _BLOCK
            count = min(left, progress.budget - progress.steps)
            return self._block(progress, count, _BLOCK)._replace(last=True, offline=True)
        episodes, lacking = config.episodes, config.learning_starts - progress.stored
        job = Collect(
            _EPISODE_CHUNK if episodes else config.train_freq,
            config.hold_noise,
            episodes,
            config.epsilon(progress),
            # A loaded model refills with its own policy, unless the user has named a prefill.
            config.learning_starts if lacking > 0 and config.scripted_start else 0,
            0 if config.prefill is None else lacking,
            config.replay_buffer_kwargs.copy_info_dict,
        )
        return (
            config.exploring(job._replace(appraisal=config.appraisal))
            if config.asynchronous
            else job
        )

    def noise(self, rows: int) -> tuple[tuple[int, ...], ...]:
        """The shapes of the normal numbers that a minibatch needs."""
        return (
            *self._rule.noise(rows),
            *[_KEY] * bool(self._rule.needs_key or self.config.param_noise),
        )

    def _next_update(self, progress: Progress) -> Update:
        config = self.config
        total = progress.rollout_steps if config.gradient_steps < 0 else config.gradient_steps
        left = total - progress.minibatches
        if left <= 0 or progress.stored <= config.learning_starts:
            return Update(minibatches=0)
        # Few shapes must serve the whole run, though the steps in a rollout may vary.
        usual = total
        if config.gradient_steps < 0:
            usual = _BLOCK if config.episodes else 1 << (total - 1).bit_length()
        return self._block(progress, left, usual, self._lead(progress) if total == 1 else None)

    def _lead(self, progress: Progress) -> range | None:
        """A replay that is still small gives one at a time, so that one program serves the run."""
        config, rows = self.config, self._most_ahead()
        each = LEAD * max(progress.rollout_steps, 1)  # the steps held for each one ahead
        most = min(rows, config.buffer_size // each)
        if most < _FEWEST_AHEAD or not config.steady:
            return None
        return range(rows - max(min(most, progress.stored // each), 1), rows)

    def _block(self, progress: Progress, left: int, usual: int, ahead: Any = None) -> Update:
        config = self.config
        most = 1 if self.policy.heavy else _PRIORITISED_BLOCK if config.prioritized else _BLOCK
        block = min(usual, most, _ADAPT_EVERY if config.param_noise else most)
        beta = (
            value_at("priority_beta", config.priority_beta, progress, 1)
            if config.prioritized
            else 1
        )
        count, noise = min(left, block), self.noise(config.batch_size)
        replayed = count, block, config.gamma, beta, noise, False, ahead
        return Update(config.batch_size, count == left, 1, None, *replayed)

    def update(
        self,
        state: LearnerState,
        batch: Replayed,
        progress: Progress,
        params: Params,
        reward_scale: float | None,
    ) -> Outcome:
        config, before, count = self.config, state, len(batch.numbers)
        hyper = config.hyperparameters(progress)
        if reward_scale is not None:
            hyper["reward_scale"] = reward_scale
        if not progress.minibatches and (tau := config.target_move(progress)):
            online, target, *rest = state.weights
            target = online if tau == 1 else self._follow(target, online, np.float32(tau))
            state = LearnerState((online, target, *rest), state.optimiser)

        done = progress.gradient_steps
        data = batch.data, batch.weights, batch.noise, (params.shifts, params.scales)
        if batch.at is None:
            state, summary = self._take(hyper, self._ahead.placed(state), data, count, done)
        else:
            state, summary = self._ahead.take(config, hyper, state, data, batch.at, done)
        if not summary[0]:
            bad = [name for name, term in zip(self._terms, summary[1:]) if np.isinf(term)]
            return Outcome(before, bad[0] if bad else "gradient", 0, 0, dict)

        weights = state.weights
        if config.param_noise and (done + count) // _ADAPT_EVERY > done // _ADAPT_EVERY:
            target = 0.2 if config.param_noise is True else config.param_noise
            inputs = jax.tree.map(lambda x: x[0], (batch.data.observation, batch.noise[-1]))
            weights = (*weights[:-1], self._adapt({"target": target}, state, (*inputs, data[-1])))
            state = state._replace(weights=weights)

        def metrics() -> dict[str, float]:
            terms = zip(self._terms, summary[1:].tolist())
            found = {name: x for name, x in terms if not math.isnan(x)}
            if config.param_noise:
                found["param_noise_sigma"] = np.asarray(weights[-1]).item()
            return {**found, "learning_rate": hyper["learning_rate"]}

        errors = None
        if batch.weights is not None:
            errors = summary[1 + len(self._terms) :][: batch.numbers.size]
        return Outcome(state, None, count, count, metrics, errors)

    def _take(self, hyper: Hyper, state: LearnerState, data: tuple, count: int, done: int) -> tuple:
        config, block = self.config, len(data[0].reward)
        if block == 1:
            # A gate that is known while compiling costs nothing where it is shut.
            changed, summary = self._run(hyper, state, (*data, {}), *config.gates(done).items())
        else:
            gates = config.gates(done + np.arange(block))
            changed, summary = self._run({**hyper, "count": count}, state, (*data, gates))
        return merged(state, changed), np.asarray(summary)

    def _minibatches(self, hyper: Hyper, state: LearnerState, data: tuple, *fixed: Any) -> tuple:
        """The arrays of the state that changed, and a summary: finite?, the terms, the errors."""
        batches, weights, noise, statistics, gates = data

        def step(index: Any, state: LearnerState) -> tuple[LearnerState, Array, Array]:
            batch, own_weights, own_noise, own_gates = jax.tree.map(
                lambda x: x[index], (batches, weights, noise, gates)
            )
            batch = self._devices.split(batch, 0)
            if "reward_scale" in hyper:
                batch = batch._replace(
                    reward=jnp.clip(batch.reward * hyper["reward_scale"], -CLIP, CLIP)
                )
            minibatch = Minibatch(
                batch,
                1.0 if weights is None else own_weights,
                own_noise,
                _key(own_noise[-1]) if self._rule.needs_key else None,
                Params(None, *statistics),
                {**own_gates, **dict(fixed)},
            )
            descent = Descent(self._names, self._optimisers, state)
            terms, errors = self._rule.step(descent, minibatch, hyper)
            self._terms = list(terms)
            values = jnp.stack(list(terms.values()))
            # From here on, a term is NaN where it was skipped, and infinite where it went wrong.
            values = jnp.where(jnp.isfinite(values), values, jnp.inf)
            return descent.state(), jnp.where(values == SKIPPED, jnp.nan, values), errors

        if "count" not in hyper:
            after, terms, errors = step(0, state)
        else:
            after, terms, errors = repeat(step, state, hyper["count"], len(batches.reward))
            terms = jnp.nanmean(terms, axis=0)

        changed = jax.tree.map(lambda old, new: None if new is old else new, state, after)
        # The optimiser passes any NaN on to the weights; an infinite square shows in its state.
        checked = [x for name, x in zip(self._names, changed.weights) if name in self._optimisers]
        checked += [] if "max_grad_norm" in hyper else changed.optimiser  # clipping sees those
        sums = [x.sum() for x in checked if x is not None and x.ndim]
        finite = jnp.isfinite(sum(sums)) & ~jnp.isinf(terms).any()
        parts = finite[None], terms, *([] if weights is None else [errors.ravel()])
        return tuple(changed), jnp.concatenate(parts)

    def _adapt_sigma(self, hyper: Hyper, state: LearnerState, data: tuple) -> Array:
        (observation, normal, statistics), weights = data, state.weights
        params = Params(weights[0], statistics[0], statistics[1], weights[1:])
        near = self.behaviour.distance(params, observation, _key(normal)) < hyper["target"]
        return jnp.where(near, weights[-1] * 1.01, weights[-1] / 1.01)


def _rows(data: tuple) -> int:
    return data[0].reward.shape[1]


def _key(normal: Array) -> Array:
    return jax.random.wrap_key_data(jax.lax.bitcast_convert_type(normal, jnp.uint32))
