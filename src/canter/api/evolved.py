"""Models whose policies are evolved: `ES` and `WorldModel`."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from canter.api.learn_options import LearnOptions
from canter.api.model import Model
from canter.api.settings import RunSettings
from canter.core.errors import SettingError, SpaceError, UsageError, warn
from canter.core.records import Arrays, State
from canter.envs.compiled import Compiled
from canter.envs.copies import Copies
from canter.envs.make import is_instance
from canter.envs.slots import Slots, closed_on_failure
from canter.envs.values import VALUE_ERRORS, read
from canter.run.driven import DrivenTrainer
from canter.run.population import Runner
from canter.run.workers import Workers

GROUP = 16  # copies that are stepped side by side, unless n_envs says otherwise
_SHOWN = 8  # steps in the report's pictures


class EvolvedModel(Model):
    """`n_envs` counts the copies in each worker, so that the result does not depend on workers."""

    _loop = DrivenTrainer
    _worker = Runner
    _log_interval = 1

    @classmethod
    def _open(cls, env: Any, config: Any, run: RunSettings) -> Slots:
        group = run.n_envs or (None if is_instance(env) else GROUP)
        total = dataclasses.replace(run, n_envs=group and group * max(run.workers, 1))
        with closed_on_failure(envs := super()._open(env, config, total)):
            if envs.traits.roster or not isinstance(envs, Copies | Compiled | Workers):
                raise SettingError(
                    f"{cls.__name__} seeds each episode itself, for one agent. Pass a Gymnasium "
                    "environment that is no vector, an id or a function."
                )
        return envs

    def _use(self, source: Any, envs: Slots) -> None:
        super()._use(source, envs)
        self._run = dataclasses.replace(self._run, n_envs=envs.count // max(self.workers, 1))


class StrategyModel(EvolvedModel):
    @classmethod
    def _compiles(cls, run: RunSettings) -> bool:
        return not run.info_keys

    def _notes(self) -> State:
        return self._trainer.store.get_state()["notes"]

    @property
    def best_return(self) -> float | None:
        """The highest mean return that a generation's unperturbed policy has had."""
        return self._notes().get("best_return")

    def restore_best(self) -> Self:
        """Take up that policy again, with the statistics that it had."""
        notes, trainer = self._notes(), self._trainer
        if "best" not in notes:
            raise UsageError("No generation has been scored yet. Call learn first.")
        if trainer.normaliser:
            trainer.normaliser.set_statistics(notes["statistics"])
        trainer.set_weights((notes["best"],))
        return self


class DreamingModel(EvolvedModel):
    _log_interval = 4

    @classmethod
    def _compiles(cls, run: RunSettings) -> bool:
        return False

    @property
    def _has_replay(self) -> bool:
        return True

    def _learn(self, options: LearnOptions, resumed: State | None = None) -> None:
        super()._learn(options, resumed)
        progress = self._trainer.progress
        stage = self._algorithm.stage(progress)
        unbegun = stage == "controller" and not progress.parts.get(stage)
        if progress.spent and stage and (stage != "controller" or unbegun):
            warn(
                f"The budget ended before the stage {stage!r} did, so the controller has not "
                "learnt. Call learn again to go on, with more steps."
            )

    def _read(self, layout: Any, given: Any) -> Arrays:
        try:
            if not (count := len(layout.split(given)[0])):
                raise SpaceError("an empty one")
            return read(layout, given, (count,))
        except (*VALUE_ERRORS, TypeError) as error:
            raise SpaceError(f"The model needs a batch, and was given {error}.") from None

    def _coded(self, observations: Any) -> Any:
        (frames,) = self._read(self._observations, observations)
        return self._algorithm.encode(self._trainer.weights[1], frames)[:, 0]

    def _drawn(self, codes: Any) -> np.ndarray:
        policy = self._algorithm.policy
        return np.asarray(policy.frames(policy.vae.module(self._trainer.weights[1]).decode(codes)))

    def reconstruct(self, observations: Any) -> np.ndarray:
        """A batch of observations, as the VAE draws them from their codes."""
        return self._drawn(self._coded(observations))

    def imagine(self, observations: Any, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each action: the predicted next observation, the reward, and the chance of an end.

        `observations` are an episode's first. Once they run out, it goes on from its predictions.
        """
        policy, codes = self._algorithm.policy, self._coded(observations)
        rnn, state = policy.rnn.module(self._trainer.weights[2]), policy.initial_state(1)
        chosen, found = policy.described(policy.to_choice(self._read(self._actions, actions))), []
        code = codes[0]
        for t, action in enumerate(chosen):
            step = jnp.concatenate([codes[t] if t < len(codes) else code, action])
            hidden, state = rnn.memory(step[None], state)
            mixture, reward, end = rnn.predict(hidden)
            found.append((code := mixture.likeliest()[0], reward[0], end[0]))
        following, rewards, ends = map(np.array, zip(*found))
        return self._drawn(following), rewards, 1 / (1 + np.exp(-ends.clip(-50, 50)))

    def _pictures(self) -> dict[str, np.ndarray]:
        episodes = getattr(self._trainer.store, "episodes", None)
        if not episodes:
            return {}
        (frames,), actions, rewards, _ = episodes[0]
        start = max(len(rewards) // 2 - _SHOWN, 0) + min(len(rewards) - 1, 1)
        stop = min(start + _SHOWN, len(rewards))
        done = self._actions.join(leaf[:stop] for leaf in actions)
        seen, dreamt = frames[start : stop + 1], self.imagine(frames[: start + 1], done)[0][start:]
        rows = {
            "observed": seen,
            "reconstructed": self.reconstruct(seen),
            "predicted from the first": np.concatenate([seen[:1], dreamt]),
        }
        images = self._algorithm.policy.images
        return {name: np.uint8(np.round(images(x) * 255)) for name, x in rows.items()}  # type: ignore[misc]
