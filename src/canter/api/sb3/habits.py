"""The methods and attributes that SB3's scripts expect of every model."""

import contextlib
import dataclasses
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from canter.api.logger import Logger
from canter.api.sb3 import statistics
from canter.api.sb3.dummy import DummyVecEnv
from canter.api.sb3.live import as_vec_env
from canter.api.sb3.stand_ins import OWN_ENCODER
from canter.core import seeds
from canter.core.errors import SettingError, SettingTypeError, UsageError, brief, warn
from canter.core.normalising import Normalising
from canter.core.records import State
from canter.core.settings import flag, whole
from canter.envs.copies import Copies
from canter.envs.interface import layers


def set_random_seed(seed: int, using_cuda: bool = False) -> None:
    """Seed Python's and NumPy's global generators, for environments that draw from them.

    Canter itself has only a model's `seed`, on any device.
    """
    random.seed(seed := whole(0, 2**32 - 1)("seed", seed))
    np.random.seed(seed)


class PolicyName(str):
    """`model.policy`: the setting, and as much of SB3's policy object as needs no PyTorch."""

    _model: Any

    def __getattr__(self, name: str) -> Any:
        if name in ("predict", "predict_values", "observation_space", "action_space"):
            return getattr(self._model, name)
        raise AttributeError(
            f"model.policy is no PyTorch module, and has no {name!r}. The model itself has "
            "predict, predict_values, predict_q_values, action_probabilities, get_parameters, save "
            f"and export_onnx. {OWN_ENCODER}"
        )

    def set_training_mode(self, mode: bool) -> None:
        """No network of Canter's acts otherwise in training."""

    def __reduce__(self) -> Any:
        return str, ("".join(self),)


class Sb3Habits:
    _vec_env: Any = None
    _moves: Any = None  # of that environment, when the model last had it
    _vec_statistics: State | None = None  # of the VecNormalize that it learnt under; may be empty
    _envs: Any
    _source: Any
    _trainer: Any
    _episodes: Any
    _learning: Any
    _run: Any
    _rebind: Any
    _predictor: Any
    _algorithm: Any

    def get_env(self) -> Any:
        """The live training environments, as a VecEnv; None if there are none, or compiled ones."""
        if self._envs and self._vec_env is None:
            self._vec_env = as_vec_env(self._source, self._envs)
            self._moves = self._count_moves()
            self._lend(self._learning)
        return self._vec_env if self._envs else None

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Learn on in `env`, which must have the same spaces. New episodes begin in any case,
        unless it is the present environment and `force_reset` is False."""
        self._refuse_while_learning("set_env")
        if not self._envs or not (
            env is self._vec_env or (env is self._source and not isinstance(env, str))
        ):
            self._rebind(env)
        elif flag("force_reset", force_reset):
            self._trainer.leave_episodes()

    env = property(get_env, set_env)

    def _refuse_while_learning(self, what: str) -> None:
        if self._learning:
            raise UsageError(f"{what} cannot be used during learn. Use it between two calls.")

    def _count_moves(self) -> Any:
        return getattr(list(layers(self._vec_env))[-1], "moves", None)

    @contextlib.contextmanager
    def _having_env(self) -> Iterator[None]:
        """Through a `learn`. The user may have played in the VecEnv since the last."""
        if hasattr(self._source, "step_wait"):
            self.get_env()
        if self._is_stepped_directly() and any(self._vec_env._options):
            self._rebind(self._vec_env)  # since only its own reset passes those on
            self.get_env()
        if self._moves != self._count_moves():
            self._trainer.leave_episodes()
        try:
            self._lend(True)
            yield
        finally:
            self._lend(False)
            self._moves = self._count_moves()

    def _is_stepped_directly(self) -> bool:
        return type(self._vec_env) is DummyVecEnv and isinstance(self._envs, Copies)

    def _lend(self, lent: bool) -> None:
        if self._is_stepped_directly():
            self._vec_env.lent = lent

    def get_vec_normalize_env(self) -> Any:
        return statistics.find(getattr(self._envs, "env", None))

    def _outer_statistics(self) -> State | None:
        """For the model's file."""
        if live := self.get_vec_normalize_env():
            self._vec_statistics = statistics.describe(live)
        return self._vec_statistics

    def _check_normalised(self, env: Any, doing: str) -> None:
        """`env` is what the model is about to see, or None if that is not known."""
        saved, live = self._vec_statistics, statistics.find(env)
        if live is None or live is not self.get_vec_normalize_env():
            saved = self._outer_statistics()
        if (
            live
            and getattr(live, "norm_obs", True)
            and Normalising.of(self._run.normalize).norm_obs
        ):
            raise SettingError("The model normalises by itself. Remove the VecNormalize.")
        if live and saved:
            if statistics.is_blank(live):
                statistics.give(live, saved)
            # During a run, each evaluation first takes the training statistics.
            if other := statistics.difference(live, saved, counts=not self._learning):
                warn(
                    f"This model learnt under another VecNormalize: the one that it is {doing} "
                    f"with has {other}."
                )
        elif saved is None or (saved and not saved["options"]["norm_obs"]):
            return
        elif live is None:
            source = bool(saved) or "path"
            warn(
                f"This model learnt under a VecNormalize, and is {doing} without one, so it would "
                f"misread raw observations. Use canter.load(..., vec_normalize={source}) "
                "or a command's --vec-normalize FILE to bring the statistics into the model, or "
                "wrap the environment with VecNormalize.load."
            )
        elif statistics.is_blank(live) or not live.norm_obs:
            warn(
                f"This model learnt under a VecNormalize, and is {doing} with a blank one. Use "
                "VecNormalize.load to give that the statistics."
            )

    def set_logger(self, logger: Logger) -> None:
        """Its formats get every row, beside the places that the settings name."""
        self._refuse_while_learning("set_logger")
        if not isinstance(logger, Logger):
            raise SettingTypeError(f"Use canter.common.logger.configure(...), not {brief(logger)}.")
        self._logger = logger

    def set_random_seed(self, seed: int | None = None) -> None:
        """Reseed `predict`, the episodes from now on, and the global generators."""
        if seed is None:
            return
        self._refuse_while_learning("set_random_seed")
        set_random_seed(seed)
        self._run = dataclasses.replace(self._run, seed=seed)
        self._trainer.seed = self._run.seed
        self._trainer.leave_episodes()
        generator = seeds.generator(self._run.seed, seeds.Stream.PREDICTION)
        self._predictor.set_state({"generator": generator.bit_generator.state})
        if hasattr(self._vec_env or self._source, "step_wait"):
            self.get_env().seed(seed)

    @property
    def policy(self) -> str:
        name = PolicyName(self._algorithm.config.policy)
        name._model = self
        return name

    @property
    def ep_info_buffer(self) -> deque[Mapping[str, Any]]:
        """The recent episodes' "r" and "l", and whatever else a Monitor reported."""
        return self._episodes.as_infos()

    @property
    def ep_success_buffer(self) -> deque[float]:
        return self._episodes.successes()

    @property
    def lr_schedule(self) -> Callable[[float], float]:
        rate = self._algorithm.config.learning_rate
        return rate if callable(rate) else lambda _: rate

    @lr_schedule.setter
    def lr_schedule(self, schedule: Callable[[float], float]) -> None:
        self.learning_rate = schedule

    def _setup_lr_schedule(self) -> None:
        """SB3 needs this call after `learning_rate` is assigned. Here that has taken effect."""

    @property
    def _current_progress_remaining(self) -> float:
        return self._trainer.progress.remaining

    @property
    def _total_timesteps(self) -> int:
        return self._trainer.progress.budget

    @property
    def _last_obs(self) -> Any:
        if (collector := self._trainer.collector) is None:
            return None
        rows = (x[collector.filled].copy() for x in collector.chunk.observation.leaves)
        return self._envs.observations.join(rows)

    @property
    def _n_updates(self) -> int:
        return self._trainer.progress.updates
