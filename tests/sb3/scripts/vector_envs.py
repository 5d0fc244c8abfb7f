"""Several copies, processes, wrappers, normalising, and reaching the live environments."""

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecCheckNan,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    sync_envs_normalization,
)
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn, VecEnvWrapper


class Hill(gym.Env):
    observation_space = gym.spaces.Box(-100, 100, (2,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)
    slope = 1.0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.float32([self.slope, 0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.slope, self.t]), self.slope, False, self.t == 5, {}

    def set_slope(self, slope):
        self.slope, before = slope, self.slope
        return before


class Halved(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self.venv.step_wait()
        return obs, rewards / 2, dones, infos


class Steeper(BaseCallback):
    def _on_step(self):
        if self.n_calls == 10:
            assert self.training_env.env_method("set_slope", 3.0) == [1.0, 1.0]
        if self.locals["dones"][0]:
            info = self.locals["infos"][0]
            assert info["TimeLimit.truncated"] and info["terminal_observation"][-1] == 5
        return True


def train(env):
    return PPO("MlpPolicy", env, n_steps=16, batch_size=32, n_epochs=1, seed=0)


if __name__ == "__main__":
    check_env(Hill())
    for kind in DummyVecEnv, SubprocVecEnv:
        env = make_vec_env(Hill, n_envs=2, seed=0, vec_env_cls=kind)
        model = train(env).learn(64, Steeper())
        assert env.get_attr("slope") == [3.0, 3.0] and model.ep_info_buffer[-1]["r"] == 15
        env.set_attr("note", "x", indices=1)
        assert env.get_attr("note", 1) == ["x"]
        env.close()

    model.save("hill")
    PPO.load("hill", env=make_vec_env(Hill, n_envs=4)).learn(64)

    env = VecFrameStack(VecMonitor(VecCheckNan(Halved(DummyVecEnv([Hill, Hill])))), 2)
    assert train(env).learn(32).ep_info_buffer[-1]["r"] == 2.5

    env = VecNormalize(make_vec_env(Hill, 2), clip_obs=5.0)
    model = train(env).learn(32)
    model.save("scaled")
    model.get_vec_normalize_env().save("scaled.pkl")
    again = VecNormalize.load("scaled.pkl", make_vec_env(Hill))
    again.training = again.norm_reward = False
    model = PPO.load("scaled", env=again)
    assert again.clip_obs == 5 and np.array_equal(again.obs_rms.mean, env.obs_rms.mean)
    sync_envs_normalization(env, fresh := VecNormalize(make_vec_env(Hill), clip_obs=5.0))
    assert np.array_equal(fresh.normalize_obs(np.ones(2)), again.normalize_obs(np.ones(2)))
