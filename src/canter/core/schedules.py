"""Settings that change over a run, as functions of the progress that remains (1 down to 0)."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from canter.core.errors import SettingError
from canter.core.records import Progress
from canter.core.settings import Check, real

Schedule = float | Callable[[float], float]

_TABLE_POINTS = 1001


@dataclass(frozen=True)
class LinearSchedule:
    """From `start` to `end` over the first `end_fraction` of the run, then `end`."""

    start: float
    end: float
    end_fraction: float = 1.0

    def __post_init__(self) -> None:
        checks = {"start": real(), "end": real(), "end_fraction": real(0, above=True)}
        for name, check in checks.items():
            object.__setattr__(self, name, check(f"A schedule's {name}", getattr(self, name)))

    def __call__(self, progress_remaining: float) -> float:
        done = min((1 - progress_remaining) / self.end_fraction, 1.0)
        return (1 - done) * self.start + done * self.end


@dataclass(frozen=True)
class TableSchedule:
    """A user's function as its values at even steps from 0 to 1: the form that a file holds."""

    name: str
    values: tuple[float, ...]

    @classmethod
    def sample(cls, function: Callable[[float], float], name: str) -> "TableSchedule":
        values = [math.nan] * _TABLE_POINTS
        for index in range(_TABLE_POINTS):
            # A function that fails where the run never went must not cost the user their model.
            with contextlib.suppress(Exception):
                values[index] = float(function(index / (_TABLE_POINTS - 1)))
        return cls(name, tuple(values))

    def __call__(self, progress_remaining: float) -> float:
        grid = np.linspace(0, 1, len(self.values))
        return float(np.interp(progress_remaining, grid, self.values))


def foreseeable(setting: Any) -> bool:
    """Whether its values can be asked for early. A user's function may read more than progress."""
    return not callable(setting) or type(setting) in (LinearSchedule, TableSchedule)


def schedule(constant: Check) -> Check:
    """A number that passes `constant`, a function, or "lin_X" for a fall from X to zero."""

    def check(name: str, value: Any) -> Schedule:
        if isinstance(value, str) and value.startswith("lin_"):
            try:
                start = float(value.removeprefix("lin_"))
            except ValueError:
                raise SettingError(f"{name}={value!r} should look like 'lin_3e-4'.") from None
            return LinearSchedule(constant(name, start), 0.0)
        return value if callable(value) else constant(name, value)

    return check


def value_at(name: str, setting: Schedule, progress: Progress, most: float = math.inf) -> float:
    """The value of a setting now. No scheduled setting can be negative."""
    if not callable(setting):
        return setting
    value = setting(progress.remaining)
    if type(value) is float and 0 <= value <= most and value < math.inf:
        return value
    try:
        return real(0, most)("Its value", value)
    except SettingError as error:
        raise SettingError(
            f"The {name} schedule failed at step {progress.steps:,} (progress remaining "
            f"{progress.remaining:.4g}). {error} The weights are those of the last good update."
        ) from None
