"""The loop for algorithms whose iteration is not a rollout and an update: see `Advance`."""

import functools
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from canter.core.protocols import Context, LearnerState
from canter.core.records import Arrays, Observation, Params, Scores, Trial
from canter.envs.compiled import Compiled
from canter.envs.slots import Slots
from canter.run.collector import Watch, example_inputs
from canter.run.forward import Forward
from canter.run.pool import Call
from canter.run.population import Runner
from canter.run.racing import Racer
from canter.run.trainer import Trainer
from canter.run.worker import Needs
from canter.run.workers import Workers


class EachItsOwn:
    """A deterministic policy in which every slot has its own row of weights."""

    noise = ()

    def __init__(self, policy: Any) -> None:
        self._policy, self.input_dtypes = policy, policy.input_dtypes

    def initial_state(self, slots: int) -> Arrays:
        return self._policy.initial_state(slots)

    def act(
        self, params: Params, state: Arrays, observation: Observation, first: Any, noise: Arrays
    ) -> tuple[Arrays, Arrays, Arrays]:
        calm = tuple(np.zeros((1, *each.shape), np.float32) for each in self._policy.noise)

        def alone(weights: Any, row: Any) -> Any:
            batch = jax.tree.map(lambda x: x[None], row)
            found = self._policy.act(params._replace(weights=weights), *batch, calm)[:2]
            return jax.tree.map(lambda x: x[0], found)

        action, state = jax.vmap(alone)(params.weights, (state, observation, first))
        return action, state, ()


class Population:
    def __init__(self, envs: Slots, policy: Any, params: Params, device: Any) -> None:
        options = {name: getattr(envs, name) for name in ("use_masking", "info_keys")}
        self._pool = envs.pool if isinstance(envs, Workers) else None
        self._envs, each = envs, EachItsOwn(policy)
        self._inline = Racer(envs, each) if isinstance(envs, Compiled) else Runner(None)
        self._inline.envs = envs
        self._setup: list[Call] = [("prepare", (options,))]
        self._held: dict[int, Params] = {}
        chunk = self._everywhere(self._setup[0])
        envs.masked, self.size = chunk.observation.mask is not None, chunk.first.shape[1]
        rows = params._replace(weights=np.tile(params.weights, (self.size, 1)))
        self._forward = Forward(each.act, rows, example_inputs(each, chunk), device)
        needs = Needs((), each.input_dtypes, each.initial_state(self.size))
        sent = self._forward.portable(each) if self._pool else self._forward
        self._setup.append(("run_with", (sent, needs, policy.inputs.normalised)))
        self._everywhere(self._setup[1])
        if self._pool:
            self._pool.revive, self._pool.loss = (
                self._reviving,
                "restarts, and plays its group again",
            )

    def _everywhere(self, call: Call) -> Any:
        if self._pool:
            return self._pool.ask(lambda _: call)[0]
        return getattr(self._inline, call[0])(*call[1])

    def _reviving(self, index: int) -> list[Call]:
        self._held.pop(index, None)
        return [*self._envs.reopening(index), *self._setup]  # type: ignore[attr-defined]

    def play(self, params: Params, trials: Sequence[Trial]) -> list[Scores]:
        params, pool = self._forward.needed(params), self._pool
        if pool is None:
            self._inline.hold(params)
            return list(map(self._inline.play, trials))
        waiting, flying, found = (
            list(enumerate(trials))[::-1],
            dict[int, int](),
            dict[int, Scores](),
        )
        while waiting or flying:
            for index in [i for i in range(pool.count) if i not in flying][: len(waiting)]:
                flying[index], trial = waiting.pop()
                pool.submit(index, functools.partial(self._calls, index, params, trial))
            found |= {flying.pop(index): scores for index, scores in pool.take().items()}
        return [found[number] for number in range(len(trials))]

    def _calls(self, index: int, params: Params, trial: Trial) -> list[Call]:
        weights: list[Call] = [] if self._held.get(index) is params else [("hold", (params,))]
        self._held[index] = params
        return [*weights, ("play", (trial,))]


class DrivenTrainer(Trainer):
    """Its state is whole between two iterations, and no episode runs then."""

    _population: Population | None = None

    def attach(self, envs: Slots, *, replay: bool) -> None:
        if getattr(self, "_slots", envs) is not envs:
            self.detach()
        self._slots = envs
        if self._population is None and getattr(self.algorithm, "plays", True):
            self._population = Population(envs, self.algorithm.policy, self.params, self.device)  # type: ignore[attr-defined]

    def detach(self) -> None:
        self._population = None

    def _advance(self, watch: Watch) -> None:
        progress, population, seconds = self.progress, self._population, watch.seconds
        played: list[Scores] = []

        def play(params: Params, trials: Sequence[Trial]) -> list[Scores]:
            assert population is not None
            started = time.perf_counter()
            played.extend(found := population.play(params, trials))
            spent = time.perf_counter() - started
            seconds["updating"] -= spent
            seconds["environment"] += min(sum(each.seconds for each in found), spent)
            return found

        started, self._slots.steps = time.perf_counter(), progress.steps
        context = Context(
            self.params,
            self.store,
            self.seed,
            play,
            population.size if population else 0,
            self.normaliser.statistics if self.normaliser else dict,
        )
        state = LearnerState(self.weights, self.optimiser)
        outcome, episodes, parts = self.algorithm.advance(state, progress, context)  # type: ignore[attr-defined]
        seconds["updating"] += time.perf_counter() - started
        weights = self._accept(outcome)
        self._slots.finished += episodes
        if self.normaliser:
            for scores in played:
                self.normaliser.absorb(scores.moments)
        self.unwatched = sum(each.steps for each in played) or outcome.gradient_steps
        progress.steps += self.unwatched
        progress.iterations += 1
        progress.parts, progress.stored = progress.parts | parts, self.store.added
        self.set_weights(weights)
