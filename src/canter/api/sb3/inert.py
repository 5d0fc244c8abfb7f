"""Reading SB3's pickles with nothing imported or called.

Every name in one becomes a class that only remembers what it was given. A fixed list of those is
then read as arrays, containers and spaces.
"""

import io
import math
import pickle
import pickletools
import re
import zipfile
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.run.archive import check_size

_TORCH = {"FloatStorage": "<f4", "DoubleStorage": "<f8", "LongStorage": "<i8", "IntStorage": "<i4"}


class Inert:
    origin = ""  # the module and name that it stands for
    arguments: tuple
    items: dict[Any, Any]
    state: Any = None

    def __new__(cls, *arguments: Any, **named: Any) -> "Inert":
        made = super().__new__(cls)
        made.arguments, made.items = arguments, {}
        return made

    def __call__(self, *arguments: Any) -> "Inert":
        return Inert(self, *arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value


class _Reader(pickle.Unpickler):
    calls: list[Inert]

    def find_class(self, module: str, name: str) -> type:
        def note(made: Inert, *arguments: Any, **named: Any) -> None:
            self.calls.append(made)

        return type("Inert", (Inert,), {"origin": f"{module}.{name}", "__init__": note})

    def persistent_load(self, key: Any) -> Any:
        return key


def loads(data: bytes, calls: list[Inert] | None = None) -> Any:
    """`calls` gets every call that the pickle asked for, also those whose result it drops."""
    for code, argument, _ in pickletools.genops(data):
        # An extension code may be answered from a cache, and a memo is as long as its largest key.
        if code.name.startswith("EXT") or (code.name.endswith("PUT") and argument > len(data)):  # type: ignore[operator]
            raise ValueError(f"it uses {code.name} as no saved model does")
    reader = _Reader(io.BytesIO(data))
    reader.calls = [] if calls is None else calls
    return reader.load()


def origin(value: Any) -> str:
    """The full name of a class, or of an object's; empty for anything else."""
    return str(getattr(value, "origin", ""))


def name(value: Any) -> str:
    return origin(value).rpartition(".")[2]


def _dtype(value: Inert) -> np.dtype:
    code, order = value.arguments[0], value.state[1]
    if not re.fullmatch(r"[<>|=][biuf][1248]", order + code):
        raise ValueError(f"an array of dtype {code!r}")
    return np.dtype(order + code)


def _array(data: Any, dtype: Inert, shape: Any, fortran: bool) -> np.ndarray:
    flat = np.frombuffer(data, _dtype(dtype))
    return flat.reshape(shape, order="F" if fortran else "C").astype(flat.dtype.newbyteorder("="))


def plain(value: Any, depth: int = 8) -> Any:
    """With NumPy's arrays and numbers, and ordered dicts, made real. The rest stays inert."""
    if depth == 0:
        raise ValueError("it is nested too deeply")
    if isinstance(value, dict):
        return {key: plain(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(plain(item, depth - 1) for item in value)
    if not isinstance(value, Inert):
        return value
    match value.origin.partition(".")[0], name(value), value.arguments:
        case "numpy", "_frombuffer", (data, dtype, shape, order, *_):
            return _array(data, dtype, shape, order == "F")
        case "numpy", "_reconstruct", _:
            _, shape, dtype, fortran, data = value.state
            return _array(data, dtype, shape, fortran)
        case "numpy", "scalar", (dtype, data):
            return _array(data, dtype, (), False).item()
        case "collections", "OrderedDict", given:
            return plain(dict(*given) | value.items, depth)
    return value


def space(value: Inert) -> Any:
    """Gymnasium's, or the old Gym's."""
    own = plain(value.state) if origin(value).startswith("gym") else {}
    match name(value), own:
        case "Box", {"low": low, "high": high}:
            return spaces.Box(low, high, low.shape, low.dtype)
        case "Discrete", {"n": count}:
            return spaces.Discrete(count, start=own.get("start", 0))
        case "MultiDiscrete", {"nvec": counts}:
            return spaces.MultiDiscrete(counts, counts.dtype, start=own.get("start"))
        case "MultiBinary", {"n": shape} if np.prod(shape, dtype=float) < 2**26:
            return spaces.MultiBinary(shape)
        case "Dict", {"spaces": parts}:
            return spaces.Dict([(key, space(part)) for key, part in parts.items()])
    raise ValueError(f"the space {origin(value) or 'of its own'} is not supported")


def tensors(data: bytes) -> Any:
    """What `torch.save` wrote, with NumPy arrays for its tensors. Shared ones are one object."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        check_size(archive, "has a member that")
        root = archive.namelist()[0].partition("/")[0]
        found: dict[tuple, np.ndarray] = {}
        stores: dict[str, np.ndarray] = {}

        def tensor(storage: tuple, offset: int, shape: tuple, strides: tuple, *_: Any) -> Any:
            kind, key = storage[1:3]
            if key not in stores:
                stores[key] = np.frombuffer(archive.read(f"{root}/data/{key}"), _TORCH[name(kind)])
            flat, size = stores[key], stores[key].itemsize
            if math.prod(shape) > flat.size:
                raise ValueError("a tensor is larger than its storage")
            steps = tuple(n * size for n in strides)
            view: Any = np.ndarray(shape, flat.dtype, flat, offset * size, steps)
            return found.setdefault((key, offset, shape, strides), view)

        def read(value: Any, depth: int) -> Any:
            if isinstance(value, dict) and depth:
                return {key: read(item, depth - 1) for key, item in value.items()}
            if name(value) == "_rebuild_parameter":
                value = value.arguments[0]
            return tensor(*value.arguments) if name(value) == "_rebuild_tensor_v2" else value

        return read(plain(loads(archive.read(f"{root}/data.pkl"))), 4)
