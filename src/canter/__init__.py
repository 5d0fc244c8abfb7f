"""Fast deep reinforcement learning with Stable-Baselines3's interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from canter.core.errors import CanterError, CanterWarning

if TYPE_CHECKING:
    from canter.api.algorithms import A2C, DDPG, DQN, PPO, SAC, TD3, load
    from canter.api.evaluation import evaluate_policy
    from canter.api.families import HerReplayBuffer
    from canter.api.resuming import resume

__version__ = "0.1.0"
__all__ = [
    "A2C",
    "DDPG",
    "DQN",
    "PPO",
    "SAC",
    "TD3",
    "CanterError",
    "CanterWarning",
    "HerReplayBuffer",
    "evaluate_policy",
    "load",
    "resume",
]

# Imported on first use, so that `canter --help` does not wait for JAX.
_HOMES = {
    **dict.fromkeys(("A2C", "DDPG", "DQN", "PPO", "SAC", "TD3", "load"), "canter.api.algorithms"),
    "HerReplayBuffer": "canter.api.families",
    "evaluate_policy": "canter.api.evaluation",
    "resume": "canter.api.resuming",
}


def __getattr__(name: str) -> Any:
    if name == "common":
        return import_module("canter.common")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'canter' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__", "common"]
