"""Tiny real environments whose true values or best policy are known."""

import gymnasium
import numpy as np
from gymnasium import spaces


def box(*shape, low=-np.inf, high=np.inf, dtype=np.float32):
    return spaces.Box(low, high, shape, dtype)


class Counter(gymnasium.Env):
    """Observes (episode, step), and pays the step's number. Even episodes end by time-out."""

    observation_space = box(2)
    action_space = spaces.Discrete(3)

    def __init__(self, length=3):
        self.length, self.episode, self.steps, self.seeds = length, 0, 0, []
        self.closed = False

    def observe(self):
        return np.array([self.episode, self.t], np.float32)

    def info(self):
        return {"t": self.t}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds += [] if seed is None else [seed]
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), self.info()

    def step(self, action):
        assert self.t < self.length, "stepped after the end"
        self.t, self.steps = self.t + 1, self.steps + 1
        end, odd = self.t == self.length, self.episode % 2 == 1
        return self.observe(), float(self.t), end and odd, end and not odd, self.info()

    def close(self):
        self.closed = True


class Serial(Counter):
    """Observes (its first seed, the number of steps that it has taken)."""

    def observe(self):
        return np.array([self.seeds[0] % 2**20, self.steps], np.float32)


class InfoMasked(Counter):
    """One action is legal at each step, and none once the episode is over."""

    def legal(self):
        return (np.arange(3) == (self.t + self.episode) % 3) & (self.t < self.length)

    def info(self):
        return {"action_mask": self.legal().astype(np.int8)}

    def step(self, action):
        assert self.legal()[action], "illegal action"
        return super().step(action)


class MethodMasked(InfoMasked):
    def info(self):
        return {}

    def action_masks(self):
        return self.legal().tolist()


class Sampled(gymnasium.Env):
    """Random members of any observation space. Refuses what is no member of the action space."""

    def __init__(self, observation_space=None, action_space=None):
        self.observation_space = box(2) if observation_space is None else observation_space
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.actions = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action)
        self.t += 1
        terminated = self.np_random.random() < 0.1
        return self.observation_space.sample(), self.np_random.normal(), terminated, self.t > 4, {}


class Faulty(Counter):
    """From its `at`-th step on, `change` rewrites what step returns."""

    def __init__(self, at, change):
        super().__init__()
        self.at, self.change = at, change

    def step(self, action):
        result = super().step(action)
        return self.change(*result) if self.steps >= self.at else result


class Bandit(gymnasium.Env):
    """One step: a context of 0 or 1 is shown as `show` draws it, and `pay` rewards the action."""

    def __init__(self, observation_space, action_space, show, pay):
        self.observation_space, self.action_space = observation_space, action_space
        self.show, self.pay = show, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.context = int(self.np_random.integers(2))
        return self.show(self.context), {}

    def step(self, action):
        return self.show(self.context), float(self.pay(self.context, action)), True, False, {}
