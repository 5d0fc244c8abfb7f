"""The methods that only some algorithms have."""

import copy
import functools
from pathlib import Path
from typing import Any

from canter.api.model import Model
from canter.api.prefill import prefill_script
from canter.api.saving import replay_state
from canter.api.sb3.buffers import ReplayView, RolloutView
from canter.api.sb3.raw_replay import RawReplay
from canter.core.errors import (
    EnvError,
    MissingFileError,
    SettingError,
    SpaceError,
    UsageError,
    warn,
)
from canter.core.records import State
from canter.core.spaces import Layout, space_from_state
from canter.data.hindsight import Hindsight
from canter.data.lanes import SplitReplay
from canter.data.ring import Shape
from canter.envs.slots import Slots
from canter.envs.statistics import NORMALISERS
from canter.envs.stepping import Envs
from canter.run import archive
from canter.run.datasets import read_dataset
from canter.run.folder import check_path
from canter.run.memory import check_replay_fits
from canter.run.shards import LocalShard, RemoteShards
from canter.run.striding import StridingTrainer
from canter.run.workers import Workers


class HerReplayBuffer:
    """Pass this class as `replay_buffer_class` for hindsight goals, as in SB3."""


class StochasticModel(Model):
    def action_probabilities(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        *,
        action_masks: Any = None,
        agent: Any = None,
        partner: Any = None,
    ) -> Any:
        """The probability of each discrete choice, laid out as a flat action mask is."""
        seat = self._seat(agent, partner)
        return seat.probabilities(
            self._query(seat, observation, state, episode_start, action_masks)
        )


class OnPolicyModel(StochasticModel):
    @property
    def rollout_buffer(self) -> RolloutView:
        return RolloutView(self)

    def predict_values(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        *,
        agent: Any = None,
        partner: Any = None,
    ) -> Any:
        """The critic's value of each observation; with `normalize=True`, in scaled rewards."""
        seat = self._seat(agent, partner)
        return seat.values(seat.read(observation, state, episode_start, None))


class VTraceModel(OnPolicyModel):
    _log_interval = 10

    @property
    def _has_replay(self) -> bool:
        return self.mix_in is not None


class OffPolicyModel(Model):
    _logs_by_episodes = True
    _log_interval, _loop = 4, StridingTrainer

    @property
    def _has_replay(self) -> bool:
        return True

    def _make_store(self, shape: Shape, envs: Slots) -> Any:
        config, seed = self._algorithm.config, self.seed
        if not config.asynchronous:
            replay = super()._make_store(shape, envs)
            check_replay_fits(replay.bytes_needed(), config.buffer_size)
            return RawReplay(replay, envs) if getattr(envs, "normaliser", None) else replay  # type: ignore[arg-type]
        shares = envs.shares if isinstance(envs, Workers) else [range(envs.count)]
        make = config.lanes(seed, shape._replace(slots=len(shares[0])), len(shares))
        size, count = config.buffer_size, config.replay_shards
        shards: Any
        if count:
            shards = RemoteShards(make, len(shares), size, count, self._run.where())
            self._held.callback(shards.close)
        else:
            (shards := LocalShard()).open(make, range(len(shares)), size)
        return SplitReplay(shards, len(shares), len(shares[0]), seed)

    def _use(self, source: Any, envs: Slots) -> None:
        super()._use(source, envs)
        view = getattr(self._trainer.store, "view", None)
        envs.final_masks = True
        kept_raw = isinstance(self._trainer.store, RawReplay)
        _check_wrappers(envs, hindsight=isinstance(view, Hindsight), kept_raw=kept_raw)
        if isinstance(view, Hindsight):
            view.compute_reward = envs.find_method("compute_reward")
            if view.compute_reward is None:
                raise EnvError(
                    f"Hindsight needs {envs.name} to have compute_reward(achieved_goal, "
                    "desired_goal, info), working on batches. Add that method."
                )
        if (prefill := self._algorithm.config.prefill) is not None:
            if isinstance(envs, Envs):
                self._trainer.script = prefill_script(prefill, envs)
            elif isinstance(prefill, Model):
                raise SettingError("With workers, give prefill the model's saved path.")
            elif isinstance(envs, Workers):
                envs.make_script = functools.partial(prefill_script, prefill)

    def _take_dataset(self, *, fresh: bool) -> None:
        if self.dataset is None:
            return
        envs, trainer, slots = self._envs, self._trainer, self.n_envs
        maskable = envs and envs.use_masking is not False and not self._actions.leaves[0].is_box
        if envs and maskable and envs.find_method("action_masks"):
            raise SettingError(
                f"{envs.name} has action masks, and a data set holds none. Pass "
                "use_masking=False, or fill the replay with prefill."
            )
        dataset = read_dataset(self.dataset, self._observations, self._actions)
        if dataset.steps > self.buffer_size // slots * slots:
            raise SettingError(
                f"The data set has {dataset.steps:,} steps, and buffer_size={self.buffer_size:,} "
                "would lose some. Raise it."
            )
        for chunk in dataset.chunks(slots):
            getattr(trainer.store, "raw", trainer.store).add(self._algorithm.recorded(chunk))
        if fresh:
            trainer.fit_statistics(dataset.chunks(1), self.gamma)

    @property
    def replay_buffer(self) -> ReplayView:
        """The replay, under SB3's names. Assigning another model's copies its steps."""
        if "_replay_view" not in vars(self):
            self._replay_view = ReplayView(self)
        return self._replay_view

    @replay_buffer.setter
    def replay_buffer(self, other: ReplayView) -> None:
        if not isinstance(other, ReplayView):
            raise SettingError("replay_buffer takes only another Canter model's replay_buffer.")
        self._refuse_while_learning("Assigning replay_buffer")
        self._take_replay(copy.deepcopy(replay_state(other._model)), "the other model", True)

    def _empty_replay(self) -> None:
        self._refuse_while_learning("replay_buffer.reset")
        if not self._envs:
            raise UsageError("This model has no environment, and so no replay to empty.")
        trainer = self._trainer
        store = self._make_store(self._shape(self._envs), self._envs)
        store.set_state(trainer.store.get_state())
        trainer.store = store
        trainer.leave_episodes()
        self._use(self._source or self._envs, self._envs)

    def predict_q_values(
        self,
        observation: Any,
        actions: Any = None,
        state: Any = None,
        episode_start: Any = None,
        *,
        agent: Any = None,
    ) -> Any:
        """The value of each Discrete action, or of the given Box actions, by the lowest critic.

        With `normalize=True` it is in scaled rewards.
        """
        seat = self._seat(agent, None)
        return seat.q_values(seat.read(observation, state, episode_start, None), actions)

    def save_replay_buffer(self, path: Any) -> None:
        """Write the replay to `path`.pkl. That is SB3's name; the file holds no pickle."""
        with self._timing("saving"):
            archive.write(
                archive.open_file(path, "write") or _replay_path(path), replay_state(self), "replay"
            )

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """Replace the replay with a saved one, which was filled under the same settings.

        Its unfinished episodes go on if this model stands where the saving one stood. Otherwise
        they end as time-outs, which `truncate_last_traj=False` refuses.
        """
        if self._learning:
            raise UsageError("A replay cannot be loaded during learn.")
        opened = archive.open_file(path, "read")
        file = Path("<file>") if opened else _replay_path(path)
        if not (opened or file.is_file()):
            raise MissingFileError(f"There is no replay at {file}.")
        self._take_replay(archive.read(file, "replay", opened), file, truncate_last_traj)

    def _take_replay(self, state: State, file: Any, truncate_last_traj: bool) -> None:
        store = self._trainer.store
        for ours in self._observations, self._actions:
            theirs = Layout(space_from_state(state[f"{ours.role}_space"]), ours.role)
            if not ours.matches(theirs, exactly=True):
                raise SpaceError(
                    f"The replay in {file} has another {ours.role} space: {theirs.space}."
                )
        follows = list(state["moment"]) == list(self._trainer.moment)
        if not (follows or truncate_last_traj):
            raise UsageError(
                "This model is not at the step where the replay was saved, so the replay's last "
                "episodes cannot go on. Leave truncate_last_traj=True."
            )
        store.set_contents(state["replay"])  # type: ignore[attr-defined]
        self._inexact = None if follows else "the replay was saved at another step"
        if not follows:
            self._trainer.leave_episodes()


def _check_wrappers(envs: Slots, *, hindsight: bool, kept_raw: bool) -> None:
    stale = NORMALISERS - {"VecNormalize"} if kept_raw else NORMALISERS
    fixes = dict.fromkeys(stale, "Use normalize=True in its place")
    if hindsight:
        fixes["VecFrameStack"] = "Remove it"
    for name in sorted(fixes.keys() & envs.traits.classes):
        if hindsight:
            raise SettingError(
                f"HerReplayBuffer and {name} do not combine: compute_reward needs the "
                f"environment's own goals and rewards. {fixes[name]}."
            )
        warn(
            f"The replay keeps what {name} returns, which goes stale as its statistics move. "
            f"{fixes[name]}: that keeps raw values."
        )


def _replay_path(path: Any) -> Path:
    text = check_path("path", path)
    return Path(text) if text.endswith((".pkl", ".replay")) else Path(f"{text}.pkl")
