"""What a run writes into its folder, and when."""

import contextlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from canter.api import run_record
from canter.api.saving import model_state, replay_state
from canter.core.errors import CanterError, StorageError, warn
from canter.core.records import State
from canter.report.pictures import write_pictures
from canter.run import archive
from canter.run.folder import RunFolder

if TYPE_CHECKING:
    from canter.api.model import Model
    from canter.api.session import Session


class Checkpoints:
    def __init__(self, model: "Model", folder: RunFolder, session: "Session") -> None:
        self._model, self._folder, self._session = model, folder, session
        self._best = -math.inf

    @contextlib.contextmanager
    def holding(self, *, resuming: bool) -> Iterator[None]:
        """Be the folder's only writer."""
        with self._folder.locked():
            if not resuming:
                restarts = self._session.options.reset_num_timesteps
                self._folder.claim(new_count=restarts)
            yield

    def begin(self, config: dict[str, Any], *, resuming: bool) -> None:
        """From here on there is always something to resume from."""
        self._best = self._score_of_best()
        if not resuming:
            self._write()
        self._folder.write_config(config)

    def _score_of_best(self) -> float:
        """The file may be ahead of the checkpoint, or from an earlier `learn`."""
        with contextlib.suppress(CanterError, LookupError, TypeError, ValueError):
            best = archive.read(self._folder.best)["best"]
            if best["evaluated"] == bool(self._session.options.eval_freq):
                return float(best["score"])
        return -math.inf

    def _best_is_a_guess(self) -> bool:
        """A training return never displaces a model that an evaluation chose."""
        try:
            return archive.read(self._folder.best).get("best", {}).get("evaluated") is False
        except CanterError:
            return True

    def offer_best(
        self, score: float | None, snapshot: State | None = None, evaluated: bool = True
    ) -> None:
        if score is not None and score > self._best and (evaluated or self._best_is_a_guess()):
            about = {"best": {"score": score, "evaluated": evaluated}}
            with _going_on(), self._session.phases.timing("saving"):
                state = snapshot or model_state(self._model)
                archive.write(self._folder.best, state | about)
                self._best = score
                self._model._announce(
                    self._folder.best, "best", state["trainer"]["progress"]["steps"]
                )

    def _offer_by_training(self) -> None:
        if self._session.options.eval_freq is None:
            self.offer_best(self._model._episodes.mean_return(), evaluated=False)

    def periodic(self) -> None:
        self._offer_by_training()
        with _going_on():
            self._model._announce(self._write(), "checkpoint")

    def stopped(self, *, announce: bool) -> None:
        path = self._write()
        if announce:
            steps = self._model.num_timesteps
            print(f"Stopped at step {steps:,}, and saved in {path}.", file=sys.stderr)
            print(f"To go on: {self._resume_command()}", file=sys.stderr, flush=True)

    def end(self, finished: bool) -> None:
        """The model comes first: of all these files it matters most, should the disk fill."""
        with self._session.phases.timing("saving"):
            archive.write(self._folder.model, model_state(self._model))
            self._model._announce(self._folder.model, "final")
            if pictures := self._model._pictures():
                with _going_on():
                    write_pictures(self._folder.path, pictures)
        self._offer_by_training()
        if finished:
            with _going_on():
                self._write(finished=True)

    def after_failure(self, error: BaseException, *, save: bool) -> None:
        """Keep the last good weights. The run's own error stays the one that is raised."""
        if save:
            try:
                archive.write(self._folder.rescued, model_state(self._model))
                error.add_note(f"The last good weights are saved in {self._folder.rescued}.")
            except Exception as failure:
                error.add_note(f"The weights could not be saved either: {failure}")
        if found := self._folder.list_checkpoints():
            again = self._resume_command()
            error.add_note(f"The last checkpoint is {found[0]}. To go on from it: {again}")

    def _resume_command(self) -> str:
        return run_record.resume_command(self._model, self._session.options)

    def _write(self, finished: bool = False) -> Path:
        """The replay, then the model; only then is anything older deleted."""
        model, folder, session = self._model, self._folder, self._session
        path = folder.checkpoint(model.num_timesteps)
        with session.phases.timing("saving"):
            session.logs.sync()
            replay = path.with_suffix(".replay") if model._has_replay else None
            if replay:
                try:
                    archive.write(replay, replay_state(model), "replay")
                except StorageError as error:
                    warn(f"{error} This checkpoint has no replay, and cannot resume exactly.")
                    replay = None
            run = run_record.describe(model, session.options)
            run |= {"finished": finished, "session": session.get_state()}
            archive.write(path, model_state(model) | {"run": run})
            folder.tidy(path, model._run.keep_checkpoints, replay)
        return path


@contextlib.contextmanager
def _going_on() -> Iterator[None]:
    """What has been learnt is still in memory, and there may be room at the next save."""
    try:
        yield
    except StorageError as error:
        warn(f"{error} The run goes on, and the earlier files stand.")
