"""Episodes of any policy, collected apart from training."""

import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from canter.api.algorithms import load
from canter.api.episodes import EPISODE_CAP, open_for, players_for
from canter.api.model import Model
from canter.api.settings import RunSettings
from canter.core import seeds
from canter.core.errors import SettingError, SettingTypeError, UsageError, brief, warn
from canter.core.settings import Check, flag, optional, real, whole
from canter.envs.make import Recipe, is_instance, make_envs
from canter.envs.slots import Slots, closed_on_failure
from canter.run import runtime
from canter.run.player import Actor, Order, Played, Player
from canter.run.playing import Background, Playing
from canter.run.scripts import from_user, random_script
from canter.run.workers import Workers


@dataclass(frozen=True)
class Trajectory:
    """One episode of T steps. Observations and actions are nested as their spaces are."""

    number: int
    seed: int  # that the environment was reset with
    version: int  # of the policy: how many had been published before it
    observations: Any  # T + 1
    actions: Any
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    infos: list[dict[str, Any]]
    episode_return: float  # a monitor's, where the environment has one

    def __len__(self) -> int:
        return len(self.rewards)


class Collector:
    """Plays episodes on workers, while you do something else.

    Args:
        policy: a model, a saved model's path, "random", or a function from an observation to an
            action.
        env: an id or a function that makes one; with no workers, an instance too. By default the
            model's own. It gets the model's `wrappers` and `frame_stack`.
        seed: with an episode's number, it decides that episode, for any number of workers.
        max_episode_steps: an episode is cut here. By default 30,000, with a warning, or the
            environment's own longer time limit.

    The other arguments are as on a model. With no workers, `poll` and `wait` do the playing.
    """

    def __init__(
        self,
        policy: Any,
        env: Any = None,
        *,
        workers: int = 0,
        seed: int | None = None,
        backend: str = "process",
        ray_address: str | None = None,
        step_timeout: float | None = None,
        max_restarts: int = 0,
        max_episode_steps: int | None = None,
    ) -> None:
        restarts: Any = {"max_restarts": max_restarts} if workers or max_restarts else {}
        how: Any = {"backend": backend, "ray_address": ray_address, "step_timeout": step_timeout}
        run = RunSettings(seed=seed, workers=workers, **how, **restarts)
        self._seed = seeds.fresh_seed() if run.seed is None else run.seed
        self._cap = optional(whole(1))("max_episode_steps", max_episode_steps)
        self._next = 0  # the first number that no episode has had
        self._job: Background | None = None
        self._left: list[Played] = []  # of earlier jobs
        self._in_steps, self._closed = False, False
        policy = _checked(policy)
        self._source = env = _own_env(policy) if env is None else env
        envs = _open(policy, env, run)
        with closed_on_failure(envs):
            if envs.traits.roster or getattr(policy, "_joint", False) is True:
                raise SettingError(
                    "A trajectory is one agent's, with no partner. Score several agents or "
                    "partners with evaluate_policy."
                )
            self._playing = Playing(envs)
            if workers:  # now, since a later `publish` may find them busy
                self._playing.example  # noqa: B018
            self._playing.actor = self._actor(policy, 0)

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def busy(self) -> bool:
        """Whether what was started is still under way."""
        return self._job is not None and self._job.busy

    def _actor(self, policy: Any, version: int) -> Actor:
        if not isinstance(policy, Model):
            make = random_script if policy == "random" else functools.partial(from_user, policy)
            return Actor(version, make)
        playing, trainer, algorithm = self._playing, policy._trainer, policy._algorithm
        playing.envs.check_spaces(policy._observations, policy._actions, exactly=False)
        actor = playing.actor_of(algorithm.policy, trainer.params, trainer.device, version)
        if policy._masked and playing.example.observation.mask is None:
            warn(f"This model learnt with action masks, and {playing.envs.name} offers none.")
        statistics = policy._envs.statistics() if policy._envs else ()
        return actor._replace(epsilon=algorithm.epsilon(trainer.progress), statistics=statistics)

    def publish(self, policy: Any) -> int:
        """Play the episodes that begin from now on with this policy. Returns its version."""
        self._playing.actor = self._actor(_checked(policy), self._playing.actor.version + 1)
        return self._playing.actor.version

    def start(
        self,
        *,
        episodes: int | None = None,
        steps: int | None = None,
        deterministic: bool | Sequence[bool] = True,
        epsilon: float | Sequence[float] = 0.0,
    ) -> None:
        """Begin exactly so many episodes, or so many steps.

        Steps are shared evenly among the workers, and each cuts its last episode to fit.

        Args:
            deterministic: as in `predict`. With `episodes`, it may be a list with each one's.
            epsilon: the share of actions that are replaced by random ones. It may be a list too.
        """
        if self.busy:
            raise UsageError("The collector is still busy. Call wait() first.")
        self._take(0)  # which settles the numbers that have been used
        orders = self._orders(episodes, steps, deterministic, epsilon)
        self._in_steps, self._job = steps is not None, Background(self._playing, orders)

    def _orders(
        self, episodes: Any, steps: Any, deterministic: Any, epsilon: Any
    ) -> Iterator[Order]:
        if self._closed:
            raise UsageError("This collector has been closed. Make another.")
        if (episodes is None) == (steps is None):
            raise SettingError("Give either episodes or steps.")
        count = optional(whole(1))("episodes", episodes)
        each = zip(
            _for_each("deterministic", deterministic, flag, count),
            _for_each("epsilon", epsilon, real(0, 1), count),
        )
        first, envs = self._next, self._playing.envs
        if count:
            cap, self._next = (
                self._cap or max(envs.traits.time_limit or 0, EPISODE_CAP),
                first + count,
            )
            return (
                Order(i, self._seed, cap, *how) for i, how in zip(range(first, self._next), each)
            )
        total, lanes = whole(1)("steps", steps), envs.count
        quotas = [quota for i in range(lanes) if (quota := (total + lanes - 1 - i) // lanes)]
        return (
            Order(first + i, self._seed, self._cap or quota, *how, stride=lanes, quota=quota)
            for i, (quota, how) in enumerate(zip(quotas, each))
        )

    def poll(self) -> list[Trajectory]:
        """The episodes that have ended since the last call. With no workers, it plays one."""
        return self.wait(0)

    def wait(self, timeout: float | None = None) -> list[Trajectory]:
        """The same, once all have ended or `timeout` seconds have passed. They are in order."""
        played, self._left = self._take(optional(real(0))("timeout", timeout)), []
        return list(map(self._trajectory, played))

    def _take(self, timeout: float | None) -> list[Played]:
        played = self._job.take(timeout) if self._job else []
        self._next = max([self._next, *(each.number + 1 for each in played)])
        self._left = self._left + played
        if not self._in_steps:
            self._note_cuts(played)
        return self._left

    def _note_cuts(self, played: list[Played]) -> None:
        if not self._cap and (cut := next((each for each in played if each.cut), None)):
            warn(
                f"Episodes of {self._playing.envs.name} had not ended after {len(cut.rewards):,} "
                "steps, and were cut there. Give it a time limit, or set max_episode_steps."
            )

    def _trajectory(self, played: Played) -> Trajectory:
        envs, last = self._playing.envs, np.arange(len(played.rewards))[::-1] == 0
        return Trajectory(
            *played[:3],
            envs.observations.join(played.observations),
            envs.actions.join(played.actions),
            played.rewards,
            last & played.terminated,
            last & played.truncated,
            played.infos,
            played.episode.reward,
        )

    def close(self) -> None:
        """End the workers. Episodes that had ended can still be taken."""
        self._closed = True
        try:
            if self._job:
                self._job.stop()
        finally:
            self._playing.envs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _checked(policy: Any) -> Any:
    if isinstance(policy, str | os.PathLike):
        return policy if policy == "random" else load(policy)
    if not (callable(policy) or hasattr(policy, "predict")) or isinstance(policy, type):
        raise SettingTypeError(
            "policy must be a model, a saved model's path, 'random', or a function from an "
            f"observation to an action, not {brief(policy)}."
        )
    return policy


def _own_env(policy: Any) -> Any:
    if isinstance(policy, Model):
        if policy._source is not None and not is_instance(policy._source):
            return policy._source
        if policy._env_id and ":" not in policy._env_id:
            return policy._env_id
    raise SettingError(
        "Pass env: an id, or a function that makes one. Only a model that learnt on an id with no "
        "module brings its own."
    )


def _open(policy: Any, env: Any, run: RunSettings) -> Slots:
    runtime.configure()
    if isinstance(policy, Model):
        if run.workers:
            return players_for(policy, env, run.workers, run.where())
        return open_for(policy, env, beside_training=True)
    if run.workers:
        return Workers(env, Recipe(), run.workers, run.where(), Player)
    return make_envs(env, Recipe())


def _for_each(name: str, value: Any, check: Check, count: int | None) -> Iterator[Any]:
    if np.ndim(value) == 0:
        return itertools.repeat(check(name, value))
    if len(value) != count:
        raise SettingError(f"{name} has {len(value)} values. Give one, or one for each episode.")
    return iter([check(name, each) for each in value])
