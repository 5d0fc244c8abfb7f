"""The data that moves between layers. T counts steps and B counts slots."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from canter.core.errors import warn

Arrays = tuple[Any, ...]
"""NumPy arrays on the host; JAX arrays inside compiled code."""

State = dict[str, Any]
"""All that a part needs to go on: nested dicts and lists of arrays and JSON values."""

PARTS = "canter/returns"  # in an episode's last info: `Episode.parts`, with None for its own return
CLIP = 10.0  # normalised observations and rewards stay within this, as in SB3
LEAD = 64  # a minibatch that is drawn ahead misses at most the newest 1/64 of a replay


def savable(info: Any) -> Any:
    """A copy of an environment's `info`, with None for whatever no file can hold."""
    if isinstance(info, dict):
        return {savable(key): savable(value) for key, value in info.items()}
    if isinstance(info, list | tuple):
        return (list if isinstance(info, list) else tuple)(map(savable, info))
    if isinstance(info, np.ndarray | np.generic) and info.dtype.kind in "biuf":
        return info.copy()
    if info is None or isinstance(info, int | float | str):
        return info
    warn(f"An info holds a {type(info).__name__}, which a saved replay has as None.")
    return None


class Observation(NamedTuple):
    leaves: Arrays  # one array for each leaf of the observation space
    mask: Any = None  # legal actions, flat; None where every action is always legal


class Params(NamedTuple):
    """All that a policy acts with. Observation statistics travel with the weights."""

    weights: Any  # one flat vector
    shifts: Arrays = ()  # for each normalised leaf, its mean
    scales: Arrays = ()  # and one over its standard deviation
    others: Arrays = ()  # the learner's further vectors, such as a critic's weights

    def flat(self) -> Arrays:
        return (self.weights, *self.shifts, *self.scales, *self.others)


class Stacking(NamedTuple):
    """How each observation is made of the last few frames."""

    frames: int
    # For each leaf: the axis, counted from the end, and the frame that stands before an episode's
    # first, or None where the first is repeated.
    leaves: tuple[tuple[int, Any], ...]


class Chunk(NamedTuple):
    """Experience as [T, B, ...] arrays, in the spaces' own dtypes."""

    observation: Observation  # [T + 1, B, ...]; the last row is where the next chunk starts
    first: Any  # [T + 1, B]: this observation begins an episode
    action: Arrays  # as the environment got it
    reward: Any
    terminated: Any
    truncated: Any
    valid: Any  # false on the filler step of next-step autoreset, which is no experience
    # The true last observation, where an episode ended; then its mask, if the store wants that.
    final: Arrays
    extras: Arrays = ()  # whatever else the policy returned
    state: Arrays = ()  # [B, ...]: the policy's state before the first step
    params: Any = None  # the Params that acted
    infos: Any = None  # [T][B] dicts, where a store asks for them
    errors: Any = None  # the actor's own estimates, for first priorities
    slots: Any = None  # [B]: which each column is, unless they are all the run's, in order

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

    def part(self, start: int, stop: int) -> "Chunk":
        """A view of these steps, without the policy's state."""
        steps, rows = slice(start, stop), slice(start, stop + 1)
        leaves, mask = self.observation
        return Chunk(
            Observation(tuple(x[rows] for x in leaves), None if mask is None else mask[rows]),
            self.first[rows],
            tuple(x[steps] for x in self.action),
            self.reward[steps],
            self.terminated[steps],
            self.truncated[steps],
            self.valid[steps],
            final=tuple(x[steps] for x in self.final),
            extras=tuple(x[steps] for x in self.extras),
            infos=self.infos and self.infos[steps],
            errors=None if self.errors is None else self.errors[steps],
            slots=self.slots,
        )

    def columns(self, chosen: slice | np.ndarray) -> "Chunk":
        """These slots, without the infos. Indices give a copy, and a slice a view."""
        return self._combined(
            [self], lambda parts, axis: parts[0][(slice(None),) * axis + (chosen,)]
        )

    @classmethod
    def joined(cls, chunks: Sequence["Chunk"]) -> "Chunk":
        """The same steps of several groups of slots, side by side."""
        infos = [chunk.infos for chunk in chunks]
        rows = infos[0] and [[info for part in row for info in part] for row in zip(*infos)]
        return cls._combined(chunks, np.concatenate)._replace(infos=rows)

    @classmethod
    def _combined(cls, chunks: Sequence["Chunk"], combine: Callable[[Any, int], Any]) -> "Chunk":
        """`combine` takes one array from each chunk, and their axis of slots."""

        def each(parts: Sequence[Any], axis: int) -> Any:
            if isinstance(parts[0], tuple):
                return tuple(each(inner, axis) for inner in zip(*parts))
            return None if parts[0] is None else combine(parts, axis)

        observations, *columns, states, _, _, errors, slots = zip(*chunks)
        steps: Any = [each(column, 1) for column in columns]
        rest = each(states, 0), None, None, each(errors, 1), each(slots, 0)
        return cls._make([Observation(*each(observations, 1)), *steps, *rest])

    def to_state(self) -> State:
        arrays = {name: as_arrays(x) for name, x in zip(self._fields, self) if name != "infos"}
        return {**arrays, "infos": savable(self.infos)}

    @classmethod
    def from_state(cls, state: State) -> Self:
        fields = {name: as_arrays(value) for name, value in state.items() if name != "infos"}
        fields["observation"] = Observation(*fields["observation"])
        fields["params"] = fields["params"] and Params(*fields["params"])
        return cls(**fields, infos=state["infos"])


def map_arrays(function: Callable[..., Any], *records: Any) -> Any:
    """Apply it to the matching arrays of like records, without JAX. A None stays None."""
    if isinstance(like := records[0], tuple):
        return getattr(like, "_make", tuple)(map_arrays(function, *x) for x in zip(*records))
    return None if like is None else function(*records)


def as_arrays(value: Any) -> Any:
    """Copies, in plain tuples."""
    if isinstance(value, list | tuple):
        return tuple(map(as_arrays, value))
    return None if value is None else np.array(value)


class Episode(NamedTuple):
    slot: int
    reward: float
    length: int
    success: float | None  # info["is_success"], where the environment gives it
    numbers: dict[str, float] | None = None  # those that `info_keys` picks
    parts: dict[Any, float] | None = None  # the return of each agent, or under its partner
    record: dict[str, Any] | None = None  # a monitor's info["episode"]; no file keeps it

    def saved(self) -> list[Any]:
        return list(self[:-1])


class Noise(NamedTuple):
    """Random numbers that a policy needs for one slot and step. Zeros make it deterministic.

    The kinds are "normal", "gumbel", and "epsilon": all zeros, or with probability epsilon all
    uniform in (0, 1].
    """

    kind: str
    shape: tuple[int, ...]
    held: str = "step"  # or "rollout", as gSDE's matrix is, or "episode"
    by_row: bool = False  # the first axis is of agents, and each explores on its own

    def draw(
        self, generators: Sequence[np.random.Generator], count: int, epsilon: Any = 0.0
    ) -> np.ndarray:
        """[count, generator, ...]. `epsilon` is one number, or a list with each generator's."""
        if self.by_row:
            rows, *shape = self.shape
            flat = Noise(self.kind, tuple(shape)).draw(generators, count * rows, epsilon)
            return flat.reshape(count, rows, len(generators), *shape).swapaxes(1, 2).copy()
        drawn = np.zeros((count, len(generators), *self.shape), np.float32)
        for slot, generator in enumerate(generators):
            if self.kind == "epsilon":
                share = epsilon[slot] if isinstance(epsilon, list) else epsilon
                for row, chance in enumerate(generator.random(count).tolist()):
                    if chance < share:
                        drawn[row, slot] = 1 - generator.random(self.shape)
            else:
                draw = generator.gumbel if self.kind == "gumbel" else generator.normal
                drawn[:, slot] = draw(0.0, 1.0, (count, *self.shape))
        return drawn


@dataclass(slots=True)
class Progress:
    """The counters of a run. Steps are real environment steps, summed over slots."""

    steps: int = 0
    budget: int = 0  # the step at which the run is done
    iterations: int = 0  # rollouts collected and learnt from
    # These go on when the others restart:
    lifetime: int = 0  # steps handed to the store
    stored: int = 0  # of those, the ones that the present store has seen
    updates: int = 0  # passes over a batch: SB3's `n_updates`
    gradient_steps: int = 0
    # And these describe the iteration under way:
    collecting: bool = False  # its rollout has begun
    due: bool = False  # and is complete
    rollout_steps: int = 0
    rollout_episodes: int = 0  # counted only where the rollout is measured in them
    minibatches: int = 0  # gradient steps taken
    parts: dict[str, float] = field(default_factory=dict)  # an algorithm's own, which also go on

    @property
    def remaining(self) -> float:
        """From 1 down to 0, and never below, though the last rollout may overshoot."""
        return max(0.0, 1 - self.steps / self.budget) if self.budget else 1.0

    @property
    def spent(self) -> bool:
        """The budget is used up, and no rollout is left to finish."""
        return self.steps >= self.budget and not self.collecting

    def end_iteration(self) -> None:
        self.collecting = self.due = False
        self.rollout_steps = self.rollout_episodes = self.minibatches = 0

    def restart(self) -> None:
        self.steps = self.budget = self.iterations = 0


class Appraisal(NamedTuple):
    """How an actor works out each step's error from the values that it saw."""

    n_steps: int
    gamma: float
    rescaled: bool = False  # the values are those of `ops.rescaling`
    reward_scale: float | None = None


class Collect(NamedTuple):
    """Take this many steps in every slot."""

    steps: int
    hold_noise: int = -1  # steps between draws of noise that is held; -1 for once a chunk
    episodes: int = 0  # if set, the rollout is this many episodes, in chunks of up to `steps`
    epsilon: float = 0.0
    scripted_until: int = 0  # before this step a script acts in the policy's place
    scripted_steps: int = 0  # and for so many from the chunk's start
    keep_infos: bool = False
    epsilon_spread: float = 0.0  # slot i of N has epsilon ** (1 + this * i / (N - 1))
    appraisal: Appraisal | None = None
    turn: int | None = None  # for environments that change their partner

    def epsilons(self, slots: range, total: int) -> list[float]:
        return [self.epsilon ** (1 + self.epsilon_spread * i / max(total - 1, 1)) for i in slots]

    def scripted_from(self, start: int) -> int:
        """The step at which the policy takes over, in a chunk that begins at `start`."""
        return max(self.scripted_until, start + self.scripted_steps)


class Update(NamedTuple):
    """Learn from the store, in minibatches."""

    batch_size: int | None = None  # None for all that the store gives
    last: bool = True  # it ends the iteration
    # From a rollout:
    epochs: int = 1
    sequence_length: int | None = None  # consecutive steps that stay together; None for single
    # From a replay:
    minibatches: int = 1  # none, while the replay fills
    block: int = 1  # the number dealt, which may be more: it keeps the compiled shapes fixed
    gamma: float = 1.0
    beta: float = 1.0  # the exponent of importance weights
    noise: tuple[tuple[int, ...], ...] = ()  # shapes of normal numbers for each minibatch
    offline: bool = False  # its gradient steps count as the run's steps
    # The store may draw `ahead.stop` minibatches, and deal these to this update and the next ones.
    ahead: range | None = None


class Advance(NamedTuple):
    """Let the algorithm run an iteration of its own: see `protocols.Context`."""


class Trial(NamedTuple):
    """Whole episodes, each of its own candidate: by default, of the published weights."""

    seeds: list[int]  # of the environment
    cap: int  # steps, after which an episode is cut
    rows: Any = None  # the candidates' weights
    key: int = 0  # or else they are pairs of mirrored perturbations, drawn from this seed,
    sigma: float = 0.0  # with this deviation
    hold: int = 0  # or else actions are random, held for so many steps, and recorded
    observed: bool = False  # it counts toward the observation statistics

    def noise(self, size: int) -> np.ndarray:
        shape = len(self.seeds) // 2, size
        return np.random.default_rng(self.key).standard_normal(shape, np.float32)

    def weights(self, published: np.ndarray) -> np.ndarray:
        if self.rows is not None:
            return self.rows
        rows = np.tile(published, (len(self.seeds), 1))
        if self.sigma:
            shifts = np.float32(self.sigma) * self.noise(len(published))
            rows[0::2] += shifts
            rows[1::2] -= shifts
        return rows


class Recorded(NamedTuple):
    observations: Arrays  # one more than the steps
    actions: Arrays
    rewards: Any
    terminated: bool


class Scores(NamedTuple):
    """What comes back from a trial."""

    episodes: list[Episode]
    moments: list[Any]  # of each normalised leaf
    recorded: list[Recorded]
    steps: int
    seconds: float  # in the environments


class Done(NamedTuple):
    """The budget is spent."""


class Rollout(NamedTuple):
    """A chunk, and the order to learn from it. Row `b * T + t` is step t of slot b."""

    chunk: Chunk
    indices: Any  # [minibatch, step in sequence, sequence] of rows; -1 is padding
    epochs: int


class Unrolls(NamedTuple):
    """Each column of the chunk is an unroll, which is learnt from whole."""

    chunk: Chunk
    indices: Any  # [minibatch, column]; -1 is padding
    epochs: int


class Transitions(NamedTuple):
    """The target of each is `reward + discount * value(next_observation)`."""

    observation: Observation
    action: Arrays
    reward: Any
    discount: Any  # zero where the episode terminated
    next_observation: Observation


class Sequences(NamedTuple):
    """Runs of L steps, with time as the last of the leading axes."""

    observation: Observation  # burn-in + L + n: those to bootstrap from are in it too
    restart: Any  # as long: the state is zero here, since the episode has only now begun
    action: Arrays  # L, as are the next four
    reward: Any
    discount: Any
    following: Any  # where the step's next observation is, counted from the first of the L
    valid: Any
    state: Arrays = ()  # the policy's, before the first observation; empty for zeros
    behaviour: Any = None  # L: the log-probability that each action had when it was taken


class Replayed(NamedTuple):
    """Minibatches from a replay: each array starts with [minibatch, row]."""

    data: Transitions | Sequences
    weights: Any  # importance weights, or None
    noise: Arrays
    numbers: Any  # of the items, for feedback; only as many minibatches as were asked for
    origins: Any = None  # where each item is, in a replay that is split
    at: int | None = None  # this update's minibatch, where the later ones are for those to come
