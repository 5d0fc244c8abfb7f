"""Evaluation in the course of a run, which leaves the training as it would have been."""

import contextlib
import math
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from canter.api.episodes import Play, check_rewards, open_for, play
from canter.api.learn_options import LearnOptions
from canter.api.saving import model_state
from canter.core import seeds
from canter.core.errors import SettingError
from canter.core.files import replacing, set_aside
from canter.core.records import Episode, State
from canter.envs.make import is_instance
from canter.envs.statistics import frozen_at
from canter.report.episodes import returns_by_name
from canter.run import archive

if TYPE_CHECKING:
    from canter.api.model import Model

_COLUMNS = ("timesteps", "results", "ep_lengths", "successes")  # of SB3's evaluations.npz


class Evaluator:
    def __init__(
        self, model: "Model", env: Any, how: Play, log_folder: Any, best_folder: Any
    ) -> None:
        self._model, self.how = model, how
        for path in filter(None, (log_folder, best_folder)):
            if Path(path).is_file():
                raise SettingError(f"{path} is a file. Choose a folder for the evaluations.")
        with _generators_kept():
            self._envs = self._open(env)
        if how.warn:
            check_rewards(self._envs)
        self._log = log_folder and Path(log_folder, "evaluations.npz").absolute()
        self._best_path = best_folder and Path(best_folder, "best_model.zip").absolute()
        self.best = self.last = -math.inf
        self.improved = False
        self.history: dict[str, list[Any]] = {name: [] for name in _COLUMNS}
        self.on_score: Callable[[float, State | None], None] | None = None

    def _open(self, env: Any) -> Any:
        return open_for(self._model, env, beside_training=True)

    @classmethod
    def for_learn(cls, model: "Model", options: LearnOptions, **more: Any) -> Self | None:
        if options.eval_freq is None:
            return None
        if (env := options.eval_env) is None and is_instance(env := model._source):
            raise SettingError(
                "eval_freq needs an eval_env here, since the training environment is an instance "
                "and cannot be copied. Pass a second instance, an id or a function."
            )
        path, folder = options.eval_log_path, model._folder
        own = folder and path and Path(path).absolute() == folder.path  # it keeps its best itself
        how = Play(options.n_eval_episodes)
        evaluator = cls(
            model, env, how, path or (folder and folder.path), None if own else path, **more
        )
        earlier, model._evaluator = model._evaluator, evaluator
        if earlier and earlier._log == evaluator._log:  # a later `learn` adds to the same record
            waiting: State = {"waiting": []} if options.reset_num_timesteps else {}
            evaluator.set_state(earlier.get_state() | waiting)
        elif folder and evaluator._log and folder.path in evaluator._log.parents:
            evaluator._read_log()  # the run has been resumed since
        return evaluator

    def _read_log(self) -> None:
        with contextlib.suppress(OSError, ValueError, KeyError), np.load(self._log) as saved:
            self.best = float(np.nanmean(saved["results"], 1).max())
            self.history |= {name: saved[name].tolist() for name in _COLUMNS if name in saved}

    def _seed(self, step: int) -> int:
        return seeds.derive(self._model.seed, seeds.Stream.EVALUATION, step, 1)

    def evaluate(self) -> None:
        """Play the episodes, and record their scores for the log's next row."""
        model, step = self._model, self._model.num_timesteps
        with model._timing("evaluating"), self._apart(seed := self._seed(step)):
            played = play(model, self._envs, self.how._replace(seed=seed))
        model.logger._record_all(self._note(played, step))
        model.logger._row_wanted = True
        self._save(step, None)

    def catch_up(self, stopped: Callable[[], Any], *, wholly: bool = False) -> None:
        """Log what has been scored since. It waits for no more once `stopped()` is true."""

    def _note(self, played: list[Episode], step: int) -> dict[str, float]:
        returns, lengths = [x.reward for x in played], [x.length for x in played]
        self.last = float(np.mean(returns))
        self.improved = self.last > self.best
        for name, value in zip(_COLUMNS, (step, returns, lengths)):
            self.history[name].append(value)
        row = {
            "eval/mean_reward": self.last,
            "eval/std_reward": float(np.std(returns)),
            "eval/mean_ep_length": float(np.mean(lengths)),
        }
        for name, own in returns_by_name(played).items():
            row[f"eval/{name}/mean_reward"] = float(np.mean(own))
        if successes := [x.success for x in played if x.success is not None]:
            row["eval/success_rate"] = float(np.mean(successes))
            self.history["successes"].append(successes)
        return row

    def _save(self, step: int, snapshot: State | None) -> None:
        """`snapshot` is the model that was scored, unless that is the present one."""
        model = self._model
        with model._timing("saving"):
            ours = model._folder and model._folder.path  # a run folder is its run's alone
            for path in (self._log, self._best_path) if len(self.history["results"]) == 1 else ():
                if path and ours not in path.parents:
                    set_aside(path)
            if self._log:
                with replacing(self._log) as file:
                    arrays: Any = {name: _padded(x) for name, x in self.history.items() if x}
                    np.savez(file, **arrays)
            if self.improved:
                self.best = self.last
                if self._best_path:
                    archive.write(self._best_path, snapshot or model_state(model))
                    model._announce(self._best_path, "best", step)
        if self.on_score:
            self.on_score(self.last, snapshot)

    @contextlib.contextmanager
    def _apart(self, seed: int) -> Iterator[None]:
        """Freeze the statistics, and put back every generator that training might draw from."""
        model = self._model
        statistics = model._envs.statistics() if model._envs else []
        before, generator = (
            model._predictor.get_state(),
            seeds.generator(seed, seeds.Stream.PREDICTION),
        )
        model._predictor.set_state({"generator": generator.bit_generator.state})
        try:
            with _generators_kept(), frozen_at(self._envs.env, statistics):
                yield
        finally:
            model._predictor.set_state(before)

    def close(self) -> None:
        with _generators_kept():
            self._envs.close()

    def get_state(self) -> State:
        return {"best": self.best, "last": self.last, "history": self.history}

    def set_state(self, state: State) -> None:
        self.best, self.last, self.history = state["best"], state["last"], state["history"]


@contextlib.contextmanager
def _generators_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _padded(rows: list[Any]) -> np.ndarray:
    """Rows of unequal length would need a pickle, so the short ones end in NaN."""
    width = max(map(np.size, rows))
    if all(np.size(row) == width for row in rows):
        return np.array(rows)
    return np.array([[*row, *[np.nan] * (width - len(row))] for row in rows])
