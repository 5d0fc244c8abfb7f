"""Fast deep reinforcement learning with Stable-Baselines3's interface."""

import gc
from importlib import import_module
from typing import TYPE_CHECKING, Any

from canter.common import _paths
from canter.core.errors import CanterError, CanterWarning

if TYPE_CHECKING:
    from canter.api.algorithms import (
        A2C,
        APPO,
        AWAC,
        BC,
        DDPG,
        DQN,
        ES,
        IMPALA,
        PPO,
        R2D2,
        SAC,
        TD3,
        ApeX,
        OffPAC,
        PartnerPPO,
        WorldModel,
        load,
    )
    from canter.api.collecting import Collector, Trajectory
    from canter.api.evaluation import evaluate_policy
    from canter.api.families import HerReplayBuffer
    from canter.api.resuming import resume
    from canter.api.rollouts import rollout
    from canter.api.sb3.contrib import QRDQN, TQC, MaskablePPO, RecurrentPPO

__version__ = "0.1.0"
__all__ = [
    "A2C",
    "APPO",
    "AWAC",
    "BC",
    "DDPG",
    "DQN",
    "ES",
    "IMPALA",
    "PPO",
    "QRDQN",
    "R2D2",
    "SAC",
    "TD3",
    "TQC",
    "ApeX",
    "CanterError",
    "CanterWarning",
    "Collector",
    "HerReplayBuffer",
    "MaskablePPO",
    "OffPAC",
    "PartnerPPO",
    "RecurrentPPO",
    "Trajectory",
    "WorldModel",
    "evaluate_policy",
    "load",
    "resume",
    "rollout",
]

# Imported on first use, so that `canter --help` does not wait for JAX.
_HOMES = {
    **dict.fromkeys(("MaskablePPO", "QRDQN", "RecurrentPPO", "TQC"), "sb3.contrib"),
    "Collector": "collecting",
    "HerReplayBuffer": "families",
    "Trajectory": "collecting",
    "evaluate_policy": "evaluation",
    "resume": "resuming",
    "rollout": "rollouts",
}


def _imported(module: str) -> Any:
    """Imports make many objects that live to the end. Collecting among them is time lost."""
    collects = gc.isenabled()
    gc.disable()
    try:
        return import_module(module)
    finally:
        if not gc.get_freeze_count():  # what the program froze stays frozen
            gc.freeze()
            gc.unfreeze()  # into the oldest generation, with no pass over them on the way
        if collects:
            gc.enable()


def __getattr__(name: str) -> Any:
    if name in _paths.PATHS:
        return import_module(f"canter.{name}")
    if name in __all__:
        globals()[name] = getattr(_imported(f"canter.api.{_HOMES.get(name, 'algorithms')}"), name)
        return globals()[name]
    raise AttributeError(f"module 'canter' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__", "common"]
