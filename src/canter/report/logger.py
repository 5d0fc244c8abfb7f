"""Numbers gathered under their names, and written as one row to each place that wants them."""

import csv
import io
import numbers
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from canter.core.files import replacing, storing

Row = Mapping[str, Any]


class Writer(Protocol):
    def write(self, row: Row, step: int) -> None: ...

    def close(self) -> None: ...


class Logger:
    def __init__(self) -> None:
        self.name_to_value: dict[str, Any] = {}
        self.writers: Sequence[Writer] = ()

    def record(self, key: str, value: Any) -> None:
        """Set a value for the next row."""
        self.name_to_value[str(key)] = value.item() if getattr(value, "shape", 0) == () else value

    def dump(self, step: int = 0) -> None:
        """Write the row, and start a new one."""
        row, self.name_to_value = self.name_to_value, {}
        if row:
            for writer in self.writers:
                writer.write(row, step)


class TerminalWriter:
    def write(self, row: Row, step: int) -> None:
        cells = {key: _short(value) for key, value in sorted(row.items())}
        left, right = max(map(len, cells)), max(map(len, cells.values()))
        lines = [f"| {key:<{left}} | {value:>{right}} |" for key, value in cells.items()]
        rule = "-" * (left + right + 7)
        print(rule, *lines, rule, sep="\n", flush=True)

    def close(self) -> None:
        pass


def _short(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


class CsvWriter:
    """Appends to the file. A name not seen before becomes a column, empty in the earlier rows."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with storing(path):
            self._file = self._open()
        self._file.seek(0)
        self._columns = next(csv.reader(self._file), [])

    def _open(self) -> Any:
        return self._path.open("a+", newline="", encoding="utf-8")

    def write(self, row: Row, step: int) -> None:
        with storing(self._path):
            if new := [key for key in row if key not in self._columns]:
                self._widen(new)
            csv.writer(self._file).writerow([row.get(key) for key in self._columns])
            self._file.flush()

    def _widen(self, new: list[str]) -> None:
        self._file.seek(0)
        earlier = list(csv.reader(self._file))[1:]
        self._columns += new
        text = io.StringIO(newline="")
        csv.writer(text).writerows([self._columns, *(row + [""] * len(new) for row in earlier)])
        self._file.close()
        with replacing(self._path) as file:
            file.write(text.getvalue().encode())
        self._file = self._open()

    def close(self) -> None:
        self._file.close()


class TensorBoardWriter:
    def __init__(self, folder: Path) -> None:
        from tensorboardX import SummaryWriter

        # An absolute path, since tensorboardX takes some prefixes for cloud addresses. A suffix,
        # since it names its file by the second, and would overwrite one from the same second.
        suffix = f".{time.time_ns()}"
        with storing(folder):
            self._writer = SummaryWriter(str(folder.absolute()), filename_suffix=suffix)

    def write(self, row: Row, step: int) -> None:
        for key, value in row.items():
            if isinstance(value, numbers.Real):
                self._writer.add_scalar(key, value, step)
            else:
                self._writer.add_text(key, str(value), step)

    def close(self) -> None:
        self._writer.close()
