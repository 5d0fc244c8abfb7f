"""Rollouts in a JAX environment and the updates that follow them, as one compiled program.

The same executable can also take only a rollout, or only an update. A run that is stopped between
the two, or that a callback watches, therefore rounds exactly as one that is not.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from canter.core.protocols import LearnerState
from canter.core.records import Arrays, Chunk, Observation, Params
from canter.ops import compiler
from canter.ops.devices import narrowed

# The most in a call of several iterations. A call of one pays for tables of that size too.
_BYTES, _ITERATIONS = 2**17, 100


class Collecting(NamedTuple):
    roots: Any
    tick: Any
    start: tuple  # what a rollout carries from step to step
    noise: Arrays  # [iteration, draw, slot, ...]


class Learning(NamedTuple):
    numbers: Any  # [iteration, hyperparameter]
    indices: Any  # [iteration, minibatch, ...]

    @classmethod
    def of(cls, numbers: Sequence[dict[str, float]], indices: Sequence[np.ndarray]) -> Self:
        return cls(np.array([[*x.values()] for x in numbers], np.float32), np.array(indices))


class Ran(NamedTuple):
    iterations: Any
    acting: Any  # the weights for the next rollout
    state: LearnerState
    end: tuple
    steps: tuple  # [iteration, step, ...], as a rollout gives them
    reports: tuple  # [iteration, ...], as an update gives them after its state


def _for_learning(chunk: Chunk) -> Chunk:
    return jax.tree.map(narrowed, chunk._replace(action=(), params=None))


def _zeros(shapes: Any, *leading: int) -> Any:
    return jax.tree.map(lambda x: jnp.zeros((*leading, *x.shape), x.dtype), shapes)


def _as_chunk(like: Chunk, start: tuple, steps: tuple) -> Chunk:
    """What the host would write down of a rollout, and hand back."""
    (_, memory, seen, first), (moved, _, extras, _) = start, steps

    def after(row: Any, rows: Any) -> Any:
        return jnp.concatenate([row[None], rows.astype(row.dtype)])

    observation = Observation(tuple(map(after, seen, moved.after_reset)))
    ends = moved.terminated, moved.truncated
    firsts, valid = after(first, ends[0] | ends[1]), jnp.ones_like(ends[0])
    chunk = Chunk(observation, firsts, (), moved.reward, *ends, valid, moved.seen, extras, memory)
    return jax.tree.map(lambda x, y: x.astype(y.dtype), chunk, like)


class Program:
    def __init__(
        self,
        rollout: Callable[..., tuple],
        whole: Callable[..., tuple],
        names: Sequence[str],
        example: tuple[Params, LearnerState, Collecting, Learning, Chunk],
        device: Any,
    ) -> None:
        """`whole` is a `Fusible`'s, and `names` are those of its numbers."""
        params, state, collecting, learning, chunk = example
        # Each is traced for its shapes and then for the program, and jit makes that one trace.
        self._rollout, self._whole, self._names = jax.jit(rollout), jax.jit(whole), names
        noise = [x[0] for x in collecting.noise]
        steps = jax.eval_shape(self._rollout, params, *collecting[:3], noise)[1]
        size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((steps, noise, learning)))
        self.capacity = min(max(_BYTES // size, 1), _ITERATIONS)  # the iterations of a call
        unused = state, self._padded(collecting), self._padded(learning), _for_learning(chunk)
        self._idle = jax.device_put(jax.tree.map(np.zeros_like, unused), device)
        options = compiler.for_updates(learning.indices.shape[-1], params.weights.size)
        jitted = jax.jit(self._run, compiler_options=options)
        self._compiled = jitted.lower(np.zeros(3, np.int32), params, *self._idle).compile()

    def collect(self, params: Params, collecting: Collecting) -> Ran:
        state, _, learning, chunk = self._idle
        given = state, self._padded(collecting), learning, chunk
        return self._compiled(np.array([1, True, False], np.int32), params, *given)

    def learn(self, state: LearnerState, learning: Learning, chunk: Chunk) -> Ran:
        given = state, self._idle[1], self._padded(learning), _for_learning(chunk)
        return self._compiled(np.array([1, False, True], np.int32), chunk.params, *given)

    def iterate(
        self,
        count: int,
        params: Params,
        collecting: Collecting,
        state: LearnerState,
        learning: Learning,
    ) -> Ran:
        given = state, self._padded(collecting), self._padded(learning), self._idle[3]
        return self._compiled(np.array([count, True, True], np.int32), params, *given)

    def _padded(self, given: Any) -> Any:
        def table(rows: np.ndarray) -> np.ndarray:
            if len(rows) == self.capacity:
                return rows
            full = np.zeros((self.capacity, *rows.shape[1:]), rows.dtype)
            full[: len(rows)] = rows
            return full

        if isinstance(given, Learning):
            return Learning(*map(table, given))
        return given._replace(noise=tuple(map(table, given.noise)))

    def _run(
        self,
        orders: Any,
        params: Params,
        state: LearnerState,
        collecting: Collecting,
        learning: Learning,
        given: Chunk,
    ) -> Ran:
        """`orders` are the iterations, whether each collects, and whether each learns."""
        count, collects, learns = orders
        length = self.capacity

        def collect(ran: Ran) -> tuple:
            at = ran.iterations
            tick = (collecting.tick + jnp.uint32(at * len(given.reward))) % np.uint32(2**31)
            acting, noise = params._replace(weights=ran.acting), [x[at] for x in collecting.noise]
            end, steps = self._rollout(acting, collecting.roots, tick, ran.end, noise)
            return end, steps, _as_chunk(given, ran.end, steps)

        def learn(ran: Ran, chunk: Chunk) -> tuple:
            numbers, indices = (x[ran.iterations] for x in learning)
            hyper = dict(zip(self._names, numbers), count=jnp.float32(len(indices)))
            chunk = chunk._replace(params=params._replace(weights=ran.acting))
            return self._whole(hyper, ran.state, (chunk, indices))

        begun = Ran(jnp.int32(0), params.weights, state, collecting.start, (), ())
        steps = jax.eval_shape(collect, begun)[1]
        reports = jax.eval_shape(learn, begun, given)[1:]

        def iterate(ran: Ran) -> Ran:
            at = ran.iterations
            end, taken, chunk = jax.lax.cond(
                collects, lambda: collect(ran), lambda: (ran.end, _zeros(steps), given)
            )
            learnt, *report = jax.lax.cond(
                learns, lambda: learn(ran, chunk), lambda: (ran.state, *_zeros(reports))
            )
            tables = jax.tree.map(lambda x, y: x.at[at].set(y), ran[4:], (taken, tuple(report)))
            return Ran(at + 1, learnt.weights[0], learnt, end, *tables)

        begun = begun._replace(steps=_zeros(steps, length), reports=_zeros(reports, length))
        if length == 1:
            return iterate(begun)
        return jax.lax.while_loop(lambda ran: ran.iterations < count, iterate, begun)
