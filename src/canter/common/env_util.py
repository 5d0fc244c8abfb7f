"""Making a VecEnv of monitored copies."""

import functools
import os
from collections.abc import Callable
from typing import Any

import gymnasium

from canter.api.sb3.dummy import DummyVecEnv
from canter.common.monitor import Monitor
from canter.core.errors import SettingTypeError
from canter.core.settings import keywords, whole
from canter.envs.atari import AtariWrapper
from canter.envs.interface import check_interface, layers
from canter.envs.make import Recipe, find_spec, is_instance, make_one

__all__ = ["is_wrapped", "make_atari_env", "make_vec_env", "unwrap_wrapper"]


def unwrap_wrapper(env: Any, wrapper_class: type) -> Any:
    return next((layer for layer in layers(env) if isinstance(layer, wrapper_class)), None)


def is_wrapped(env: Any, wrapper_class: type) -> bool:
    return unwrap_wrapper(env, wrapper_class) is not None


def _can_draw(env_id: str) -> bool:
    entry = getattr(find_spec(env_id), "entry_point", None)
    try:
        creator = (
            gymnasium.envs.registration.load_env_creator(entry) if isinstance(entry, str) else entry
        )
    except (ImportError, gymnasium.error.Error):
        return False  # making it says what is missing
    return "rgb_array" in getattr(creator, "metadata", {}).get("render_modes", ())


def make_vec_env(
    env_id: Any,
    n_envs: int = 1,
    seed: int | None = None,
    start_index: int = 0,
    monitor_dir: Any = None,
    wrapper_class: Callable[..., Any] | None = None,
    env_kwargs: dict[str, Any] | None = None,
    vec_env_cls: Any = None,
    vec_env_kwargs: dict[str, Any] | None = None,
    monitor_kwargs: dict[str, Any] | None = None,
    wrapper_kwargs: dict[str, Any] | None = None,
) -> Any:
    """Each copy is an id's or a function's environment, in a Monitor, in any `wrapper_class`."""
    if is_instance(env_id):
        raise SettingTypeError("make_vec_env takes an id or a function, such as lambda: env.")
    if wrapper_kwargs and wrapper_class is None:
        raise SettingTypeError("wrapper_kwargs needs a wrapper_class.")
    kwargs = keywords("env_kwargs", env_kwargs)
    if isinstance(env_id, str) and _can_draw(env_id):
        kwargs.setdefault("render_mode", "rgb_array")

    def make(rank: int) -> Any:
        check_interface(env := make_one(env_id, Recipe(env_kwargs=kwargs)))
        if seed is not None:
            env.action_space.seed(seed + rank)
        path = None if monitor_dir is None else os.path.join(monitor_dir, f"{rank}.{Monitor.EXT}")
        env = Monitor(env, path, **keywords("monitor_kwargs", monitor_kwargs))
        return wrapper_class(env, **(wrapper_kwargs or {})) if wrapper_class else env

    ranks = range(start_index, start_index + whole(1)("n_envs", n_envs))
    functions = [functools.partial(make, rank) for rank in ranks]
    made = (vec_env_cls or DummyVecEnv)(functions, **keywords("vec_env_kwargs", vec_env_kwargs))
    made.seed(seed)
    return made


def make_atari_env(
    env_id: Any,
    n_envs: int = 1,
    seed: int | None = None,
    start_index: int = 0,
    monitor_dir: Any = None,
    wrapper_kwargs: dict[str, Any] | None = None,
    env_kwargs: dict[str, Any] | None = None,
    vec_env_cls: Any = None,
    vec_env_kwargs: dict[str, Any] | None = None,
    monitor_kwargs: dict[str, Any] | None = None,
) -> Any:
    """`make_vec_env` with `AtariWrapper`. Frames are not stacked: add `VecFrameStack`."""
    first = env_id, n_envs, seed, start_index, monitor_dir, AtariWrapper
    return make_vec_env(
        *first, env_kwargs, vec_env_cls, vec_env_kwargs, monitor_kwargs, wrapper_kwargs
    )
