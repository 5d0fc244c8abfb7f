"""PPO's and A2C's loop. In a JAX environment, iterations that nobody watches take one call."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from canter.core.errors import CanterError
from canter.core.protocols import Fusible, LearnerState, Outcome
from canter.core.records import Chunk, Collect, Params, Progress, Rollout, Update
from canter.data.rollouts import RolloutStore
from canter.run.collector import Watch
from canter.run.program import Collecting, Learning, Program, Ran
from canter.run.scanning import Scanner, rollout
from canter.run.trainer import Trainer


class Fuser(Scanner):
    """It takes its rollouts, and its trainer's updates, through a `Program`."""

    def __init__(self, trainer: "FusingTrainer", *arguments: Any) -> None:
        super().__init__(*arguments)
        self._trainer, self._algorithm = trainer, trainer.algorithm

    def _program(self, chunk: Chunk, numbers: dict[str, float], request: Update) -> Program:
        envs, steps, trainer = self._envs, len(chunk.reward), self._trainer

        def make() -> Program:
            noise = [
                np.zeros((1, self._draws(x, steps), envs.count, *x.shape), np.float32)
                for x in self._policy.noise
            ]
            learning = Learning.of([numbers], [RolloutStore(0).deal(chunk, request).indices])
            example = trainer.params, trainer.learner, self._collecting(noise), learning, chunk
            own = functools.partial(rollout, envs, self._policy, self._shape(steps, trainer.params))
            return Program(own, self._algorithm.whole, list(numbers), example, trainer.device)

        return envs.pure.kept((envs, self._algorithm, steps, self._hold, request, *numbers), make)

    def _collecting(self, noise: Sequence[np.ndarray]) -> Collecting:
        return Collecting(self._envs.roots, np.uint32(self._envs.tick), self._start(), tuple(noise))

    def _numbers(self, rollouts: int) -> dict[str, float]:
        """Those of the update that is so many rollouts away."""
        progress = self._trainer.progress
        steps = progress.steps + rollouts * self.chunk.reward.size
        return self._algorithm.numbers(dataclasses.replace(progress, steps=steps), None)

    def _scanned_chunk(self, steps: int) -> tuple:
        chunk = self.chunk
        program = self._program(chunk, self._numbers(1), self._algorithm.config.request())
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

    def iterate(self, job: Collect, most: int) -> Iterator[Outcome]:
        """Take up to so many rollouts and updates. An outcome may have a later one's state."""
        algorithm, trainer = self._algorithm, self._trainer
        request = algorithm.config.request()
        self._begin(job, trainer.params)
        numbers = [self._numbers(1)]
        program = self._program(self.chunk, numbers[0], request)
        count = min(most, program.capacity)
        numbers += map(self._numbers, range(2, count + 1))
        indices = [trainer.store.deal(self.chunk, request).indices for _ in range(count)]
        collecting, learning = self._collecting(self._more(count)), Learning.of(numbers, indices)
        given = trainer.params, collecting, trainer.learner, learning

        def outcomes(ran: Ran, part: range) -> list[Outcome]:
            steps, (summaries, terms) = jax.tree.map(np.asarray, (ran.steps, ran.reports))
            self._take(ran.end, steps, part)
            return [
                algorithm.outcome(
                    (ran.state, summaries[i], terms[i]), numbers[i], request.epochs, len(indices[i])
                )
                for i in part
            ]

        ran, found = program.iterate(count, *given), None
        if np.asarray(ran.reports[0])[:count, 0].all():
            with contextlib.suppress(CanterError):
                found = outcomes(ran, range(count))
        if found:
            yield from found
            return
        for i in range(count):  # to keep what was learnt before the fault, and then raise it
            yield from outcomes(program.iterate(i + 1, *given), range(i, i + 1))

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
        """The host works out running statistics, and cuts a heavy update to bound its memory."""
        apart = self.normaliser or self.devices.count > 1 or self.algorithm.policy.heavy  # type: ignore[attr-defined]
        return Scanner if apart else functools.partial(Fuser, self)

    def _updater(self) -> Callable[..., Outcome]:
        return (self.collector if isinstance(self.collector, Fuser) else self.algorithm).update

    def _at_once(self, job: Collect, watch: Watch) -> bool:
        fuser, progress = self.collector, self.progress
        watch.spanned = 1
        if not (isinstance(fuser, Fuser) and self.algorithm.config.foreseeable):
            return False
        rows = job.steps * fuser.chunk.first.shape[1]
        left = -(-(progress.budget - progress.steps) // rows)
        unwatched = (min(watch.wake_at, progress.steps + left * rows) - progress.steps) // rows
        if progress.collecting or (most := int(min(unwatched, watch.may_span))) < 1:
            return False
        started, before = time.perf_counter(), progress.iterations
        for outcome in fuser.iterate(job, most):
            self._publish(self._accept(outcome))
            progress.iterations += 1
        watch.seconds["updating"] += time.perf_counter() - started
        watch.spanned = progress.iterations - before
        return True
