"""A model's own environments, seen as a VecEnv."""

import functools
from typing import Any

from canter.api.sb3.dummy import DummyVecEnv
from canter.api.sb3.vec_env import OfCopies, VecEnvIndices
from canter.core.errors import UsageError
from canter.envs.copies import Copies
from canter.envs.slots import Slots
from canter.run.workers import Workers


class InWorkers(OfCopies):
    """Its attributes and methods can be reached. Only the model steps it."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        super().__init__(workers.count, workers.observations.space, workers.actions.space)

    def _reach(self, indices: VecEnvIndices, action: str, *arguments: Any) -> list[Any]:
        return [self._workers.reach(i, action, *arguments) for i in self._get_indices(indices)]

    def _refuse(self, actions: Any = None) -> Any:
        raise UsageError("Only the model steps its workers' environments. Make another to play in.")

    reset = step_async = step_wait = _refuse

    def close(self) -> None:
        raise UsageError("The workers are the model's. Call model.close().")


def as_vec_env(source: Any, envs: Slots) -> Any:
    """A vector environment of either kind stays as the user gave it."""
    if hasattr(source, "num_envs"):
        return source
    if envs.traits.roster:
        raise UsageError("A VecEnv has one agent in each copy, and this model has several.")
    if isinstance(envs, Workers):
        return InWorkers(envs)
    if isinstance(envs, Copies):
        return DummyVecEnv([functools.partial(lambda env: env, env) for env in envs.envs])
    made = getattr(envs, "env", None)
    return made if hasattr(made, "num_envs") else None
