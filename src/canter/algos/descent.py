"""Gradient steps on a learner that has several networks."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from canter.algos.bundle import Hyper
from canter.core.protocols import LearnerState
from canter.nets.optimisers import Optimiser, clip_by_norm


class Descent:
    """The learner's state inside a gradient step, with each network's weights under its name."""

    def __init__(
        self, names: Sequence[str], optimisers: Mapping[str, Optimiser], state: LearnerState
    ) -> None:
        self.weights, self._optimisers = dict(zip(names, state.weights)), optimisers
        arrays = iter(state.optimiser)
        self._moments = {k: tuple(itertools.islice(arrays, o.size)) for k, o in optimisers.items()}

    def minimise(
        self, name: str, loss: Callable[[Array], tuple], hyper: Hyper
    ) -> tuple[Array, Any]:
        """Take one step on a network's weights. `loss` returns its value, and anything else."""
        found, gradient = jax.value_and_grad(loss, has_aux=True)(self.weights[name])
        if "max_grad_norm" in hyper:
            gradient = clip_by_norm(gradient, hyper["max_grad_norm"])
        self.weights[name], self._moments[name] = self._optimisers[name].step(
            self.weights[name], self._moments[name], gradient, hyper["learning_rate"]
        )
        return found

    def follow(self, name: str, tau: Array) -> None:
        """Move a network's target toward it."""
        target = f"{name}_target"
        self.weights[target] = (1 - tau) * self.weights[target] + tau * self.weights[name]

    def when(self, gate: Any, part: Callable[[], tuple], skipped: tuple = ()) -> tuple:
        """Run `part`, which changes this state, only if the gate is open."""
        if isinstance(gate, bool):
            return part() if gate else skipped
        before = self.weights, self._moments

        def run() -> tuple:
            self.weights, self._moments = map(dict, before)
            return part(), self.weights, self._moments

        found, weights, moments = jax.lax.cond(gate, run, lambda: (skipped, *before))
        self.weights, self._moments = (
            {k: new[k] for k in old} for new, old in zip((weights, moments), before)
        )
        return found

    def soundness(self) -> Any:
        """Zero, or NaN if any weight that learns or any of its moments is not finite."""
        arrays = [self.weights[name] for name in self._optimisers]
        return 0 * sum(x.sum() for x in (*arrays, *sum(self._moments.values(), ())))

    def state(self) -> LearnerState:
        return LearnerState(tuple(self.weights.values()), sum(self._moments.values(), ()))


def repeat(step: Callable[..., tuple], state: LearnerState, count: Array, most: int) -> tuple:
    """Call `step(index, state)` `count` times, of `most`. It returns the state and some arrays.

    Returns the last state, and a table of each of the arrays, with NaN in the rows not reached.
    """
    traced_once = jax.jit(step, inline=True)

    def body(index: Array, carried: tuple) -> tuple:
        state, *rows = traced_once(index, carried[0])
        return state, *(table.at[index].set(row) for table, row in zip(carried[1:], rows))

    shapes = traced_once.eval_shape(jnp.int32(0), state)[1:]
    tables = (jnp.full((most, *x.shape), jnp.nan) for x in shapes)
    return jax.lax.fori_loop(jnp.int32(0), count.astype(jnp.int32), body, (state, *tables))
