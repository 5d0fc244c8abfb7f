"""A folder of recorded episodes: a Minari data set, their infos as TSV, and their statistics."""

import csv
import importlib.util
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.errors import MissingPackageError
from canter.core.files import replacing, storing
from canter.core.records import Episode

FORMAT = "canter-rollout"
VERSION = 1


def check_minari() -> None:
    if not all(map(importlib.util.find_spec, ("minari", "h5py", "PIL"))):
        raise MissingPackageError('Trajectories need Minari: pip install "canter[minari]"')


class Recording:
    def __init__(
        self, folder: Path, name: str, observations: Any, actions: Any, about: dict[str, Any]
    ) -> None:
        import minari
        from minari.dataset.minari_storage import MinariStorage

        self._folder, self._about, self._events = folder, about, folder / "events.tsv"
        self._numbers: list[int] = []
        self._ended: list[Episode] = []
        self._steps = 0
        self._sums: dict[str, list[float]] = {}  # for each number in the infos: count, sum
        with storing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._storage = MinariStorage.new(
                folder / "data", observations, actions, jpeg_encoding=False
            )
            ids = {"dataset_id": f"{name}-rollout-v0", "minari_version": minari.__version__}
            self._storage.update_metadata(ids)
        self._write_events([("episode", "step", "key", "value")])

    @property
    def episodes(self) -> int:
        return len(self._numbers)

    def add(self, ended: Sequence[tuple[Any, Episode]]) -> None:
        """Each is a `Trajectory`, and its totals."""
        from minari.data_collector import EpisodeBuffer

        for each, episode in ended:
            steps = each.rewards, each.terminations, each.truncations
            buffer = EpisodeBuffer(None, each.seed, None, each.observations, each.actions, *steps)
            with storing(self._folder):
                self._storage.update_episodes([buffer])
            self._write_events(list(self._rows(self.episodes, each.infos)))
            self._numbers.append(each.number)
            self._ended.append(episode)
            self._steps += len(each)

    def _rows(self, episode: int, infos: list[dict[str, Any]]) -> Iterator[tuple]:
        for step, info in enumerate(infos):
            for key, value in _flattened(info):
                if isinstance(value, int | float) and math.isfinite(value):
                    sums = self._sums.setdefault(key, [0, 0.0])
                    sums[:] = sums[0] + 1, sums[1] + value
                yield episode, step, _as_text(key), _cell(value)

    def _write_events(self, rows: list[tuple]) -> None:
        how: Any = {"newline": "", "encoding": "utf-8", "errors": "replace"}
        with storing(self._events), self._events.open("a", **how) as file:
            csv.writer(file, "excel-tab").writerows(rows)

    def finish(self) -> dict[str, Any]:
        returns, lengths = [x.reward for x in self._ended], [x.length for x in self._ended]
        successes = [x.success for x in self._ended if x.success is not None]
        measures: dict[str, Any] = {"mean": np.mean, "std": np.std, "min": min, "max": max}
        statistics = {
            **self._about,
            "episodes": self.episodes,
            "steps": self._steps,
            **{f"{k}_return": float(f(returns)) if returns else None for k, f in measures.items()},
            "mean_length": float(np.mean(lengths)) if lengths else None,
            "success_rate": float(np.mean(successes)) if successes else None,
            "info": {k: {"count": n, "sum": x, "mean": x / n} for k, (n, x) in self._sums.items()},
            "numbers": self._numbers,
            "returns": returns,
            "lengths": lengths,
        }
        text = json.dumps({"format": FORMAT, "version": VERSION, **statistics}, indent=2)
        with replacing(self._folder / "statistics.json") as file:
            file.write(f"{text}\n".encode())
        return statistics


def _flattened(info: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in info.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", _plain(value)


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _cell(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return json.dumps(value, default=lambda x: str(x) if _plain(x) is x else _plain(x))
    return value if value is None or isinstance(value, int | float) else _as_text(str(value))


def _as_text(text: str) -> str:
    """A spreadsheet would run a cell that begins like a formula. An apostrophe stops that."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r", "'")) else text
