"""The off-policy loop. Rollouts that nobody watches share a chunk until the replay next draws.

The minibatches in between were drawn ahead, so the replay can take all those steps at once. Every
update still follows its own rollout, and a run learns the same with or without a listener.
"""

import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import numpy as np

from canter.core.records import Collect, Params, Progress
from canter.data.replay import Replay
from canter.run.collector import Act, Collector, Watch
from canter.run.scripts import Script
from canter.run.trainer import Event, Trainer

_ROLLOUTS = 16  # the most in a chunk
_LONGEST = 16  # steps of a rollout: longer ones would gain little


class Strider(Collector):
    def can_stride(self, job: Collect) -> bool:
        by_step = all(noise.held == "step" for noise in self._policy.noise)
        return by_step and job.steps <= _LONGEST and not self._open

    def unwatched(self, job: Collect, progress: Progress, watch: Watch) -> bool:
        """Whether the listener needs to hear nothing until this rollout is over."""
        return (
            progress.steps + job.steps * self._envs.count < watch.wake_at
            and len(self._envs.finished) < watch.may_finish
            and watch.spanned < watch.may_span
        )

    def stride(
        self,
        first: tuple[Collect, Params],
        later: Iterable[tuple[Collect, Params]],
        progress: Progress,
        script: Script,
        watch: Watch,
    ) -> None:
        """Take rollouts that differ only in epsilon. Each is asked for after the one before."""
        job, params = first
        length, kinds = job.steps, self._policy.noise
        shape = length * _ROLLOUTS, self._envs.count
        self._open_chunk(job._replace(steps=shape[0]), params)
        self._noise = [np.zeros((*shape, *noise.shape), np.float32) for noise in kinds]
        bind, tables = self._compiled(params).bind, list(zip(kinds, self._noise))

        def acts() -> Iterator[Iterator[Act]]:
            for own, weights in itertools.chain([first], later):
                rows = slice(self.filled, self.filled + length)
                for noise, table in tables:
                    table[rows] = noise.draw(self._generators, length, own.epsilon)
                yield itertools.repeat(bind(weights), length)

        for _ in self._steps(job, itertools.chain.from_iterable(acts()), progress, script, watch):
            if self.filled % length:  # only a signal wakes the listener here
                return

    def keep_last(self, job: Collect, params: Params) -> None:
        """Make the rollout that a stride broke off the whole chunk, for `fill` to finish."""
        start = self.filled - self.filled % job.steps
        part = self.chunk.part(start, start + job.steps)
        self.chunk, self.filled = (
            part._replace(state=self._state, params=params),
            self.filled - start,
        )
        self._noise = [table[start : start + job.steps] for table in self._noise]
        self.complete = False


class StridingTrainer(Trainer):
    store: Any
    _stepper = Strider

    def _collect(self, job: Collect, watch: Watch) -> Generator[Event, None, None]:
        collector, store, progress, watch.spanned = self.collector, self.store, self.progress, 1
        if not (
            isinstance(collector, Strider)
            and isinstance(store, Replay)
            and store.draws_ahead
            and collector.can_stride(job)
            and collector.unwatched(job, progress, watch)
        ):
            yield from super()._collect(job, watch)
            return
        began = self._counted = progress.steps
        later = self._later(job, collector, watch)
        try:
            collector.stride((job, self.params), later, progress, self.script, watch)
        finally:  # an error costs only the rollout that it broke off
            whole = collector.filled - collector.filled % job.steps
            if whole and progress.steps > began:
                store.add(collector.chunk.part(0, whole))
        if broken_off := collector.filled > whole:
            collector.keep_last(job, self.params)
        else:
            self._count_rollout()
        progress.stored = store.added
        if broken_off:
            yield Event.STEPPED

    def _count_rollout(self) -> int:
        """Returns its steps, unless it has been counted."""
        progress = self.progress
        steps, self._counted = progress.steps - self._counted, progress.steps
        progress.rollout_steps += steps
        progress.lifetime += steps
        progress.stored += steps
        progress.due = True
        return steps

    def _later(
        self, job: Collect, collector: Strider, watch: Watch
    ) -> Iterator[tuple[Collect, Params]]:
        """After each rollout: take its update and give the next rollout, or end the chunk."""
        progress, store, algorithm = self.progress, self.store, self.algorithm
        plan: Any = algorithm.next
        config = algorithm.config  # the environment's own code could assign a setting
        while (
            progress.steps < progress.budget
            and collector.unwatched(job, progress, watch)
            and algorithm.config is config
        ):
            store.expect(self._count_rollout())
            if not store.has_drawn(request := plan(progress)):
                return
            self._timed_update(request, watch)
            watch.spanned += 1
            progress.collecting = True
            yield plan(progress), self.params
