"""The run folder, and the paths of model files."""

import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from canter.core.errors import (
    FolderTakenError,
    MissingFileError,
    SettingTypeError,
    StorageError,
    brief,
    nearest,
)
from canter.core.files import storing

FORMAT = "canter-run"
VERSION = 1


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
        self.model = self.path / "model.zip"
        self.checkpoints = self.path / "checkpoints"
        self._claimed = False

    def check_free(self) -> None:
        if self.path.is_file():
            raise FolderTakenError(f"{self.path} is a file. Choose a folder for the run.")
        for part in (self.config, self.progress, self.model, self.checkpoints):
            if part.exists():
                raise FolderTakenError(
                    f"{self.path} already holds a run ({part.name}). Choose another folder, or "
                    "move that one away."
                )

    def claim(self, config: dict[str, Any]) -> None:
        """Make the folder this run's, the first time. Of two runs that race, one is refused."""
        if self._claimed:
            return
        self.check_free()
        text = json.dumps({"format": FORMAT, "version": VERSION, **config}, indent=2)
        try:
            with storing(self.config):
                self.path.mkdir(parents=True, exist_ok=True)
                with self.config.open("x", encoding="utf-8") as file:
                    file.write(f"{text}\n")
                self.checkpoints.mkdir()
        except StorageError:
            self.check_free()
            raise
        self._claimed = True

    def new_checkpoint(self, steps: int) -> Path:
        """A free name. Step counts repeat when a later `learn` starts again from zero."""
        stem = self.checkpoints / str(steps)
        names = (Path(f"{name}.zip") for name in itertools.chain([stem], numbered(stem, "-")))
        return next(name for name in names if not name.exists())

    def newest_model(self) -> Path | None:
        saved = [path for path in (self.model, *self.checkpoints.glob("*.zip")) if path.is_file()]
        return max(saved, key=lambda path: path.stat().st_mtime_ns, default=None)


def model_path(path: Any) -> Path:
    """Where `save(path)` writes. A dot in the name is not taken for a suffix."""
    text = check_path("path", path).rstrip("/" + os.sep)
    return Path(text if text.lower().endswith(".zip") else f"{text}.zip")


def find_model(path: Any) -> Path:
    """The file that `path` means: as `save` would name it, as given, or a run folder's newest."""
    given, named = Path(check_path("path", path)), model_path(path)
    folder = RunFolder(given)
    if folder.config.is_file() and not named.is_file():
        if found := folder.newest_model():
            return found
        raise MissingFileError(f"The run in {given} has not saved a model yet.")
    for candidate in (named, given, folder.model):
        if candidate.is_file():
            return candidate
    others = [file.name for file in named.parent.glob("*.zip")]
    match = nearest(named.name, others)
    hint = f"Did you mean {named.with_name(match)}?" if match else "Give a model or a run folder."
    raise MissingFileError(f"There is no model at {given}. {hint}")
