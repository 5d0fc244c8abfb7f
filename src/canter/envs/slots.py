"""`Slots`: what a model knows of its environments, wherever they run."""

import abc
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from canter.core.errors import SpaceError, brief
from canter.core.records import Episode, Stacking
from canter.core.roster import Roster
from canter.core.spaces import Layout


class Traits(NamedTuple):
    """Of one slot's environment."""

    name: str
    observation_space: Any
    action_space: Any
    classes: set[str]  # the names of its own, its wrappers' and their bases
    stacking: Stacking | None
    constants: dict[str, float]  # as it was handed over
    time_limit: int | None
    monitored: bool  # info["episode"] has the true totals
    has_curriculum: bool = False
    roster: Roster | None = None  # where it has several agents


class Slots(abc.ABC):
    def __init__(self, traits: Traits, count: int) -> None:
        self.traits, self.name, self.count = traits, traits.name, count
        self.observations = Layout(traits.observation_space, "observation")
        self.actions = Layout(traits.action_space, "action")
        self.use_masking: bool | None = None  # None: if the environment offers masks
        self.masked = False
        self.final_masks = False  # keep the mask of a time-out's last observation
        self.info_keys: Mapping[str, str] = {}
        self.steps = 0  # real steps, summed over slots
        self.finished: list[Episode] = []  # the caller empties it

    @abc.abstractmethod
    def info(self, slot: int) -> dict[str, Any]:
        """The info of the slot's last step."""

    @abc.abstractmethod
    def tell(self, progress: float, mean_return: float | None) -> None:
        """Call each environment's `set_training_progress`."""

    @abc.abstractmethod
    def find_method(self, name: str) -> Any:
        """The first copy's method of this name, from under any wrappers; or None."""

    @abc.abstractmethod
    def statistics(self) -> list[Any]:
        """Those of the first copy's normalising wrappers."""

    @abc.abstractmethod
    def close(self) -> None:
        """Close what Canter made. What the user made stays open."""

    def refresh(self) -> None:  # noqa: B027
        """Take up what the user has changed in a JAX environment since it was compiled."""

    def identities(self) -> set[int]:
        """Of its live objects in this process, to tell whether two batches share any."""
        return set()

    def check_like(self, copy: Any, slot: int) -> None:
        """Refuse a further copy with other spaces."""
        pairs = (self.observations, copy.observation_space), (self.actions, copy.action_space)
        for layout, space in pairs:
            if not layout.matches(Layout(space, layout.role), exactly=True):
                raise SpaceError(
                    f"Slot {slot} of {self.name} has the {layout.role} space {brief(space)}, and "
                    f"slot 0 has {brief(layout.space)}. Give every copy the same spaces."
                )

    def check_spaces(self, observations: Layout, actions: Layout, *, exactly: bool) -> None:
        """Refuse a model that was made for other spaces. Actions must always match exactly."""
        pairs = (observations, self.observations, exactly), (actions, self.actions, True)
        for ours, theirs, strict in pairs:
            if not ours.matches(theirs, exactly=strict):
                raise SpaceError(
                    f"{self.name} has the {ours.role} space {brief(theirs.space)}, and the model "
                    f"was made for {brief(ours.space)}. Use the environment and wrappers that "
                    "it learnt on."
                )


@contextlib.contextmanager
def closed_on_failure(owner: Any) -> Iterator[None]:
    """`owner` has a `close`, or is None."""
    try:
        yield
    except BaseException:
        if owner:
            owner.close()
        raise
