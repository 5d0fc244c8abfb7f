"""Runs that differ only by seed, taken together, and what sets the groups apart."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from canter.report.history import MOST_POINTS, History

_NAMED_IN_A_LABEL = 3


class Run(NamedTuple):
    name: str
    seed: Any
    values: dict[str, Any]  # the algorithm, environment, budget and settings, without the seed
    history: History
    finished: bool
    pictures: Any = None  # rows of frames, by name


class Spread(NamedTuple):
    steps: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass
class Group:
    number: int  # from 1
    settings: dict[str, str]  # as they are shown, under dotted keys
    runs: list[Run]
    label: str = ""

    def spread(self, key: str) -> Spread | None:
        """The mean and range of `key` at each step, over the runs whose logs cover that step."""
        curves = [run.history.curves[key] for run in self.runs if key in run.history.curves]
        if not curves:
            return None
        steps = np.unique(np.concatenate([curve.steps for curve in curves]))
        if len(steps) > MOST_POINTS:
            steps = steps[np.linspace(0, len(steps) - 1, MOST_POINTS).astype(int)]
        table = np.array([np.interp(steps, c.steps, c.values, np.nan, np.nan) for c in curves])
        return Spread(steps, np.nanmean(table, 0), np.nanmin(table, 0), np.nanmax(table, 0))

    def last_values(self, key: str) -> list[float]:
        return [run.history.curves[key].last for run in self.runs if key in run.history.curves]

    def seconds(self) -> dict[str, float]:
        """Of the mean run, by phase."""
        timed = [run.history.seconds for run in self.runs if run.history.seconds]
        names = {name for seconds in timed for name in seconds}
        return {name: fmean(seconds.get(name, 0) for seconds in timed) for name in names}


def group_runs(runs: Sequence[Run]) -> list[Group]:
    found: dict[frozenset[tuple[str, str]], Group] = {}
    for run in runs:
        settings = dict(_flatten(run.values))
        group = Group(len(found) + 1, settings, [])
        found.setdefault(frozenset(settings.items()), group).runs.append(run)
    groups = list(found.values())
    for group in groups:
        group.label = _label(group, groups)
    return groups


def differing(groups: Sequence[Group]) -> list[str]:
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    return [key for key in keys if len({group.settings.get(key) for group in groups}) > 1]


def _label(group: Group, groups: Sequence[Group]) -> str:
    """The algorithm, and the settings that tell it from its like on the same environment."""
    own = group.settings
    alike = [g for g in groups if all(g.settings[key] == own[key] for key in ("algorithm", "env"))]
    parts = [f"{key}={own.get(key, 'default')}" for key in differing(alike)]
    if len(parts) > _NAMED_IN_A_LABEL:
        parts[_NAMED_IN_A_LABEL:] = ["…"]
    return f"{own['algorithm']} {', '.join(parts)}".strip()


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, dict) and "$kind" not in value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _show(value)


def _show(value: Any) -> str:
    match value:
        case {"$kind": "linear", "start": start, "end": end, "end_fraction": fraction}:
            part = "" if fraction == 1 else f" over {_show(fraction)} of the run"
            return f"{_show(start)} → {_show(end)}{part}"
        case {"$kind": "noise", "name": name, "fields": dict(fields)}:
            return f"{name}({', '.join(f'{key}={_show(v)}' for key, v in fields.items())})"
        case {"$kind": "optax", "name": name}:
            return f"optax.{name}"
        case {"$kind": _, "name": name}:
            return str(name)
        case float():
            return f"{value:.12g}"  # without the last digits that a sweep's arithmetic leaves
        case list():
            return f"[{', '.join(map(_show, value))}]"
        case dict():
            return json.dumps(value, ensure_ascii=False, sort_keys=True)
    return str(value)
