"""Playing groups of candidate policies, inline or on workers.

A group is played whole by one worker, in batches of one size, so its scores do not depend on how
many workers there are.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from canter.core import seeds
from canter.core.errors import NonFiniteError
from canter.core.records import Arrays, Recorded, Scores, Trial
from canter.data.normaliser import Moments
from canter.envs.actions import action_decoder, random_members
from canter.envs.heats import Heat
from canter.run.collector import example_inputs
from canter.run.worker import Needs, Worker, compiled


class Runner(Worker):
    _bound: Any = None

    def prepare(self, options: dict[str, Any]) -> Any:
        vars(self.envs).update(options)
        return self.envs.start(list(range(self.envs.count)))

    def run_with(self, forward: Any, needs: Needs, observed: Sequence[int]) -> None:
        """`observed` are the leaves whose statistics are wanted."""
        self._forward, self._needs, self._observed = forward, needs, observed

    def play(self, trial: Trial) -> Scores:
        count, rows = self.envs.count, trial.weights(self._params.weights)
        scores = Scores(
            [],
            [Moments(self.envs.observations.leaves[i].shape) for i in self._observed],
            [],
            0,
            0.0,
        )
        for at in range(0, len(trial.seeds), count):
            own = np.resize(rows[at : at + count], (count, rows.shape[1]))
            scores = self._heat(trial, trial.seeds[at : at + count], own, scores)
        return scores

    def _heat(
        self, trial: Trial, own_seeds: Sequence[int], rows: np.ndarray, so_far: Scores
    ) -> Scores:
        before, heat = self.envs.steps, Heat(self.envs, own_seeds, trial.cap)
        choose = (
            self._at_random(heat, own_seeds, trial.hold)
            if trial.hold
            else self._by_policy(heat, rows)
        )
        kept, clock, seconds = [], time.perf_counter, 0.0
        keeps = trial.hold or (trial.observed and self._observed)
        while heat.live:
            action, live = choose(), heat.live
            seen = [leaf.copy() for leaf in heat.leaves] if keeps else []
            started = clock()
            heat.step(action)
            seconds += clock() - started
            if keeps:
                kept.append((live, seen, action, list(heat.rewards)))
        for moments, index in zip(so_far.moments if keeps else (), self._observed):
            moments.add(np.concatenate([seen[index][live] for live, seen, *_ in kept]))
        slots = range(len(own_seeds))
        return Scores(
            so_far.episodes + [heat.episodes[slot] for slot in slots],
            so_far.moments,
            so_far.recorded + [_recorded(heat, kept, slot) for slot in slots if trial.hold],
            so_far.steps + self.envs.steps - before,
            so_far.seconds + seconds,
        )

    def _by_policy(self, heat: Heat, rows: np.ndarray) -> Callable[[], Arrays]:
        params, state, envs = self._params._replace(weights=rows), self._needs.state, self.envs
        if self._bound is None:
            self._bound = compiled(
                self._forward, params, example_inputs(self._needs, envs.allocate(1))
            )
        act, decode, count = (
            self._bound.bind(params),
            action_decoder(envs.actions),
            len(envs.actions.leaves),
        )

        def choose() -> Arrays:
            nonlocal state
            results = act(*state, *heat.inputs)
            state = results[count:]
            try:
                return decode(results)
            except NonFiniteError as error:
                raise NonFiniteError(f"A candidate gave {error}. Try a lower sigma.") from None

        return choose

    def _at_random(self, heat: Heat, own_seeds: Sequence[int], hold: int) -> Callable[[], Arrays]:
        """Each action is held for so many steps, unless masks may forbid that."""
        envs, held = self.envs, ()
        padded = np.resize(own_seeds, envs.count).tolist()
        generators = [seeds.generator(seed, seeds.Stream.NOISE) for seed in padded]

        def choose() -> Arrays:
            nonlocal held
            if heat.steps % hold == 0 or envs.masked:
                held = random_members(
                    envs.actions, heat.inputs[-2] if envs.masked else None, generators
                )  # type: ignore[assignment]
            return held

        return choose


def _recorded(heat: Heat, kept: list[Any], slot: int) -> Recorded:
    _, seen, actions, rewards = zip(*(step for step in kept if slot in step[0]))
    observations, done = (
        tuple(np.stack([row[slot] for row in column]) for column in zip(*rows))
        for rows in ((*seen, heat.leaves), actions)
    )
    return Recorded(
        observations, done, np.array([x[slot] for x in rewards], np.float32), heat.terminated[slot]
    )
