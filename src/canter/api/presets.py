"""Tuned settings by algorithm and environment. They are data: see `presets.toml`."""

import functools
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Any, NamedTuple

from canter.core.errors import SettingError, suggestion

NESTED = ("policy_kwargs", "env_kwargs", "replay_buffer_kwargs", "policies")


class Preset(NamedTuple):
    steps: int  # the budget that it was tuned for
    settings: dict[str, Any]


@functools.cache
def _text() -> str:
    return resources.files("canter.api").joinpath("presets.toml").read_text(encoding="utf-8")


def presets(algorithm: str) -> dict[str, Preset]:
    tables = tomllib.loads(_text()).get(algorithm, {})
    return {name: Preset(table.pop("steps"), table) for name, table in tables.items()}


def find_preset(algorithm: str, name: str) -> Preset:
    known = presets(algorithm)
    if name not in known:
        raise SettingError(f"{algorithm} has no preset {name!r}. {suggestion(name, known)}")
    return known[name]


def overlay(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Settings with `above` winning. Those that are dicts themselves merge key by key."""
    merged = {**below, **above}
    for name in NESTED:
        if isinstance(below.get(name), Mapping) and isinstance(above.get(name), Mapping):
            merged[name] = {**below[name], **above[name]}
    return merged
