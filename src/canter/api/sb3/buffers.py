"""A model's replay and rollout, as far as SB3's scripts read and fill them. All is NumPy."""

from typing import Any, NamedTuple

import numpy as np

from canter.core import seeds
from canter.core.errors import SettingError, UsageError
from canter.core.records import Chunk, Observation, Transitions
from canter.core.settings import whole
from canter.core.spaces import Layout
from canter.data.views import Steps
from canter.envs.values import VALUE_ERRORS, read, read_flags, read_reward


class ReplayBufferSamples(NamedTuple):
    observations: Any
    actions: np.ndarray
    next_observations: Any
    dones: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray | None = None


def _read_only(array: np.ndarray) -> np.ndarray:
    """A change to a copy would be lost without a word."""
    array = np.array(array)
    array.flags.writeable = False
    return array


def scaled_actions(layout: Layout, leaves: Any, leading: int) -> np.ndarray:
    """Flat after so many axes, and for a Box within -1 and 1."""
    flat = np.concatenate([x.reshape(*x.shape[:leading], -1) for x in leaves], -1)
    if not (layout.is_plain and layout.leaves[0].is_box):
        return flat
    low, high = layout.leaves[0].low.ravel(), layout.leaves[0].high.ravel()
    return (2 * flat - (high + low)) / np.where(high > low, high - low, 1)


class ReplayView:
    """As in SB3, Box actions are scaled to within -1 and 1, and sizes count steps of all copies.

    The arrays are read-only copies, [step, copy, ...], from the oldest step on.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._generator = seeds.generator(model.seed, seeds.Stream.PREDICTION, 1)

    @property
    def _replay(self) -> Any:
        store = self._model._trainer.store
        if not hasattr(store, "ring"):
            raise UsageError(
                "replay_buffer needs an environment, one agent, and a synchronous run."
            )
        return store

    @property
    def n_envs(self) -> int:
        return self._replay.ring.slots

    @property
    def buffer_size(self) -> int:
        return self._replay.ring.capacity_rows

    @property
    def pos(self) -> int:
        return self._replay.ring.head % self.buffer_size

    @property
    def full(self) -> bool:
        return self.size() == self.buffer_size

    def size(self) -> int:
        return min(self._replay.ring.head, self.buffer_size)

    def _samples(self, steps: Transitions, flags: Any = np.asarray) -> ReplayBufferSamples:
        model = self._model
        actions = scaled_actions(model._actions, steps.action, steps.reward.ndim)
        seen = (
            model._observations.join(map(flags, x.leaves))
            for x in (steps.observation, steps.next_observation)
        )
        rest = np.float32(steps.discount == 0), steps.reward, steps.discount
        return ReplayBufferSamples(next(seen), flags(actions), next(seen), *map(flags, rest))

    def sample(self, batch_size: int, env: Any = None) -> ReplayBufferSamples:
        """Uniformly, and with no effect on training. `env` is a VecNormalize to apply."""
        replay, count = self._replay, whole(1)("batch_size", batch_size)
        if not len(replay):
            raise UsageError("The replay is empty, so there is nothing to sample.")
        view = Steps() if self._model._algorithm.config.recurrent else replay.view
        ids = replay.ids_at(self._generator.integers(len(replay), size=(1, count)))
        steps = view.read(replay.ring, ids, self._model.gamma or 1e-30, self._generator)
        found = self._samples(steps, lambda x: x[0])
        found = found._replace(
            **{x: getattr(found, x)[:, None] for x in ("dones", "rewards", "discounts")}
        )
        if env is None:
            return found
        return found._replace(
            observations=env.normalize_obs(found.observations),
            next_observations=env.normalize_obs(found.next_observations),
            rewards=env.normalize_reward(found.rewards),
        )

    def __getattr__(self, name: str) -> Any:
        if name not in ReplayBufferSamples._fields[:5]:
            raise AttributeError(f"Canter's replay_buffer has no {name!r}.")
        ring = self._replay.ring
        if not ring.head:
            return np.zeros((0, ring.slots))
        ids = np.arange(ring.oldest, ring.head * ring.slots).reshape(-1, ring.slots)
        return getattr(self._samples(Steps().read(ring, ids, 1.0, None), _read_only), name)

    def reset(self) -> None:
        self._model._empty_replay()

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """One step of every copy."""
        model, replay, slots = self._model, self._replay, self.n_envs
        if model._learning:
            raise UsageError("Steps cannot be added during learn. Add them between two calls.")
        if replay.ring.shape.stacking or model._masked or model._algorithm.config.keeps_chances:
            raise UsageError("add takes no stacked frames, masks or probabilities. Use dataset=.")
        try:
            seen, after = (self._batch(model._observations, x) for x in (obs, next_obs))
            taken = self._batch(model._actions, self._unscaled(action))
            rewards = np.array([read_reward(x) for x in np.reshape(reward, slots)])
            ended = read_flags(np.reshape(done, slots), "done", (slots,))
        except (*VALUE_ERRORS, ValueError) as error:
            raise SettingError(f"add needs one step of {slots} copies, and got: {error}.") from None
        cut = ended & [bool(info.get("TimeLimit.truncated")) for info in infos]
        if model._trainer.collector or model._trainer._saved_collector:
            model._trainer.leave_episodes()
        first = np.ones((2, slots), bool)
        if replay.ring.head:
            newest = replay.ring.before(replay.ring.head * slots + np.arange(slots)).leaves
            first[0] = np.any([(x != y).reshape(slots, -1).any(1) for x, y in zip(newest, seen)], 0)
        steps = rewards[None], (ended & ~cut)[None], cut[None], np.ones((1, slots), bool)
        both = Observation(tuple(map(np.stack, zip(seen, after))))
        finals, actions = (tuple(x[None] for x in each) for each in (after, taken))
        chunk = Chunk(both, first, actions, *steps, finals, infos=[list(infos)])
        getattr(replay, "raw", replay).add(model._algorithm.recorded(chunk))

    def _batch(self, layout: Any, value: Any) -> Any:
        parts = zip(layout.leaves, layout.split(value))
        shaped = layout.join(np.reshape(x, (self.n_envs, *leaf.shape)) for leaf, x in parts)
        return read(layout, shaped, (self.n_envs,))

    def _unscaled(self, action: Any) -> Any:
        leaf, *more = self._model._actions.leaves
        if more or not leaf.is_box:
            return action
        unit = np.reshape(action, (self.n_envs, *leaf.shape))
        if (np.abs(unit) > 1 + 1e-5).any():
            raise ValueError("an action beyond 1, where Box actions are scaled to within -1 and 1")
        return (leaf.low + (unit + 1) / 2 * (leaf.high - leaf.low)).astype(leaf.dtype)


class RolloutView:
    """The rollout under way, as read-only copies: [step, copy, ...]."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        model = self._model
        if name in ("buffer_size", "n_envs"):
            return model.n_steps if name == "buffer_size" else model.n_envs
        if (collector := model._trainer.collector) is None:
            raise AttributeError(f"There is no rollout, and so no {name!r}, until learn begins.")
        chunk, filled = collector.chunk, collector.filled
        match name:
            case "pos":
                return filled
            case "full":
                return filled == len(chunk.reward)
            case "observations":
                return model._observations.join(
                    _read_only(x[:filled]) for x in chunk.observation.leaves
                )
            case "actions":
                return model._actions.join(_read_only(x[:filled]) for x in chunk.action)
            case "rewards" | "episode_starts":
                return _read_only((chunk.reward if name == "rewards" else chunk.first)[:filled])
        raise AttributeError(
            f"Canter's rollout_buffer has no {name!r}. Values and advantages exist only inside the "
            "update; model.predict_values(observations) gives the former."
        )
