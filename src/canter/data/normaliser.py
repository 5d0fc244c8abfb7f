"""Running statistics of observations and returns, for `normalize=True`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.core.normalising import Normalising
from canter.core.records import Arrays, Chunk, State

EPSILON = 1e-8
_MANY = 48  # slots, from which NumPy's calls cost less than a loop over floats


class Moments:
    """Mean and variance in float64, merged a batch at a time (Chan et al. 1979)."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.mean, self.variance, self.count = np.zeros(shape), np.ones(shape), 0

    def add(self, rows: np.ndarray) -> None:
        if len(rows):
            self.join(len(rows), rows.mean(0, np.float64), rows.var(0, np.float64))

    def join(self, count: int, mean: np.ndarray, variance: np.ndarray) -> None:
        total = self.count + count
        share, gap = count / total, mean - self.mean
        within = (1 - share) * self.variance + share * variance
        self.variance = within + share * (1 - share) * gap**2
        self.mean, self.count = self.mean + share * gap, total

    @property
    def scale(self) -> np.ndarray:
        return 1 / np.sqrt(self.variance + EPSILON)

    def get_state(self) -> State:
        return {name: np.array(value) for name, value in vars(self).items()}

    def set_state(self, state: State) -> None:
        self.mean, self.variance = np.array(state["mean"]), np.array(state["variance"])
        self.count = int(state["count"])


class Normaliser:
    """Observations are centred and scaled. Rewards are scaled by the discounted return's spread.

    A chunk's observations count only from `merge` on, so that the policy that acted and the
    update that follows see the same statistics.
    """

    def __init__(self, shapes: dict[int, tuple[int, ...]], normalize: Any = True) -> None:
        """`shapes` has the shape of each normalised leaf, under its position."""
        self._observations = {index: Moments(shape) for index, shape in shapes.items()}
        self._returns = Moments(())
        self._running: list[float] = []  # each slot's discounted return so far
        self._waiting: list[np.ndarray] = []
        self.frozen, self._scales_rewards = False, Normalising.of(normalize).norm_reward

    def observe(self, chunk: Chunk, gamma: float) -> None:
        if self.frozen:
            return
        leaves, valid = chunk.observation.leaves, chunk.valid
        # Slot by slot, so that the sums do not depend on how the slots were spread out.
        rows = [leaves[i][:-1].swapaxes(0, 1)[valid.T] for i in self._observations]
        self._waiting = list(map(np.concatenate, zip(self._waiting, rows))) or rows
        ended = chunk.terminated | chunk.truncated
        self._running = self._running or [0.0] * valid.shape[1]
        slots = list(range(valid.shape[1]) if chunk.slots is None else chunk.slots)
        follow = self._by_rows if len(slots) >= _MANY else self._by_slots
        self._returns.add(follow(chunk, slots, ended, gamma))

    def _by_rows(self, chunk: Chunk, slots: list[int], ended: Any, gamma: float) -> np.ndarray:
        """The same numbers as `_by_slots` gives, with no Python for each slot."""
        everyone, returns = np.array(self._running), np.zeros(ended.shape)
        running = np.where(chunk.first[0], 0.0, everyone[slots])
        for t, (reward, valid) in enumerate(zip(chunk.reward, chunk.valid)):
            returns[t] = np.where(valid, gamma * running + reward, running)
            running = np.where(ended[t], 0.0, returns[t])
        everyone[slots] = running
        self._running = everyone.tolist()
        return returns.T[chunk.valid.T]

    def _by_slots(self, chunk: Chunk, slots: list[int], ended: Any, gamma: float) -> np.ndarray:
        """The discounted return at each real step, slot after slot."""
        returns, valid = [], chunk.valid
        for at, slot in enumerate(slots):
            steps, running = valid[:, at], 0.0 if chunk.first[0, at] else self._running[slot]
            for reward, end in zip(chunk.reward[steps, at].tolist(), ended[steps, at].tolist()):
                running = gamma * running + reward
                returns.append(running)
                if end:
                    running = 0.0
            self._running[slot] = running
        return np.array(returns)

    def merge(self) -> None:
        for moments, rows in zip(self._observations.values(), self._waiting):
            moments.add(rows)
        self._waiting = []

    def absorb(self, others: Sequence[Moments]) -> None:
        """Those that a worker has gathered, for each normalised leaf."""
        for ours, theirs in zip(self._observations.values(), others):
            if theirs.count:
                ours.join(theirs.count, theirs.mean, theirs.variance)

    def restart(self) -> None:
        """The running episodes are over without having ended."""
        self._running, self._waiting = [], []

    @property
    def reward_scale(self) -> float | None:
        return float(self._returns.scale) if self._scales_rewards else None

    def shifts_and_scales(self) -> tuple[Arrays, Arrays]:
        moments = self._observations.values()
        return _floats([m.mean for m in moments]), _floats([m.scale for m in moments])

    def statistics(self) -> dict[str, np.ndarray]:
        return {
            f"{owner}.{name}": array
            for owner, moments in self._named().items()
            for name, array in moments.get_state().items()
        }

    def set_statistics(self, arrays: dict[str, np.ndarray]) -> None:
        for owner, moments in self._named().items():
            moments.set_state({name: arrays[f"{owner}.{name}"] for name in moments.get_state()})

    def _named(self) -> dict[str, Moments]:
        observations = {f"observation.{i}": moments for i, moments in self._observations.items()}
        return {**observations, "return": self._returns}

    def get_state(self) -> State:
        """What is under way; `statistics` has what is settled."""
        return {"running": list(self._running), "waiting": list(self._waiting)}

    def set_state(self, state: State) -> None:
        self._running, self._waiting = list(state["running"]), list(state["waiting"])


def _floats(arrays: Sequence[np.ndarray]) -> Arrays:
    return tuple(np.asarray(array, np.float32) for array in arrays)
