"""Each copy in a process of its own, with a message for every step. `workers=N` is faster."""

from collections.abc import Callable, Sequence
from typing import Any

from canter.api.sb3.dummy import Stepped, check_functions
from canter.api.sb3.vec_env import VecEnvIndices
from canter.core.errors import UsageError, WorkerError
from canter.core.settings import one_of, optional
from canter.envs.reach import raised
from canter.envs.slots import closed_on_failure
from canter.run.lone_copy import LoneCopy
from canter.run.pool import Call, Pool, Where
from canter.run.workers import registered_specs


class SubprocVecEnv(Stepped):
    def __init__(
        self, env_fns: Sequence[Callable[[], Any]], start_method: str | None = None
    ) -> None:
        """Every `start_method` gives the same process: a new one that does not run your script."""
        check_functions("SubprocVecEnv", env_fns)
        optional(one_of("fork", "forkserver", "spawn"))("start_method", start_method)
        self._pool, specs = Pool(LoneCopy, len(env_fns), Where()), registered_specs()
        self._pool.name = "Copy {index} of the SubprocVecEnv"
        with closed_on_failure(self):
            found = self._pool.start(
                lambda i: ("open", (env_fns[i], specs)), "make its environment"
            )
            super().__init__(len(env_fns), *found[0][:2])
        self.metadata = found[0][2]

    def _ask(self, call: Callable[[int], Call], slots: Any = None) -> list[Any]:
        if self._pool.abandoned:
            raise UsageError(
                "This SubprocVecEnv lost a process to an error or Ctrl-C. Make another."
            )
        try:
            return self._pool.ask(call, slots)
        except WorkerError as error:
            raise WorkerError(str(error).partition("max_restarts=0. ")[2] or error) from None

    def reset(self) -> Any:
        return self._after_reset(self._ask(lambda i: ("reset", (self._seeds[i], self._options[i]))))

    def step_async(self, actions: Any) -> None:
        self._actions = self._dealt(actions)

    def step_wait(self) -> Any:
        return self._after_step(self._ask(lambda i: ("step", (self._actions[i],))))

    def _reach(self, indices: VecEnvIndices, action: str, *arguments: Any) -> list[Any]:
        call = "reach", (action, *arguments)
        return raised([self._ask(lambda _: call, [i])[0] for i in self._get_indices(indices)])

    def close(self) -> None:
        self._pool.close()
