"""PPO's and A2C's loop. In a JAX environment, iterations that nobody watches take one call."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from canter.core.protocols import Fusible, LearnerState, Outcome
from canter.core.records import Chunk, Collect, Params, Progress, Rollout, Update
from canter.data.rollouts import RolloutStore
from canter.run.collector import Watch
from canter.run.program import Collecting, Learning, Program, capacity
from canter.run.scanning import Scanner
from canter.run.trainer import Trainer


class Fuser(Scanner):
    """It takes its rollouts, and its trainer's updates, through a `Program`."""

    def __init__(self, trainer: "FusingTrainer", *arguments: Any) -> None:
        super().__init__(*arguments)
        self._trainer, self._algorithm = trainer, trainer.algorithm
        self._programs: dict[tuple, Program] = {}

    def _program(self, chunk: Chunk, numbers: dict[str, float], request: Update) -> Program:
        steps, trainer = len(chunk.reward), self._trainer
        key = steps, self._hold, request, *numbers
        if key not in self._programs:
            noise = [
                np.zeros((1, self._draws(x, steps), self._envs.count, *x.shape), np.float32)
                for x in self._policy.noise
            ]
            learning = Learning.of([numbers], [RolloutStore(0).deal(chunk, request).indices])
            example = trainer.params, trainer.learner, self._collecting(noise), learning, chunk
            rollout = functools.partial(self._rollout, self._shape(steps))
            self._programs[key] = Program(
                rollout, self._algorithm.whole, list(numbers), example, trainer.device
            )
        return self._programs[key]

    def _collecting(self, noise: Sequence[np.ndarray]) -> Collecting:
        return Collecting(self._envs.roots, np.uint32(self._envs.tick), self._start(), tuple(noise))

    def _scanned_chunk(self, steps: int) -> tuple:
        algorithm, chunk = self._algorithm, self.chunk
        numbers = algorithm.numbers(self._trainer.progress, None)
        program = self._program(chunk, numbers, algorithm.config.request())
        ran = program.collect(chunk.params, self._collecting([x[None] for x in self._noise]))
        return ran.end, jax.tree.map(lambda x: np.asarray(x)[0], ran.steps)

    def update(
        self, state: LearnerState, batch: Rollout, progress: Progress, params: Params, _: None
    ) -> Outcome:
        """As the algorithm's."""
        algorithm, (chunk, indices, epochs) = self._algorithm, batch
        numbers = algorithm.numbers(progress, None)
        program = self._program(chunk, numbers, algorithm.config.request())
        ran = program.learn(state, Learning.of([numbers], [indices]), chunk)
        found = ran.state, *(np.asarray(x)[0] for x in ran.reports)
        return algorithm.outcome(found, numbers, epochs, len(indices))

    def iterate(self, job: Collect, count: int) -> Iterator[Outcome]:
        """Take so many rollouts and updates. Every outcome has the last good update's state."""
        algorithm, trainer, progress = self._algorithm, self._trainer, self._trainer.progress
        rows, request = job.steps * self._envs.count, algorithm.config.request()
        numbers = [
            algorithm.numbers(dataclasses.replace(progress, steps=progress.steps + rows * i), None)
            for i in range(1, count + 1)
        ]
        self._begin(job, trainer.params)
        program = self._program(self.chunk, numbers[0], request)
        indices = [trainer.store.deal(self.chunk, request).indices for _ in range(count)]
        collecting, learning = self._collecting(self._more(count)), Learning.of(numbers, indices)
        ran = program.iterate(count, trainer.params, collecting, trainer.learner, learning)
        done, steps, (summaries, terms) = jax.tree.map(
            np.asarray, (ran.iterations, ran.steps, ran.reports)
        )
        good = int(done - 1 + summaries[done - 1, 0])
        for part in filter(None, (range(good), range(good, done))):
            self._take(ran.end, steps, part)
            for i in part:
                found = ran.state, summaries[i], terms[i]
                yield algorithm.outcome(found, numbers[i], request.epochs, len(indices[i]))

    def _more(self, count: int) -> list[np.ndarray]:
        """The noise of the rollout that has begun and of the next ones, as each would draw it."""
        kinds = list(zip(self._policy.noise, self._noise))
        # A lone kind is one stream of numbers, however it is cut.
        calls, each = (1, count - 1) if len(kinds) == 1 else (count - 1, 1)
        drawn = [self._noise]
        for _ in range(calls if count > 1 else 0):
            drawn.append([noise.draw(self._generators, each * len(x)) for noise, x in kinds])
        return [np.concatenate(x).reshape(count, *x[0].shape) for x in zip(*drawn)]

    def _take(self, end: tuple, tables: tuple, part: range) -> None:
        """Check and count the steps of these iterations, and keep the last one's as the chunk."""
        envs, progress, own = self._envs, self._trainer.progress, self.chunk
        self.filled, total = len(own.reward), len(part) * len(own.reward)
        found = jax.tree.map(
            lambda x: x[part.start : part.stop].reshape(total, *x.shape[2:]), tables
        )
        chunk = self._opened_at(total, 0)._replace(extras=tuple(map(np.empty_like, found[2])))
        envs.steps = progress.steps
        self._write(chunk, end, found)
        envs.count_steps(chunk, 0, total)
        self.chunk = chunk.part(total - self.filled, total)._replace(params=own.params)
        progress.lifetime += envs.steps - progress.steps
        progress.steps, self._open = envs.steps, False


class FusingTrainer(Trainer):
    algorithm: Fusible
    store: RolloutStore  # type: ignore[assignment]

    def _scanner(self) -> Callable[..., Scanner]:
        """Running statistics are worked out on the host, between a rollout and its update."""
        apart = self.normaliser or self.devices.count > 1
        return Scanner if apart else functools.partial(Fuser, self)

    def _updater(self) -> Callable[..., Outcome]:
        return (self.collector if isinstance(self.collector, Fuser) else self.algorithm).update

    def _at_once(self, job: Collect, watch: Watch) -> bool:
        fuser, progress = self.collector, self.progress
        watch.spanned = 1
        if not isinstance(fuser, Fuser) or progress.collecting:
            return False
        rows = job.steps * fuser.chunk.first.shape[1]
        left = -(-(progress.budget - progress.steps) // rows)
        unwatched = (min(watch.wake_at, progress.steps + left * rows) - progress.steps) // rows
        if (count := int(min(unwatched, watch.may_span, capacity(rows)))) < 1:
            return False
        started = time.perf_counter()
        for outcome in fuser.iterate(job, count):
            self._publish(self._accept(outcome))
            progress.iterations += 1
        watch.seconds["updating"] += time.perf_counter() - started
        watch.spanned = count
        return True
