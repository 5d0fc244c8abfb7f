"""Checks on what environments and users hand over. Nothing is broadcast, or cast with loss.

An error's text here is a phrase, such as "reward nan": the caller knows who gave it and when.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from canter.core.errors import NonFiniteError, SpaceError, brief
from canter.core.records import Arrays
from canter.core.spaces import Layout, Leaf

VALUE_ERRORS = (SpaceError, NonFiniteError)
_NUMBER = (float, int)
FLOAT32_MAX = float(np.finfo(np.float32).max)
_SHORT = 12  # up to so many numbers, Python's sum is a cheaper test of finiteness than NumPy's


def all_true(flags: Any) -> bool:
    """`flags.all()` at a fifth of its cost on small arrays, which counts once a step."""
    return b"\0" not in flags.tobytes()


def numeric(value: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise SpaceError(f"{name} {brief(value)}, which is not made of numbers")
    return array


def read_leaf(leaf: Leaf, value: Any, leading: tuple[int, ...] = ()) -> np.ndarray:
    """`value` in the leaf's shape and dtype. It may share memory with the original."""
    array = value if type(value) is np.ndarray else numeric(value, leaf.name)
    if array.shape != leading + leaf.shape:
        raise SpaceError(
            f"{leaf.name} of shape {array.shape}, where its space {brief(leaf.space)} needs "
            f"{leading + leaf.shape}"
        )
    if array.dtype != leaf.dtype:
        array = _cast(leaf, numeric(array, leaf.name))
    if not leaf.is_box:
        inside = (array >= leaf.low) & (array <= leaf.high)
        if not all_true(inside):
            raise SpaceError(
                f"{leaf.name} with the value {array[~inside].flat[0]}, which is outside its "
                f"space {brief(leaf.space)}"
            )
    elif leaf.is_float and b"\0" in np.isfinite(array).tobytes():
        _refuse_non_finite(leaf, array)
    return array


def _refuse_non_finite(leaf: Leaf, array: np.ndarray) -> None:
    bad = np.argwhere(~np.isfinite(array))
    if len(bad):
        where = f" in element {bad[0].tolist()}" if array.ndim else ""
        raise NonFiniteError(f"a non-finite {leaf.name} ({array[tuple(bad[0])]}{where})")


def _cast(leaf: Leaf, array: np.ndarray) -> np.ndarray:
    if np.can_cast(array.dtype, leaf.dtype):
        return array.astype(leaf.dtype)
    # Networks compute in float32, so rounding to it loses nothing that they could have used.
    if leaf.dtype == np.float32 and all_true(np.abs(array) <= FLOAT32_MAX):
        return array.astype(leaf.dtype)
    _refuse_non_finite(leaf, array)
    with np.errstate(all="ignore"):
        cast = array.astype(leaf.dtype)
    if not all_true(cast == array):
        raise SpaceError(
            f"{leaf.name} of dtype {array.dtype} with the value {array[cast != array].flat[0]}, "
            f"which its space's dtype {leaf.dtype} cannot hold"
        )
    return cast


def read(layout: Layout, value: Any, leading: tuple[int, ...] = ()) -> Arrays:
    """The checked leaves of one member of a space, or of a batch of the shape `leading`."""
    if layout.is_plain:
        return (read_leaf(layout.leaves[0], value, leading),)
    parts = zip(layout.leaves, layout.split(value))
    return tuple([read_leaf(leaf, part, leading) for leaf, part in parts])


def reader(layout: Layout) -> Callable[[Any], Arrays]:
    """`read` for one member at every step. It is quicker to accept a short vector of floats."""
    leaf = layout.leaves[0]
    shape, dtype = leaf.shape, leaf.dtype
    if not (layout.is_plain and leaf.is_float and len(shape) == 1 and leaf.size <= _SHORT):
        return functools.partial(read, layout)

    def read_vector(value: Any) -> Arrays:
        fits = type(value) is np.ndarray and value.dtype is dtype and value.shape == shape
        return (value,) if fits and math.isfinite(sum(value.tolist())) else read(layout, value)

    return read_vector


def read_reward(value: Any) -> float:
    if not isinstance(value, _NUMBER):
        array = numeric(value, "reward")
        if array.size != 1:
            raise SpaceError(f"a reward of shape {array.shape}, where one number is needed")
        value = array.item()
    if not -FLOAT32_MAX <= value <= FLOAT32_MAX:
        how = " in float32" if math.isfinite(value) else ""
        raise NonFiniteError(f"a non-finite reward ({value}{how})")
    return float(value)


def read_flag(value: Any, name: str) -> bool:
    if type(value) is np.bool_:
        return bool(value)
    return read_flags(value, name, (1,) if getattr(value, "shape", ()) == (1,) else ()).item()


def read_flags(value: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
    array = numeric(value, name)
    if array.shape != shape:
        raise SpaceError(f"{name} of shape {array.shape}, where {shape} is needed")
    flags = array.astype(bool)
    if array.dtype != bool and not all_true(flags == array):
        raise SpaceError(f"{name} {brief(value)}, which holds more than true and false")
    return flags
