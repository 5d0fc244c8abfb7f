from typing import Any

from canter.api.sb3.stand_ins import ActionNoise
from canter.core.action_noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from canter.core.settings import whole

__all__ = [
    "ActionNoise",
    "NormalActionNoise",
    "OrnsteinUhlenbeckActionNoise",
    "VectorizedActionNoise",
]


def VectorizedActionNoise(base_noise: Any, n_envs: int) -> Any:
    """The same noise: each copy has a process of its own in any case."""
    whole(1)("n_envs", n_envs)
    return base_noise
