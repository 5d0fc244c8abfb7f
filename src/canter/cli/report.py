"""`canter report`. It reads files only, and so needs no JAX."""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

from canter.cli.config_file import read_config
from canter.cli.run_config import run_values
from canter.core.errors import MissingFileError, SettingError
from canter.core.files import replacing
from canter.report.groups import Run, group_runs
from canter.report.history import read_history
from canter.report.page import render_page
from canter.report.pictures import read_pictures
from canter.run.folder import RunFolder, check_path


def run(arguments: argparse.Namespace) -> None:
    out = Path(check_path("--out", arguments.out))
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise SettingError(f"--out must be a file that ends in .html, not {out}.")
    folders: dict[Path, Path] = {}  # by real path, so that a run named twice counts once
    for name in arguments.run_dirs:
        for path in _find_runs(Path(check_path("RUN_DIR", name))):
            folders.setdefault(path.resolve(), path)
    groups = group_runs([_read_run(path) for path in folders.values()])
    page = render_page(groups)
    with replacing(out) as file:
        file.write(page.encode("utf-8", "replace"))  # a folder's name may be in no encoding
    print(f"Wrote {out}, of {len(folders)} run{'s' * (len(folders) > 1)}.")


def _find_runs(path: Path) -> list[Path]:
    if not path.is_dir():
        raise MissingFileError(f"There is no folder {path}. Give a run folder, or one of several.")
    found = list(_runs_under(path))
    if not (found or RunFolder(path).config.is_file()):
        raise MissingFileError(
            f"There is no run in {path}. A run folder holds config.json and progress.csv: "
            "`canter train` makes one, and so does run_dir=... in Python."
        )
    return found or [path]


def _runs_under(top: Path) -> Iterator[Path]:
    seen = set()
    for name, children, _ in os.walk(top, followlinks=True):
        path, folder = Path(name), RunFolder(name)
        if path.resolve() in seen:
            children.clear()
            continue
        seen.add(path.resolve())
        # Other programs write files named config.json too.
        if folder.config.is_file() and (folder.progress.is_file() or folder.checkpoints.is_dir()):
            yield path
        children[:] = sorted(child for child in children if not child.startswith("."))


def _read_run(path: Path) -> Run:
    folder = RunFolder(path)
    values = run_values(folder.config, read_config(folder.config))
    seed = values.pop("seed", None)
    name = str(path) if path.name and not path.is_absolute() else _short_name(folder.path)
    return Run(
        name,
        seed,
        values,
        read_history(folder.progress),
        folder.model.is_file(),
        read_pictures(folder.path),
    )


def _short_name(path: Path) -> str:
    """A page gets passed on, and need not show the whole of its author's disk."""
    return str(Path(path.parent.name, path.name))
