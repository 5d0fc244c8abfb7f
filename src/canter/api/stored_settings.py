"""Settings as a file holds them. Functions and classes leave only their names behind."""

import dataclasses
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import optax

from canter.api.presets import NESTED, overlay
from canter.core.action_noise import NOISES
from canter.core.errors import warn
from canter.core.schedules import LinearSchedule, TableSchedule
from canter.core.settings import Absent, Settings

# The only names in a file that lead to a function.
_OPTAX = {
    name: getattr(optax, name)
    for name in (
        *("adabelief", "adadelta", "adafactor", "adagrad", "adam", "adamax", "adamw", "amsgrad"),
        *("lamb", "lars", "lion", "nadam", "nadamw", "radam", "rmsprop", "sgd", "yogi"),
    )
}
_KIND = "$kind"


def plain(settings: Settings) -> dict[str, Any]:
    """The values as a user would pass them; nested ones only where they differ from the default."""
    values = settings.values()
    for name, value in values.items():
        if isinstance(value, Settings):
            default = type(value)().values()
            values[name] = {k: v for k, v in value.values().items() if not _same(v, default[k])}
    return values


def _same(value: Any, default: Any) -> bool:
    return type(value) is type(default) and (not value if default == {} else value == default)


def store(values: Mapping[str, Any], *, tables: bool) -> dict[str, Any]:
    """With `tables` this is for a model file. Without, it is pure JSON, for people to read."""

    def convert(value: Any, name: str, top: bool = False) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if type(value) is float and not math.isfinite(value) and not tables:
            return str(value)
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.itemsize <= 8:
            return value if tables else convert(value.tolist(), name)
        if type(value) in (list, tuple):
            return type(value)(convert(item, name) for item in value)
        if type(value) is dict and all(type(key) in (str, int) and key != _KIND for key in value):
            own = name in NESTED  # each key is a setting in its own right
            return {key: convert(item, key if own else name) for key, item in value.items()}
        if isinstance(value, LinearSchedule):
            return {_KIND: "linear", **dataclasses.asdict(value)}
        if type(value) in NOISES.values():
            return {
                _KIND: "noise",
                "name": type(value).__name__,
                "fields": dataclasses.asdict(value),
            }
        if top and callable(value) and tables and not isinstance(value, Absent):
            table = (
                value
                if isinstance(value, TableSchedule)
                else TableSchedule.sample(value, _name(value))
            )
            return {_KIND: "table", "name": table.name, "values": np.array(table.values)}
        if known := [key for key, function in _OPTAX.items() if function is value]:
            return {_KIND: "optax", "name": known[0]}
        setting = value.setting if isinstance(value, Absent) else name
        return {_KIND: "code", "setting": setting, "name": _name(value)}

    return {name: convert(value, name, top=True) for name, value in values.items()}


def _name(value: Any) -> str:
    if isinstance(value, Absent | TableSchedule):
        return value.name
    return getattr(value, "__qualname__", type(value).__qualname__)


def _restore(value: Any) -> Any:
    match value:
        case {"$kind": "linear"}:
            return LinearSchedule(value["start"], value["end"], value["end_fraction"])
        case {"$kind": "table"}:
            return TableSchedule(str(value["name"]), tuple(value["values"].tolist()))
        case {"$kind": "noise"}:
            return NOISES[value["name"]](**value["fields"])
        case {"$kind": "optax"}:
            return _OPTAX[value["name"]]
        case {"$kind": _}:
            return Absent(str(value["setting"]), str(value["name"]))
        case dict():
            return {key: _restore(item) for key, item in value.items()}
        case list() | tuple():
            return type(value)(map(_restore, value))
    return value


def restore(stored: Mapping[str, Any]) -> dict[str, Any]:
    return _restore(dict(stored))


def absent(value: Any) -> Iterator[Absent]:
    """Each of the user's objects that these values still lack."""
    if isinstance(value, Absent):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from absent(item)


def with_overrides(saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The user may pass an object that a nested setting lacks by its bare name."""
    values, overrides = dict(saved), dict(overrides)
    for group in NESTED:
        lacking = [key for key, value in values.get(group, {}).items() if any(absent(value))]
        found = {key: overrides.pop(key) for key in lacking if key in overrides}
        values = overlay(values, {group: found} if found else {})
    return overlay(values, overrides)


def announce_tables(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if isinstance(value, TableSchedule):
            warn(
                f"{name} was the function {value.name}, which a file cannot hold, so training "
                f"follows a table of its values. For the function itself, pass {name}=... to load."
            )
