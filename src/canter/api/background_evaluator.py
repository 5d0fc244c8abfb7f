"""Evaluation on workers of its own, of a snapshot, while training goes on."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from canter.api.episodes import EPISODE_CAP, players_for, warn_of_cuts
from canter.api.evaluator import Evaluator
from canter.api.saving import model_state
from canter.core.records import Params, State
from canter.envs.slots import Slots
from canter.report.log_files import STEP
from canter.run.player import Order, Played
from canter.run.playing import Background, Playing

_MOST_WAITING = 4  # snapshots; with more, training waits


class BackgroundEvaluator(Evaluator):
    def __init__(self, *arguments: Any, workers: int) -> None:
        self._workers, self._snapshots = workers, deque[State]()
        self._job: Background | None = None
        self._played: list[Played] = []
        super().__init__(*arguments)

    def _open(self, env: Any) -> Slots:
        envs = players_for(self._model, env, self._workers, self._model._run.where())
        self._playing = Playing(envs)
        return envs

    def evaluate(self) -> None:
        model, params = self._model, self._model._trainer.params
        with model._timing("evaluating"):
            self._snapshots.append(
                {
                    "step": model.num_timesteps,
                    "params": [*params[:3], tuple(map(np.asarray, params.others))],
                    "statistics": model._envs.statistics() if model._envs else [],
                    "model": model_state(model) if self._best_path or model._folder else None,
                }
            )

    def catch_up(self, stopped: Callable[[], Any], *, wholly: bool = False) -> None:
        while self._snapshots:
            waits = (wholly or len(self._snapshots) > _MOST_WAITING) and not stopped()
            with self._model._timing("evaluating"):
                job = self._job = self._job or self._start(self._snapshots[0])
                busy = job.busy
                self._played += job.take(0.1 * waits)
            if not busy:
                self._finish(self._snapshots.popleft())
            elif not waits:
                return

    def _start(self, snapshot: State) -> Background:
        model, playing, step = self._model, self._playing, snapshot["step"]
        params, device = Params(*snapshot["params"]), model._trainer.device
        actor = playing.actor_of(model._algorithm.policy, params, device, step)
        playing.actor = actor._replace(statistics=snapshot["statistics"])
        cap, seed = max(self._envs.traits.time_limit or 0, EPISODE_CAP), self._seed(step)
        return Background(
            playing, (Order(i, seed, cap, record=False) for i in range(self.how.episodes))
        )

    def _finish(self, snapshot: State) -> None:
        played = sorted(self._played, key=lambda each: each.number)
        self._job, self._played, step = None, [], snapshot["step"]
        if cut := [each for each in played if each.cut]:
            warn_of_cuts(len(cut), len(played), self._envs, len(cut[0].rewards))
        row = {STEP: step, **self._note([each.episode for each in played], step)}
        self._model.logger._write(row, dict.fromkeys(row, ()), step)
        self._save(step, snapshot["model"])

    def close(self) -> None:
        try:
            if self._job:
                self._job.stop()
        finally:
            self._envs.close()

    def get_state(self) -> State:
        return super().get_state() | {"waiting": list(self._snapshots)}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self._snapshots = deque(state.get("waiting", ()))
