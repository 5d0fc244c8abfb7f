"""The data that moves between layers. T counts steps and B counts slots."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

Arrays = tuple[Any, ...]
"""NumPy arrays on the host; JAX arrays inside compiled code."""

State = dict[str, Any]
"""All that a part needs to go on: nested dicts and lists of arrays and JSON values."""


class Observation(NamedTuple):
    leaves: Arrays  # one array for each leaf of the observation space
    mask: Any = None  # legal actions, flat; None where every action is always legal


class Params(NamedTuple):
    """All that a policy acts with. Observation statistics travel with the weights."""

    weights: Any  # one flat vector
    shifts: Arrays = ()  # for each normalised leaf, its mean
    scales: Arrays = ()  # and one over its standard deviation


class Chunk(NamedTuple):
    """Experience as [T, B, ...] arrays, in the spaces' own dtypes."""

    observation: Observation  # [T + 1, B, ...]; the last row is where the next chunk starts
    first: Any  # [T + 1, B]: this observation begins an episode
    action: Arrays  # as the environment got it
    reward: Any
    terminated: Any
    truncated: Any
    valid: Any  # false on the filler step of next-step autoreset, which is no experience
    final: Arrays  # the true last observation; meaningful only where an episode ended
    extras: Arrays = ()  # whatever else the policy returned
    state: Arrays = ()  # [B, ...]: the policy's state before the first step
    params: Any = None  # the Params that acted

    def inputs(self) -> list[Any]:
        """The columns with T + 1 rows, in the order that a policy takes them."""
        leaves, mask = self.observation
        return [*leaves, self.first] if mask is None else [*leaves, mask, self.first]

    def rewind(self, row: int = -1) -> None:
        """Make the same arrays ready for the steps that follow observation `row`."""
        for column in self.inputs():
            column[0] = column[row]
        self.first[1:] = False
        self.terminated.fill(False)
        self.truncated.fill(False)
        self.valid.fill(True)

    def to_state(self) -> State:
        return copy.deepcopy(self._asdict())

    @classmethod
    def from_state(cls, state: State) -> Self:
        fields = {name: _tuples(value) for name, value in state.items()}
        fields["observation"] = Observation(*fields["observation"])
        fields["params"] = fields["params"] and Params(*fields["params"])
        return cls(**fields)


def _tuples(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_tuples, value))
    return None if value is None else np.array(value)


class Episode(NamedTuple):
    slot: int
    reward: float
    length: int
    success: float | None  # info["is_success"], where the environment gives it


class Noise(NamedTuple):
    """Random numbers that a policy needs for one slot and step. Zeros make it deterministic."""

    kind: str  # "normal" or "gumbel"
    shape: tuple[int, ...]
    held: bool = False  # kept for several steps, as gSDE's matrix is

    def draw(self, generators: Sequence[np.random.Generator], count: int) -> np.ndarray:
        """[count, generator, ...]"""
        drawn = np.empty((count, len(generators), *self.shape), np.float32)
        for slot, generator in enumerate(generators):
            draw = generator.gumbel if self.kind == "gumbel" else generator.normal
            drawn[:, slot] = draw(0.0, 1.0, (count, *self.shape))
        return drawn


@dataclass
class Progress:
    """The counters of a run."""

    steps: int = 0  # real environment steps, summed over slots
    budget: int = 0  # the step at which the run is done
    chunks: int = 0  # chunks collected
    iterations: int = 0  # update phases finished
    updates: int = 0  # passes over a batch: SB3's `n_updates`
    gradient_steps: int = 0

    @property
    def remaining(self) -> float:
        """From 1 down to 0, and never below, though the last rollout may overshoot."""
        return max(0.0, 1 - self.steps / self.budget) if self.budget else 1.0


class Collect(NamedTuple):
    """Take this many steps in every slot."""

    steps: int
    hold_noise: int = -1  # steps between draws of held noise; -1 for once a chunk


class Update(NamedTuple):
    """Learn from the store, in minibatches."""

    epochs: int = 1
    batch_size: int | None = None  # None for all that the store gives
    sequence_length: int | None = None  # consecutive steps that stay together; None for single


class Done(NamedTuple):
    """The budget is spent."""


class Rollout(NamedTuple):
    """A chunk, and the order to learn from it. Row `b * T + t` is step t of slot b."""

    chunk: Chunk
    indices: Any  # [minibatch, step in sequence, sequence] of rows; -1 is padding
    epochs: int
