"""A replay that is split: one lane for each actor, and the lanes spread over shards.

Actors that run at their own pace cannot share a ring's rows. A batch is still drawn as from one
replay: each lane gives a share in proportion to its total priority, and importance weights come
from the priorities themselves.
"""

import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from canter.core import seeds
from canter.core.errors import ReplayMismatchError, warn
from canter.core.records import Chunk, Replayed, State, Update, map_arrays
from canter.data.replay import Replay
from canter.data.selectors import importance


class Summary(NamedTuple):
    mass: float  # the total priority, or the number of items
    added: int
    life: int  # changes when the lane is lost and made anew


class Shard:
    """Some of the lanes. Each method takes its arguments by lane, and reports on all of them."""

    def __init__(self, lanes: Mapping[int, Replay]) -> None:
        self.lanes, self._life = lanes, secrets.randbits(62)

    def call(self, method: str, by_lane: Mapping[int, Any]) -> Any:
        return getattr(self, method)(by_lane)

    def bytes_needed(self) -> int:
        return sum(lane.bytes_needed() for lane in self.lanes.values())

    def _report(self, results: Mapping[int, Any]) -> dict[int, tuple[Summary, Any]]:
        return {
            lane: (Summary(replay.mass(), replay.added, self._life), results.get(lane))
            for lane, replay in self.lanes.items()
        }

    def add(self, chunks: Mapping[int, list[Chunk]]) -> Any:
        for lane, own in chunks.items():
            for chunk in own:
                self.lanes[lane].add(chunk, chunk.errors)
        return self._report({})

    def interrupt(self, lanes: Mapping[int, None]) -> Any:
        for lane in lanes:
            self.lanes[lane].interrupt()
        return self._report({})

    def draw(self, wanted: Mapping[int, tuple[int, float, int]]) -> Any:
        lanes = self.lanes
        return self._report({i: lanes[i].draw(*how) for i, how in wanted.items() if len(lanes[i])})

    def feedback(self, errors: Mapping[int, tuple[int, np.ndarray, np.ndarray]]) -> Any:
        for lane, (life, numbers, own) in errors.items():
            if life == self._life:
                self.lanes[lane].correct(numbers, own)
        return self._report({})

    def contents(self, lanes: Mapping[int, None]) -> Any:
        return self._report(
            {i: self.lanes[i].contents() | self.lanes[i].get_state() for i in lanes}
        )

    def set_contents(self, contents: Mapping[int, State]) -> Any:
        for lane, own in contents.items():
            self.lanes[lane].set_contents(own)
            self.lanes[lane].set_state(own)
        return self._report({})


class Shards(Protocol):
    def call(self, method: str, by_lane: Mapping[int, Any]) -> dict[int, tuple[Summary, Any]]:
        """A method of `Shard`, on those that hold these lanes."""


class SplitReplay:
    def __init__(
        self, shards: Shards, count: int, width: int, seed: int, mix_in: float | None = None
    ) -> None:
        """Each of `count` lanes takes `width` slots. `mix_in` is as in `selectors.MixIn`."""
        self.shards, self._width, self._mix_in = shards, width, mix_in
        self._generator = seeds.generator(seed, seeds.Stream.SAMPLING)
        self._lanes = [Summary(0.0, 0, 0)] * count

    def _call(self, method: str, by_lane: Mapping[int, Any]) -> dict[int, Any]:
        reports = self.shards.call(method, by_lane)
        for lane, (summary, _) in reports.items():
            self._lanes[lane] = summary
        return {lane: result for lane, (_, result) in reports.items() if result is not None}

    def _everywhere(self, method: str) -> dict[int, Any]:
        return self._call(method, dict.fromkeys(range(len(self._lanes))))

    @property
    def added(self) -> int:
        return sum(lane.added for lane in self._lanes)

    def add(self, chunk: Chunk) -> None:
        chunks: dict[int, list[Chunk]] = {}
        for at in range(0, chunk.reward.shape[1], self._width):
            lane = int(at if chunk.slots is None else chunk.slots[at]) // self._width
            chunks.setdefault(lane, []).append(chunk.columns(slice(at, at + self._width)))
        self.add_lanes(chunks)

    def add_lanes(self, chunks: Mapping[int, list[Chunk]]) -> None:
        self._call("add", chunks)

    def ready(self) -> bool:
        if not (found := any(lane.mass for lane in self._lanes)) and self.added:
            warn("The replay is too small to hold one item for each worker. Raise buffer_size.")
        return found

    def interrupt(self) -> None:
        if self.added:
            self._everywhere("interrupt")

    def sample(self, request: Update, ahead: Replayed | None = None) -> Replayed | None:
        """None if the shards have lost all that they held."""
        batch = ahead or self._draw(request)
        return batch and batch._replace(numbers=batch.numbers[: request.minibatches])

    def sample_ahead(
        self, request: Update, coming: Chunk | None, load: Callable[[Any], Any]
    ) -> Replayed | None:
        batch = self._draw(request)
        return batch and batch._replace(data=load(batch.data))

    def _draw(self, request: Update) -> Replayed | None:
        assert request.batch_size
        generator, block, rows = self._generator, request.block, request.batch_size
        fresh = 0 if self._mix_in is None else rows - round(self._mix_in * rows)
        drawn: dict[int, Any] = {}
        wanted: dict[int, Any] = {-1: None}
        while drawn.keys() != wanted.keys():  # again, if a shard was lost meanwhile
            masses = np.array([lane.mass for lane in self._lanes])
            if not masses.any():
                return None
            counts = generator.multinomial(block * (rows - fresh), masses / masses.sum())
            takers = np.resize(generator.permutation(masses.nonzero()[0]), fresh)
            newest = np.bincount(takers, minlength=len(masses))
            used = (counts + newest).nonzero()[0].tolist()
            wanted = {lane: (counts.item(lane), request.gamma, newest.item(lane)) for lane in used}
            drawn = self._call("draw", wanted)
        # Each lane gives its replayed items and then its newest, which are in every minibatch.
        is_new = np.repeat(
            np.tile([False, True], len(counts)), np.stack([counts, newest], 1).ravel()
        )
        replayed = generator.permutation((~is_new).nonzero()[0]).reshape(block, rows - fresh)
        order = np.concatenate([replayed, np.tile(is_new.nonzero()[0], (block, 1))], 1)
        parts = [(*drawn[lane], np.full(len(drawn[lane][1]), lane)) for lane in wanted]
        data, numbers, priorities, lanes = _gathered(parts, order)
        weights = None if priorities is None else importance(priorities, request.beta)
        noise = [generator.standard_normal((request.block, *n), np.float32) for n in request.noise]
        lives = [lane.life for lane in self._lanes]
        return Replayed(data, weights, tuple(noise), numbers, (lanes, lives))

    def feedback(self, batch: Replayed, errors: np.ndarray) -> None:
        (lanes, lives), numbers = batch.origins, batch.numbers.ravel()
        lanes, errors = lanes.ravel()[: len(numbers)], errors.ravel()
        chosen = {lane: lanes == lane for lane in np.unique(lanes).tolist()}
        self._call("feedback", {i: (lives[i], numbers[x], errors[x]) for i, x in chosen.items()})

    def get_state(self) -> State:
        return {"generator": self._generator.bit_generator.state}

    def set_state(self, state: State) -> None:
        self._generator.bit_generator.state = state["generator"]

    def contents(self) -> State:
        return {"lanes": [own for _, own in sorted(self._everywhere("contents").items())]}

    def set_contents(self, contents: State) -> None:
        if len(saved := contents.get("lanes", ())) != len(self._lanes):
            raise ReplayMismatchError(
                f"The saved replay was filled by {len(saved) or 'no'} asynchronous actors, and "
                f"this model has {len(self._lanes)}. Load it with the workers that filled it."
            )
        self._call("set_contents", dict(enumerate(saved)))


def _gathered(parts: Sequence[Any], order: np.ndarray) -> Any:
    """The rows of like records, joined and laid out by `order`."""
    return map_arrays(lambda *each: np.concatenate(each).take(order, 0), *parts)
