"""The places that one call of `learn` logs to."""

import contextlib
import itertools
import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Any

from canter.api.log_formats import Format, TensorBoardOutputFormat
from canter.core.records import State
from canter.report.log_files import CsvWriter, JsonLinesWriter, TensorBoardWriter
from canter.report.logger import Row, TerminalWriter, Writer
from canter.report.trackers import Skipping, UserTracker, WandbWriter
from canter.run.folder import numbered

if TYPE_CHECKING:
    from canter.api.model import Model


class _Verbose(TerminalWriter):
    """Prints while `model.verbose` is set, which a callback may change."""

    def __init__(self, model: "Model") -> None:
        super().__init__()
        self._model = model

    def write(self, row: Row, step: int) -> None:
        if self._model._run.verbose or "stdout" in self._model._run.loggers:
            super().write(row, step)


class Logs(Writer):
    def __init__(self, model: "Model", name: str, *, fresh: bool, saved: State | None) -> None:
        """`saved` is this object's state in the checkpoint that the run resumes from."""
        self._model, self._name, self._fresh, self._saved = model, name, fresh, saved
        self._writers: list[Writer] = []
        self._files: dict[str, CsvWriter | JsonLinesWriter] = {}
        self._tensorboard: Path | None = None
        self._last_step = saved["last_step"] if saved else -1 if fresh else model.num_timesteps
        if saved:
            model._tracker_id = saved["tracker_id"]
        elif fresh or model._tracker_id is None:
            model._tracker_id = secrets.token_hex(6)

    def open(self, stack: contextlib.ExitStack, config: dict[str, Any]) -> None:
        model, folder, saved = self._model, self._model._folder, self._saved

        formats = model.logger.output_formats

        def offer(each: Format) -> None:
            formats.append(each)
            stack.callback(lambda: formats.remove(each) if each in formats else None)

        def add(writer: Any, name: str = "tracker") -> Any:
            self._writers.append(stack.enter_context(contextlib.closing(writer)))
            offer(
                TensorBoardOutputFormat(writer) if name == "tensorboard" else Format(writer, name)
            )
            return writer

        if not any(getattr(each, "name", None) == "stdout" for each in formats):
            add(_Verbose(model), "stdout")
        rows, loggers, ahead = saved["rows"] if saved else {}, model._run.loggers, -1
        if folder:
            self._files["csv"] = csv = add(CsvWriter(folder.progress, rows.get("csv")), "csv")
            if saved and not all(isinstance(logger, str) for logger in loggers):
                ahead = folder.note_tracked(str(model._tracker_id), csv.dropped_to)
            if "jsonl" in loggers:
                self._files["jsonl"] = add(
                    JsonLinesWriter(folder.json_lines, rows.get("jsonl")), "json"
                )
        if root := self._tensorboard_root():
            name = saved and saved["tensorboard"] and Path(saved["tensorboard"]).name
            self._tensorboard = Path(root, name) if name else self._new_tensorboard(root)
            forget_from = self._last_step + 1 if saved else model.num_timesteps + 1
            add(TensorBoardWriter(self._tensorboard, forget_from), "tensorboard")
        for logger in loggers:
            if isinstance(logger, dict):
                where = folder.path if folder else None
                tracker = WandbWriter(logger["wandb"], config, str(model._tracker_id), where)
                add(Skipping(tracker, ahead))
            elif not isinstance(logger, str):
                add(Skipping(UserTracker(logger), ahead))
        offer(Format(self, "steps"))
        if model.logger.dir is None and (self._tensorboard or folder):
            model.logger.dir = str(self._tensorboard or folder.path)  # type: ignore[union-attr]
            stack.callback(setattr, model.logger, "dir", None)

    def _tensorboard_root(self) -> str | Path | None:
        run, folder = self._model._run, self._model._folder
        if run.tensorboard_log or not folder or "tensorboard" not in run.loggers:
            return run.tensorboard_log
        return folder.tensorboard

    def _new_tensorboard(self, root: str | Path) -> Path:
        """SB3's `name_1`, `name_2`, ...: the next one, or for a run that goes on, its own."""
        model, stem = self._model, Path(root, self._name).absolute()
        if not self._fresh and stem in model._tensorboards:
            return model._tensorboards[stem]
        used = len(list(itertools.takewhile(Path.exists, numbered(stem, "_"))))
        path = Path(f"{stem}_{used + 1 if self._fresh else max(used, 1)}")
        model._tensorboards[stem] = path
        return path

    def write(self, row: Row, step: int) -> None:
        self._last_step = max(self._last_step, step)  # a background evaluation comes late

    def sync(self) -> None:
        for writer in self._writers:
            writer.sync()

    def model_saved(self, path: Path, kind: str, step: int) -> None:
        for writer in self._writers:
            writer.model_saved(path, kind, step)

    def get_state(self) -> State:
        return {
            "rows": {name: writer.rows for name, writer in self._files.items()},
            "last_step": self._last_step,
            "tensorboard": self._tensorboard and self._tensorboard.name,
            "tracker_id": self._model._tracker_id,
        }
