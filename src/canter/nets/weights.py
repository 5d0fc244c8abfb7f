"""A module's weights as one flat vector, so that an optimiser step is a few large operations."""

import itertools
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax
import numpy as np

Module = TypeVar("Module")


class Packing(Generic[Module]):
    def __init__(self, module: Module) -> None:
        trained, self._rest = eqx.partition(module, eqx.is_inexact_array)
        named, self._structure = jax.tree.flatten_with_path(trained)
        self.shapes = {
            jax.tree_util.keystr(path, simple=True, separator="."): array.shape
            for path, array in named
        }
        self._ends = list(itertools.accumulate(array.size for _, array in named))
        self.initial = self.pack(dict(zip(self.shapes, (array for _, array in named))))

    def __reduce__(self) -> Any:
        """For a worker. Equinox's tree structures do not survive a pickle, and its modules do."""
        return Packing, (self.module(self.initial),)

    def arrays(self, flat: Any) -> list[Any]:
        split: Any = np.split if isinstance(flat, np.ndarray) else jax.numpy.split
        parts = split(flat, self._ends[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes.values())]

    def module(self, flat: Any) -> Module:
        return eqx.combine(jax.tree.unflatten(self._structure, self.arrays(flat)), self._rest)

    def named(self, flat: Any) -> dict[str, np.ndarray]:
        return dict(zip(self.shapes, self.arrays(np.array(flat))))

    def pack(self, named: Mapping[str, Any], prefix: str = "") -> np.ndarray:
        return np.concatenate(
            [np.asarray(named[prefix + name], np.float32).ravel() for name in self.shapes]
        )
