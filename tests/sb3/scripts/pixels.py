"""Atari with stacked frames, and a film."""

import os

import ale_py
import gymnasium as gym
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.vec_env import VecFrameStack, VecTransposeImage, VecVideoRecorder

gym.register_envs(ale_py)
env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", n_envs=1, seed=0), n_stack=4)
options = {"features_extractor_class": NatureCNN, "features_extractor_kwargs": {"features_dim": 8}}
model = DQN(
    "CnnPolicy", env, buffer_size=50, learning_starts=6, batch_size=2, policy_kwargs=options
)
model.learn(8)
obs = env.reset()
turned = VecTransposeImage(env).reset()
assert (obs.shape, turned.shape) == ((1, 84, 84, 4), (1, 4, 84, 84))
assert model.predict(obs)[0].shape == model.predict(turned)[0].shape == (1,)

env = VecVideoRecorder(make_vec_env("CartPole-v1", 2), "films", lambda step: step == 0, 3, "pole")
env.reset()
for _ in range(5):
    env.step([0, 1])
env.close()
assert os.listdir("films") == ["pole-step-0-to-step-3.mp4"]
