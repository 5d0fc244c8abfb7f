"""The log as CSV, JSON lines and TensorBoard events. Each row is on disk once it is written.

A resumed run cuts each file back to where its checkpoint stood, and writes the later rows anew.
"""

import csv
import io
import itertools
import json
import math
import numbers
import os
import time
import types
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.files import replacing, storing
from canter.report.logger import Row, Writer
from canter.report.media import Media

STEP = "time/total_timesteps"


class _TextWriter(Writer):
    def __init__(self, path: Path) -> None:
        self._path, self.rows = path, 0
        with storing(path):
            self._file = self._open()

    def _open(self) -> Any:
        file = self._path.open("a+", newline="", encoding="utf-8", errors="replace")
        file.seek(0)
        return file

    def _rewrite(self, text: str) -> None:
        self._file.close()
        with replacing(self._path) as file:
            file.write(text.encode(errors="replace"))
        self._file = self._open()

    def _append(self, line: str) -> None:
        with storing(self._path):
            self._file.write(line)
            self._file.flush()
        self.rows += 1

    def sync(self) -> None:
        with storing(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with storing(self._path):
            self._file.close()


class CsvWriter(_TextWriter):
    """Appends to the file. A name not seen before becomes a column, empty in the earlier rows."""

    def __init__(self, path: Path, keep: int | None = None) -> None:
        super().__init__(path)
        text = self._file.read()
        self._columns, *rows = _parse(text) or [[]]
        whole = rows if text.endswith("\n") else rows[:-1]  # a kill may have torn the last
        self.rows = len(whole[:keep])
        dropped = (int(dict(zip(self._columns, row))[STEP]) for row in whole[self.rows :])
        self.dropped_to = max(dropped, default=-1)  # the last step of the rows taken back
        if self.rows < len(rows):
            self._rewrite(_format(self._columns, *rows[: self.rows]))

    def write(self, row: Row, step: int) -> None:
        row = {STEP: step, **row}
        if new := [key for key in row if key not in self._columns]:
            self._file.seek(0)
            earlier = [cells + [""] * len(new) for cells in _parse(self._file.read())[1:]]
            self._columns += new
            self._rewrite(_format(self._columns, *earlier))
        self._append(_format([row.get(key) for key in self._columns]))


def _parse(text: str) -> list[list[str]]:
    before = csv.field_size_limit(max(len(text), 1))
    try:
        return list(csv.reader(io.StringIO(text, newline="")))
    finally:
        csv.field_size_limit(before)


def _format(*rows: list[Any]) -> str:
    text = io.StringIO(newline="")
    csv.writer(text).writerows(rows)
    return text.getvalue()


class JsonLinesWriter(_TextWriter):
    """JSON has no NaN or infinity, so these are null."""

    def __init__(self, path: Path, keep: int | None = None) -> None:
        super().__init__(path)
        lines = self._file.readlines()
        kept = list(itertools.islice((line for line in lines if line.endswith("\n")), keep))
        self.rows = len(kept)
        if kept != lines:
            self._rewrite("".join(kept))

    def write(self, row: Row, step: int) -> None:
        values = {key: plain_value(value) for key, value in {STEP: step, **row}.items()}
        bad = [k for k, x in values.items() if isinstance(x, float) and not math.isfinite(x)]
        self._append(json.dumps(values | dict.fromkeys(bad)) + "\n")


def plain_value(value: Any) -> Any:
    return value if value is None or isinstance(value, int | float | str) else str(value)


class TensorBoardWriter(Writer):
    def __init__(self, folder: Path, forget_from: int | None = None) -> None:
        """TensorBoard hides what earlier files in the folder hold from step `forget_from` on."""
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import SessionLog

        # An absolute path, since tensorboardX takes some prefixes for cloud addresses. A suffix,
        # since it names its file by the second, and would overwrite one from the same second.
        self.folder = folder
        with storing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._events = EventsWriter(str(folder.absolute() / "events"), f".{time.time_ns()}")
        if forget_from is not None:
            # TensorBoard takes a folder's first start for no restart, and so every file has one.
            self._add(forget_from, session_log=SessionLog(status=SessionLog.START))

    def _add(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        with storing(self.folder):
            self._events.write_event(Event(wall_time=time.time(), step=step, **content))
            self._events.flush()

    def write(self, row: Row, step: int) -> None:
        from tensorboardX import summary

        merged = summary.Summary()
        for key, value in row.items():
            if isinstance(value, numbers.Real):
                merged.value.add(tag=key, simple_value=float(value))
            elif isinstance(value, Media):
                for part in value.summaries(key):
                    self._add(step, summary=part)
            elif isinstance(value, np.ndarray) and value.size and value.dtype.kind in "iuf":
                merged.MergeFrom(summary.histogram(key, value, "auto"))
            else:
                merged.MergeFrom(summary.text(key, str(value)))
        self._add(step, summary=merged)

    def summary_writer(self) -> Any:
        from tensorboardX import SummaryWriter

        def add_summary(summary: Any, step: int | None = None, walltime: Any = None) -> None:
            self._add(step or 0, summary=summary)

        sink = types.SimpleNamespace(add_summary=add_summary, get_logdir=lambda: str(self.folder))
        kind = type("SummaryWriter", (SummaryWriter,), {"_get_file_writer": lambda _: sink})
        return kind(str(self.folder.absolute()))

    def close(self) -> None:
        self._events.close()
