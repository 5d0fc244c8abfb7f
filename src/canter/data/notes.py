"""The store of an algorithm that keeps no steps: a random generator, and whatever it notes."""

from typing import Any

from canter.core import seeds
from canter.core.records import State


class Notes:
    added = 0

    def __init__(self, seed: int) -> None:
        self.generator = seeds.generator(seed, seeds.Stream.SAMPLING)
        self.notes: dict[str, Any] = {}

    def interrupt(self) -> None:
        """Nothing is ever under way."""

    def get_state(self) -> State:
        return {"generator": self.generator.bit_generator.state, "notes": dict(self.notes)}

    def set_state(self, state: State) -> None:
        self.generator.bit_generator.state, self.notes = state["generator"], dict(state["notes"])
