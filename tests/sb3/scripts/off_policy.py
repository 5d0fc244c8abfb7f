"""Action noise, the replay, and hindsight goals under a VecNormalize."""

import gymnasium as gym
import numpy as np
from stable_baselines3 import DQN, TD3, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise, VectorizedActionNoise
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her.goal_selection_strategy import GoalSelectionStrategy

SMALL = {"learning_starts": 20, "batch_size": 8, "policy_kwargs": {"net_arch": [8]}, "seed": 0}

noise = VectorizedActionNoise(NormalActionNoise(np.zeros(1), 0.1 * np.ones(1)), 2)
env = make_vec_env("Pendulum-v1", 2)
model = TD3("MlpPolicy", env, action_noise=noise, replay_buffer_class=ReplayBuffer, **SMALL)
model.learn(30).save("swing")
model.save_replay_buffer("swing_replay")

model = TD3.load("swing", env)
assert model.replay_buffer.size() == 0
model.load_replay_buffer("swing_replay")
assert (model.replay_buffer.size(), model.replay_buffer.pos) == (15, 15)
obs = env.reset()
following, rewards, dones, infos = env.step(np.full((2, 1), 1.0))
model.replay_buffer.add(obs, following, np.full((2, 1), 0.5), rewards, dones, infos)
assert model.replay_buffer.actions[15].tolist() == [[0.5], [0.5]]
batch = model.replay_buffer.sample(5)
assert (batch.observations.shape, batch.rewards.shape) == ((5, 3), (5, 1))
model.learn(4, reset_num_timesteps=False)


class Line(gym.Env):
    keys = "observation", "achieved_goal", "desired_goal"
    observation_space = gym.spaces.Dict({key: gym.spaces.Box(0, 200, (1,)) for key in keys})
    action_space = gym.spaces.Discrete(2)

    def observe(self):
        return dict(zip(self.keys, np.float32([[self.t], [self.at], [103]])))

    def reset(self, seed=None, options=None):
        self.t, self.at = 0, 100
        return self.observe(), {}

    def step(self, action):
        self.t, self.at = self.t + 1, self.at + action
        return self.observe(), -float(self.at != 103), False, self.t == 5, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        assert achieved_goal.min() >= 100, "the goals must be raw"
        return -np.float32(achieved_goal != desired_goal)[..., 0]


goals = {"n_sampled_goal": 4, "goal_selection_strategy": GoalSelectionStrategy.FUTURE}
env = VecNormalize(make_vec_env(Line))
hindsight = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": goals}
model = DQN("MultiInputPolicy", env, **hindsight, **SMALL).learn(32)
assert 0 < model.exploration_rate < 1
