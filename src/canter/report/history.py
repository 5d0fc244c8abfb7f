"""A run's `progress.csv` as curves. The run may be going on, or may have been killed."""

import csv
import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from canter.core.errors import MissingFileError

STEPS = "time/total_timesteps"
ELAPSED = "time/time_elapsed"
PHASES = (
    "environment",
    "acting",
    "updating",
    "evaluating",
    "saving",
    "callbacks",
    "waiting",
    "loading",
)
MOST_POINTS = 300  # in a curve; a chart has no room for more
_LARGEST = 1e100  # beyond it, sums and an axis's length could overflow


class Curve(NamedTuple):
    steps: np.ndarray  # rising
    values: np.ndarray  # finite
    last: float  # as it was logged, however much the rest is averaged


@dataclass
class History:
    steps: int = 0
    curves: dict[str, Curve] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)  # "elapsed", and each phase
    restarts: int = 0  # times that the step count began again
    not_finite: list[str] = field(default_factory=list)  # keys that were NaN or infinite


def read_history(path: Path) -> History:
    try:
        with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            columns, not_finite = _read_columns(file)
    except FileNotFoundError:
        return History()
    except OSError as error:
        raise MissingFileError(f"Could not read {path}: {error.strerror or error}.") from None
    counts = columns.pop(STEPS, np.empty(0))
    if np.isnan(counts).all():
        return History()

    # A row that a callback wrote may have no count: it has that of the row before. One from a
    # background evaluation has an earlier step's, and no clock.
    nothing, own = np.full(len(counts), np.nan), counts
    late = ~np.isnan(columns.get("eval/mean_reward", nothing) + counts)
    late &= np.isnan(columns.get(ELAPSED, counts))
    latest = np.maximum.accumulate(np.where(np.isnan(counts) | late, 0, np.arange(len(counts))))
    counts = np.nan_to_num(counts[latest])
    change, clock = np.diff(counts), np.diff(columns.get(ELAPSED, counts))
    restarts = np.r_[False, (change < 0) | ((change == 0) & (clock < 0))]
    # Each `learn` that counts from zero again is laid after the one before.
    steps = np.where(late, own, counts) + np.cumsum(np.where(restarts, np.roll(counts, 1), 0))
    calls = np.cumsum(restarts)

    history = History(int(steps.max()), restarts=int(calls[-1]), not_finite=not_finite)
    clocks = {ELAPSED: "elapsed"} | {f"time/{phase}": phase for phase in PHASES}
    for key, column in columns.items():
        logged = ~np.isnan(column)
        if logged.any() and key in clocks:
            history.seconds[clocks[key]] = _total(column[logged], calls[logged])
        elif logged.any():
            history.curves[key] = _thinned(steps[logged], column[logged])
    return history


def _read_columns(file: TextIO) -> tuple[dict[str, np.ndarray], list[str]]:
    """Each column, with NaN where a cell holds no finite number; and the keys that overflowed."""
    rows = _whole_rows(file)
    keys = next(rows, [])
    cells, not_finite = array("d"), {}
    for row in rows:
        if len(row) != len(keys):  # torn, and then written on by a later run
            continue
        for key, cell in zip(keys, row):
            try:
                value = float(cell) if cell else None
            except ValueError:
                value = None
            if value is not None and not abs(value) < _LARGEST:
                not_finite[key], value = True, None
            cells.append(math.nan if value is None else value)
    table = np.frombuffer(cells).reshape(-1, len(keys) or 1)
    return dict(zip(keys, table.T)), list(not_finite)


def _whole_rows(file: TextIO) -> Iterator[list[str]]:
    # A last line with no end may stop in the middle of a number.
    reader = csv.reader(line for line in file if line.endswith(("\n", "\r")))
    while True:
        try:
            yield from reader
            return
        except csv.Error:  # a cell too long to be a number; the reader goes on at the next line
            continue


def _total(clock: np.ndarray, calls: np.ndarray) -> float:
    """The seconds on a clock that each `learn` starts from zero."""
    stops = np.r_[(np.diff(clock) < 0) | (np.diff(calls) > 0), True]
    return max(float(clock[stops].sum()), 0.0)


def _thinned(steps: np.ndarray, values: np.ndarray) -> Curve:
    """Means over equal spans of steps, where there are too many points to draw each."""
    spans = steps
    if len(steps) > MOST_POINTS:
        spans = np.searchsorted(np.linspace(steps[0], steps[-1], MOST_POINTS), steps)
    _, span, sizes = np.unique(spans, return_inverse=True, return_counts=True)
    middles, means = (np.bincount(span, column) / sizes for column in (steps, values))
    middles[0], middles[-1] = steps[0], steps[-1]  # so that seeds of one length end together
    return Curve(middles, means, float(values[-1]))
