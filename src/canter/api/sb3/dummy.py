"""SB3's DummyVecEnv, and the steps that it shares with SubprocVecEnv."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import utils

from canter.api.sb3.vec_env import OfCopies, VecEnvIndices
from canter.core.errors import EnvError, SettingTypeError, SpaceError, brief, warn
from canter.envs.autoreset import reset_copy, step_copy
from canter.envs.interface import check_interface
from canter.envs.reach import reach


def check_functions(owner: str, env_fns: Any) -> None:
    if not (isinstance(env_fns, Sequence) and env_fns and all(map(callable, env_fns))):
        raise SettingTypeError(
            f"{owner} takes a list of functions that each make an environment, such as "
            f"[lambda: env], not {brief(env_fns)}."
        )


class Stepped(OfCopies):
    def _stack(self, observations: Sequence[Any]) -> Any:
        space = self.observation_space
        try:
            if type(space) is spaces.Box:
                batch = np.array(observations, space.dtype)
                if batch.shape[1:] == space.shape:
                    return batch
            empty: Any = utils.create_empty_array(space, len(observations))
            return utils.concatenate(space, observations, empty)
        except (ValueError, TypeError, LookupError) as error:
            raise SpaceError(
                f"An observation does not fit its space {brief(space)} ({error}). check_env says "
                "more."
            ) from None

    def _dealt(self, actions: Any) -> list[Any]:
        nested = isinstance(actions, dict) or isinstance(self.action_space, spaces.Tuple)
        if nested and not isinstance(actions, list):
            actions = list(utils.iterate(utils.batch_space(self.action_space), actions))
        if not hasattr(actions, "__getitem__") or getattr(actions, "ndim", 1) == 0:
            actions = ()
        if len(actions) != self.num_envs:
            raise SpaceError(f"A VecEnv needs a batch of actions, with {self.num_envs} of them.")
        return actions

    def _after_reset(self, results: Sequence[tuple]) -> Any:
        self._reset_seeds()
        self._reset_options()
        observations, infos = zip(*results)
        self.reset_infos, self.moves = list(infos), self.moves + 1
        return self._stack(observations)

    def _after_step(self, results: Sequence[tuple]) -> Any:
        observations, rewards, dones, infos, resets = zip(*results)
        self.moves += 1
        if True in dones:
            self.reset_infos = [y if x else z for x, y, z in zip(dones, resets, self.reset_infos)]
        return (
            self._stack(observations),
            np.array(rewards, np.float32),
            np.array(dones),
            list(infos),
        )


class DummyVecEnv(Stepped):
    """Copies in this process. With no wrapper around it, a model steps them itself."""

    lent = False  # to a model that is learning in them

    def __init__(self, env_fns: Sequence[Callable[[], Any]]) -> None:
        check_functions("DummyVecEnv", env_fns)
        self.envs = [make() for make in env_fns]
        for env in self.envs:
            check_interface(env)
            if hasattr(env, "possible_agents"):
                raise EnvError("Give a PettingZoo environment to the model itself, with n_envs.")
        if len({id(getattr(env, "unwrapped", env)) for env in self.envs}) < len(self.envs):
            raise EnvError("The functions gave the same environment twice. Each must make its own.")
        lead = self.envs[0]
        super().__init__(len(self.envs), lead.observation_space, lead.action_space)
        self.metadata = copy.copy(getattr(lead, "metadata", self.metadata))

    def _check_free(self) -> None:
        if self.lent:
            warn(
                "The training environment was reset or stepped during learn, which the model does "
                "not see, and so it learns from a step that never happened. Use another instance."
            )

    def reset(self) -> Any:
        self._check_free()
        return self._after_reset(list(map(reset_copy, self.envs, self._seeds, self._options)))

    def step_async(self, actions: Any) -> None:
        self.actions = self._dealt(actions)

    def step_wait(self) -> Any:
        self._check_free()
        return self._after_step(list(map(step_copy, self.envs, self.actions)))

    def _reach(self, indices: VecEnvIndices, action: str, *arguments: Any) -> list[Any]:
        return [reach(self.envs[slot], action, *arguments) for slot in self._get_indices(indices)]

    def close(self) -> None:
        for env in self.envs:
            env.close()
