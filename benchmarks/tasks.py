"""Tasks made to prove one ability each."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Cue(gymnasium.Env):
    """A cue is shown once, `delay` steps before the choice. Naming it pays 1.

    The observation is (cue is left, cue is right, choose now). No policy without memory can be
    right more than half of the time.
    """

    observation_space = spaces.Box(0, 1, (3,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, delay=10):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return np.eye(3, dtype=np.float32)[self.cue], {}

    def step(self, action):
        chose, self.t = self.t == self.delay, self.t + 1
        observation = np.array([0, 0, self.t == self.delay], np.float32)
        return observation, float(chose and action == self.cue), chose, False, {}
