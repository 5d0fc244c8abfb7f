"""Replay: one ring of steps, a view that says what an item is, and a selector that picks items."""

import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from canter.core import seeds
from canter.core.errors import ReplayMismatchError, warn
from canter.core.records import Chunk, Replayed, State, Update
from canter.data.hand import Hand
from canter.data.ring import Ring, Shape
from canter.data.selectors import MixIn, Prioritised, Uniform
from canter.data.views import Steps


class Replay:
    def __init__(self, shape: Shape, capacity: int, view: Steps, selector: Any, seed: int) -> None:
        """`selector` makes one from the number of items that can be live at once."""
        self.ring, self.view = Ring(shape, capacity, view.history), view
        self._size = self.ring.capacity_rows * shape.slots
        self._make_selector = selector
        self._generator = seeds.generator(seed, seeds.Stream.SAMPLING)
        self._ids = np.zeros(0, np.int64)  # of item n, at n modulo the size; made at the first step
        self._low = self._high = 0  # the live items
        self._checked = True  # that the view finds none of them spoilt
        self._hand: Hand | None = None
        self.added = 0  # real steps, ever
        self._expected = 0  # of those, the ones that are still to come
        self.bootstraps_time_outs = True

    @functools.cached_property
    def selector(self) -> Uniform:
        return self._make_selector(self._size)

    def bytes_needed(self) -> int:
        """When full. Nothing large is allocated before the first step."""
        each = 16 + self.view.bytes_per_step  # with an id and a priority
        return self.ring.bytes_needed() + each * self._size

    def __len__(self) -> int:
        """The number of items that can be sampled."""
        if not self._checked:
            self._drop(self.view.spoilt(self.ring, self._live_ids))
            self._checked = True
        return self._high - self._low

    def ready(self) -> bool:
        if not len(self) and self.ring.oldest:
            warn(f"The replay is full, and too small for {self.view.name}. Raise buffer_size.")
        return self._high > self._low

    def _live_ids(self) -> np.ndarray:
        return self.ids_at(np.arange(self._high - self._low))

    def ids_at(self, places: np.ndarray) -> np.ndarray:
        """Of the items so many after the oldest."""
        return self._ids.take((self._low + places) % self._size)

    def add(self, chunk: Chunk, errors: np.ndarray | None = None) -> None:
        """`errors`, [T, B], give the new items' first priorities in place of the highest."""
        ring, steps = self.ring, len(chunk.reward)
        if steps > (most := ring.capacity_rows):
            for at in range(0, steps, most):
                self.add(
                    chunk.part(at, at + most), None if errors is None else errors[at : at + most]
                )
            return
        if slots := ring.broken_off(chunk):
            self.interrupt(slots)
        if not self.bootstraps_time_outs:
            chunk = chunk._replace(terminated=chunk.terminated | chunk.truncated)
        first_id = ring.head * ring.slots
        written = ring.add(chunk)
        self.added += len(written) - self._expected
        self._expected = 0
        ids = self.view.admit(ring, chunk, written)
        self._drop_overwritten()
        self._append(
            ids, None if errors is None else self.view.first_errors(ring, ids, errors, first_id)
        )

    def expect(self, steps: int) -> None:
        """Count steps that have been taken, and will come at the start of the next chunk."""
        self.added += steps
        self._expected += steps
        self.selector.expect(steps)

    def _append(self, ids: np.ndarray, errors: np.ndarray | None) -> None:
        if len(self._ids) == 0:
            self._ids = np.zeros(self._size, np.int64)
        low, high, at = self._high, self._high + len(ids), self._high % self._size
        fits = at + len(ids) <= self._size
        self._ids[slice(at, at + len(ids)) if fits else np.arange(low, high) % self._size] = ids
        self._high, self._checked = high, False
        self.selector.add(low, high, errors)

    def _drop_overwritten(self) -> None:
        oldest, low = self.ring.oldest, self._low
        while oldest and low < self._high and self._ids[low % self._size] < oldest:
            low += 1
        self._drop(low - self._low)

    def _drop(self, count: int) -> None:
        if count:
            self.selector.drop(self._low, self._low + count)
            self._low += count

    def interrupt(self, slots: Sequence[int] = ()) -> None:
        """In these slots, or in all."""
        if ids := self.view.admit_cut(self.ring.interrupt(slots or range(self.ring.slots))):
            self._append(np.array(ids), None)

    @property
    def draws_ahead(self) -> bool:
        return self._hand is not None

    def has_drawn(self, request: Update) -> bool:
        """Whether its minibatch is among those drawn ahead."""
        return bool(request.ahead and self._hand and self._hand.serves(request, self.added))

    def sample(self, request: Update) -> Replayed:
        if not request.ahead:
            self._hand = None
            return self._minibatches(request)
        if not (self._hand and self.has_drawn(request)):
            count = len(request.ahead)
            batch = self._minibatches(request._replace(minibatches=count, block=count))
            self._hand = Hand.drawn(batch, request, self.added, len(self))
        return self._hand.deal()

    def _minibatches(self, request: Update) -> Replayed:
        assert len(self) and request.batch_size
        generator, shape = self._generator, (request.block, request.batch_size)
        numbers, weights = self.selector.choose(
            generator, self._low, self._high, shape, request.beta
        )
        data = self.view.read(
            self.ring, self._ids.take(numbers % self._size), request.gamma, generator
        )
        noise = [generator.standard_normal((request.block, *n), np.float32) for n in request.noise]
        return Replayed(data, weights, tuple(noise), numbers[: request.minibatches])

    def mass(self) -> float:
        return self.selector.mass(len(self))

    def draw(self, count: int, gamma: float, newest: int) -> tuple[Any, np.ndarray, Any]:
        """Part of a batch, then so many of the newest items; with numbers and any priorities."""
        low, high = self._low, self._high
        (numbers,), _ = self.selector.choose(self._generator, low, high, (1, count), 0)
        if newest:
            numbers = np.concatenate([numbers, high - 1 - np.arange(newest) % (high - low)])
        data = self.view.read(self.ring, self._ids.take(numbers % self._size), gamma, None)
        return data, numbers, self.selector.priorities(numbers)

    def feedback(self, batch: Replayed, errors: np.ndarray) -> None:
        self.correct(batch.numbers.ravel(), errors.ravel())

    def correct(self, numbers: np.ndarray, errors: np.ndarray) -> None:
        """New errors for sampled items. Those of overwritten ones count only toward the highest."""
        if self._low and (live := numbers >= self._low).size != np.count_nonzero(live):
            self.selector.note(errors)
            numbers, errors = numbers[live], errors[live]
        self.selector.feedback(numbers, errors)

    def get_state(self) -> State:
        """What is cheap to keep. `contents` has the steps."""
        return {"generator": self._generator.bit_generator.state}

    def set_state(self, state: State) -> None:
        self._generator.bit_generator.state, self._hand = state["generator"], None

    def _arrangement(self) -> dict[str, Any]:
        shape = self.ring.shape
        return {
            "buffer_size": self._size,
            "n_envs": shape.slots,
            "stacked frames": shape.stacking.frames if shape.stacking else 1,
            "view": self.view.name,
            "selector": self.selector.name,
        }

    def contents(self) -> State:
        return {
            "arrangement": self._arrangement(),
            "ring": self.ring.get_state(),
            "view": self.view.get_state(),
            "selector": self.selector.get_state(),
            "ids": self._live_ids(),
            "low": self._low,
            "added": self.added - self._expected,
            "hand": self._hand and self._hand.get_state(),
        }

    def set_contents(self, contents: State) -> None:
        if "arrangement" not in contents:
            raise ReplayMismatchError("The saved replay is an asynchronous or multi-agent run's.")
        for name, value in self._arrangement().items():
            if (saved := contents["arrangement"][name]) != value:
                raise ReplayMismatchError(
                    f"The saved replay has {name} {saved!r}, and this model's has {value!r}. "
                    "Load it into a model with the settings that filled it."
                )
        self.ring.set_state(contents["ring"])
        self.view.set_state(contents["view"])
        self._low = self._high = contents["low"]
        self._append(contents["ids"], None)
        self.selector.set_state(contents["selector"])
        self.added = contents["added"]
        self._hand = Hand.from_state(hand) if (hand := contents.get("hand")) else None


class ReplayRecipe(NamedTuple):
    """All that makes a replay, here or in a worker."""

    shape: Shape
    capacity: int
    view: Steps
    priorities: tuple[float, float] | None  # alpha and eps
    mix_in: float | None
    bootstraps_time_outs: bool

    def _selector(self, size: int) -> Uniform:
        if self.priorities:
            return Prioritised(size, *self.priorities)
        return Uniform() if self.mix_in is None else MixIn(self.mix_in)

    def make(self, seed: int) -> Replay:
        replay = Replay(self.shape, self.capacity, copy.deepcopy(self.view), self._selector, seed)
        replay.bootstraps_time_outs = self.bootstraps_time_outs
        return replay

    def lane(self, seed: int, index: int) -> Replay:
        return self.make(seeds.derive(seed, seeds.Stream.SAMPLING, index))
