from collections.abc import Callable
from typing import Any

import gymnasium

from canter.api.callbacks import BaseCallback
from canter.api.sb3.buffers import ReplayBufferSamples
from canter.api.sb3.vec_env import VecEnv

GymEnv = gymnasium.Env | VecEnv
GymObs = Any
GymResetReturn = tuple[Any, dict]
GymStepReturn = tuple[Any, float, bool, bool, dict]
MaybeCallback = Callable | list[BaseCallback] | BaseCallback | None
Schedule = Callable[[float], float]

__all__ = [
    "GymEnv",
    "GymObs",
    "GymResetReturn",
    "GymStepReturn",
    "MaybeCallback",
    "ReplayBufferSamples",
    "Schedule",
]
