"""The one loop: it follows an algorithm's plan and yields events for others to listen to."""

import dataclasses
import enum
import functools
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any
from zlib import crc32

import jax
import numpy as np

from canter.core.errors import NonFiniteError, warn
from canter.core.protocols import Algorithm, LearnerState, Outcome, Store
from canter.core.records import Advance, Arrays, Chunk, Collect, Params, Progress, State, Update
from canter.data.normaliser import Normaliser
from canter.envs.compiled import Compiled
from canter.envs.slots import Slots
from canter.envs.stepping import Envs
from canter.ops.devices import Devices
from canter.run.collector import Collector, Watch
from canter.run.forward import Forward
from canter.run.gatherer import Gatherer
from canter.run.scanning import Scanner
from canter.run.scripts import Script

_CLOSING_SECONDS = 5.0  # that `detach` waits for steps under way


class Event(enum.Enum):
    # The first four come only from the step on that the listener has asked to be woken at.
    COLLECTING = enum.auto()
    STEPPED = enum.auto()
    COLLECTED = enum.auto()
    UPDATING = enum.auto()  # between two compiled calls of one update
    UPDATED = enum.auto()


class Trainer:
    """Holds all that a run has learnt and counted. Its state is whole at every event."""

    phases: tuple[str, ...] = ()  # that it times beside the usual ones
    _stepper = Collector

    def __init__(
        self,
        algorithm: Algorithm,
        store: Store,
        normaliser: Normaliser | None,
        script: Script,
        seed: int,
        devices: Devices,
    ) -> None:
        self.algorithm, self.store, self.normaliser = algorithm, store, normaliser
        self.script, self.seed, self.devices, self.device = script, seed, devices, devices.first
        self.progress = Progress()
        self.metrics: Callable[[], dict[str, float]] = dict  # of the last update
        self.collector: Collector | Gatherer | None = None
        self.unwatched = 0  # steps of the last iteration, where no event told of them
        self._gauges = getattr(getattr(algorithm, "behaviour", None), "gauges", ())
        self._sums = [0.0] * (1 + len(self._gauges))  # the steps, then each of those, since a row
        self._starts = 0
        self._saved_collector: State | None = None  # loaded, and waiting for environments
        self._optimiser: Arrays | None = None
        self.set_weights(algorithm.initial_weights())

    def set_weights(self, weights: Arrays) -> None:
        self._publish(self._put(tuple(weights)))

    def _publish(self, weights: Arrays) -> None:
        """Act with these from now on, and with the observation statistics as they now are."""
        shifts, scales = self.normaliser.shifts_and_scales() if self.normaliser else ((), ())
        self.weights = weights
        self.params = Params(np.asarray(weights[0]), shifts, scales, weights[1:])

    @property
    def optimiser(self) -> Arrays:
        if self._optimiser is None:
            self._optimiser = self._put(self.algorithm.initial_optimiser())
        return self._optimiser

    @optimiser.setter
    def optimiser(self, arrays: Arrays) -> None:
        self._optimiser = self._put(tuple(arrays))

    @property
    def learner(self) -> LearnerState:
        return LearnerState(self.weights, self.optimiser)

    def _put(self, tree: Any) -> Any:
        return jax.device_put(tree, self.devices.everywhere)

    @property
    def moment(self) -> tuple[int, ...]:
        """Equal for two trainers only if their stores were last fed the same chunk of one run."""
        saved = self._saved_collector
        rows = [leaf[0] for leaf in saved["chunk"]["observation"][0]] if saved else []
        rows = self.collector.next_to_store() if self.collector else rows
        next_seen = crc32(b"".join(row.tobytes() for row in rows))
        return self.seed, self._starts, self.progress.lifetime, next_seen

    def leave_episodes(self) -> None:
        """Drop the running episodes and any rollout not yet learnt from. The weights stay."""
        self.collector = self._saved_collector = None
        self.store.interrupt()
        self.progress.end_iteration()
        if self.normaliser:
            self.normaliser.restart()

    def attach(self, envs: Slots, *, replay: bool) -> None:
        """Have episodes running in `envs`: the present ones, the saved ones, or new ones."""
        self._check_collector()
        plays = getattr(self.algorithm, "plays_within", None)
        if self.collector or (plays and not plays(self.progress)):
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
                "that never stopped. An exact resume needs the same workers, and plain copies (no "
                "vector but a bare DummyVecEnv, so no VecNormalize) that depend only on np_random "
                "and the actions or have get_state and set_state."
            )
        self.leave_episodes()
        self.collector = self._new_collector(envs, self._starts)
        self._starts += 1

    def detach(self) -> None:
        """Let go of the environments, and keep what would bring their episodes back."""
        self._check_collector(_CLOSING_SECONDS)
        self.collector, self._saved_collector = None, self._collector_state()

    def _check_collector(self, patience: float | None = None) -> None:
        if isinstance(self.collector, Gatherer) and not self.collector.is_whole(patience):
            self.leave_episodes()

    def _collector_state(self) -> State | None:
        self._check_collector()
        return self.collector.get_state() if self.collector else self._saved_collector

    def _new_collector(self, envs: Any, starts: int) -> Collector | Gatherer:
        policy = self.algorithm.behaviour
        compile_ = functools.partial(Forward, policy.act, device=self.device)
        if isinstance(envs, Envs):
            kind = (
                self._scanner()
                if isinstance(envs, Compiled) and self._can_scan()
                else self._stepper
            )
            return kind(envs, policy, self.seed, (starts,), compile_)
        return self._gatherer(envs, policy, self.seed, (starts,), compile_, self.params)

    def _can_scan(self) -> bool:
        """On a CPU, convolutions are slow inside a compiled loop."""
        return self.device.platform != "cpu" or not self.algorithm.policy.heavy  # type: ignore[attr-defined]

    def _scanner(self) -> Callable[..., Scanner]:
        return Scanner

    def _gatherer(self, *arguments: Any) -> Gatherer:
        return Gatherer(*arguments)

    def _acting_params(self) -> Params:
        return self.params

    def _sample(self, request: Update) -> Any:
        # Statistics change with every update, so none could be worked out ahead.
        return self.store.sample(request._replace(ahead=None) if self.normaliser else request)

    def _updater(self) -> Callable[..., Outcome]:
        return self.algorithm.update

    def _at_once(self, job: Collect, watch: Watch) -> bool:
        """Run whole iterations with no event between, if this loop can. Returns whether it did."""
        return False

    def _learn(self, update: Callable[[], Outcome], request: Update) -> Outcome:
        return update()

    def gauges(self) -> dict[str, float]:
        """For the next row of the log."""
        (steps, *sums), self._sums = self._sums, [0.0] * len(self._sums)
        return {name: total / steps for name, total in zip(self._gauges, sums) if steps}

    def run(self, watch: Watch) -> Generator[Event, None, None]:
        """Go on until the plan is done. A listener stops the run by no longer iterating."""
        progress = self.progress
        plan: Callable[[Progress], Any] = self.algorithm.next
        progress.stored = self.store.added
        try:
            while True:
                command = plan(progress)
                if isinstance(command, Collect) and self._at_once(command, watch):
                    yield Event.UPDATED
                elif isinstance(command, Collect):
                    if not progress.collecting and progress.steps >= watch.wake_at:
                        yield Event.COLLECTING
                        command = plan(progress)  # the listener may have changed a setting
                    progress.collecting = True
                    yield from self._collect(command, watch)
                elif isinstance(command, Update):
                    if command.minibatches and not self.store.ready():
                        command = Update(minibatches=0)
                    self._timed_update(command, watch)
                    if command.last:
                        yield Event.UPDATED
                    elif progress.steps >= watch.wake_at:
                        yield Event.UPDATING
                elif isinstance(command, Advance):
                    self._advance(watch)
                    yield Event.UPDATED
                else:
                    return
        except (Exception, KeyboardInterrupt):
            self.leave_episodes()  # some slots may have stepped and others not
            raise

    def _collect(self, job: Collect, watch: Watch) -> Generator[Event, None, None]:
        collector, progress = self.collector, self.progress
        assert collector is not None
        for _ in collector.fill(job, self._acting_params(), progress, self.script, watch):
            yield Event.STEPPED
        chunk = collector.taken()
        if self.normaliser:
            self.normaliser.observe(chunk, self.algorithm.config.gamma)
        self.store.add(chunk)
        steps = chunk.valid.tobytes().count(1)
        if self._gauges:  # they are the last extras
            own = (float(x[chunk.valid].sum()) for x in chunk.extras[-len(self._gauges) :])
            self._sums = [total + x for total, x in zip(self._sums, (steps, *own))]
        progress.rollout_steps += steps
        progress.lifetime += steps
        progress.stored = self.store.added
        progress.due = progress.rollout_episodes >= job.episodes
        if progress.due and progress.steps >= watch.wake_at:
            yield Event.COLLECTED

    def _accept(self, outcome: Outcome) -> Arrays:
        """Take up all of an update but the weights, which are returned."""
        progress = self.progress
        if outcome.fault:
            raise NonFiniteError(
                f"The loss was not finite in the update at step {progress.steps:,}; its source "
                f"is the {outcome.fault}. The weights are those of the last good update. Try a "
                "lower learning_rate, or normalize=True if rewards or observations are large."
            )
        self._optimiser, self.metrics = outcome.state.optimiser, outcome.metrics
        progress.updates += outcome.updates
        progress.gradient_steps += outcome.gradient_steps
        return outcome.state.weights

    def _advance(self, watch: Watch) -> None:
        raise NotImplementedError

    def fit_statistics(self, chunks: Iterable[Chunk], gamma: float) -> None:
        """From recorded steps."""
        if normaliser := self.normaliser:
            for chunk in chunks:
                normaliser.observe(chunk, gamma)
                normaliser.merge()
            normaliser.restart()
            self.set_weights(self.weights)

    def _timed_update(self, request: Update, watch: Watch) -> None:
        started = time.perf_counter()
        self._update(request)
        watch.seconds["updating"] += time.perf_counter() - started

    def _update(self, request: Update) -> None:
        progress, normaliser, weights = self.progress, self.normaliser, self.weights
        if request.minibatches and (batch := self._sample(request)) is not None:
            reward_scale = normaliser.reward_scale if normaliser else None
            given = self.learner, batch, progress, self.params, reward_scale
            outcome = self._learn(functools.partial(self._updater(), *given), request)
            weights = self._accept(outcome)
            if outcome.errors is not None:
                self.store.feedback(batch, outcome.errors)
            if request.offline:
                self.unwatched = request.minibatches
                progress.steps += request.minibatches
            progress.minibatches += request.minibatches
        if request.last:
            if normaliser:
                normaliser.merge()
            progress.iterations += 1
            progress.end_iteration()
        self._publish(weights)

    def get_state(self) -> State:
        """All but the weights and the optimiser, which are read and set by name."""
        self._check_collector()
        return {
            "progress": dataclasses.asdict(self.progress),
            "normaliser": self.normaliser and self.normaliser.get_state(),
            "store": self.store.get_state(),
            "starts": self._starts,
            "sums": list(self._sums),
            "collector": self._collector_state(),
        }

    def set_state(self, state: State) -> None:
        self.progress = Progress(**state["progress"])
        if self.normaliser:
            self.normaliser.set_state(state["normaliser"])
        self.store.set_state(state["store"])
        self._starts, sums = state["starts"], state.get("sums", ())
        self._sums = list(sums) if len(sums) == len(self._sums) else self._sums
        self.collector, self._saved_collector = None, state["collector"]
