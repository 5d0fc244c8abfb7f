"""A compiled call that takes its small host arrays as one."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from canter.core.protocols import LearnerState
from canter.ops import compiler
from canter.ops.devices import SMALL, narrow, narrowed

Hyper = Mapping[str, Any]
"""Numbers that may change without a new compilation. A name that is absent is switched off."""


class Bundled:
    """`function(hyper, state, on_host, *static)`, compiled.

    Each NumPy argument of a compiled call costs several microseconds, and a dozen cost as much as
    a small update. So the numbers and the small arrays travel in one float32 vector.
    """

    def __init__(
        self, function: Callable[..., Any], rows: Callable[[Any], int], convolves: bool = False
    ) -> None:
        """`rows` gives, from `on_host`, those of a minibatch that are worked on side by side."""
        self._function, self._rows, self._convolves = function, rows, convolves
        self._compiled: dict[tuple, Callable[..., Any]] = {}

    def __call__(self, hyper: Hyper, state: LearnerState, on_host: Any, *static: Any) -> Any:
        arrays, structure = jax.tree_util.tree_flatten(on_host)
        key = (structure, static, *hyper, *[array.shape for array in arrays])
        compiled = self._compiled.get(key)
        if compiled is None:
            given = tuple(hyper), structure, arrays, static, self._options(state, on_host)
            compiled = self._compiled[key] = self._compile(*given)
        return compiled(hyper, state, arrays)

    def _options(self, state: LearnerState, on_host: Any) -> compiler.Options:
        if self._convolves:
            return compiler.for_convolutions()
        return compiler.for_updates(self._rows(on_host), sum(x.size for x in state.weights))

    def _compile(
        self,
        names: tuple[str, ...],
        structure: Any,
        example: list[np.ndarray],
        static: tuple,
        options: compiler.Options,
    ) -> Callable[..., Any]:
        kinds = [(array.shape, array.size, narrow(array.dtype)) for array in example]
        small = [index for index, array in enumerate(example) if array.size <= SMALL]
        large = [index for index, array in enumerate(example) if array.size > SMALL]

        @functools.partial(jax.jit, compiler_options=options)
        def unbundled(vector: Any, state: LearnerState, *apart: Any) -> Any:
            arrays, at = dict(zip(large, apart)), len(names)
            for index in small:
                shape, size, dtype = kinds[index]
                arrays[index], at = vector[at : at + size].reshape(shape).astype(dtype), at + size
            on_host = jax.tree.unflatten(structure, [arrays[index] for index in sorted(arrays)])
            hyper = {name: vector[index] for index, name in enumerate(names)}
            return self._function(hyper, state, on_host, *static)

        def call(hyper: Hyper, state: LearnerState, arrays: list[np.ndarray]) -> Any:
            parts: Any = [list(hyper.values()), *[arrays[index] for index in small]]
            vector = np.concatenate(parts, axis=None, dtype=np.float32, casting="unsafe")
            return unbundled(vector, state, *[narrowed(arrays[index]) for index in large])

        return call
