"""What the loop needs from an algorithm's parts."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from canter.core.records import (
    Arrays,
    Chunk,
    Collect,
    Done,
    Episode,
    Noise,
    Observation,
    Params,
    Progress,
    Scores,
    State,
    Trial,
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
    added: int  # real steps that it can learn from, or could before they were overwritten

    def add(self, chunk: Chunk) -> None: ...

    def ready(self) -> bool:
        """Whether it has anything to sample."""

    def sample(self, request: Update) -> Any:
        """An asynchronous run's store also has `sample_ahead`, and takes its batch back here."""

    def feedback(self, batch: Any, errors: Any) -> None: ...

    def interrupt(self) -> None:
        """The next chunk does not follow on from the last."""


class LearnerState(NamedTuple):
    weights: Arrays  # a flat vector for each network; the first is the one that acts
    optimiser: Arrays


class Outcome(NamedTuple):
    state: LearnerState  # unchanged when there is a fault
    fault: str | None  # the quantity that was not finite
    updates: int
    gradient_steps: int
    metrics: Callable[[], dict[str, float]]  # put together only if someone asks
    errors: Any = None  # for each item of the batch, where the store wants them


class Context(NamedTuple):
    """For an algorithm whose plan says `Advance`. It has `advance(state, progress, context)`."""

    params: Params
    store: Any
    seed: int
    play: Callable[[Params, Sequence[Trial]], list[Scores]]
    group: int  # episodes that are played side by side
    statistics: Callable[[], dict[str, Any]]  # a copy of the normaliser's


class Advanced(NamedTuple):
    outcome: Outcome
    episodes: list[Episode]  # for the log
    parts: dict[str, float]  # what changes in `Progress.parts`


class Algorithm(Protocol):
    config: Any  # frozen; replaced whole when the user assigns a setting

    @property
    def behaviour(self) -> Policy:
        """What collects: the policy, with any exploration around it."""

    def initial_weights(self) -> Arrays: ...

    def initial_optimiser(self) -> Arrays: ...

    def next(self, progress: Progress) -> Collect | Update | Done:
        """The plan: a pure function of the config and the counters."""

    def update(
        self,
        state: LearnerState,
        batch: Any,
        progress: Progress,
        params: Params,
        reward_scale: float | None,
    ) -> Outcome:
        """Pure. `params` has the observation statistics; `reward_scale` is None without any."""


class Fusible(Algorithm, Protocol):
    """It learns from each rollout in one update, which can be compiled together with the rollout.

    Its config has `request()`, the update that follows every rollout, and `foreseeable`.
    """

    def numbers(self, progress: Progress, reward_scale: float | None) -> dict[str, float]:
        """The hyperparameters of the update at this point of the run."""

    def whole(self, hyper: Any, state: LearnerState, data: tuple[Chunk, Any]) -> tuple:
        """Pure. `hyper` has the numbers and the "count" of minibatches, whose indices `data` has.

        Returns the state, a vector that begins with whether all was finite, and the loss's terms.
        """

    def outcome(self, found: tuple, hyper: Any, epochs: int, count: int) -> Outcome:
        """From what `whole` returned."""
