"""From raw observations to the floats that a network reads."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.errors import SettingError
from canter.core.normalising import Normalising
from canter.core.records import Arrays, Params
from canter.core.spaces import Layout, Leaf


class Inputs:
    """Scales images, makes discrete values one-hot, and normalises other Boxes on request."""

    def __init__(self, layout: Layout, normalize: Any, normalize_images: bool) -> None:
        self.layout = layout
        self._normalize_images = normalize_images
        leaves, how = layout.leaves, Normalising.of(normalize)
        boxes = {i: x.path for i, x in enumerate(leaves) if x.is_box and not self.is_image(x)}
        keys, self._clip = how.norm_obs_keys, how.clip_obs
        for key in set(keys or ()).difference(*boxes.values()):
            raise SettingError(f"norm_obs_keys has {key!r}, which is no Box of the observation.")
        self.normalised = tuple(
            i for i, path in boxes.items() if how.norm_obs and (not keys or {*keys} & {*path})
        )
        self.shapes = {index: leaves[index].shape for index in self.normalised}
        self.dtypes = tuple(map(_device_dtype, leaves))
        self.sizes = tuple(leaf.size if leaf.is_numbers else leaf.counts.sum() for leaf in leaves)

    @staticmethod
    def is_image(leaf: Leaf) -> bool:
        return leaf.is_pixels and len(leaf.shape) in (2, 3)

    def __call__(self, leaves: Arrays, params: Params) -> list[Array]:
        """Each leaf as float32, [N, ...]. Only one-hot leaves change their shape."""
        floats = [self._to_floats(leaf, x) for leaf, x in zip(self.layout.leaves, leaves)]
        for index, shift, scale in zip(self.normalised, params.shifts, params.scales):
            if index < len(floats):  # a central critic's state may be left out
                floats[index] = jnp.clip((floats[index] - shift) * scale, -self._clip, self._clip)
        return floats

    def example(self) -> list[np.ndarray]:
        """What `__call__` makes of one observation, in shape and dtype."""
        pairs = zip(self.layout.leaves, self.sizes)
        shapes = (leaf.shape if leaf.is_numbers else (size,) for leaf, size in pairs)
        return [np.zeros((1, *shape), np.float32) for shape in shapes]

    def _to_floats(self, leaf: Leaf, x: Array) -> Array:
        if leaf.is_numbers:
            scaled = self._normalize_images and self.is_image(leaf)
            return x.astype(jnp.float32) / 255 if scaled else x.astype(jnp.float32)
        choices = x.reshape(len(x), -1, 1)
        if leaf.low.any():
            choices = choices - leaf.low.reshape(-1, 1).astype(np.int32)
        hot, at = [], 0
        for elements, count in leaf.blocks:
            hot.append((choices[:, at : at + elements] == np.arange(count)).reshape(len(x), -1))
            at += elements
        return jnp.concatenate(hot, axis=1).astype(jnp.float32)


def _device_dtype(leaf: Leaf) -> np.dtype:
    """JAX would narrow 64-bit integers by wrapping them round, so the host casts first."""
    if not leaf.is_numbers:
        return np.dtype(np.int32)
    return leaf.dtype if leaf.dtype.itemsize == 1 else np.dtype(np.float32)
