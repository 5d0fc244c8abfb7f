"""Environments that step a whole batch at once: Gymnasium's vector environments and SB3's."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from canter.core.errors import EnvError, SpaceError, warn
from canter.core.records import Arrays, Chunk
from canter.envs.interface import (
    check_step_error,
    find_method,
    layers,
    name_of,
    unpack_reset,
)
from canter.envs.stepping import CURRICULUM, Envs
from canter.envs.values import (
    FLOAT32_MAX,
    VALUE_ERRORS,
    all_true,
    numeric,
    read,
    read_flags,
    read_reward,
)


class _Batched(Envs):
    """What the two kinds share: reading batches, and blaming the right slot."""

    _owned: bool
    _asked: Sequence[Any] | None = None

    @abc.abstractmethod
    def _ask_masks(self) -> Sequence[Any]: ...

    def _ask_mask(self, slot: int) -> Any:
        if self._asked is None:
            self._asked = self._ask_masks()
        return self._asked[slot]

    def _send(self, action: Arrays) -> Any:
        self._asked = None
        return self.env.step(self.actions.join([leaf.copy() for leaf in action]))

    def _read_batch(self, observations: Any) -> Arrays:
        try:
            return read(self.observations, observations, (self.count,))
        except VALUE_ERRORS as error:
            self._blame_slot(observations)
            raise self._locate(None, error) from None

    def _blame_slot(self, observations: Any) -> None:
        try:
            parts = self.observations.split(observations)
            rows = [[part[slot] for part in parts] for slot in range(self.count)]
        except (SpaceError, LookupError, TypeError):
            return
        for slot, row in enumerate(rows):
            self._read_one(slot, self.observations.join(row))

    def _read_one(self, slot: int, observation: Any) -> Arrays:
        try:
            return read(self.observations, observation)
        except VALUE_ERRORS as error:
            raise self._locate(slot, error) from None

    def _record(
        self, chunk: Chunk, t: int, reward: Any, terminated: Any, truncated: Any, true: Any = None
    ) -> Any:
        """Count the step and write its outcome. Returns the slots whose episode ended.

        `true` are the rewards that count toward the returns, if those are others."""
        valid, shape, slot = chunk.valid[t], (self.count,), None
        self.steps += int(np.count_nonzero(valid))
        try:
            reward = numeric(reward, "rewards")
            if reward.shape != shape:
                raise SpaceError(f"rewards of shape {reward.shape}, where {shape} is needed")
            chunk.reward[t] = np.where(valid, reward, 0)
            chunk.terminated[t] = read_flags(terminated, "terminations", shape) & valid
            chunk.truncated[t] = read_flags(truncated, "truncations", shape) & valid
            if not all_true(finite := np.abs(chunk.reward[t]) <= FLOAT32_MAX):
                slot = int(finite.argmin())
                read_reward(reward[slot])
        except VALUE_ERRORS as error:
            raise self._locate(slot, error) from None
        self._returns = np.add(chunk.reward[t] if true is None else true, self._returns).tolist()
        self._lengths = (valid + np.array(self._lengths)).tolist()
        for slot in np.flatnonzero(valid).tolist() if self.tally else ():
            self._count_info(slot, self.info(slot))
        return np.flatnonzero(chunk.terminated[t] | chunk.truncated[t]).tolist()

    def close(self) -> None:
        if self._owned:
            self.env.close()


class GymVector(_Batched):
    """A `gymnasium.vector.VectorEnv`, in any of its three autoreset modes."""

    def __init__(self, env: Any, *, owned: bool) -> None:
        *_, inner = layers(env)
        spaces = env.single_observation_space, env.single_action_space
        super().__init__(env, env.num_envs, *spaces)
        self._inner, self._owned = inner, owned
        self._mode = _autoreset_mode(env)
        self._of_copies = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
        if self._of_copies:
            self._mask_method = all(inner.call("has_wrapper_attr", "action_masks"))
            # Only Gymnasium's recorder and SB3's Monitor have these, also in a subprocess.
            marks = "return_queue", "get_episode_rewards"
            self.monitored |= any(all(inner.call("has_wrapper_attr", mark)) for mark in marks)
        else:
            self._mask_method = callable(getattr(inner, "action_masks", None))
        self.traits = self.traits._replace(has_curriculum=self.find_method(CURRICULUM) is not None)
        self._infos: dict[str, Any] = {}
        self._is_envpool = "EnvPoolMixin" in self.traits.classes
        if self._is_envpool and inner.config["batch_size"] not in (0, self.count):
            raise EnvError("EnvPool must step all its copies at once. Leave its batch_size out.")
        if self._is_envpool and inner.config.get("reward_clip"):
            warn(f"EnvPool clips the rewards, so the scores of {self.name} are not the game's.")
        self._filling = np.zeros(self.count, bool)
        arguments = getattr(getattr(inner, "spec", None), "kwargs", {})
        if type(inner).__name__ == "AtariVectorEnv" and arguments.get("reward_clipping", True):
            warn(
                f"ALE's vector environment clips rewards, so the scores of {self.name} are not the "
                "game's. Pass the id with n_envs, which also stores each frame once."
            )

    def _reset(self, seeds: Sequence[int] | None) -> tuple[Arrays, Sequence[Mapping[str, Any]]]:
        # A natively vectorised environment has one generator, and so takes one seed.
        seed = seeds and (list(seeds) if self._of_copies else seeds[0])
        seed = None if self._is_envpool else seed  # it has only the seed that it was made with
        observations, infos = unpack_reset(self.name, self.env.reset(seed=seed))
        self._filling[:], self._asked = False, None
        return self._read_batch(observations), [_row(infos, slot) for slot in range(self.count)]

    def step(self, action: Arrays, chunk: Chunk, t: int) -> None:
        try:
            observations, reward, terminated, truncated, infos = self._send(action)
        except ValueError as error:
            check_step_error(self.name, error)
            raise
        self._infos = infos
        chunk.valid[t], chunk.first[t + 1] = ~self._filling, self._filling
        ended = self._record(chunk, t, reward, terminated, truncated)
        columns, masks = chunk.observation
        for column, leaf in zip(columns, self._read_batch(observations)):
            column[t + 1] = leaf
        for slot in ended:
            for column, leaf in zip(chunk.final, self._final(chunk, t, slot)):
                column[t, slot] = leaf
            self._keep_final_mask(chunk, t, slot, reset=self._mode is AutoresetMode.SAME_STEP)
            self._end_episode(slot, self.info(slot), chunk.terminated[t, slot])

        done = chunk.terminated[t] | chunk.truncated[t]
        reset_infos = infos
        if self._mode is AutoresetMode.NEXT_STEP:
            self._filling = done
        elif ended:
            chunk.first[t + 1] = done
            if self._mode is AutoresetMode.DISABLED:
                observations, reset_infos = self.env.reset(options={"reset_mask": done.copy()})
                self._asked = None
                for column, leaf in zip(columns, self._read_batch(observations)):
                    column[t + 1, done] = leaf[done]

        if masks is not None:
            for slot in range(self.count):
                # A finished game may have no legal move, and its filler step needs none.
                info = _row(reset_infos if done[slot] else infos, slot)
                masks[t + 1, slot] = True if self._filling[slot] else self._mask(slot, info)
        elif "action_mask" in infos:
            self._refuse_late_mask()

    def _final(self, chunk: Chunk, t: int, slot: int) -> Arrays:
        if self._mode is not AutoresetMode.SAME_STEP:
            return tuple(column[t + 1, slot] for column in chunk.observation.leaves)
        if "final_obs" not in self._infos:
            raise self._locate(slot, EnvError('no info["final_obs"] in same-step autoreset mode'))
        return self._read_one(slot, _pick(self._infos["final_obs"], slot))

    def info(self, slot: int) -> dict[str, Any]:
        info = _row(self._infos, slot)
        return info | info.pop("final_info", {})  # beside that stands the reset's info

    def tell(self, progress: float, mean_return: float | None) -> None:
        if self._of_copies:
            self._inner.call(CURRICULUM, progress, mean_return)
        else:
            self.find_method(CURRICULUM)(progress, mean_return)

    def find_method(self, name: str) -> Any:
        if isinstance(self._inner, SyncVectorEnv):
            return find_method(self._inner.envs[0], name)
        if self._of_copies and all(self._inner.call("has_wrapper_attr", name)):
            return lambda *args: self._inner.call(name, *args)[0]
        return super().find_method(name)

    def _ask_masks(self) -> Sequence[Any]:
        return self._inner.call("action_masks") if self._of_copies else self._inner.action_masks()


class Sb3Vector(_Batched):
    """A Stable-Baselines3 `VecEnv`, known by its methods so that SB3 need not be installed."""

    normaliser: Any = None  # a VecNormalize around it, which is asked for the true rewards
    keeps_raw = False  # and then for the true observations too, which go into `raw`
    raw: Chunk

    def __init__(self, env: Any, *, owned: bool) -> None:
        *_, self._inner = layers(env)
        super().__init__(env, env.num_envs, env.observation_space, env.action_space)
        self._owned = owned
        self._mask_method = self._offers("action_masks")
        self.traits = self.traits._replace(has_curriculum=self._offers(CURRICULUM))
        self._infos: Sequence[dict[str, Any]] = [{}] * self.count

    def _reset(self, seeds: Sequence[int] | None) -> tuple[Arrays, Sequence[Mapping[str, Any]]]:
        if seeds:
            self.env.seed(seeds[0])  # slot i gets this seed plus i
        self._asked = None
        return self._read_batch(self.env.reset()), self._reset_infos()

    def _offers(self, method: str) -> bool:
        """A batched simulator's `get_attr` is often a stub, which raises or gives None."""
        inner = self._inner
        try:
            if hasattr(inner, "_reach") or hasattr(inner, "remotes"):  # a method cannot be sent
                return inner.has_attr(method)
            return callable(self.env.get_attr(method)[0])
        except (AttributeError, NotImplementedError, LookupError, TypeError):
            return False

    def _reset_infos(self) -> Sequence[Mapping[str, Any]]:
        return getattr(self._inner, "reset_infos", [{}] * self.count)

    def step(self, action: Arrays, chunk: Chunk, t: int) -> None:
        if self.keeps_raw and t == 0:
            self.raw = self.allocate(len(chunk.reward))
            self._keep_raw(0)
        observations, reward, done, self._infos = self._send(action)
        cut = np.array([bool(info.get("TimeLimit.truncated")) for info in self._infos])
        done, true = np.asarray(done, bool), self.normaliser and self.normaliser.old_reward
        ended = self._record(chunk, t, reward, done & ~cut, done & cut, true)
        if self.keeps_raw:
            self.raw.reward[t] = true
            self._keep_raw(t + 1, ended)
        columns, masks = chunk.observation
        for column, leaf in zip(columns, self._read_batch(observations)):
            column[t + 1] = leaf
        chunk.first[t + 1] = done
        for slot in ended:
            info = self._infos[slot]
            if "terminal_observation" in info:
                final = self._read_one(slot, info["terminal_observation"])
                for column, leaf in zip(chunk.final, final):
                    column[t, slot] = leaf
            elif cut[slot]:
                raise self._locate(slot, EnvError('a time-out with no "terminal_observation"'))
            self._keep_final_mask(chunk, t, slot, reset=True)
            # A Monitor inside a subprocess shows only by what it reports.
            self.monitored = self.monitored or "episode" in info
            self._end_episode(slot, info, not cut[slot])
        if masks is not None:
            for slot in range(self.count):
                infos = self._reset_infos() if done[slot] else self._infos
                masks[t + 1, slot] = self._mask(slot, infos[slot])
        elif "action_mask" in self._infos[0]:
            self._refuse_late_mask()

    def _keep_raw(self, row: int, ended: Sequence[int] = ()) -> None:
        layout, outer = self.observations, self.normaliser
        for column, leaf in zip(self.raw.observation.leaves, layout.split(outer.old_obs)):
            column[row] = leaf
        for slot in ended:
            if (final := self._infos[slot].get("terminal_observation")) is not None:
                kept = vars(outer).get("old_finals")  # SB3's own has only the clipped one
                true = kept[slot] if kept else outer.unnormalize_obs(final)
                for column, leaf in zip(self.raw.final, layout.split(true)):
                    column[row - 1, slot] = leaf

    def info(self, slot: int) -> dict[str, Any]:
        return dict(self._infos[slot])

    def tell(self, progress: float, mean_return: float | None) -> None:
        self.env.env_method(CURRICULUM, progress, mean_return)

    def find_method(self, name: str) -> Any:
        if not self._offers(name):
            return None
        return lambda *args: self.env.env_method(name, *args, indices=[0])[0]

    def _ask_masks(self) -> Sequence[Any]:
        return self.env.env_method("action_masks")


def _autoreset_mode(env: Any) -> AutoresetMode:
    # The attribute comes first: some classes share one metadata dict between their instances.
    for layer in layers(env):
        if mode := getattr(layer, "autoreset_mode", None):
            return AutoresetMode(mode)
    if mode := env.metadata.get("autoreset_mode"):
        return AutoresetMode(mode)
    warn(
        f'{name_of(env)} has no metadata["autoreset_mode"], so Canter assumes Gymnasium\'s '
        "default: the step after an episode's end resets it. Declare the mode to be sure."
    )
    return AutoresetMode.NEXT_STEP


def _row(infos: Mapping[str, Any], slot: int) -> dict[str, Any]:
    """One slot's info, from Gymnasium's dict of arrays with `_key` masks."""
    row = {}
    for key, value in infos.items():
        present = infos.get(f"_{key}")
        if str(key).startswith("_") or (present is not None and not present[slot]):
            continue
        row[key] = _row(value, slot) if isinstance(value, dict) else _pick(value, slot)
    return row


def _pick(batch: Any, slot: int) -> Any:
    if isinstance(batch, dict):
        return {key: _pick(part, slot) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(_pick(part, slot) for part in batch)
    return batch[slot] if isinstance(batch, list) or np.ndim(batch) else batch
