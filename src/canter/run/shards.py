"""Where the lanes of a split replay are kept: in this process, or in workers of their own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from canter.core.errors import StorageError, UsageError, warn
from canter.data.lanes import Shard
from canter.data.replay import Replay
from canter.envs.slots import closed_on_failure
from canter.run.memory import check_replay_fits
from canter.run.pool import Call, Pool, Where

MakeLane = Callable[[int], Replay]


class LocalShard:
    """Also what a worker holds."""

    def __init__(self, pulse: Any = None) -> None:
        self._shard = Shard({})

    def open(self, make: MakeLane, lanes: Sequence[int], buffer_size: int) -> None:
        self._shard = Shard({lane: make(lane) for lane in lanes})
        check_replay_fits(self._shard.bytes_needed(), buffer_size)

    def call(self, method: str, by_lane: Mapping[int, Any]) -> Any:
        return self._shard.call(method, by_lane)

    def close(self) -> None:
        """The steps stay, so that a closed model can still be saved with them."""


class RemoteShards:
    def __init__(
        self, make: MakeLane, lanes: int, buffer_size: int, count: int, where: Where
    ) -> None:
        def opening(index: int) -> Call:
            return "open", (make, range(index, lanes, count), buffer_size)

        self.pool = pool = Pool(LocalShard, count, where._replace(step_timeout=None), precious=True)
        pool.name, pool.loss = "Replay shard {index}", "restarts empty"
        with closed_on_failure(pool):
            pool.start(opening, "make its replay shard")
        pool.revive = lambda index: [opening(index)]

    def call(self, method: str, by_lane: Mapping[int, Any]) -> Any:
        if not self.pool.close.alive:
            raise UsageError("The replay's shards ended with close(). Save the replay before that.")
        if self.pool.ended and method == "contents":
            raise StorageError(
                "A shard of the replay was lost, and the rest is not saved without it."
            )
        if self.pool.ended and method == "add":
            lost, self.pool.ended = sorted(self.pool.ended), set()
            warn(f"The replay shards {lost} were lost when the run stopped, and start empty.")
        self.pool.forget()
        given: dict[int, dict[int, Any]] = {}
        for lane, value in by_lane.items():
            given.setdefault(lane % self.pool.count, {})[lane] = value
        answers = self.pool.ask(lambda index: ("call", (method, given[index])), given)
        return {lane: report for answer in answers for lane, report in answer.items()}

    def close(self) -> None:
        self.pool.close()
