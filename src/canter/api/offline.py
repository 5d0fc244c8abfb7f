"""Models that learn from demonstrations, and so may have spaces and no environment."""

from typing import Any

from canter.api.families import OffPolicyModel, StochasticModel
from canter.api.learn_options import LearnOptions
from canter.api.model import Model
from canter.api.settings import RunSettings
from canter.core.errors import SettingError, UsageError, warn
from canter.envs.slots import Slots
from canter.envs.unplayed import Unplayed
from canter.run.datasets import own_spaces, read_dataset
from canter.run.driven import DrivenTrainer

_MAKING = ("workers", "env_kwargs", "wrappers", "frame_stack", "info_keys")


class OfflineModel(Model):
    def __init__(
        self,
        policy: str,
        env: Any = None,
        *args: Any,
        observation_space: Any = None,
        action_space: Any = None,
        **settings: Any,
    ) -> None:
        config, run = self._arguments.parse(policy, env, args, settings)
        spaces = [space for space in (observation_space, action_space) if space is not None]
        if env is not None and spaces:
            raise SettingError("Give env, or observation_space and action_space, and not both.")
        if config.dataset is None and self._needs_data(config):
            raise SettingError(f"{type(self).__name__} needs demonstrations: pass dataset=...")
        if env is None:
            found = spaces or (config.dataset is not None and own_spaces(config.dataset)) or ()
            if len(found) != 2:
                raise SettingError(
                    "Arrays do not say what their spaces are. Give env, or observation_space and "
                    "action_space."
                )
            run.refuse(_MAKING, "an env")
            env = Unplayed(*found)
        self._start(config, run, env)

    @staticmethod
    def _needs_data(config: Any) -> bool:
        return True

    @classmethod
    def _without_env(cls, config: Any, observation_space: Any, action_space: Any) -> Any:
        return None if config.dataset is None else Unplayed(observation_space, action_space)


class CloningModel(OfflineModel, StochasticModel):
    _loop = DrivenTrainer
    _log_interval = 4

    @classmethod
    def _open(cls, env: Any, config: Any, run: RunSettings) -> Slots:
        if run.workers or (run.n_envs or 1) > 1:
            raise SettingError("BC steps no environment, so it takes no workers or n_envs.")
        return super()._open(env, config, run)

    def _use(self, source: Any, envs: Slots) -> None:
        super()._use(source, envs)
        self._digest = None
        if self.dataset is not None:
            dataset = read_dataset(self.dataset, self._observations, self._actions)
            self._algorithm.use(dataset)
            self._digest = dataset.digest()
            self._trainer.fit_statistics(dataset.chunks(1), 1.0)

    def _ready_to_learn(self, options: LearnOptions, resumed: bool) -> Slots:
        if getattr(self, "_digest", None) is None:
            raise UsageError(
                "A file holds no demonstrations. Pass them again: load(path, dataset=...)."
            )
        notes = self._trainer.store.notes  # type: ignore[attr-defined]
        if resumed and notes.get("digest") != self._digest:
            warn("The data set has changed since this run began.")
        notes["digest"] = self._digest
        return super()._ready_to_learn(options, resumed)


class AdvantageModel(OfflineModel, OffPolicyModel, StochasticModel):
    @staticmethod
    def _needs_data(config: Any) -> bool:
        return config.cloning_steps + config.offline_steps > 0

    def _use(self, source: Any, envs: Slots) -> None:
        super()._use(source, envs)
        self._algorithm.has_env = not isinstance(envs, Unplayed)

    def _ready_to_learn(self, options: LearnOptions, resumed: bool) -> Slots:
        config, progress = self._algorithm.config, self._trainer.progress
        if self._envs and self._needs_data(config) and not self._trainer.store.added:
            message = "This model was saved without its replay, and so without the demonstrations"
            if config.offline_left(progress) > 0:
                raise UsageError(f"{message}. Pass them again: load(path, dataset=...).")
            warn(f"{message}. It learns on from new steps alone, unless load is given dataset=...")
        return super()._ready_to_learn(options, resumed)
