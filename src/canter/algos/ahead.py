"""The gradient steps of several updates in one compiled call, handed out as each falls due.

For a small network the call costs several times the step. Each update still gets the weights,
moments and loss of its own step, so nothing else can tell that they were known early.
"""

import functools
import operator
from collections.abc import Callable
from itertools import repeat
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.algos.bundle import Bundled, Hyper
from canter.core.protocols import LearnerState
from canter.core.records import Arrays
from canter.ops.devices import Devices

_MOST_WEIGHTS = 160_000  # over all the steps of a call; more would leave the CPU's cache


def merged(state: LearnerState, changed: Any) -> LearnerState:
    """`changed` has None for each array that stays as it was."""
    return LearnerState(
        tuple([old if new is None else new for old, new in zip(state.weights, changed[0])]),
        tuple([old if new is None else new for old, new in zip(state.optimiser, changed[1])]),
    )


class Ahead:
    def __init__(self, step: Callable[..., tuple], devices: Devices, weights: Arrays, most: int):
        """`step` takes one minibatch, and returns the arrays that changed and a summary."""
        self.rows = min(most, _MOST_WEIGHTS // sum(x.size for x in weights))
        self._step, self._devices, self._run = jax.jit(step), devices, Bundled(self._steps)
        self._sources: tuple = (None,) * 3  # the config and state that the next step starts from
        self._data: Any = None  # the minibatches
        self._next = 0, 0  # its row among them, and the gradient steps before it
        self._results: list[tuple[LearnerState, np.ndarray]] = []  # of the steps to come, reversed
        self._span = 1  # most steps in a call; it doubles, so that few are wasted on changes

    def placed(self, state: LearnerState) -> LearnerState:
        """With no array left on the host, as those of a table are."""
        if any(type(x) is np.ndarray for x in state.weights):
            return jax.device_put(state, self._devices.everywhere)
        return state

    def take(
        self, config: Any, hyper: Hyper, state: LearnerState, data: tuple, at: int, done: int
    ) -> tuple[LearnerState, np.ndarray]:
        """The step on minibatch `at`. If anything has changed since the call, it is made anew."""
        changed = any(map(operator.is_not, (config, *state), self._sources))
        if changed or not self._results or data[0] is not self._data or (at, done) != self._next:
            rows, self._data = len(data[0].reward), data[0]
            self._span = 1 if changed else min(2 * self._span, rows)
            hyper = {**hyper, "start": at, "stop": min(at + self._span, rows)}
            gates = config.gates(done - at + np.arange(rows))
            self._results = self._work_out(hyper, self.placed(state), (*data, gates))[::-1]
        state, summary = self._results.pop()
        self._sources, self._next = (config, *state), (at + 1, done + 1)
        return state, summary

    def _work_out(self, hyper: Hyper, state: LearnerState, data: tuple) -> list:
        """The last state stays on the device, for the next call."""
        last, (tables, summaries) = self._run(hyper, state, data)
        own = slice(hyper["start"], hyper["stop"])

        def by_step(arrays: Arrays, tables: tuple) -> Any:
            pairs = zip(arrays, tables)
            columns = [repeat(old) if new is None else np.asarray(new)[own] for old, new in pairs]
            return zip(*columns) if columns else repeat(())

        states = list(map(LearnerState, *map(by_step, state, tables)))
        states[-1] = merged(state, last)
        return list(zip(states, np.asarray(summaries)[own]))

    def _steps(self, hyper: Hyper, state: LearnerState, data: tuple) -> tuple:
        *dealt, statistics, gates = data
        rows = len(dealt[0].reward)

        def step(index: Any, state: LearnerState) -> tuple:
            *own, own_gates = jax.tree.map(lambda x: x[index][None], (*dealt, gates))
            return self._step(hyper, state, (*own, statistics, own_gates))

        def body(index: Array, carried: tuple) -> tuple:
            found = step(index, merged(state, carried[0]))
            write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
            return found[0], jax.tree.map(write, carried[1], found)

        shapes = jax.eval_shape(step, jnp.int32(0), state)
        tables = jax.tree.map(lambda x: jax.lax.empty((rows, *x.shape), x.dtype), shapes)
        first = tuple(
            tuple(None if new is None else old for old, new in zip(*pair))
            for pair in zip(state, shapes[0])
        )
        start, stop = (hyper[end].astype(jnp.int32) for end in ("start", "stop"))
        return jax.lax.fori_loop(start, stop, body, (first, tables))
