"""A collector whose chunks come whole from workers.

It then goes through the chunk a step at a time, so that listeners see what they would inline. A
run that stops part of the way keeps the rest for when it goes on.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from canter.core.protocols import Policy
from canter.core.records import Chunk, Collect, Episode, Params, Progress, State
from canter.run.collector import Watch, example_inputs
from canter.run.scripts import Script
from canter.run.worker import Collected, InNumpy, Needs
from canter.run.workers import Call, Workers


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
        self._restarts = workers.restarts  # those before this collector
        workers.revive = lambda _: []
        starts = workers.ask(self._beginning)
        workers.masked = starts[0].observation.mask is not None
        shapes = {len(share): chunk for share, chunk in zip(workers.shares, starts)}
        self._forwards: dict[int, Any] = {}
        for slots, chunk in shapes.items():
            forward = compile_(params, example_inputs(policy, chunk))
            results = tuple(np.zeros(x.shape, x.dtype) for x in forward.results)
            self._forwards[slots] = InNumpy(forward.lowered, results) if forward.lowered else policy
            self._read = forward.others_read
        workers.revive = lambda index: [self._beginning(index), self._acting(index)]
        workers.ask(self._acting)
        self.chunk = Chunk.joined(starts).part(0, 0)
        self.filled, self.complete, self._open = 0, False, False
        self._ended: list[tuple[int, Episode]] = []  # in rows still to come

    def _beginning(self, index: int) -> Call:
        workers, policy = self._workers, self._policy
        names = "use_masking", "final_masks", "info_keys", "make_script"
        state = policy.initial_state(len(workers.shares[index]))
        restarts = workers.restarts - self._restarts
        return "begin", (
            {name: getattr(workers, name) for name in names},
            Needs(policy.noise, policy.input_dtypes, state),
            self._seed,
            (*self._path, restarts) if restarts else self._path,
        )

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
        workers = self._workers
        others = [np.asarray(x if read else ()) for x, read in zip(params.others, self._read)]
        sent, scripted = params._replace(others=tuple(others)), job.scripted_from(progress.steps)
        rows = max(0, -(-(scripted - progress.steps) // workers.count))
        job = job._replace(scripted_until=0, keep_infos=job.keep_infos or watch.reads_infos)

        def call(index: int) -> Call:
            own = job._replace(scripted_steps=rows * len(workers.shares[index]))
            return "collect", (own, sent, progress)

        parts: list[Collected] = workers.ask(call)
        self.chunk = Chunk.joined([part.chunk for part in parts])._replace(params=params)
        self._ended = sorted((x for part in parts for x in part.episodes), key=lambda x: x[0])[::-1]
        self.filled, self._open = 0, True
        watch.seconds["environment"] += max(part.seconds for part in parts)

    def taken(self) -> Chunk:
        return self.chunk

    def get_state(self) -> State:
        steps = len(self.chunk.reward)
        return {
            "workers": self._workers.ask(lambda _: ("get_state", ())),
            "chunk": (self.chunk if self._open else self.chunk.part(steps, steps)).to_state(),
            "open": self._open,
            "filled": self.filled if self._open else 0,
            "ended": [(row, list(episode)) for row, episode in self._ended],
            "restarts": self._workers.restarts - self._restarts,
        }

    def set_state(self, state: State) -> bool:
        workers, saved = self._workers, state.get("workers", ())
        if len(saved) != len(workers.shares):
            return False
        if not all(workers.ask(lambda index: ("set_state", (saved[index],)))):
            return False
        self.chunk, self._open = Chunk.from_state(state["chunk"]), state["open"]
        self.filled, self._restarts = state["filled"], workers.restarts - state["restarts"]
        self._ended = [(row, Episode(*episode)) for row, episode in state["ended"]]
        return True
