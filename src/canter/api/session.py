"""One call of `learn`: logs, callbacks and checkpoints, listening to the loop's events."""

import contextlib
import itertools
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from canter.api.callbacks import BaseCallback, goes_on
from canter.api.step_locals import StepLocals
from canter.core.records import Episode
from canter.envs.slots import Envs
from canter.report.logger import CsvWriter, TensorBoardWriter, TerminalWriter, Writer
from canter.run.folder import numbered
from canter.run.trainer import Event

if TYPE_CHECKING:
    from canter.api.model import Model


class _Verbose(TerminalWriter):
    """Prints while `model.verbose` is set, which a callback may change."""

    def __init__(self, model: "Model") -> None:
        self._model = model

    def write(self, row: Any, step: int) -> None:
        if self._model.verbose:
            super().write(row, step)


class Session:
    def __init__(
        self, model: "Model", envs: Envs, callback: BaseCallback | None, log_interval: int | None
    ) -> None:
        self._model, self._envs, self._callback = model, envs, callback
        self._trainer, self._folder = model._trainer, model._folder
        self._progress, self._log_interval = self._trainer.progress, log_interval
        self._started = time.perf_counter()
        self._first_step = self._logged_step = self._checked_step = self._progress.steps
        self._logged_updates, self._next_log = self._progress.updates, log_interval or 0
        self._iterations = self._episodes = 0  # in this call
        self._locals = StepLocals(envs, self=model, total_timesteps=self._progress.budget)

    def run(self, tensorboard: Path | None, show_progress: bool) -> None:
        model, folder = self._model, self._folder
        self._envs.finished.clear()  # any that a failed run left
        with contextlib.ExitStack() as stack:
            writers: list[Writer] = [_Verbose(model)]
            stack.callback(setattr, model.logger, "writers", ())
            if folder:
                writers.append(stack.enter_context(contextlib.closing(CsvWriter(folder.progress))))
            if tensorboard:
                writers.append(
                    stack.enter_context(contextlib.closing(TensorBoardWriter(tensorboard)))
                )
            model.logger.writers = writers
            if show_progress:
                from canter.report.progress_bar import progress_bar

                stack.enter_context(progress_bar(self._progress, model._episodes))
            try:
                self._listen()
            except (Exception, KeyboardInterrupt) as error:
                if folder:
                    self._rescue(error)
                raise
        if folder:
            model.save(folder.model)

    def _listen(self) -> None:
        callback, trainer = self._callback, self._trainer
        if callback:
            callback.init_callback(self._model)
            callback.on_training_start(self._locals, {})
        for event in trainer.run(watch_steps=callback is not None):
            if event is Event.UPDATED or callback is None:
                self._updated()
            elif event is Event.STEPPED:
                assert trainer.collector is not None
                self._locals.step = trainer.collector.chunk, trainer.collector.filled - 1
                self._locals.finished = self._count_episodes()
                if not goes_on(callback.on_step()):
                    break
            elif event is Event.COLLECTING:
                callback.on_rollout_start()
            else:
                callback.on_rollout_end()
        self._count_episodes()
        if self._log_interval and self._progress.steps > self._logged_step:
            self._log()
        if callback:
            callback.on_training_end()

    def _count_episodes(self) -> list[Episode]:
        finished, self._envs.finished = self._envs.finished, []
        self._model._episodes.extend(finished)
        self._episodes += len(finished)
        return finished

    def _updated(self) -> None:
        progress, every, interval = (
            self._progress,
            self._model._run.checkpoint_freq,
            self._log_interval,
        )
        if self._envs.finished:
            self._count_episodes()
        self._iterations += 1
        count = self._episodes if self._model._has_replay else self._iterations
        if interval and count >= self._next_log:
            self._next_log = count - count % interval + interval
            self._log()
        if every and progress.steps // every > self._checked_step // every:
            self._checkpoint()
        self._checked_step = progress.steps

    def _log(self) -> None:
        progress, model = self._progress, self._model
        elapsed = time.perf_counter() - self._started
        row = {
            "time/total_timesteps": progress.steps,
            "time/iterations": progress.iterations,
            "time/time_elapsed": round(elapsed, 3),
            "time/fps": round((progress.steps - self._first_step) / elapsed),
            **model._episodes.summary(),
            **model._gauges(),
        }
        if progress.updates > self._logged_updates:
            row |= {f"train/{name}": value for name, value in self._trainer.metrics().items()}
            row["train/n_updates"] = progress.updates
        model.logger.name_to_value |= row
        model.logger.dump(progress.steps)
        self._logged_step, self._logged_updates = progress.steps, progress.updates

    def _checkpoint(self) -> Path:
        assert self._folder is not None
        path = self._folder.new_checkpoint(self._progress.steps)
        self._model.save(path)
        return path

    def _rescue(self, error: BaseException) -> None:
        """Keep the last good weights. The run's own error stays the one that is raised."""
        try:
            error.add_note(f"The last good weights are saved in {self._checkpoint()}.")
        except Exception as failure:
            error.add_note(f"The weights could not be saved either: {failure}")


def tensorboard_folder(root: str, name: str, *, fresh: bool) -> Path:
    """SB3's `name_1`, `name_2`, ...: the next one, or for a run that goes on, the last."""
    used = len(list(itertools.takewhile(Path.exists, numbered(Path(root, name), "_"))))
    return Path(root, f"{name}_{used + 1 if fresh else max(used, 1)}")
