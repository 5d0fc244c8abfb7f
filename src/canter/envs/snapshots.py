"""The state of an environment that has `get_state` and `set_state`, and of its wrappers.

Each layer with these hooks is asked, and answers for the layers under it that have none.
"""

import copy
import inspect
from collections import deque
from typing import Any
from zlib import crc32

import numpy as np

from canter.core.records import State
from canter.envs.interface import layers
from canter.envs.journal import random_state, set_random_state

# What the usual wrappers remember of the running episode.
_REMEMBERED = {
    "FrameStack": ("_frames",),
    "FrameStackObservation": ("obs_queue",),
    "Monitor": ("rewards",),
    "OrderEnforcing": (),
    "PassiveEnvChecker": (),
    "RecordEpisodeStatistics": ("episode_returns", "episode_lengths"),
    "TimeLimit": ("_elapsed_steps",),
}


def _is_hooked(layer: Any) -> bool:
    try:  # MuJoCo's set_state(qpos, qvel), and the like, are something else
        inspect.signature(type(layer).get_state).bind(layer)
        inspect.signature(type(layer).set_state).bind(layer, None)
    except (AttributeError, TypeError, ValueError):
        return False
    return True


def has_hooks(env: Any) -> bool:
    return any(map(_is_hooked, layers(env)))


def snapshot(env: Any) -> State:
    parts, covered = [], False
    for layer in layers(env):
        names = _REMEMBERED.get(type(layer).__name__)
        if _is_hooked(layer):
            part, covered = {"own": layer.get_state()}, True
        elif names is not None:
            values = (getattr(layer, name) for name in names)
            part = {"known": [list(x) if isinstance(x, deque) else x for x in values]}
        else:
            part = {"digest": None if covered else _digest(layer)}
        parts.append(copy.deepcopy(part))
    return {"layers": parts, "random": random_state(env, None)}


def restore(env: Any, state: State) -> bool:
    """False if a wrapper with no hooks held something that a new one does not."""
    pairs = list(zip(layers(env), copy.deepcopy(state["layers"])))
    if len(list(layers(env))) != len(state["layers"]) or any(
        _is_hooked(layer) != ("own" in part) or part.get("digest") not in (None, _digest(layer))
        for layer, part in pairs
    ):
        return False
    for layer, part in reversed(pairs):
        if "own" in part:
            layer.set_state(part["own"])
        for name, value in zip(_REMEMBERED.get(type(layer).__name__, ()), part.get("known", ())):
            if isinstance(old := getattr(layer, name), deque):
                value = deque(value, old.maxlen)
            setattr(layer, name, value)
    return state["random"] is None or set_random_state(env, None, state["random"])


def _digest(value: Any, depth: int = 3) -> int:
    """Of the numbers that an object holds, apart from those of the environment that it wraps."""
    if isinstance(value, int | float | np.generic | np.ndarray):
        array = np.asarray(value)
        return crc32(array.tobytes()) if array.dtype.kind in "biuf" else 0
    if depth == 0 or isinstance(value, type):
        return 0
    if not isinstance(value, list | tuple | deque):
        named = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        value = [item for name, item in named.items() if name not in ("env", "_cached_spec")]
    return crc32(np.array([_digest(item, depth - 1) for item in value], np.uint32).tobytes())
