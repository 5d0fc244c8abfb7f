"""Check an environment of your own, train in it, and use the saved agent."""

import gymnasium
import numpy as np

import canter
from canter.common.env_checker import check_env


class Thermostat(gymnasium.Env):
    """Heat or cool a room toward a temperature. The observation is how far off it is."""

    observation_space = gymnasium.spaces.Box(-20, 20, (1,), np.float32)
    action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.error, self.minutes = self.np_random.uniform(-3, 3), 0
        return np.float32([self.error]), {}

    def step(self, action):
        self.error += float(action[0]) + self.np_random.normal(0, 0.05)
        self.minutes += 1
        return np.float32([self.error]), -abs(self.error), False, self.minutes == 10, {}


def main():
    check_env(Thermostat())
    model = canter.PPO("auto", Thermostat, n_envs=4, n_steps=64, learning_rate=1e-3, seed=0)
    before, _ = canter.evaluate_policy(model, Thermostat, seed=0)
    model.learn(5_000, progress_bar=True).save("thermostat")

    model = canter.load("thermostat")
    after, _ = canter.evaluate_policy(model, Thermostat, seed=0)
    action, _ = model.predict([2.0], deterministic=True)
    print(f"The return went from {before:.1f} to {after:.1f}. Two degrees too warm: {action}.")
    return before, after


if __name__ == "__main__":
    main()
