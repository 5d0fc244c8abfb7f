"""Monitor files read during training, plots, checkpoints, evaluation and events."""

import os

import gymnasium as gym
import matplotlib
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common import results_plotter
from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    CheckpointCallback,
    EvalCallback,
    EveryNTimesteps,
    LogEveryNTimesteps,
    StopTrainingOnMaxEpisodes,
    StopTrainingOnRewardThreshold,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.results_plotter import load_results, ts2xy
from stable_baselines3.common.vec_env import VecNormalize


class Watch(BaseCallback):
    episodes = rollouts = 0

    def _on_step(self):
        if self.locals["dones"][0]:
            self.episodes += 1
            steps, returns = ts2xy(load_results("log"), "timesteps")
            assert (steps[-1], len(returns)) == (self.num_timesteps, self.episodes)
            assert returns[-1] == self.locals["infos"][0]["episode"]["r"]
        assert self.locals["values"].shape == (1, 1) and self.locals["log_probs"].item() < 0
        assert self.locals["n_steps"] == (self.n_calls - 1) % 64
        return True

    def _on_rollout_end(self):
        assert self.locals["rollout_buffer"].rewards.sum() == 64
        assert ("train/loss" in self.logger.name_to_value) == (self.rollouts > 0)
        self.rollouts += 1


os.makedirs("log")
model = PPO("MlpPolicy", Monitor(gym.make("CartPole-v1"), "log"), n_steps=64, seed=0)
model.learn(128, [Watch(), LogEveryNTimesteps(1000)])
matplotlib.use("agg")
results_plotter.plot_results(["log"], 100, results_plotter.X_TIMESTEPS, "PPO")
matplotlib.pyplot.savefig("curve.png")

env, eval_env = (VecNormalize(make_vec_env("CartPole-v1", n)) for n in (2, 1))
saver = CheckpointCallback(32, "saves", "pole", save_replay_buffer=True, save_vecnormalize=True)
scorer = EvalCallback(eval_env, eval_freq=16, log_path="scores", best_model_save_path="scores")
event = EveryNTimesteps(48, CheckpointCallback(1, "events"))
model = PPO("MlpPolicy", env, n_steps=32, seed=0).learn(64, CallbackList([saver, scorer, event]))
assert sorted(os.listdir("saves")) == ["pole_64_steps.zip", "pole_vecnormalize_64_steps.pkl"]
assert os.listdir("events") == ["rl_model_48_steps.zip"] and os.path.exists("scores/best_model.zip")
assert np.load("scores/evaluations.npz")["timesteps"].tolist() == [32, 64]
VecNormalize.load("saves/pole_vecnormalize_64_steps.pkl", make_vec_env("CartPole-v1"))

stop = StopTrainingOnRewardThreshold(reward_threshold=5)
model.learn(640, EvalCallback(eval_env, callback_on_new_best=stop, eval_freq=10))
assert model.num_timesteps == 20
assert model.learn(6400, StopTrainingOnMaxEpisodes(1)).num_timesteps < 640
