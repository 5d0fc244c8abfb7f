"""Where a learner's arrays are: on one device, or on several that each take part of a batch."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

SMALL = 8192  # elements. A smaller array is cheaper to bundle with others than to move alone.


def narrow(dtype: np.dtype) -> Any:
    """JAX would wrap 64-bit integers round. Labels are small enough to be exact as float32."""
    return dtype if dtype.itemsize == 1 or dtype == np.int32 else np.float32


def narrowed(array: np.ndarray) -> np.ndarray:
    return array.astype(narrow(array.dtype), copy=False)


class Devices:
    """Every device has all the weights. XLA sums the gradients of a batch that is split."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self.first, self.count = devices[0], len(devices)
        self._mesh = Mesh(np.array(devices), ("rows",))
        self.everywhere = self.first if self.count == 1 else self._along()

    def _along(self, axis: int | None = None) -> NamedSharding:
        names = () if axis is None else (*[None] * axis, "rows")
        return NamedSharding(self._mesh, PartitionSpec(*names))

    def split(self, tree: Any, axis: int) -> Any:
        """Inside compiled code: share this axis out among the devices."""
        if self.count == 1:
            return tree
        return jax.lax.with_sharding_constraint(tree, self._along(axis))

    def load(self, tree: Any) -> Any:
        """Move the large arrays of a batch, whose second axis is the one to split."""

        def put(array: np.ndarray) -> Any:
            if array.size <= SMALL:
                return array
            even = self.count > 1 and array.ndim > 1 and array.shape[1] % self.count == 0
            return jax.device_put(narrowed(array), self._along(1) if even else self.everywhere)

        return jax.tree.map(put, tree)
