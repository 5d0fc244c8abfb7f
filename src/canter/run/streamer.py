"""A gatherer whose workers keep collecting while the learner updates.

A rollout is as many chunks as there are workers, from whichever are ready, the oldest first. Every
chunk has a deadline: the version of its weights plus the largest lag allowed. None is ordered
unless all can be learnt from in time, which bounds both the lag and the queue.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from canter.core.records import Chunk, Collect, Episode, Params, Progress, State
from canter.run.collector import Watch
from canter.run.gatherer import Gatherer
from canter.run.worker import Collected


@dataclass
class Pace:
    """What a learner shares with its actors. A version counts the learner's iterations."""

    params: Params  # the last that were published
    published: int = 0  # their version
    version: int = 0
    max_lag: int = 0
    # Since the last row of the log:
    lags: deque[int] = field(default_factory=lambda: deque(maxlen=10_000))
    depths: deque[int] = field(default_factory=lambda: deque(maxlen=10_000))


class _Queued(NamedTuple):
    version: int
    worker: int
    part: Collected


_Rollout = tuple[list[_Queued], Chunk, list[tuple[int, Episode]]]  # its parts, and them joined


class Streamer(Gatherer):
    def __init__(self, pace: Pace, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._pace, self._turn = pace, pace.version  # at which the next rollout is learnt from
        self._flying: dict[int, int] = {}  # worker: the version that it acts with
        self._queue: list[_Queued] = []
        self._order_of_turns = deque(range(self._pool.count))
        self._job: Collect | None = None
        self._steps = 0  # in the chunks that are under way or queued
        self._progress, self._until = Progress(), 0  # the step that the next rollout begins at
        self._sent: tuple[Params, Params] | None = None  # as published, and as workers need them
        self._ahead: _Rollout | None = None

    def _in_time(self, versions: Iterable[int], turn: int) -> bool:
        """Whether these chunks meet their deadlines if the oldest are learnt from at `turn`."""
        count, lag = self._pool.count, self._pace.max_lag
        return all(x + lag >= turn + at // count for at, x in enumerate(sorted(versions)))

    def _versions(self, queued: Sequence[_Queued]) -> list[int]:
        return [*self._flying.values(), *(each.version for each in queued)]

    def _submit(self, needed: bool) -> None:
        pace, job, count = self._pace, self._job, self._pool.count
        for index in [i for i in self._order_of_turns if i not in self._flying] if job else ():
            assert job is not None
            versions = self._versions(self._queue)
            self._steps = self._steps if versions else job.steps
            rollouts, within = divmod(len(versions), count)
            start = self._until + rollouts * self._steps * self._workers.count
            if not (needed and not rollouts):
                # A new length waits until the rollouts of the old one are all used.
                unwanted = start >= self._progress.budget or job.steps != self._steps
                if (unwanted and not within) or not self._in_time(
                    [*versions, pace.published], self._turn
                ):
                    return
            if self._sent is None or self._sent[0] is not pace.params:
                self._sent = pace.params, self._forward.needed(pace.params)
            self._order(index, job._replace(steps=self._steps), self._sent[1], start)
            self._flying[index] = pace.published
            self._order_of_turns.remove(index)
            self._order_of_turns.append(index)

    def pump(self, timeout: float | None, wake: Sequence[Any] = (), needed: bool = False) -> None:
        """Keep the workers busy, and queue what they return."""
        self._submit(needed)
        self._receive(timeout, wake)
        self._submit(needed)

    def _receive(self, timeout: float | None, wake: Sequence[Any] = ()) -> None:
        for index, part in self._pool.take(timeout, wake).items():
            self._queue.append(_Queued(self._flying.pop(index), index, part))
        self._queue.sort(key=lambda each: each.version)  # which keeps each worker's in order

    def coming(self) -> Chunk | None:
        """The next rollout, if its chunks have come."""
        count, queue = self._pool.count, self._queue
        if self._ahead is None and len(queue) >= count:
            late = (
                min(self._flying.values(), default=queue[count - 1].version)
                < queue[count - 1].version
            )
            if late and not self._in_time(self._versions(queue[count:]), self._turn + 1):
                return None
            chosen = sorted(queue[:count], key=lambda each: each.worker)
            del queue[:count]
            self._ahead = self._rollout(chosen)
            self._turn, self._until = self._turn + 1, self._until + self._ahead[1].reward.size
        return self._ahead and self._ahead[1]

    def _rollout(self, chosen: list[_Queued]) -> _Rollout:
        parts = [each.part for each in chosen]
        if (self._job and self._job.keep_infos) or any(part.chunk.infos for part in parts):
            parts = list(map(_with_infos, parts))
        chunk, ended = self._joined(parts)
        slots = np.concatenate([self._workers.shares[each.worker] for each in chosen])
        for row in chunk.infos or ():
            for info, slot in zip(row, slots.tolist()):
                info.setdefault("slot", slot)
        return chosen, chunk._replace(slots=slots), ended

    def _fetch(self, job: Collect, params: Params, progress: Progress, watch: Watch) -> None:
        started, pace = time.perf_counter(), self._pace
        self._job, self._progress = self._absolute(job, progress, watch), progress
        if self._ahead and self._job.keep_infos and not self._ahead[1].infos:
            self._ahead = self._rollout(self._ahead[0])
        self._until = progress.steps + (self._ahead[1].reward.size if self._ahead else 0)
        self.pump(0, needed=self._ahead is None)
        pace.depths.append(len(self._queue) + self._pool.count * bool(self._ahead))
        while self.coming() is None:
            self.pump(None, needed=True)
        assert self._ahead is not None
        (chosen, chunk, ended), self._ahead = self._ahead, None
        pace.lags.extend(pace.version - each.version for each in chosen)
        self._show(chunk, ended, params)
        watch.seconds["waiting"] += time.perf_counter() - started

    def fill(
        self, job: Collect, params: Params, progress: Progress, script: Any, watch: Watch
    ) -> Iterator[None]:
        if self._open and watch.reads_infos and not self.chunk.infos:  # a callback has come since
            infos = [[{"slot": x} for x in self.chunk.slots.tolist()] for _ in self.chunk.reward]
            self.chunk = self.chunk._replace(infos=infos)
        return super().fill(job, params, progress, script, watch)

    def is_whole(self, patience: float | None = None) -> bool:
        if patience is None or not super().is_whole():
            return super().is_whole()
        deadline = time.monotonic() + patience
        while self._flying and (left := deadline - time.monotonic()) > 0:
            self._receive(left)
        return not self._flying

    def get_state(self) -> State:
        while self._flying:
            self._receive(None)
        early = self._ahead[0] if self._ahead else []
        queue = [
            [version, worker, part.chunk.to_state(), [(t, list(x)) for t, x in part.episodes]]
            for version, worker, part in (*early, *self._queue)
        ]
        return super().get_state() | {"queue": queue, "turn": self._turn - bool(early)}

    def set_state(self, state: State) -> bool:
        if not super().set_state(state):
            return False
        for version, worker, saved, episodes in state["queue"]:
            chunk, ended = Chunk.from_state(saved), [(t, Episode(*x)) for t, x in episodes]
            self._queue.append(_Queued(version, worker, Collected(chunk, ended, 0.0)))
            self._steps = len(chunk.reward)
        self._turn = state["turn"]
        return True


def _with_infos(part: Collected) -> Collected:
    """Empty ones, where the chunk was ordered before a callback asked for them."""
    blank = [[{} for _ in row] for row in part.chunk.reward]  # type: ignore[var-annotated]
    return part if part.chunk.infos else part._replace(chunk=part.chunk._replace(infos=blank))
