"""Plain gradient descent on one network, a block of minibatches to a compiled call."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.algos.bundle import Bundled, Hyper
from canter.algos.descent import Descent, repeat
from canter.algos.policy_gradient import first_fault
from canter.core.protocols import LearnerState, Outcome
from canter.nets.optimisers import Optimiser
from canter.ops.devices import Devices

Loss = Callable[[Array, Any, Any, Hyper], dict[str, Array]]
"""From the weights, a minibatch and any constants to the log's terms. The first is minimised."""


def _rows(data: tuple) -> int:
    return jax.tree.leaves(data[0])[0].shape[1]


class Fitting:
    def __init__(
        self, loss: Loss, optimiser: Optimiser, devices: Devices, heavy: bool = False
    ) -> None:
        self._loss, self.optimiser, self._devices, self._heavy = loss, optimiser, devices, heavy
        self._run, self._terms = Bundled(self._steps, _rows, heavy), list[str]()

    def __call__(
        self, state: LearnerState, block: Any, constants: Any, count: int, hyper: Hyper
    ) -> Outcome:
        """Learn from the first `count` minibatches. `state` has this network's alone."""
        before, rows = state, []
        if self._heavy:  # a convolution is slow inside a compiled loop
            for index in range(count):
                one = jax.tree.map(lambda x: x[index : index + 1], block)  # noqa: B023
                state, terms = self._run(hyper, state, (one, constants))
                rows.append(np.asarray(terms))
        else:
            state, terms = self._run({**hyper, "count": count}, state, (block, constants))
            rows.append(np.asarray(terms)[:count])
        table = np.concatenate(rows)
        if not np.isfinite(table).all():
            return Outcome(before, first_fault(self._terms, table), 0, 0, dict)
        means = dict(zip(self._terms, table.mean(0).tolist()))
        return Outcome(
            state, None, count, count, lambda: means | {"learning_rate": hyper["learning_rate"]}
        )

    def _steps(self, hyper: Hyper, state: LearnerState, data: tuple) -> tuple:
        """[minibatch, term], with a last column that shows a bad gradient."""
        block, constants = data

        def step(index: Any, state: LearnerState) -> tuple[LearnerState, Array]:
            batch = self._devices.split(jax.tree.map(lambda x: x[index], block), 0)

            def loss(weights: Array) -> tuple[Array, Array]:
                terms = self._loss(weights, batch, constants, hyper)
                self._terms, values = list(terms), jnp.stack(list(terms.values()))
                return values[0], values

            descent = Descent(["net"], {"net": self.optimiser}, state)
            _, terms = descent.minimise("net", loss, hyper)
            return descent.state(), jnp.append(terms, descent.soundness())

        if "count" not in hyper:
            state, terms = step(0, state)
            return state, terms[None]
        return repeat(step, state, hyper["count"], len(jax.tree.leaves(block)[0]))
