"""The ring of raw steps that every kind of replay reads.

A step's id is `row * slots + slot`, where rows count up for ever; its place in a column is the id
modulo the column's length. The observation after a step is the next row's, unless the episode
ended there. The newest row holds only an observation: the one that the next step acts on.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from canter.core.errors import SettingError
from canter.core.records import Arrays, Chunk, Observation, Stacking, State
from canter.core.spaces import Layout
from canter.data.pool import Pool

RUNNING = np.iinfo(np.int64).max


class Shape(NamedTuple):
    """What a ring's columns depend on."""

    observations: Layout
    actions: Layout
    slots: int
    stacking: Stacking | None = None


class Ring:
    def __init__(self, shape: Shape, capacity: int, history: int = 0) -> None:
        """`history` is how many rows before a step a view may read."""
        self.shape, self.slots, self._stacking = shape, shape.slots, shape.stacking
        self._frames = shape.stacking.frames if shape.stacking else 1
        self.capacity_rows = max(1, capacity // shape.slots)
        self._rows = self.capacity_rows + history + self._frames
        self.size = self._rows * self.slots
        self.head = 0  # the row that the next step goes in
        self._columns: dict[str, np.ndarray] = {}  # made at the first step
        self._mask_size = 0  # known then too
        self._finals = Pool()
        self._open = [-1] * self.slots  # the id that each running episode began at; -1 for none
        self._blind: dict[int, int] = {}  # slot: its first id with all earlier frames known

    def _layout(self) -> dict[str, tuple[tuple[int, ...], Any]]:
        shape = self.shape
        frames = self._newest_frames(shape.observations.zeros())
        return {
            **{f"observation{i}": (x.shape, x.dtype) for i, x in enumerate(frames)},
            **({"mask": ((self._mask_size,), bool)} if self._mask_size else {}),
            **{
                f"action{i}": (leaf.shape, leaf.dtype)
                for i, leaf in enumerate(shape.actions.leaves)
            },
            "reward": ((), np.float32),
            "terminated": ((), bool),
            "start": ((), np.int64),  # the id of the first step of its episode
            "end": ((), np.int64),  # of the last, or RUNNING
            "final": ((), np.int64),  # its number in the pool of last observations, or -1
        }

    def bytes_needed(self) -> int:
        """When full, apart from one observation for each episode's end."""
        row = sum(
            math.prod(shape) * np.dtype(kind).itemsize for shape, kind in self._layout().values()
        )
        return row * self.size

    def _adopt(self, columns: dict[str, np.ndarray]) -> None:
        self._columns = columns
        self._inputs = [
            x for name, x in columns.items() if name.startswith(("observation", "mask"))
        ]
        self._leaves = self._inputs[: len(self.shape.observations.leaves)]
        self._actions = [x for name, x in columns.items() if name.startswith("action")]
        self.reward, self.terminated = columns["reward"], columns["terminated"]
        self.start, self.end, self._final = columns["start"], columns["end"], columns["final"]
        by_row = {id(x): x.reshape(self._rows, self.slots, *x.shape[1:]) for x in columns.values()}
        self._input_rows = [by_row[id(x)] for x in self._inputs]
        written = (*self._actions, self.reward, self.terminated, self.start, self.end, self._final)
        self._step_rows = [by_row[id(x)] for x in written]

    def _blank(self) -> dict[str, np.ndarray]:
        layout = self._layout().items()
        return {name: np.zeros((self.size, *shape), kind) for name, (shape, kind) in layout}

    @property
    def oldest(self) -> int:
        """The first id that may be sampled."""
        return max(0, self.head - self.capacity_rows) * self.slots

    def add(self, chunk: Chunk) -> np.ndarray:
        """Write at most `capacity_rows` rows. Returns the ids of the steps that can be sampled."""
        leaves, mask = chunk.observation
        if not self._columns:
            self._mask_size = 0 if mask is None else mask.shape[-1]
            self._adopt(self._blank())
        if (mask is None) == bool(self._mask_size):
            raise SettingError(
                "Of the replay and the environment, only one has action masks. Use the replay "
                "with the environment and the use_masking that filled it. A dataset has none."
            )
        steps, first_id = len(chunk.reward), self.head * self.slots
        ids = np.arange(first_id, first_id + steps * self.slots)
        inputs = self._newest_frames(leaves)
        rows = self._span(steps + 1)
        for column, values in zip(self._input_rows, inputs if mask is None else (*inputs, mask)):
            column[rows] = values
        rows, values = self._span(steps), (chunk.reward, chunk.terminated, self._open, RUNNING, -1)
        for column, value in zip(self._step_rows, chunk.action + values):
            column[rows] = value
        self.head += steps
        marks = chunk.first[:-1].tobytes() + chunk.terminated.tobytes() + chunk.truncated.tobytes()
        if 1 in marks or -1 in self._open or self._blind:
            return self._mark_episodes(chunk, ids)
        return ids

    def _span(self, rows: int) -> Any:
        at = self.head % self._rows
        return (
            slice(at, at + rows)
            if at + rows <= self._rows
            else np.arange(at, at + rows) % self._rows
        )

    def _mark_episodes(self, chunk: Chunk, ids: np.ndarray) -> np.ndarray:
        slots, grid = self.slots, ids.reshape(-1, self.slots)
        ended, usable = chunk.terminated | chunk.truncated, chunk.valid.copy()
        begins = chunk.first[:-1].copy()
        for slot, start in enumerate(self._open):
            if start < 0 and chunk.valid[0, slot] and not begins[0, slot]:
                # The episode began before this ring saw it, so its earlier frames are unknown.
                begins[0, slot] = True
                self._blind[slot] = int(grid[0, slot]) + (self._frames - 1) * slots
        for slot, sighted in list(self._blind.items()):
            later = np.cumsum(chunk.first[:-1, slot]) > 0
            usable[:, slot] &= later | (grid[:, slot] >= sighted)
            if later[-1] or grid[-1, slot] + slots >= sighted:
                del self._blind[slot]
        for t, slot in np.argwhere(begins | ended).tolist():
            step = int(grid[t, slot])
            if begins[t, slot]:
                self._open[slot] = step
                self.start[grid[t:, slot] % self.size] = step
            if ended[t, slot]:
                final, count = tuple(x[t, slot] for x in chunk.final), len(self._leaves)
                self._close(step, self._newest_frames(final[:count]) + final[count:])
        return ids[usable.ravel()]

    def _close(self, last: int, final: Arrays) -> None:
        slot, row = last % self.slots, last // self.slots
        oldest_row = self.head + 1 - self._rows
        first = max(self._open[slot], oldest_row * self.slots + slot)
        self.end[np.arange(first, last + 1, self.slots) % self.size] = last
        self._final[last % self.size] = self._finals.push(final, row, oldest_row)
        self._open[slot] = -1

    def broken_off(self, chunk: Chunk) -> list[int]:
        """The slots in which the chunk begins an episode, though the last one has not ended."""
        if 1 not in (first := chunk.first[0].tobytes()):
            return []
        return [slot for slot, start in enumerate(self._open) if start >= 0 and first[slot]]

    def interrupt(self, slots: Iterable[int]) -> list[int]:
        """End their running episodes as a time-out would. Returns the ids of the last steps."""
        newest = (self.head - 1) * self.slots
        lasts = [newest + slot for slot in slots if self._open[slot] >= 0]
        for last in lasts:
            self._close(last, tuple(x[(last + self.slots) % self.size] for x in self._inputs))
            self._blind.pop(last % self.slots, None)
        return lasts

    def last_of_episode(self, ids: np.ndarray) -> np.ndarray:
        """The id of the last step written so far of each step's episode."""
        newest = (self.head - 1) * self.slots + ids % self.slots
        return np.minimum(self.end.take(ids % self.size), newest)

    def actions(self, places: np.ndarray) -> Arrays:
        return tuple([column.take(places, 0) for column in self._actions])

    def before(self, ids: np.ndarray, places: Any = None) -> Observation:
        """The observations that these steps acted on. `places` spares working them out again."""
        places = ids % self.size if places is None else places
        return self._observation([x.take(places, 0) for x in self._inputs], ids, 1)

    def after(self, ids: np.ndarray, places: Any = None) -> Observation:
        """The observations that followed them."""
        places = ids % self.size if places is None else places
        following, numbers = places + self.slots, self._final.take(places)
        found = [x.take(following, 0, mode="wrap") for x in self._inputs]
        ends = (numbers >= 0).nonzero()
        if len(ends[0]):
            for values, finals in zip(found, self._finals.take(numbers[ends])):
                values[ends] = finals
        return self._observation(found, ids, 0)

    def _observation(self, found: list[np.ndarray], ids: np.ndarray, nearest: int) -> Observation:
        """Put the earlier frames before the newest; the first is `nearest` rows before `ids`."""
        mask = found.pop() if self._mask_size else None
        if self._stacking is None:
            return Observation(tuple(found), mask)
        starts, leaves = self.start.take(ids % self.size), []
        earlier = [ids - (nearest + back) * self.slots for back in range(self._frames - 1)][::-1]
        for column, newest, (axis, blank) in zip(self._leaves, found, self._stacking.leaves):
            frames = [column.take(np.maximum(at, starts) % self.size, 0) for at in earlier]
            if blank is not None:
                for frame, at in zip(frames, earlier):
                    frame[at < starts] = blank
            leaves.append(np.concatenate([*frames, newest], axis))
        return Observation(tuple(leaves), mask)

    def _newest_frames(self, leaves: Arrays) -> Arrays:
        if self._stacking is None:
            return leaves
        pairs = zip(leaves, self._stacking.leaves)
        return tuple(np.split(leaf, self._frames, axis)[-1] for leaf, (axis, _) in pairs)

    def get_state(self) -> State:
        """The columns are views, not copies: write them out before the next step."""
        used = (self.head + 1) * self.slots
        return {
            "head": self.head,
            "columns": {name: column[:used] for name, column in self._columns.items()},
            "finals": self._finals.get_state(),
            "open": list(self._open),
            "blind": dict(self._blind),
        }

    def set_state(self, state: State) -> None:
        if state["columns"]:
            self._mask_size = state["columns"]["mask"].shape[1] if "mask" in state["columns"] else 0
            columns = self._blank()
            for name, column in columns.items():
                saved, used = state["columns"][name], column[: (state["head"] + 1) * self.slots]
                if (saved.shape, saved.dtype) != (used.shape, used.dtype):
                    raise ValueError(f"the replay's {name} has the wrong shape or dtype")
                if saved.flags.owndata:  # as read from a file: take it, and make no second copy
                    saved.resize(column.shape, refcheck=False)
                    columns[name] = saved
                else:
                    used[:] = saved
            self._adopt(columns)
        self.head, self._open, self._blind = (
            state["head"],
            list(state["open"]),
            dict(state["blind"]),
        )
        self._finals.set_state(state["finals"])
