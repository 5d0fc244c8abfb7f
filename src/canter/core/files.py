"""Writing a file so that a crash leaves the old one or the new one, and never half of either."""

import contextlib
import itertools
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from canter.core.errors import StorageError, warn

PARTIAL = f".{'[0-9a-f]' * 12}.part"  # what a killed write leaves behind


@contextlib.contextmanager
def storing(path: Path) -> Iterator[None]:
    """Name the path and the cause when the system refuses a write."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(
            f"Could not write {path}: {error.strerror or error}. Free some space, or choose a "
            "place that you can write to."
        ) from None


def check_room(path: Path, size: int) -> None:
    """Refuse a write that would fill the disk, before it begins."""
    with storing(path):
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        free = shutil.disk_usage(folder).free
    if size > free:
        raise StorageError(
            f"Could not write {path}: it needs {size / 1e6:,.1f} MB, and the disk has "
            f"{free / 1e6:,.1f} MB free. Free some space, or choose another place."
        )


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    temporary = path.with_name(f".{secrets.token_hex(6)}.part")
    with storing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    """Make the rename last through a power cut, before any older file is deleted."""
    with contextlib.suppress(OSError):  # Windows cannot open a folder
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def set_aside(path: Path) -> None:
    """Keep an earlier run's file, which is about to be overwritten, under another name."""
    with storing(path):
        if path.is_file() and path.stat().st_size:
            names = (Path(f"{path}.{number}") for number in itertools.count(1))
            path.rename(kept := next(name for name in names if not name.exists()))
            warn(f"{path} would be overwritten, so the old one is now {kept}.")
