"""What the loop needs from an algorithm's parts."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from canter.core.records import (
    Arrays,
    Chunk,
    Collect,
    Done,
    Noise,
    Observation,
    Params,
    Progress,
    State,
    Update,
)


class Stateful(Protocol):
    def get_state(self) -> State: ...

    def set_state(self, state: State) -> None: ...


class Policy(Protocol):
    noise: tuple[Noise, ...]
    input_dtypes: tuple[Any, ...]  # what each observation leaf is cast to before `act`

    def initial_state(self, slots: int) -> Arrays: ...

    def act(
        self, params: Params, state: Arrays, observation: Observation, first: Any, noise: Arrays
    ) -> tuple[Arrays, Arrays, Arrays]:
        """Pure, and on a batch. Returns the action, the next state and extras to store.

        The action has an array for each leaf of the action space: a Box's values before any
        clipping, or choices counted from zero.
        """


class Store(Stateful, Protocol):
    def add(self, chunk: Chunk) -> None: ...

    def sample(self, request: Update) -> Any: ...

    def clear(self) -> None:
        """Forget what cannot be learnt from once the episodes start afresh."""


class LearnerState(NamedTuple):
    weights: Any  # one flat vector
    optimiser: Arrays


class Outcome(NamedTuple):
    state: LearnerState  # unchanged when there is a fault
    fault: str | None  # the quantity that was not finite
    updates: int
    gradient_steps: int
    metrics: Callable[[], dict[str, float]]  # read from the device only if someone asks


class Algorithm(Protocol):
    config: Any  # frozen; replaced whole when the user assigns a setting

    @property
    def policy(self) -> Policy: ...

    def make_store(self, seed: int) -> Store: ...

    def initial_weights(self) -> Any: ...

    def initial_optimiser(self) -> Arrays: ...

    def next(self, progress: Progress) -> Collect | Update | Done:
        """The plan: a pure function of the config and the counters."""

    def update(
        self, state: LearnerState, batch: Any, progress: Progress, reward_scale: float | None
    ) -> Outcome:
        """Pure. `reward_scale` is None unless rewards are normalised."""
