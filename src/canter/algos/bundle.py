"""A compiled call that takes its small host arrays as one."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from canter.ops import compiler
from canter.ops.devices import SMALL, narrow, narrowed

Hyper = Mapping[str, Any]
"""Numbers that may change without a new compilation. A name that is absent is switched off."""


class Bundled:
    """`function(hyper, on_device, on_host, *static)`, compiled.

    Each NumPy argument of a compiled call costs several microseconds, and a dozen cost as much as
    a small update. So the numbers and the small arrays travel in one float32 vector.
    """

    def __init__(
        self, function: Callable[..., Any], convolves: bool = False, size: Callable[[], int] = int
    ) -> None:
        """`size` gives the present minibatch's rows times the weights."""
        self._function, self._convolves, self._size = function, convolves, size
        self._compiled: dict[tuple, Callable[..., Any]] = {}

    def __call__(self, hyper: Hyper, on_device: Any, on_host: Any, *static: Any) -> Any:
        arrays, structure = jax.tree_util.tree_flatten(on_host)
        key = (structure, static, *hyper, *[array.shape for array in arrays])
        compiled = self._compiled.get(key)
        if compiled is None:
            compiled = self._compiled[key] = self._compile(tuple(hyper), structure, arrays, static)
        return compiled(hyper, on_device, arrays)

    def _compile(
        self, names: tuple[str, ...], structure: Any, example: list[np.ndarray], static: tuple
    ) -> Callable[..., Any]:
        options = (
            compiler.for_convolutions() if self._convolves else compiler.for_updates(self._size())
        )
        kinds = [(array.shape, array.size, narrow(array.dtype)) for array in example]
        small = [index for index, array in enumerate(example) if array.size <= SMALL]
        large = [index for index, array in enumerate(example) if array.size > SMALL]

        @functools.partial(jax.jit, compiler_options=options)
        def unbundled(vector: Any, on_device: Any, *apart: Any) -> Any:
            arrays, at = dict(zip(large, apart)), len(names)
            for index in small:
                shape, size, dtype = kinds[index]
                arrays[index], at = vector[at : at + size].reshape(shape).astype(dtype), at + size
            on_host = jax.tree.unflatten(structure, [arrays[index] for index in sorted(arrays)])
            hyper = {name: vector[index] for index, name in enumerate(names)}
            return self._function(hyper, on_device, on_host, *static)

        def call(hyper: Hyper, on_device: Any, arrays: list[np.ndarray]) -> Any:
            parts: Any = [list(hyper.values()), *[arrays[index] for index in small]]
            vector = np.concatenate(parts, axis=None, dtype=np.float32, casting="unsafe")
            return unbundled(vector, on_device, *[narrowed(arrays[index]) for index in large])

        return call
