"""The run folder, and the paths of model files."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from canter.core.errors import (
    FolderTakenError,
    MissingFileError,
    SettingTypeError,
    brief,
    nearest,
)
from canter.core.files import PARTIAL, replacing, storing
from canter.core.shell import command_line

FORMAT = "canter-run"
VERSION = 1

_NAME = re.compile(r"[0-9]+(-[0-9]+)?")


def check_path(name: str, value: Any) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise SettingTypeError(f"{name} must be a path, not {brief(value)}.")
    return os.path.expanduser(text)


def numbered(stem: Path, separator: str) -> Iterator[Path]:
    """stem_1, stem_2, ..."""
    return (Path(f"{stem}{separator}{number}") for number in itertools.count(1))


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).absolute()  # the user may change directory later
        self.config = self.path / "config.json"
        self.progress = self.path / "progress.csv"
        self.json_lines = self.path / "progress.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.model = self.path / "model.zip"
        self.best = self.path / "best_model.zip"
        self.rescued = self.path / "rescued_model.zip"
        self.checkpoints = self.path / "checkpoints"
        self._lock = FileLock(self.path / ".lock", timeout=0)
        self._count = 0  # how often the steps have been counted from zero
        self._newest: Path | None = None  # the checkpoint that this run wrote last

    def check_free(self) -> None:
        if self.path.is_file():
            raise FolderTakenError(f"{self.path} is a file. Choose a folder for the run.")
        logs = [path for path in (self.progress, self.json_lines) if _has_content(path)]
        others = self.config, self.model, self.best, *logs, *self.list_checkpoints()
        if taken := next((path for path in others if path.exists()), None):
            again = command_line("canter", "resume", str(self.path))
            raise FolderTakenError(
                f"{self.path} already holds a run ({taken.name}). Choose another folder, or to "
                f"finish that run: {again}"
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its holder dies, however that happens."""
        with storing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(Timeout):
                self._lock.acquire()
        if not self._lock.is_locked:
            raise FolderTakenError(
                f"Another run is writing to {self.path}. Stop it first, or choose another folder."
            )
        try:
            for torn in (*self.path.glob(PARTIAL), *self.checkpoints.glob(PARTIAL)):
                torn.unlink(missing_ok=True)
            yield
        finally:
            self._lock.release()

    def claim(self, *, new_count: bool) -> None:
        """Under the lock: the folder must be free, or as this run left it."""
        if self._newest is None:
            self.check_free()
        elif self.list_checkpoints()[:1] not in ([], [self._newest]):
            raise FolderTakenError(
                f"The run in {self.path} has been resumed since this model wrote to it. Go on with "
                "the model that canter.resume returned, or save this one elsewhere."
            )
        self._count += new_count or not self._count

    def adopt(self, checkpoint: Path) -> None:
        """Go on from this checkpoint. Newer ones could not be read, and are put aside."""
        for newer in itertools.takewhile(checkpoint.__ne__, self.list_checkpoints()):
            with storing(newer):
                newer.replace(newer.with_suffix(".damaged"))
        self._newest, self._count = checkpoint, _order(checkpoint)[0]

    def write_config(self, config: dict[str, Any]) -> None:
        if not self.config.exists():
            text = json.dumps({"format": FORMAT, "version": VERSION, **config}, indent=2)
            with replacing(self.config) as file:
                file.write(f"{text}\n".encode())

    def note_tracked(self, run: str, step: int) -> int:
        """The furthest step that trackers have had. The logs forget it when they are cut back."""
        file = self.path / ".tracked"
        with contextlib.suppress(OSError, ValueError, KeyError):
            step = max(step, json.loads(file.read_text())[run])
        with replacing(file) as stream:
            stream.write(json.dumps({run: step}).encode())
        return step

    def checkpoint(self, steps: int) -> Path:
        """Step counts repeat when a later `learn` starts again from zero: those get a number."""
        return self.checkpoints / f"{steps}{f'-{self._count}' * (self._count > 1)}.zip"

    def list_checkpoints(self, suffix: str = ".zip") -> list[Path]:
        """Newest first. By name, since copying a folder may lose its times."""
        found = (path for path in self.checkpoints.glob(f"*{suffix}") if _NAME.fullmatch(path.stem))
        return sorted(found, key=_order, reverse=True)

    def tidy(self, newest: Path, keep: int, replay: Path | None) -> None:
        """With no new replay, the last one stays: it is better than none."""
        self._newest = newest
        replays = [path for path in self.list_checkpoints(".replay") if replay and path != replay]
        for path in (*self.list_checkpoints()[keep:], *replays):
            with storing(path):
                path.unlink(missing_ok=True)


def _order(checkpoint: Path) -> tuple[int, int]:
    steps, _, count = checkpoint.stem.partition("-")
    return int(count or 1), int(steps)


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def model_path(path: Any) -> Path:
    """Where `save(path)` writes. A dot in the name is not taken for a suffix."""
    text = check_path("path", path).rstrip("/" + os.sep)
    return Path(text if text.lower().endswith(".zip") else f"{text}.zip")


def find_model(path: Any) -> Path | RunFolder:
    """What `path` means: the file as `save` would name it, or as given, or a run folder."""
    given, named = Path(check_path("path", path)), model_path(path)
    folder = RunFolder(given)
    if (folder.config.is_file() or folder.list_checkpoints()) and not named.is_file():
        return folder
    for candidate in (named, given, folder.model):
        if candidate.is_file():
            return candidate
    others = [file.name for file in named.parent.glob("*.zip")]
    match = nearest(named.name, others)
    hint = f"Did you mean {named.with_name(match)}?" if match else "Give a model or a run folder."
    raise MissingFileError(f"There is no model at {given}. {hint}")
