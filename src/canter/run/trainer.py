"""The one loop: it follows an algorithm's plan and yields events for others to listen to."""

import dataclasses
import enum
from collections.abc import Callable, Generator
from typing import Any

import jax
import numpy as np

from canter.core.errors import NonFiniteError, warn
from canter.core.protocols import Algorithm, LearnerState
from canter.core.records import Arrays, Collect, Params, Progress, State, Update
from canter.data.normaliser import Normaliser
from canter.envs.slots import Envs
from canter.run.collector import Collector


class Event(enum.Enum):
    COLLECTING = enum.auto()
    STEPPED = enum.auto()
    COLLECTED = enum.auto()
    UPDATED = enum.auto()


class Trainer:
    """Holds all that a run has learnt and counted. Its state is whole at every event."""

    def __init__(
        self, algorithm: Algorithm, normaliser: Normaliser | None, seed: int, device: Any
    ) -> None:
        self.algorithm, self.normaliser, self.seed = algorithm, normaliser, seed
        self.device = device
        self.progress = Progress()
        self.metrics: Callable[[], dict[str, float]] = dict  # of the last update
        self.collector: Collector | None = None
        self._store = algorithm.make_store(seed)
        self._starts = 0
        self._saved_collector: State | None = None  # loaded, and waiting for environments
        self._optimiser: Arrays | None = None
        self.set_weights(algorithm.initial_weights())

    def set_weights(self, weights: Any) -> None:
        """Publish these weights, with the observation statistics as they now are."""
        self._weights = weights if isinstance(weights, jax.Array) else self._put(weights)
        statistics = self.normaliser.shifts_and_scales() if self.normaliser else ()
        self.params = Params(np.asarray(weights), *statistics)

    @property
    def optimiser(self) -> Arrays:
        if self._optimiser is None:
            self._optimiser = self._put(self.algorithm.initial_optimiser())
        return self._optimiser

    @optimiser.setter
    def optimiser(self, arrays: Arrays) -> None:
        self._optimiser = self._put(tuple(arrays))

    def _put(self, tree: Any) -> Any:
        return jax.device_put(tree, self.device)

    def leave_episodes(self) -> None:
        """Drop the running episodes and any rollout not yet learnt from. The weights stay."""
        self.collector = self._saved_collector = None
        self._store.clear()
        self.progress.chunks = self.progress.iterations
        if self.normaliser:
            self.normaliser.restart()

    def attach(self, envs: Envs, *, replay: bool) -> None:
        """Have episodes running in `envs`: the present ones, the saved ones, or new ones."""
        if self.collector:
            return
        envs.steps, saved = self.progress.steps, self._saved_collector
        if saved and replay:
            collector = self._new_collector(envs, self._starts - 1)
            if collector.set_state(saved):
                self.collector, self._saved_collector = collector, None
                return
            warn(
                f"The episodes that were running in {envs.name} could not be played back, so "
                "new ones start. All that was learnt is kept, but the run will differ from one "
                "that never stopped."
            )
        self.leave_episodes()
        self.collector = self._new_collector(envs, self._starts)
        self._starts += 1

    def detach(self) -> None:
        """Let go of the environments, and keep what would bring their episodes back."""
        self.collector, self._saved_collector = None, self._collector_state()

    def _collector_state(self) -> State | None:
        return self.collector.get_state() if self.collector else self._saved_collector

    def _new_collector(self, envs: Envs, starts: int) -> Collector:
        return Collector(envs, self.algorithm.policy, self.seed, starts, self.device)

    def run(self, *, watch_steps: bool) -> Generator[Event, None, None]:
        """Go on until the plan is done. A listener stops the run by no longer iterating."""
        try:
            while True:
                command = self.algorithm.next(self.progress)
                if isinstance(command, Collect):
                    yield from self._collect(watch_steps)
                elif isinstance(command, Update):
                    self._update(command)
                    yield Event.UPDATED
                else:
                    return
        except (Exception, KeyboardInterrupt):
            self.leave_episodes()  # some slots may have stepped and others not
            raise

    def _collect(self, watch_steps: bool) -> Generator[Event, None, None]:
        collector = self.collector
        yield Event.COLLECTING
        job = self.algorithm.next(self.progress)  # again: a listener may have changed a setting
        assert collector is not None and isinstance(job, Collect)
        for _ in collector.fill(job, self.params, self.progress, pause=watch_steps):
            yield Event.STEPPED
        if self.normaliser:
            self.normaliser.observe(collector.chunk, self.algorithm.config.gamma)
        self._store.add(collector.chunk)
        self.progress.chunks += 1
        yield Event.COLLECTED

    def _update(self, request: Update) -> None:
        progress, normaliser = self.progress, self.normaliser
        state = LearnerState(self._weights, self.optimiser)
        reward_scale = normaliser.reward_scale if normaliser else None
        outcome = self.algorithm.update(state, self._store.sample(request), progress, reward_scale)
        if outcome.fault:
            raise NonFiniteError(
                f"The loss was not finite in the update at step {progress.steps:,}; its source "
                f"is the {outcome.fault}. The weights are those of the last good update. Try a "
                "lower learning_rate, or normalize=True if rewards or observations are large."
            )
        if normaliser:
            normaliser.merge()
        self._optimiser = outcome.state.optimiser
        self.set_weights(outcome.state.weights)
        self.metrics = outcome.metrics
        progress.iterations += 1
        progress.updates += outcome.updates
        progress.gradient_steps += outcome.gradient_steps

    def get_state(self) -> State:
        """All but the weights and the optimiser, which are read and set by name."""
        return {
            "progress": dataclasses.asdict(self.progress),
            "normaliser": self.normaliser and self.normaliser.get_state(),
            "store": self._store.get_state(),
            "starts": self._starts,
            "collector": self._collector_state(),
        }

    def set_state(self, state: State) -> None:
        self.progress = Progress(**state["progress"])
        if self.normaliser:
            self.normaliser.set_state(state["normaliser"])
        self._store.set_state(state["store"])
        self._starts = state["starts"]
        self.collector, self._saved_collector = None, state["collector"]

    def reseed(self, seed: int) -> None:
        """Take all random numbers from another root from now on."""
        self.leave_episodes()
        self.seed, self._store = seed, self.algorithm.make_store(seed)
