"""Action masks: one flag for each choice of each discrete element, in the space's order."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from canter.core.errors import SpaceError
from canter.core.records import Arrays
from canter.core.spaces import Layout
from canter.envs.values import all_true, numeric, read_flags


class MaskReader:
    def __init__(self, actions: Layout) -> None:
        self._actions = actions
        counts = [n for leaf in actions.leaves if not leaf.is_box for n in leaf.counts.flat]
        self.size = int(sum(counts))
        self._starts = np.cumsum([0, *counts[:-1]])

    def read(self, mask: Any) -> np.ndarray:
        """One slot's mask as a flat array of bool. It may come nested as the space is."""
        if isinstance(mask, Mapping):
            mask = [self._part(mask, leaf.path) for leaf in self._actions.leaves if not leaf.is_box]
        flags = read_flags(_flatten(mask), "an action mask", (self.size,))
        legal = np.logical_or.reduceat(flags, self._starts)
        if not all_true(legal):
            where = f" for element {legal.argmin()}" if len(legal) > 1 else ""
            raise SpaceError(f"an action mask with no legal action{where}")
        return flags

    def check(self, action: Arrays, mask: np.ndarray | None) -> None:
        """Refuse a batch of actions that is out of bounds, or that the masks forbid."""
        at = 0
        for leaf, values in zip(self._actions.leaves, action):
            if ((values < leaf.low) | (values > leaf.high)).any():
                raise SpaceError(f"the {leaf.name} {values}, which is outside {leaf.space}")
            if mask is not None and not leaf.is_box:
                starts, at = self._starts[at : at + leaf.size], at + leaf.size
                choices = (values - leaf.low).reshape(len(values), -1)
                if not np.take_along_axis(mask, starts + choices, 1).all():
                    raise SpaceError("a masked action")

    @staticmethod
    def _part(mask: Any, path: tuple[str | int, ...]) -> Any:
        try:
            for key in path:
                mask = mask[key]
        except (LookupError, TypeError):
            raise SpaceError(f"an action mask with no entry {list(path)}") from None
        return mask


def _flatten(mask: Any) -> np.ndarray:
    if isinstance(mask, tuple | list) and mask and not np.isscalar(mask[0]):
        return np.concatenate([_flatten(part) for part in mask])
    return numeric(mask, "an action mask").ravel()
