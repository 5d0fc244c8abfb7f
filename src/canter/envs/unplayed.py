"""Spaces with no environment, for learning from data alone."""

from typing import Any

from canter.envs.slots import Slots, Traits


class Unplayed(Slots):
    def __init__(self, observation_space: Any, action_space: Any) -> None:
        about = set[str](), None, dict[str, float](), None, False
        super().__init__(Traits("a data set", observation_space, action_space, *about), 1)

    def info(self, slot: int) -> dict[str, Any]:
        return {}

    def tell(self, progress: float, mean_return: float | None) -> None:
        """No one listens."""

    def find_method(self, name: str) -> None:
        """It has none."""

    def statistics(self) -> list[Any]:
        return []

    def close(self) -> None:
        """Nothing is open."""
