"""Train, save, load, evaluate and play; schedules and changed settings."""

import io

import gymnasium as gym
import numpy as np
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.utils import safe_mean, set_random_seed
from stable_baselines3.ppo.policies import MlpPolicy

set_random_seed(0)
env = gym.make("CartPole-v1", render_mode="rgb_array")
model = PPO(MlpPolicy, env, lambda left: 1e-3 * left, n_steps=64, verbose=1, seed=0).learn(128)
assert safe_mean([episode["r"] for episode in model.ep_info_buffer]) > 5
model.save("pole")

custom = {"lr_schedule": lambda _: 0.0, "learning_rate": 1e-4, "clip_range": lambda _: 0.1}
model = PPO.load("pole", env=env, custom_objects=custom, print_system_info=True)
assert model.learning_rate == 1e-4
assert evaluate_policy(model, model.get_env(), n_eval_episodes=2)[0] > 5
assert evaluate_policy(model.policy, Monitor(gym.make("CartPole-v1")), 2)[0] > 5

vec_env = model.get_env()
obs = vec_env.reset()
for _ in range(3):
    action, _ = model.predict(obs, deterministic=True)
    obs, rewards, dones, infos = vec_env.step(action)
assert vec_env.render().shape == (400, 600, 3)

model.ent_coef, model.learning_rate = 0.01, 2e-4
model._setup_lr_schedule()
model.learn(64, reset_num_timesteps=False)
assert model.num_timesteps == 192

model.save(file := io.BytesIO())
file.seek(0)
other = PPO.load(file, device="cpu")
other.set_env(gym.make("CartPole-v1"))
assert np.array_equal(*(each.predict(obs, deterministic=True)[0] for each in (model, other)))
other.learn(64)

weights = model.get_parameters()["policy"]
chosen = {name: 0 * value for name, value in weights.items() if "action" in name}
other.set_parameters({"policy": chosen}, exact_match=False)
assert not any(other.get_parameters()["policy"][name].any() for name in chosen)

options = {"optimizer_class": RMSpropTFLike, "optimizer_kwargs": {"eps": 1e-5}, "net_arch": [8]}
A2C("MlpPolicy", "CartPole-v1", policy_kwargs=options).learn(10)
