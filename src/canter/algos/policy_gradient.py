"""The learner of PPO and A2C: advantages from one rollout, then gradient steps on a given loss.

A whole update is one compiled call. A network with convolutions is the exception: there Python
drives the same functions.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.algos.bundle import Bundled, Hyper
from canter.core.protocols import LearnerState, Outcome
from canter.core.records import CLIP, Arrays, Chunk, Params, Rollout
from canter.nets.actor_critic import ActorCriticPolicy, Pair
from canter.nets.lstm import starting_from
from canter.nets.optimisers import Optimiser, clip_by_norm
from canter.ops import compiler
from canter.ops.averages import explained_variance, mean, standardise
from canter.ops.devices import Devices, narrowed
from canter.ops.returns import bootstrap_values, generalised_advantages

_BLOCK = 256  # images encoded at once, which bounds the memory of their activations
_LOGGED = ("learning_rate", "clip_range", "clip_range_vf")


class Targets(NamedTuple):
    """What the policy that acted made of each step."""

    log_prob: Array
    value: Array
    advantage: Array
    returns: Array


class Judgement(NamedTuple):
    """What the policy being trained makes of it."""

    log_prob: Array
    entropy: Array
    value: Array
    penalty: Any = None  # where the network has one of its own


Loss = Callable[[Judgement, Targets, Hyper], dict[str, Array]]
"""Terms for each row, under their names in the log. The mean of "loss" is minimised."""


class _Rows(NamedTuple):
    """A chunk with one row for each step, slot after slot."""

    leaves: Arrays
    mask: Array | None
    samples: Arrays
    targets: Targets
    valid: Array
    state: Arrays  # before the step; empty without memory
    restart: Array  # the row before this one is not its past


class _Descent(NamedTuple):
    learner: LearnerState
    seen: Array  # minibatches judged
    stopped: Array  # the last of them was past target_kl, and was not applied
    terms: Array  # [minibatch, term]


class PolicyGradient:
    def __init__(
        self,
        policy: ActorCriticPolicy,
        optimiser: Optimiser,
        loss: Loss,
        devices: Devices,
        trained: Any = None,
    ) -> None:
        """`trained` has a flag for each weight, unless all are."""
        self._policy, self._optimiser, self._loss = policy, optimiser, loss
        self._devices, self._trained = devices, trained
        self._whole = Bundled(self.whole, lambda data: data[1].shape[-1])
        parts = policy.encode, self._prepare, self._step, self._finish
        options = compiler.for_convolutions() if policy.heavy else None
        self._encode, *self._parts = (jax.jit(part, compiler_options=options) for part in parts)

    def update(self, state: LearnerState, rollout: Rollout, hyper: dict[str, float]) -> Outcome:
        chunk = rollout.chunk._replace(action=())
        indices, count = _without_empty(rollout.indices, chunk.valid)
        if count == 0:
            return Outcome(state, None, 0, 0, dict)
        run = self._update_in_parts if self._policy.heavy else self._whole
        found = run({"count": count, **hyper}, state, (chunk, indices))
        return self.outcome(found, hyper, rollout.epochs, count)

    def outcome(self, found: tuple, hyper: Hyper, epochs: int, count: int) -> Outcome:
        """From what `whole` returned for so many epochs and minibatches."""
        state, summary, terms = found
        finite, seen, stopped, explained, std = np.asarray(summary).tolist()
        seen = int(seen)

        def metrics() -> dict[str, float]:
            found = dict(zip(self._term_names(hyper), np.asarray(terms)[:seen].mean(0).tolist()))
            found |= {"explained_variance": explained} | ({"std": std} if std >= 0 else {})
            return found | {name: hyper[name] for name in _LOGGED if name in hyper}

        fault = None if finite else first_fault(self._term_names(hyper), np.asarray(terms))
        return Outcome(state, fault, -(-seen * epochs // count), seen - int(stopped), metrics)

    def _term_names(self, hyper: Hyper) -> list[str]:
        return _term_names(self._loss, tuple(name for name in hyper if name != "count"))

    def whole(self, hyper: Hyper, state: LearnerState, data: tuple[Chunk, Array]) -> tuple:
        """Pure: the state, a summary that starts with whether all was finite, and the terms."""
        chunk, indices = data
        features = self._policy.encode(chunk.params, _merge_axes(chunk.observation.leaves))
        final = self._policy.encode(chunk.params, _merge_axes(chunk.final))
        rows, descent = self._prepare(hyper, state, chunk, features, final, indices)
        step = functools.partial(self._step, hyper, chunk.params, rows, indices)
        if len(indices) == 1:
            descent = step(descent)
        else:
            descent = jax.lax.while_loop(
                lambda descent: (descent.seen < hyper["count"]) & ~descent.stopped, step, descent
            )
        return self._finish(hyper, state, rows, descent)

    def _update_in_parts(self, hyper: Hyper, state: LearnerState, data: tuple[Chunk, Any]) -> tuple:
        chunk, indices = jax.tree.map(narrowed, data)
        prepare, step, finish = (functools.partial(part, hyper) for part in self._parts)
        leaves = _merge_axes(chunk.observation.leaves)
        features = self._encode_rows(chunk.params, leaves, np.arange(len(leaves[0])))
        cut = np.flatnonzero(chunk.truncated)
        final = tuple(np.zeros((chunk.reward.size, x.shape[1]), x.dtype) for x in features)
        if len(cut):
            found = self._encode_rows(chunk.params, _merge_axes(chunk.final), cut)
            final[0][cut], final[1][cut] = found
        rows, descent = prepare(state, chunk._replace(final=()), features, final, indices)
        params = chunk.params._replace(weights=None)
        while int(descent.seen) < hyper["count"] and not descent.stopped:
            descent = step(params, rows, indices, descent)
        return finish(state, rows, descent)

    def _encode_rows(self, params: Params, leaves: Arrays, rows: np.ndarray) -> Arrays:
        size = min(_BLOCK, len(leaves[0]))
        blocks = np.resize(rows, (-(-len(rows) // size), size))  # repeats rows to fill the last
        encoded = [self._encode(params, tuple(x[block] for x in leaves)) for block in blocks]
        return tuple(np.concatenate(parts)[: len(rows)] for parts in zip(*encoded))

    def _prepare(
        self,
        hyper: Hyper,
        state: LearnerState,
        chunk: Chunk,
        features: Pair,
        final: Pair,
        indices: Array,
    ) -> tuple[_Rows, _Descent]:
        """Values, log-probabilities and advantages under the weights that acted."""
        network = self._policy.packing.module(chunk.params.weights)
        slots = chunk.reward.shape[1]
        features, final = _split_axes((features, final), slots)
        given, restart = starting_from(chunk.state, chunk.first)
        before: Arrays = ()
        if network.memory:
            features, after = network.memory(features, given, restart)
            final, _ = network.memory(final, tuple(x[:-1] for x in after))
            before = tuple(
                jnp.where(restart[..., None, None], x, jnp.roll(y, 1, axis=0))[:-1]
                for x, y in zip(given, after)
            )
        values = network.values(features[1])
        rewards = chunk.reward
        if "reward_scale" in hyper:
            rewards = jnp.clip(rewards * hyper["reward_scale"], -CLIP, CLIP)
        terminated, truncated = chunk.terminated, chunk.truncated
        bootstraps = bootstrap_values(values[1:], network.values(final[1]), terminated, truncated)
        ended, values = terminated | truncated | ~chunk.valid, values[:-1]
        advantages = generalised_advantages(
            rewards, values, bootstraps, ended, hyper["gamma"], hyper["gae_lambda"]
        )

        observation, actor, restart = jax.tree.map(
            lambda x: x[:-1], (chunk.observation, features[0], restart)
        )
        (leaves, mask), actor, samples, values, advantages, valid, before, restart = _by_slot(
            (observation, actor, chunk.extras, values, advantages, chunk.valid, before, restart)
        )
        log_probs, _ = network.action.judge(network.actor(actor), mask, samples)
        targets = Targets(log_probs, values, advantages, advantages + values)
        rows = _Rows(leaves, mask, samples, targets, valid.astype(jnp.float32), before, restart)
        terms = jnp.zeros((len(indices), len(self._term_names(hyper))))
        return rows, _Descent(state, jnp.int32(0), jnp.bool_(False), terms)

    def objective(
        self, weights: Array, params: Params, batch: _Rows, length: int, hyper: Hyper
    ) -> tuple[Array, Array]:
        """The loss of a minibatch of sequences, laid out step by step, and all its terms."""
        network = self._policy.packing.module(weights)
        features = network.encode(self._policy.inputs(batch.leaves, params))
        if network.memory:
            inputs = features, batch.state, batch.restart
            features, state, restart = _split_axes(inputs, len(batch.valid) // length)
            features = _merge_axes(network.memory(features, state, restart.at[0].set(True))[0])
        now, then = Judgement(*network.judge(features, batch.mask, batch.samples)), batch.targets
        if "normalize_advantage" in hyper:
            then = then._replace(advantage=standardise(then.advantage, batch.valid))
        terms = self._loss(now, then, hyper)
        means = mean(jnp.stack([terms[name] for name in self._term_names(hyper)]), batch.valid)
        return mean(terms["loss"], batch.valid), means

    def _step(
        self, hyper: Hyper, params: Params, rows: _Rows, indices: Array, descent: _Descent
    ) -> _Descent:
        chosen = indices[descent.seen].ravel()
        batch = jax.tree.map(lambda x: jnp.take(x, chosen, axis=0, mode="clip"), rows)
        batch = self._devices.split(batch._replace(valid=batch.valid * (chosen >= 0)), 0)
        (weights,), moments = descent.learner
        gradient, terms = jax.grad(self.objective, has_aux=True)(
            weights, params, batch, indices.shape[1], hyper
        )
        if self._trained is not None:
            gradient *= self._trained
        if "max_grad_norm" in hyper:
            gradient = clip_by_norm(gradient, hyper["max_grad_norm"])
        weights, moments = self._optimiser.step(weights, moments, gradient, hyper["learning_rate"])
        if self._trained is not None:  # weight decay needs no gradient
            weights = jnp.where(self._trained, weights, descent.learner.weights[0])
        learner = LearnerState((weights,), moments)
        stopped = descent.stopped
        if "target_kl" in hyper:
            stopped = terms[self._term_names(hyper).index("approx_kl")] > 1.5 * hyper["target_kl"]
            learner = _choose(stopped, descent.learner, learner)
        return _Descent(
            learner, descent.seen + 1, stopped, descent.terms.at[descent.seen].set(terms)
        )

    def _finish(self, hyper: Hyper, before: LearnerState, rows: _Rows, descent: _Descent) -> tuple:
        """Keep the update only if all of it is finite."""
        checked = (descent.terms, *descent.learner.weights, *descent.learner.optimiser)
        finite = jnp.stack([jnp.isfinite(x).all() for x in checked]).all()
        head = self._policy.packing.module(descent.learner.weights[0]).action
        summary = [
            finite,
            descent.seen,
            descent.stopped,
            explained_variance(rows.targets.value, rows.targets.returns, rows.valid),
            head.std().mean() if head.continuous else -1.0,
        ]
        state = _choose(finite, descent.learner, before)
        return state, jnp.stack([jnp.float32(x) for x in summary]), descent.terms


@functools.cache
def _term_names(loss: Loss, hyper_names: tuple[str, ...]) -> list[str]:
    def terms(x: Array) -> dict[str, Array]:
        return loss(Judgement(x, x, x, x), Targets(x, x, x, x), dict.fromkeys(hyper_names, 1.0))

    return sorted(jax.eval_shape(terms, np.zeros(1, np.float32)))


def _without_empty(indices: np.ndarray, valid: np.ndarray) -> tuple[np.ndarray, int]:
    """Put minibatches that hold only filler steps last, and count the others."""
    if np.count_nonzero(valid) == valid.size:
        return indices, len(indices)
    full = (valid.T.ravel()[indices] & (indices >= 0)).any((1, 2))
    return indices[np.argsort(~full, kind="stable")], int(full.sum())


def first_fault(names: list[str], terms: np.ndarray) -> str:
    """The term that was first not finite; a part of the loss says more than their sum."""
    for row in terms:
        bad = [name for name, value in zip(names, row) if not np.isfinite(value)]
        if bad:
            return next((name for name in reversed(bad) if name.endswith("_loss")), bad[0])
    return "gradient"


def _choose(condition: Array, chosen: Any, otherwise: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), chosen, otherwise)


def _merge_axes(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)


def _split_axes(tree: Any, inner: int) -> Any:
    return jax.tree.map(lambda x: x.reshape(-1, inner, *x.shape[1:]), tree)


def _by_slot(tree: Any) -> Any:
    return _merge_axes(jax.tree.map(lambda x: x.swapaxes(0, 1), tree))
