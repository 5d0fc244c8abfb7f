"""Numbers gathered under their names, and written as one row to each place that wants them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

Row = Mapping[str, Any]


class Writer:
    def write(self, row: Row, step: int) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        """Make the rows so far last, since a checkpoint is about to count on them."""

    def model_saved(self, path: Path, kind: str, step: int) -> None:
        """`kind` is "checkpoint", "best" or "final"."""

    def close(self) -> None:
        pass


class Logger:
    def __init__(self) -> None:
        self.name_to_value: dict[str, Any] = {}
        self._writers: Sequence[Writer] = ()
        self._row_wanted = False  # a callback has recorded what must not wait for the interval

    def record(self, key: str, value: Any) -> None:
        """Set a value for the next row."""
        self.name_to_value[str(key)] = value.item() if getattr(value, "shape", 0) == () else value

    def dump(self, step: int = 0) -> None:
        """Write the row, and start a new one."""
        row, self.name_to_value, self._row_wanted = self.name_to_value, {}, False
        if row:
            for writer in self._writers:
                writer.write(row, int(step))


class TerminalWriter(Writer):
    def write(self, row: Row, step: int) -> None:
        cells = {key: _short(value) for key, value in sorted(row.items())}
        left, right = max(map(len, cells)), max(map(len, cells.values()))
        lines = [f"| {key:<{left}} | {value:>{right}} |" for key, value in cells.items()]
        rule = "-" * (left + right + 7)
        print(rule, *lines, rule, sep="\n", flush=True)


def _short(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
