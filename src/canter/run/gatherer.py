"""A collector whose chunks come whole from workers.

It then goes through the chunk a step at a time, so that listeners see what they would inline. A
run that stops part of the way keeps the rest for when it goes on.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from canter.core.protocols import Policy
from canter.core.records import Chunk, Collect, Episode, Params, Progress, State
from canter.run.collector import Watch, example_inputs
from canter.run.pool import Call
from canter.run.scripts import Script
from canter.run.worker import Collected, Needs
from canter.run.workers import Workers


class Gatherer:
    def __init__(
        self,
        workers: Workers,
        policy: Policy,
        seed: int,
        path: tuple[int, ...],
        compile_: Callable[[Params, tuple], Any],
        params: Params,
    ) -> None:
        """Resets the environments."""
        self._workers, self._policy, self._seed, self._path = workers, policy, seed, path
        self._pool = pool = workers.pool
        pool.revive = workers.reopening
        self._restarts = pool.restarts  # those before this collector
        pool.forget()
        starts = pool.ask(self._beginning)
        workers.masked = starts[0].observation.mask is not None
        shapes = {len(share): chunk for share, chunk in zip(workers.shares, starts)}
        self._forwards: dict[int, Any] = {}
        for slots, chunk in shapes.items():
            self._forward = compile_(params, example_inputs(policy, chunk))
            self._forwards[slots] = self._forward.portable(policy)
        self._held: dict[int, Params] = {}  # what each worker has been sent
        pool.revive = self._reviving
        pool.ask(self._acting)
        self._abandoned = pool.abandoned
        self.chunk = Chunk.joined(starts).part(0, 0)
        self.filled, self.complete, self._open = 0, False, False
        self._ended: list[tuple[int, Episode]] = []  # in rows still to come

    def is_whole(self, patience: float | None = None) -> bool:
        """False once steps have been lost with their workers, or any take too long to come."""
        return self._pool.abandoned == self._abandoned

    def _beginning(self, index: int) -> Call:
        workers, policy = self._workers, self._policy
        names = "use_masking", "final_masks", "info_keys", "make_script"
        state = policy.initial_state(len(workers.shares[index]))
        restarts = self._pool.restarts - self._restarts
        return "begin", (
            {name: getattr(workers, name) for name in names},
            Needs(policy.noise, policy.input_dtypes, state),
            self._seed,
            (*self._path, restarts) if restarts else self._path,
        )

    def _reviving(self, index: int) -> list[Call]:
        self._held.pop(index, None)
        return [*self._workers.reopening(index), self._beginning(index), self._acting(index)]

    def _acting(self, index: int) -> Call:
        return "act_with", (self._forwards[len(self._workers.shares[index])],)

    def fill(
        self, job: Collect, params: Params, progress: Progress, script: Script, watch: Watch
    ) -> Iterator[None]:
        """As `Collector.fill`. The workers have their own scripts."""
        if not self._open:
            self._fetch(job, params, progress, watch)
        workers, chunk, ended = self._workers, self.chunk, self._ended
        for t in range(self.filled, steps := len(chunk.reward)):
            self.filled = t + 1
            progress.steps += workers.count
            while ended and ended[-1][0] == t:
                workers.finished.append(ended.pop()[1])
            if job.episodes:
                progress.rollout_episodes += int((chunk.terminated[t] | chunk.truncated[t]).sum())
            if progress.steps >= watch.wake_at:
                workers.infos = chunk.infos and chunk.infos[t]
                self.complete = t + 1 == steps and progress.rollout_episodes >= job.episodes
                yield
        self._open = False

    def _fetch(self, job: Collect, params: Params, progress: Progress, watch: Watch) -> None:
        job, sent = self._absolute(job, progress, watch), self._forward.needed(params)
        parts: dict[int, Collected] = {}
        for index in range(self._pool.count):
            self._order(index, job, sent, progress.steps)
        while len(parts) < self._pool.count:
            parts |= self._pool.take()
        self._show(*self._joined([parts[index] for index in sorted(parts)]), params)
        watch.seconds["environment"] += max(part.seconds for part in parts.values())

    @staticmethod
    def _absolute(job: Collect, progress: Progress, watch: Watch) -> Collect:
        """The job in terms that hold whenever it is run."""
        return job._replace(
            episodes=job.episodes and job.episodes - progress.rollout_episodes,
            scripted_until=job.scripted_from(progress.steps),
            keep_infos=job.keep_infos or watch.reads_infos,
        )

    def _order(self, index: int, job: Collect, params: Params, start: int) -> None:
        """Have a worker collect its part of a rollout that begins at step `start`."""
        rows = max(0, -(-(job.scripted_until - start) // self._workers.count))
        own = job._replace(scripted_until=0, scripted_steps=rows * len(self._workers.shares[index]))
        self._pool.submit(index, functools.partial(self._calls, index, own, params, start))

    def _calls(self, index: int, job: Collect, params: Params, start: int) -> list[Call]:
        weights: list[Call] = [] if self._held.get(index) is params else [("hold", (params,))]
        self._held[index] = params
        return [*self._workers.news(index), *weights, ("collect", (job, Progress(start)))]

    @staticmethod
    def _joined(parts: list[Collected]) -> tuple[Chunk, list[tuple[int, Episode]]]:
        """One chunk, and its episodes from the last to the first, each under its column."""
        ended, column = [], 0
        for part in parts:
            ended += [(row, x._replace(slot=column + x.slot)) for row, x in part.episodes]
            column += part.chunk.reward.shape[1]
        return Chunk.joined([part.chunk for part in parts]), sorted(ended, key=lambda x: x[0])[::-1]

    def _show(self, chunk: Chunk, ended: list[tuple[int, Episode]], params: Params) -> None:
        self.chunk, self._ended = chunk._replace(params=params), ended
        self.filled, self._open = 0, True

    def taken(self) -> Chunk:
        return self.chunk

    def next_to_store(self) -> list[Any]:
        """The observation that the next chunk to be handed over begins with."""
        return [leaf[0 if self._open else -1] for leaf in self.chunk.observation.leaves]

    def get_state(self) -> State:
        steps = len(self.chunk.reward)
        return {
            "workers": self._pool.ask(lambda _: ("get_state", ())),
            "chunk": (self.chunk if self._open else self.chunk.part(steps, steps)).to_state(),
            "open": self._open,
            "filled": self.filled if self._open else 0,
            "ended": [(row, episode.saved()) for row, episode in self._ended],
            "restarts": self._pool.restarts - self._restarts,
        }

    def set_state(self, state: State) -> bool:
        pool, saved = self._pool, state.get("workers", ())
        if len(saved) != pool.count:
            return False
        if not all(pool.ask(lambda index: ("set_state", (saved[index],)))):
            return False
        self.chunk, self._open = Chunk.from_state(state["chunk"]), state["open"]
        self.filled, self._restarts = state["filled"], pool.restarts - state["restarts"]
        self._ended = [(row, Episode(*episode)) for row, episode in state["ended"]]
        return True
