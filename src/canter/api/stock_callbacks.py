"""SB3's ready-made callbacks. As there, their frequencies count calls: steps of the whole batch."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium

from canter.api.callbacks import BaseCallback, EventCallback, as_callback, goes_on
from canter.api.episodes import Play
from canter.api.evaluator import Evaluator
from canter.api.sb3 import statistics
from canter.api.sb3.dummy import DummyVecEnv
from canter.core.errors import SettingError, warn
from canter.core.records import State
from canter.core.settings import flag, optional, real, text, whole
from canter.run import archive
from canter.run.folder import check_path


class EvalCallback(EventCallback):
    """Evaluates every `eval_freq` calls, or never if that is 0 or less."""

    def __init__(
        self,
        eval_env: Any,
        callback_on_new_best: Any = None,
        callback_after_eval: Any = None,
        n_eval_episodes: int = 5,
        eval_freq: int = 10_000,
        log_path: Any = None,
        best_model_save_path: Any = None,
        deterministic: bool = True,
        render: bool = False,
        verbose: int = 1,
        warn: bool = True,
    ) -> None:
        super().__init__(callback_after_eval, verbose)
        on_best = callback_on_new_best
        self.callback_on_new_best = None if on_best is None else as_callback(on_best)
        self.eval_env, self.eval_freq = eval_env, whole(-1)("eval_freq", eval_freq)
        self.n_eval_episodes = whole(1)("n_eval_episodes", n_eval_episodes)
        self.log_path = optional(check_path)("log_path", log_path)
        self.best_model_save_path = optional(check_path)(
            "best_model_save_path", best_model_save_path
        )
        self.deterministic = flag("deterministic", deterministic)
        self.render, self.warn = flag("render", render), flag("warn", warn)
        self.best_mean_reward = self.last_mean_reward = -math.inf
        self.evaluations_timesteps: list[int] = []
        self.evaluations_results: list[list[float]] = []
        self.evaluations_length: list[list[int]] = []
        self.evaluations_successes: list[list[float]] = []

    def _children(self) -> Sequence[Any]:
        return [child for child in (self.callback_on_new_best, self.callback) if child]

    def init_callback(self, model: Any) -> None:
        if (
            isinstance(env := self.eval_env, gymnasium.Env)
            and type(self) is not EvalCallback
            and not model._joint
            and env.observation_space == model.observation_space
        ):
            self.eval_env = DummyVecEnv([lambda: env])  # which subclasses written for SB3 expect
        self._opened: Any = None
        super().init_callback(model)
        self._open()
        progress, slots = model._trainer.progress, model.n_envs
        each = (
            max(self.parent.n_steps, slots) if isinstance(self.parent, EveryNTimesteps) else slots
        )
        due = self.eval_freq > 0 and self.eval_freq - self.n_calls % self.eval_freq
        if -(-(progress.budget - progress.steps) // each) < due and not model._session._saved:
            warn(
                f"EvalCallback counts calls, of {each} steps each, so eval_freq="
                f"{self.eval_freq:,} is past the budget and the run may never be evaluated."
            )

    def _open(self) -> Evaluator:
        """As the attributes now are, since another callback may have assigned one."""
        how = Play(self.n_eval_episodes, self.deterministic, self.render, self.warn)
        paths = self.log_path, self.best_model_save_path
        if not self._opened or self._opened[0] is not self.eval_env or self._opened[1] != paths:
            self._evaluator = Evaluator(self.model, self.eval_env, how, *paths)
            self.model._session.cleanup.callback(self._evaluator.close)
            self._opened = self.eval_env, paths
        self._evaluator.how = how
        return self._evaluator

    def _on_step(self) -> bool:
        if self.eval_freq <= 0 or self.n_calls % self.eval_freq:
            return True
        evaluator = self._open()
        evaluator.set_state(self.get_state())
        evaluator.evaluate()
        self.set_state(evaluator.get_state())
        if self.verbose:
            best = " A new best." if evaluator.improved else ""
            print(f"Step {self.num_timesteps:,}: mean return {evaluator.last:,.2f}.{best}")
        on_best = self.callback_on_new_best if evaluator.improved else None
        return all([on_best is None or goes_on(on_best.on_step()), self._on_event()])

    def get_state(self) -> State:
        history = {name: getattr(self, attribute) for name, attribute in _HISTORY.items()}
        return {"best": self.best_mean_reward, "last": self.last_mean_reward, "history": history}

    def set_state(self, state: State) -> None:
        self.best_mean_reward, self.last_mean_reward = state["best"], state["last"]
        for name, attribute in _HISTORY.items():
            setattr(self, attribute, state["history"][name])


_HISTORY = {
    "timesteps": "evaluations_timesteps",
    "results": "evaluations_results",
    "ep_lengths": "evaluations_length",
    "successes": "evaluations_successes",
}


class CheckpointCallback(BaseCallback):
    """Saves `{name_prefix}_{steps}_steps.zip` every `save_freq` calls."""

    def __init__(
        self,
        save_freq: int,
        save_path: Any,
        name_prefix: str = "rl_model",
        save_replay_buffer: bool = False,
        save_vecnormalize: bool = False,
        verbose: int = 0,
    ) -> None:
        super().__init__(verbose)
        self.save_freq = whole(1)("save_freq", save_freq)
        self.save_path = check_path("save_path", save_path)
        self.name_prefix = text("name_prefix", name_prefix)
        self.save_replay_buffer = flag("save_replay_buffer", save_replay_buffer)
        self.save_vecnormalize = flag("save_vecnormalize", save_vecnormalize)

    def _init_callback(self) -> None:
        self._normaliser = self.save_vecnormalize and self.model.get_vec_normalize_env()

    def _on_step(self) -> bool:
        if self.n_calls % self.save_freq == 0:
            self.model.save(path := self._path("", "zip"))
            self.model._announce(path, "checkpoint")
            if self.save_replay_buffer and self.model._has_replay:
                self.model.save_replay_buffer(self._path("replay_buffer_", "pkl"))
            if self._normaliser:
                kept = self._path("vecnormalize_", "pkl")
                archive.write(kept, statistics.describe(self._normaliser), statistics.KIND)
            if self.verbose >= 2:
                print(f"Saved {path}.")
        return True

    def _path(self, kind: str, suffix: str) -> Path:
        return Path(self.save_path, f"{self.name_prefix}_{kind}{self.num_timesteps}_steps.{suffix}")


class EveryNTimesteps(EventCallback):
    """Runs `callback` whenever `n_steps` more environment steps have passed."""

    def __init__(self, n_steps: int, callback: Any) -> None:
        super().__init__(as_callback(callback))
        self.n_steps, self.last_time_trigger = whole(1)("n_steps", n_steps), 0

    def _on_training_start(self) -> None:
        self.last_time_trigger = min(self.last_time_trigger, self.num_timesteps)

    def _on_step(self) -> bool:
        if self.num_timesteps - self.last_time_trigger < self.n_steps:
            return True
        self.last_time_trigger = self.num_timesteps
        return self._on_event()

    def get_state(self) -> State:
        return {"last": self.last_time_trigger}

    def set_state(self, state: State) -> None:
        self.last_time_trigger = state["last"]


class LogEveryNTimesteps(EveryNTimesteps):
    """Adds a row to the log whenever so many more steps have passed."""

    def __init__(self, n_steps: int) -> None:
        super().__init__(n_steps, lambda *_: setattr(self.logger, "_row_wanted", True))


class ProgressBarCallback(BaseCallback):
    """The same as `learn(progress_bar=True)`."""

    def _init_callback(self) -> None:
        self.model._session.shows_bar = True


class _Stop(BaseCallback):
    def _stop(self, reason: str) -> bool:
        if self.verbose:
            print(f"Stopping at step {self.num_timesteps:,}: {reason}.")
        return False


class _AfterEvaluation(_Stop):
    _argument: str

    def _init_callback(self) -> None:
        if not hasattr(self.parent, "best_mean_reward"):
            raise SettingError(
                f"{type(self).__name__} judges evaluations. Pass it to an EvalCallback, as "
                f"{self._argument}."
            )


class StopTrainingOnRewardThreshold(_AfterEvaluation):
    _argument = "callback_on_new_best"

    def __init__(self, reward_threshold: float, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.reward_threshold = real()("reward_threshold", reward_threshold)

    def _on_step(self) -> bool:
        best = self.parent.best_mean_reward
        return best < self.reward_threshold or self._stop(f"the mean return is {best:,.2f}")


class StopTrainingOnNoModelImprovement(_AfterEvaluation):
    """Stops after more than `max_no_improvement_evals` evaluations in a row with no new best.

    The first `min_evals` do not count.
    """

    _argument = "callback_after_eval"

    def __init__(self, max_no_improvement_evals: int, min_evals: int = 0, verbose: int = 0) -> None:
        super().__init__(verbose)
        most = whole(0)("max_no_improvement_evals", max_no_improvement_evals)
        self.max_no_improvement_evals, self.min_evals = most, whole(0)("min_evals", min_evals)
        self.last_best_mean_reward, self.no_improvement_evals = -math.inf, 0

    def _on_step(self) -> bool:
        best, before = self.parent.best_mean_reward, self.last_best_mean_reward
        self.last_best_mean_reward = best
        if self.n_calls > self.min_evals:
            self.no_improvement_evals = 0 if best > before else self.no_improvement_evals + 1
        stale = self.no_improvement_evals
        return stale <= self.max_no_improvement_evals or self._stop(f"no new best in {stale} tries")

    def get_state(self) -> State:
        return {"best": self.last_best_mean_reward, "stale": self.no_improvement_evals}

    def set_state(self, state: State) -> None:
        self.last_best_mean_reward, self.no_improvement_evals = state["best"], state["stale"]


class StopTrainingOnMaxEpisodes(_Stop):
    """Stops after `max_episodes` times the number of environment copies, as SB3's does."""

    def __init__(self, max_episodes: int, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.max_episodes, self.n_episodes = whole(1)("max_episodes", max_episodes), 0

    def _on_step(self) -> bool:
        self.n_episodes += int(self.locals["dones"].sum())
        wanted = self.max_episodes * self.model.n_envs
        return self.n_episodes < wanted or self._stop(f"{self.n_episodes:,} episodes are done")

    def get_state(self) -> State:
        return {"episodes": self.n_episodes}

    def set_state(self, state: State) -> None:
        self.n_episodes = state["episodes"]
