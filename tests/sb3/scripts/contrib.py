"""sb3-contrib: masks, memory and quantiles."""

import gymnasium as gym
import numpy as np
from sb3_contrib import QRDQN, TQC, MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.maskable.utils import get_action_masks
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.monitor import Monitor


class OnlyRight(gym.Wrapper):
    def step(self, action):
        assert action == 1
        return self.env.step(action)


def make():
    return ActionMasker(Monitor(OnlyRight(gym.make("CartPole-v1"))), lambda env: [False, True])


model = MaskablePPO(MaskableActorCriticPolicy, env := make(), n_steps=64, seed=0)
model.learn(64, MaskableEvalCallback(make(), eval_freq=32), use_masking=True)
assert evaluate_policy(model, env, n_eval_episodes=2, warn=False)[0] < 12
model.save("masked")
obs, _ = env.reset()
assert MaskablePPO.load("masked").predict(obs, action_masks=get_action_masks(env))[0] == 1

model = RecurrentPPO("MlpLstmPolicy", "CartPole-v1", policy_kwargs={"lstm_hidden_size": 8})
assert model.learn(128).num_timesteps == 128
vec_env, states = model.get_env(), None
obs, starts = vec_env.reset(), np.ones(1, bool)
for _ in range(3):
    action, states = model.predict(obs, state=states, episode_start=starts, deterministic=True)
    obs, _, starts, _ = vec_env.step(action)
assert states[0].any()

small = {"learning_starts": 8, "batch_size": 4, "policy_kwargs": {"net_arch": [8]}}
QRDQN("MlpPolicy", "CartPole-v1", **small).learn(12).save("quantiles")
assert QRDQN.load("quantiles").exploration_final_eps == 0.01
TQC("MlpPolicy", "Pendulum-v1", top_quantiles_to_drop_per_net=3, **small).learn(10)
