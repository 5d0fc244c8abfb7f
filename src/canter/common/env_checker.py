"""Trying an environment out before training in it."""

import copy
from typing import Any

import gymnasium
import numpy as np

from canter.core import errors
from canter.core.errors import CanterError, EnvError, brief
from canter.core.spaces import Layout
from canter.envs.actions import random_members
from canter.envs.copies import Copies
from canter.envs.interface import (
    check_interface,
    find_method,
    is_functional_class,
    is_pure,
    name_of,
)
from canter.envs.make import Recipe, make_one

__all__ = ["check_env"]

_STEPS = 20


class CheckError(EnvError, AssertionError):
    """As in SB3, a failed check is an AssertionError."""


class _Strict(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Also refuses what training lets pass: values outside a Box, and a wider dtype."""

    def _check(self, observation: Any, call: str) -> None:
        layout = Layout(self.observation_space, "observation")
        for leaf, part in zip(layout.leaves, layout.split(observation)):
            fits = np.shape(part) == leaf.shape and np.isfinite(part).all()
            if leaf.is_box and fits:  # any other fault has a better message
                if not isinstance(part, np.ndarray) or not np.can_cast(part.dtype, leaf.dtype):
                    kind = getattr(part, "dtype", type(part).__name__)
                    raise EnvError(
                        f"{call} returned the {leaf.name} as {kind}. Its space needs an array of "
                        f"{leaf.dtype}."
                    )
                if len(outside := np.argwhere((part < leaf.low) | (part > leaf.high))):
                    raise EnvError(
                        f"{call} returned the {leaf.name} with {part[tuple(outside[0])]} in "
                        f"element {outside[0].tolist()}, outside the bounds of {brief(leaf.space)}."
                    )

    def reset(self, **given: Any) -> Any:  # type: ignore[override]
        result = self.env.reset(**given)
        if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict):
            self._check(result[0], "reset()")
        return result

    def step(self, action: Any) -> Any:
        observation, *_ = result = self.env.step(action)
        self._check(observation, "step()")
        return result


def _play(env: Any) -> list[Any]:
    envs, generator, seen = Copies([_Strict(env)], owned=False), np.random.default_rng(0), []
    chunk = envs.start([0])
    for _ in range(_STEPS):
        masks = chunk.observation.mask
        envs.step(
            random_members(envs.actions, None if masks is None else masks[0], [generator]), chunk, 0
        )
        seen.append([x.tobytes() for x in (*chunk.observation.leaves, chunk.reward)])
        chunk.rewind()
    return seen


def _check_goals(env: Any) -> None:
    if (compute := find_method(env, "compute_reward")) is None:
        return
    env.reset(seed=0)
    observation, reward, *_, info = env.step(copy.deepcopy(env.action_space).sample())
    if isinstance(observation, dict) and {"achieved_goal", "desired_goal"} <= observation.keys():
        goals = (
            np.array([observation[key]] * 2).reshape(2, *np.shape(observation[key]) or (1,))
            for key in ("achieved_goal", "desired_goal")
        )
        found = np.asarray(compute(*goals, [info, info]))
        if found.size != 2 or not np.allclose(found, reward):
            raise EnvError("compute_reward must give step()'s reward for each row of a batch.")


def _advise(env: Any) -> None:
    for leaf in Layout(env.observation_space, "observation").leaves:
        if leaf.is_box and len(leaf.shape) == 3 and not leaf.is_pixels:
            errors.warn(f"The {leaf.name} has three axes. For a CNN, make it uint8 from 0 to 255.")
    for leaf in Layout(env.action_space, "action").leaves:
        if leaf.is_box and not ((leaf.low == -1).all() and (leaf.high == 1).all()):
            errors.warn(f"The {leaf.name} is {brief(leaf.space)}. Bounds of -1 and 1 learn best.")


def check_env(env: Any, warn: bool = True, skip_render_check: bool = True) -> None:
    """Play some random steps twice from one seed. A fault raises, and `warn` adds advice."""
    try:
        if is_pure(env) or is_functional_class(env):
            env = make_one(env, Recipe())
        check_interface(env)
        if not isinstance(env, gymnasium.Env):
            raise EnvError(f"{name_of(env)} must derive from gymnasium.Env.")
        first, second = _play(env), _play(env)
        _check_goals(env)
        if not skip_render_check and env.render_mode:
            frame = env.render()
            if env.render_mode == "rgb_array" and np.shape(frame)[2:] != (3,):  # type: ignore[arg-type]
                raise EnvError("render() must return an array of [height, width, 3].")
    except CanterError as error:
        raise CheckError(error) from None
    if warn:
        _advise(env)
        if first != second:
            errors.warn(
                "One seed gave two different episodes, so runs will not repeat or resume exactly. "
                "Call super().reset(seed=seed), and draw from self.np_random."
            )
