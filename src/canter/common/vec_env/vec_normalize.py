"""Normalising outside the model, as SB3 does it. `normalize=True` keeps it inside."""

import copy
from pathlib import Path
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from canter.api.sb3 import statistics
from canter.api.sb3.vec_env import VecEnvWrapper
from canter.core.errors import SettingError, SpaceError, brief
from canter.core.settings import flag, real
from canter.core.spaces import Layout, space_from_state
from canter.envs.interface import layers
from canter.run import archive
from canter.run.folder import check_path


class RunningMeanStd:
    """It starts from mean 0 and variance 1, with the weight of `epsilon` samples."""

    def __init__(self, epsilon: float = 1e-4, shape: tuple[int, ...] = ()) -> None:
        self.mean, self.var, self.count = np.zeros(shape), np.ones(shape), epsilon

    def update(self, arr: np.ndarray) -> None:
        if len(arr) == 1:
            self.update_from_moments(arr[0], 0.0, 1)
        else:
            self.update_from_moments(arr.mean(0), arr.var(0), len(arr))

    def update_from_moments(self, batch_mean: Any, batch_var: Any, batch_count: float) -> None:
        self.count += batch_count
        share, gap = batch_count / self.count, batch_mean - self.mean
        self.var = (1 - share) * (self.var + share * gap * gap) + share * batch_var
        self.mean = self.mean + share * gap

    def combine(self, other: "RunningMeanStd") -> None:
        self.update_from_moments(other.mean, other.var, other.count)

    def copy(self) -> Self:
        return copy.deepcopy(self)


class VecNormalize(VecEnvWrapper):
    """Centres and scales observations, and scales rewards by the discounted return's spread."""

    def __init__(
        self,
        venv: Any,
        training: bool = True,
        norm_obs: bool = True,
        norm_reward: bool = True,
        clip_obs: float = 10.0,
        clip_reward: float = 10.0,
        gamma: float = 0.99,
        epsilon: float = 1e-8,
        norm_obs_keys: list[str] | None = None,
    ) -> None:
        super().__init__(venv)
        self.training, self.norm_obs = flag("training", training), flag("norm_obs", norm_obs)
        self.norm_reward, self.gamma = flag("norm_reward", norm_reward), real(0, 1)("gamma", gamma)
        self.clip_obs, self.clip_reward = float(clip_obs), float(clip_reward)
        self.epsilon, self.norm_obs_keys = real(0)("epsilon", epsilon), norm_obs_keys
        self.ret_rms, self.returns = RunningMeanStd(), np.zeros(self.num_envs)
        self.old_obs: Any = None
        self.old_reward = np.zeros(0)
        self.old_finals: dict[int, Any] = {}  # raw, of the episodes that the last step ended
        if self.norm_obs:
            self._prepare_observations(venv.observation_space)

    def _prepare_observations(self, space: Any) -> None:
        self.obs_rms: Any
        if isinstance(space, spaces.Dict):
            self.norm_obs_keys = keys = self.norm_obs_keys or list(space.keys())
            seen = {key: self._as_seen(space.spaces.get(key), f" under {key!r}") for key in keys}
            self.obs_rms = {key: RunningMeanStd(shape=box.shape) for key, box in seen.items()}
            self.observation_space = spaces.Dict(list((dict(space.spaces) | seen).items()))
        elif self.norm_obs_keys is not None:
            raise SettingError("norm_obs_keys needs a Dict observation. Remove it otherwise.")
        else:
            self.observation_space = self._as_seen(space, "")
            self.obs_rms = RunningMeanStd(shape=space.shape)

    def _as_seen(self, space: Any, where: str) -> Any:
        if not isinstance(space, spaces.Box):
            raise SpaceError(
                f"VecNormalize normalises Boxes, and the observation{where} is {brief(space)}. "
                "Name the Boxes in norm_obs_keys, or pass norm_obs=False."
            )
        if space.dtype is not None and space.dtype.kind == "f":
            return space
        return spaces.Box(-self.clip_obs, self.clip_obs, space.shape, np.float32)

    def _each(self, change: Any, obs: Any) -> Any:
        if not self.norm_obs:
            return copy.deepcopy(obs)
        if isinstance(self.obs_rms, dict):
            return obs | {key: change(obs[key], rms) for key, rms in self.obs_rms.items()}
        return change(obs, self.obs_rms)

    def _normalised(self, obs: Any, rms: RunningMeanStd) -> np.ndarray:
        scaled = (obs - rms.mean) / np.sqrt(rms.var + self.epsilon)
        return np.minimum(np.maximum(scaled, -self.clip_obs), self.clip_obs).astype(np.float32)

    def normalize_obs(self, obs: Any) -> Any:
        return self._each(self._normalised, obs)

    def unnormalize_obs(self, obs: Any) -> Any:
        return self._each(lambda x, rms: x * np.sqrt(rms.var + self.epsilon) + rms.mean, obs)

    @property
    def _reward_spread(self) -> Any:
        return (self.ret_rms.var + self.epsilon) ** 0.5

    def normalize_reward(self, reward: Any) -> np.ndarray:
        if self.norm_reward:
            bound = self.clip_reward
            reward = np.minimum(np.maximum(reward / self._reward_spread, -bound), bound)
        return np.array(reward, np.float32)

    def unnormalize_reward(self, reward: Any) -> Any:
        return reward * self._reward_spread if self.norm_reward else reward

    def get_original_obs(self) -> Any:
        return copy.deepcopy(self.old_obs)

    def get_original_reward(self) -> np.ndarray:
        return self.old_reward.copy()

    def _observe(self, obs: Any) -> Any:
        self.old_obs = obs
        if self.training and self.norm_obs:
            self._each(lambda x, rms: rms.update(x), obs)
        return self.normalize_obs(obs)

    def reset(self) -> Any:
        self.returns = np.zeros(self.num_envs)
        return self._observe(self.venv.reset())

    def step_wait(self) -> Any:
        obs, rewards, dones, infos = self.venv.step_wait()
        obs, self.old_reward, self.old_finals = self._observe(obs), rewards, {}
        if self.training:
            self.returns = self.returns * self.gamma + rewards
            self.ret_rms.update(self.returns)
        for slot in np.nonzero(dones)[0].tolist():
            self.returns[slot] = 0
            if (final := infos[slot].get("terminal_observation")) is not None:
                self.old_finals[slot] = final
                infos[slot]["terminal_observation"] = self.normalize_obs(final)
        return obs, self.normalize_reward(rewards), dones, infos

    def save(self, save_path: Any) -> None:
        """Under exactly this name. Whatever its suffix, the file holds no pickle."""
        path = Path(check_path("save_path", save_path))
        archive.write(path, statistics.describe(self), statistics.KIND)

    @staticmethod
    def load(load_path: Any, venv: Any) -> "VecNormalize":
        """From a file of `save`'s, or of SB3's. None of it is run."""
        saved = statistics.read(load_path)
        made = VecNormalize(venv, **saved["options"] | {"norm_obs": bool(saved["observations"])})
        theirs = Layout(space_from_state(saved["space"]), "observation")
        if not theirs.matches(Layout(made.observation_space, "observation"), exactly=False):
            raise SpaceError(
                f"The statistics in {load_path} are for the observation space "
                f"{brief(theirs.space)}, not {brief(venv.observation_space)}."
            )
        statistics.give(made, saved)
        made.norm_obs = saved["options"]["norm_obs"]
        return made


def sync_envs_normalization(env: Any, eval_env: Any) -> None:
    """Give each VecNormalize in `eval_env` the statistics of its counterpart in `env`."""
    ours, theirs = ([x for x in layers(y) if isinstance(x, VecNormalize)] for y in (env, eval_env))
    if len(ours) != len(theirs):
        raise SettingError("Only one of the two has a VecNormalize. Wrap both in the same way.")
    for source, target in zip(ours, theirs):
        statistics.give(target, statistics.describe(source))
