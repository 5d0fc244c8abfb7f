"""The gradient steps of several updates in one compiled call, handed out as each falls due.

For a small network a call costs several times its step, and a large one leaves the caches cold
for the Python between two calls. Each update still gets the weights, moments and loss of its own
step, so nothing else can tell that they were known early.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.algos.bundle import Bundled, Hyper
from canter.core.protocols import LearnerState
from canter.ops.devices import Devices

_MOST_WORK = 2**31  # rows times weights, over the steps of a call; a longer pause gains nothing
_FEWEST_ROWS = 256  # that a minibatch counts as, which bounds the table of weights
_AFTER_A_READ = 1 / 8  # the span, so that little is done twice for one who reads at every step


def merged(state: LearnerState, changed: Any) -> LearnerState:
    """`changed` has None for each array that stays as it was."""
    return LearnerState(
        tuple([old if new is None else new for old, new in zip(state.weights, changed[0])]),
        tuple([old if new is None else new for old, new in zip(state.optimiser, changed[1])]),
    )


class Later:
    """An array of the state after a step inside a call. NumPy and JAX take it for that array.

    Only the acting weights are needed at each step, and to keep the rest would cost up to a tenth
    of the time. So the call is made again, as far as that step, if anyone reads them.
    """

    __slots__ = ("_index", "_part", "_state")

    def __init__(self, state: Callable[[], LearnerState], part: int, index: int) -> None:
        self._state, self._part, self._index = state, part, index

    def value(self) -> Any:
        return self._state()[self._part][self._index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.value(), dtype, copy=copy)


jax.tree_util.register_pytree_node(Later, lambda x: ((x.value(),), None), lambda _, xs: xs[0])


def most_steps(rows: int, weights: int) -> int:
    """In one call, on minibatches of so many rows."""
    return _MOST_WORK // (max(rows, _FEWEST_ROWS) * weights)


class Ahead:
    def __init__(self, step: Callable[..., tuple], devices: Devices, rows: Callable[[Any], int]):
        """`step` takes one minibatch, and returns the arrays that changed and a summary."""
        self._step, self._devices = jax.jit(step), devices
        self._run = Bundled(self._steps, rows)
        self._sources: tuple = (None,) * 3  # the config and state that the next step starts from
        self._data: Any = None  # the minibatches
        self._next = 0, 0  # its row among them, and the gradient steps before it
        self._results: list[tuple[LearnerState, np.ndarray]] = []  # of the steps to come, reversed
        self._span = 1.0  # most steps in a call; it doubles, so that few are wasted on changes

    def placed(self, state: LearnerState) -> LearnerState:
        """With every array on the device, as those of a step inside a call are not."""
        if any(type(x) in (np.ndarray, Later) for x in (*state.weights, *state.optimiser)):
            return jax.device_put(state, self._devices.everywhere)
        return state

    def take(
        self, config: Any, hyper: Hyper, state: LearnerState, data: tuple, at: int, done: int
    ) -> tuple[LearnerState, np.ndarray]:
        """The step on minibatch `at`. If anything has changed since the call, it is made anew."""
        changed = any(map(operator.is_not, (config, *state), self._sources))
        if changed or not self._results or data[0] is not self._data or (at, done) != self._next:
            rows, self._data, state = len(data[0].reward), data[0], self.placed(state)
            self._span = 1 if changed else min(2 * self._span, rows)
            hyper = {**hyper, "start": at, "stop": min(at + max(int(self._span), 1), rows)}
            gates = config.gates(done - at + np.arange(rows))
            self._results = self._work_out(hyper, state, (*data, gates))[::-1]
        state, summary = self._results.pop()
        self._sources, self._next = (config, *state), (at + 1, done + 1)
        return state, summary

    def _work_out(self, hyper: Hyper, state: LearnerState, data: tuple) -> list:
        last, *tables = self._run(hyper, state, data)
        acting, summaries = map(np.asarray, tables)
        known: dict[int, LearnerState] = {}

        def again(stop: int) -> LearnerState:
            if stop not in known:
                self._span = _AFTER_A_READ
                known[stop] = merged(state, self._run({**hyper, "stop": stop}, state, data)[0])
            return known[stop]

        def after(row: int) -> LearnerState:
            whole = functools.partial(again, row + 1)
            weights, optimiser = (
                [
                    x if new is None else Later(whole, part, i)
                    for i, (x, new) in enumerate(zip(*pair))
                ]
                for part, pair in enumerate(zip(state, last))
            )
            return LearnerState((acting[row], *weights[1:]), tuple(optimiser))

        start, stop = hyper["start"], hyper["stop"]
        states = [*map(after, range(start, stop - 1)), merged(state, last)]
        return list(zip(states, summaries[start:stop]))

    def _steps(self, hyper: Hyper, state: LearnerState, data: tuple) -> tuple:
        """What changed by the last step, and tables of the acting weights and the summaries."""
        *dealt, statistics, gates = data
        rows = len(dealt[0].reward)

        def step(index: Any, state: LearnerState) -> tuple:
            *own, own_gates = jax.tree.map(lambda x: x[index][None], (*dealt, gates))
            return self._step(hyper, state, (*own, statistics, own_gates))

        def body(index: Array, carried: tuple) -> tuple:
            changed, summary = step(index, merged(state, carried[0]))
            write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
            return changed, *map(write, carried[1:], (merged(state, changed).weights[0], summary))

        changing, summary = jax.eval_shape(step, jnp.int32(0), state)
        tables = (jax.lax.empty((rows, *x.shape), x.dtype) for x in (state.weights[0], summary))
        first = tuple(
            tuple(None if new is None else old for old, new in zip(*pair))
            for pair in zip(state, changing)
        )
        start, stop = (hyper[end].astype(jnp.int32) for end in ("start", "stop"))
        return jax.lax.fori_loop(start, stop, body, (first, *tables))
