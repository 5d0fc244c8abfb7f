"""Each episode's return, length and time: in its last info, and in SB3's monitor.csv."""

import csv
import importlib
import json
import time
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from canter.core.errors import (
    EnvError,
    FormatError,
    MissingFileError,
    MissingPackageError,
    SettingError,
    UsageError,
)
from canter.core.files import set_aside, storing
from canter.envs.interface import spec_id
from canter.run.folder import check_path

__all__ = [
    "LoadMonitorResultsError",
    "Monitor",
    "ResultsWriter",
    "get_monitor_files",
    "load_results",
]

_EXTENSION = "monitor.csv"
_WRITING: weakref.WeakValueDictionary[Path, Any] = weakref.WeakValueDictionary()


class LoadMonitorResultsError(MissingFileError):
    """A folder holds no monitor file."""


def import_extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise MissingPackageError(
            f"This needs {module}. Install the extra `plot`, or: pip install pandas matplotlib"
        ) from None


class ResultsWriter:
    """Each row is on disk once it is written. An older file is kept under another name."""

    def __init__(
        self,
        filename: Any = "",
        header: Mapping[str, Any] | None = None,
        extra_keys: Sequence[str] = (),
        override_existing: bool = True,
    ) -> None:
        path = Path(check_path("filename", filename or "."))
        if not path.name.endswith(_EXTENSION):
            folder = path.is_dir() or str(filename).endswith("/")
            path = path / _EXTENSION if folder else Path(f"{path}.{_EXTENSION}")
        self._path = path = path.absolute()
        with storing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            earlier = path.read_bytes().splitlines() if path.exists() else []
            goes_on = len(earlier) >= 2 and not override_existing
            if not goes_on and (len(earlier) > 2 or path in _WRITING):
                set_aside(path)
            self.file_handler = path.open("a" if goes_on else "w", newline="", encoding="utf-8")
            self._rows = csv.DictWriter(self.file_handler, ("r", "l", "t", *extra_keys))
            if not goes_on:
                self.file_handler.write(f"#{json.dumps(header or {})}\n")
                self._rows.writeheader()
            self.file_handler.flush()
        # Times in a file count from its own start.
        first = _header(path, earlier[0].decode()).get("t_start") if goes_on else None
        self._later = (header or {}).get("t_start", first) - first if first else 0
        _WRITING[path], self._close = self, weakref.finalize(self, self.file_handler.close)

    def write_row(self, epinfo: Mapping[str, Any]) -> None:
        with storing(self._path):
            self._rows.writerow({**epinfo, "t": round(epinfo["t"] + self._later, 6)})
            self.file_handler.flush()

    def close(self) -> None:
        self._close()
        if _WRITING.get(self._path) is self:
            del _WRITING[self._path]


def episode_record(
    total: float, length: int, started: float, info: Mapping[str, Any], keys: Sequence[str]
) -> dict[str, Any]:
    if lacking := [key for key in keys if key not in info]:
        raise EnvError(f"info_keywords names {lacking[0]!r}, which an episode's last info lacks.")
    record = {"r": round(float(total), 6), "l": int(length), "t": round(time.time() - started, 6)}
    return record | {key: info[key] for key in keys}


class Monitor(gymnasium.Wrapper[Any, Any, Any, Any]):
    EXT = _EXTENSION

    def __init__(
        self,
        env: Any,
        filename: Any = None,
        allow_early_resets: bool = True,
        reset_keywords: Sequence[str] = (),
        info_keywords: Sequence[str] = (),
        override_existing: bool = True,
    ) -> None:
        if not isinstance(env, gymnasium.Env):
            raise EnvError("Monitor wraps one gymnasium.Env. Around a VecEnv, use VecMonitor.")
        super().__init__(env)
        self.t_start, self.allow_early_resets = time.time(), allow_early_resets
        self.reset_keywords, self.info_keywords = tuple(reset_keywords), tuple(info_keywords)
        self.results_writer = None
        if filename is not None:
            header = {"t_start": self.t_start, "env_id": str(spec_id(env))}
            keys = self.reset_keywords + self.info_keywords
            self.results_writer = ResultsWriter(filename, header, keys, override_existing)
        self.rewards: list[float] = []
        self.episode_returns: list[float] = []
        self.episode_lengths: list[int] = []
        self.episode_times: list[float] = []
        self.needs_reset, self.total_steps = True, 0
        self.current_reset_info: dict[str, Any] = {}

    def reset(self, **kwargs: Any) -> Any:  # type: ignore[override]
        if not (self.allow_early_resets or self.needs_reset):
            raise UsageError("The episode has not ended. Pass Monitor allow_early_resets=True.")
        if lacking := [key for key in self.reset_keywords if kwargs.get(key) is None]:
            raise SettingError(f"reset_keywords names {lacking[0]!r}, which reset was not given.")
        self.current_reset_info = {key: kwargs[key] for key in self.reset_keywords}
        self.rewards, self.needs_reset = [], False
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        if self.needs_reset:
            raise UsageError("The episode has ended, or none has begun. Call reset first.")
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.rewards.append(float(reward) if type(reward) is float else np.asarray(reward).item())
        self.total_steps += 1
        if terminated or truncated:
            total, length, self.needs_reset = sum(self.rewards), len(self.rewards), True
            record = episode_record(total, length, self.t_start, info, self.info_keywords)
            info = {**info, "episode": record | self.current_reset_info}
            self.episode_returns.append(total)
            self.episode_lengths.append(length)
            self.episode_times.append(record["t"])
            if self.results_writer:
                self.results_writer.write_row(info["episode"])
        return observation, reward, terminated, truncated, info

    def close(self) -> None:
        super().close()
        if self.results_writer:
            self.results_writer.close()

    def get_total_steps(self) -> int:
        return self.total_steps

    def get_episode_rewards(self) -> list[float]:
        return self.episode_returns

    def get_episode_lengths(self) -> list[int]:
        return self.episode_lengths

    def get_episode_times(self) -> list[float]:
        return self.episode_times


def get_monitor_files(path: Any) -> list[str]:
    return sorted(map(str, Path(path).glob(f"*{_EXTENSION}")))


def _header(path: Any, line: str) -> dict[str, Any]:
    try:
        return dict(json.loads(line.removeprefix("#")))
    except (ValueError, TypeError):
        raise FormatError(f"{path} does not begin with a Monitor's header line.") from None


def load_results(path: Any) -> Any:
    """A pandas DataFrame of the episodes in all of a folder's monitor files, by time."""
    pandas, frames, starts = import_extra("pandas"), [], []
    for name in get_monitor_files(path):
        with open(name, encoding="utf-8-sig") as file:
            starts.append(_header(name, file.readline()).get("t_start", 0))
            frames.append(pandas.read_csv(file))
    if not frames:
        raise LoadMonitorResultsError(f"There is no file *{_EXTENSION} in {path}.")
    shifted = [x.assign(t=x["t"] + (t - min(starts))) for x, t in zip(frames, starts) if len(x)]
    return pandas.concat(shifted or frames).sort_values("t", kind="stable").reset_index()
