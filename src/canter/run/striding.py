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
        scripted = job.scripted_until or job.scripted_steps > 0
        return by_step and job.steps <= _LONGEST and not (scripted or self._open)

    def unwatched(self, job: Collect, progress: Progress, watch: Watch) -> bool:
        """Whether the listener needs to hear nothing until this rollout is over."""
        return (
            progress.steps + job.steps * self._envs.count < watch.wake_at
            and len(self._envs.finished) < watch.may_finish
            and watch.spanned < watch.may_span
        )

    def begin_stride(self, job: Collect, params: Params) -> None:
        shape = job.steps * _ROLLOUTS, self._envs.count
        self._open_chunk(job._replace(steps=shape[0]), params)
        self._noise = [np.zeros((*shape, *x.shape), np.float32) for x in self._policy.noise]

    def stride(
        self,
        job: Collect,
        later: Iterable[tuple[Collect, Params]],
        progress: Progress,
        script: Script,
        watch: Watch,
    ) -> bool:
        """Take its rollout, and later ones that differ only in epsilon, each asked for in turn.

        Returns whether a signal broke it off: nothing else wakes the listener here.
        """
        length, params = job.steps, self.chunk.params
        bind, tables = self._compiled(params).bind, list(zip(self._policy.noise, self._noise))

        def acts() -> Iterator[Iterator[Act]]:
            for own, weights in itertools.chain([(job, params)], later):
                rows = slice(self.filled, self.filled + length)
                for noise, table in tables:
                    table[rows] = noise.draw(self._generators, length, own.epsilon)
                yield itertools.repeat(bind(weights), length)

        for _ in self._steps(job, itertools.chain.from_iterable(acts()), progress, script, watch):
            return True
        return False

    def keep_rollout(self, start: int, job: Collect, params: Params) -> None:
        """Make the one that was broken off the whole chunk, for `fill` to finish."""
        stop = start + job.steps
        self.chunk = self.chunk.part(start, stop)._replace(state=self._state, params=params)
        self._noise = [table[start:stop] for table in self._noise]
        self.filled -= start
        self.complete = self.full


class StridingTrainer(Trainer):
    store: Any
    _stepper = Strider
    _counted = 0  # the run's steps at the end of the last rollout that was counted

    def _collect(self, job: Collect, watch: Watch) -> Generator[Event, None, None]:
        collector, store, progress = self.collector, self.store, self.progress
        watch.spanned = 1
        if not (
            isinstance(collector, Strider)
            and isinstance(store, Replay)
            and store.draws_ahead
            and not (self.normaliser or self._gauges)  # which read each rollout
            and collector.can_stride(job)
            and collector.unwatched(job, progress, watch)
        ):
            yield from super()._collect(job, watch)
            return
        self._counted, broken_off = progress.steps, False
        collector.begin_stride(job, self.params)
        try:
            later = self._later(job, collector, watch)
            broken_off = collector.stride(job, later, progress, self.script, watch)
        finally:  # an error costs only the rollout that it fell in
            if whole := (collector.filled - broken_off) // job.steps * job.steps:
                store.add(collector.chunk.part(0, whole))
        if broken_off:
            collector.keep_rollout(whole, job, self.params)
        else:
            self._count_rollout()
        progress.stored = store.added
        if broken_off:
            yield Event.STEPPED

    def _count_rollout(self) -> int:
        """Count the steps that are new since the last call, return them, and have an update due."""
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
