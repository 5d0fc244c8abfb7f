"""The worker of a SubprocVecEnv: one environment, stepped on request."""

from typing import Any

from canter.envs.autoreset import reset_copy, step_copy
from canter.envs.interface import check_interface
from canter.envs.reach import reach_or_error
from canter.run.worker import register


class LoneCopy:
    def __init__(self, pulse: Any) -> None:
        self._env: Any = None

    def open(self, make: Any, specs: list[bytes]) -> tuple:
        register(specs)
        check_interface(env := make())
        self._env = env
        return env.observation_space, env.action_space, getattr(env, "metadata", {})

    def reset(self, seed: int | None, options: Any) -> tuple:
        return reset_copy(self._env, seed, options)

    def step(self, action: Any) -> tuple:
        return step_copy(self._env, action)

    def reach(self, *how: Any) -> tuple:
        return reach_or_error(self._env, *how)

    def close(self) -> None:
        if self._env is not None:
            self._env.close()
