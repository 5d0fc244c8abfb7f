"""A policy's pure function, made cheap enough to call at every step."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from canter.core.records import Arrays, Params
from canter.core.traces import convolves
from canter.nets.lowering import lower
from canter.ops import compiler
from canter.run.worker import InNumpy

_LARGE = 2**18  # weights


class Forward:
    """`function(params, *inputs)` on flat NumPy arrays, for inputs shaped as the example's.

    Arguments and results are the leaves of the function's own, in order. It runs in NumPy where
    that is faster, and is compiled otherwise.
    """

    def __init__(
        self, function: Callable[..., Any], params: Params, inputs: tuple, device: Any
    ) -> None:
        arrays, structure = jax.tree.flatten((params, *inputs))
        self._bound = len(jax.tree.leaves(params))
        self._dtypes = [array.dtype for array in arrays[self._bound :]]
        self._device = device
        whole = jax.jit(
            lambda *flat: jax.tree.leaves(function(*jax.tree.unflatten(structure, flat)))
        )
        traced = whole.trace(*arrays).jaxpr
        self.results = traced.out_avals
        self.lowered = lower(traced, self._bound)
        read = {id(var) for equation in traced.eqns for var in equation.invars}
        others = traced.jaxpr.invars[self._bound - len(params.others) : self._bound]
        self._others_read = [id(var) in read for var in others]
        self.layer_ends = _layer_ends(traced)
        self._cuts = self.layer_ends if arrays[0].size > _LARGE else []
        count = len(self._cuts) + 1
        self._jitted = jax.jit(
            lambda *x: whole(jax.numpy.concatenate(x[:count]), *x[count:]),
            compiler_options=compiler.for_convolutions() if convolves(traced) else None,
        )

    @property
    def in_numpy(self) -> bool:
        return self.lowered is not None

    def portable(self, policy: Any) -> Any:
        """For a worker: NumPy code where there is some, and otherwise the policy itself."""
        results = tuple(np.zeros(x.shape, x.dtype) for x in self.results)
        return InNumpy(self.lowered, results) if self.lowered else policy

    def needed(self, params: Params) -> Params:
        """On the host, and without the vectors that this function does not read."""
        pairs = zip(params.others, self._others_read)
        return params._replace(others=tuple(np.asarray(x if read else ()) for x, read in pairs))

    def bind(self, params: Params) -> Callable[..., Arrays]:
        if self.lowered:
            return self.lowered(*params.flat())
        return self._bind_compiled(self.needed(params).flat())

    def _bind_compiled(self, bound: Arrays) -> Callable[..., Arrays]:
        bound = (*np.split(bound[0], self._cuts), *bound[1:])
        on_device, jitted, dtypes = jax.device_put(bound, self._device), self._jitted, self._dtypes

        def call(*inputs: np.ndarray) -> Arrays:
            results = jitted(*on_device, *map(np.asarray, inputs, dtypes))
            return tuple(map(np.asarray, results))

        return call


def _layer_ends(traced: Any) -> list[int]:
    """Where the function cuts the flat weights.

    XLA would copy every layer out of the vector at each call. Given the layers apart, it sees that
    joining and cutting them again changes nothing.
    """
    for equation in traced.eqns:
        if equation.primitive.name == "split" and equation.invars[0] is traced.jaxpr.invars[0]:
            return np.cumsum(equation.params["sizes"][:-1]).tolist()
    return []
