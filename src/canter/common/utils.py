from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from canter.api.sb3.habits import set_random_seed
from canter.api.sb3.loading import get_system_info
from canter.core.errors import UsageError
from canter.core.schedules import LinearSchedule

__all__ = [
    "ConstantSchedule",
    "FloatSchedule",
    "LinearSchedule",
    "constant_fn",
    "explained_variance",
    "get_latest_run_id",
    "get_linear_fn",
    "get_schedule_fn",
    "get_system_info",
    "obs_as_tensor",
    "safe_mean",
    "set_random_seed",
]


def constant_fn(val: float) -> LinearSchedule:
    return LinearSchedule(val, val)


def get_schedule_fn(value_schedule: Any) -> Callable[[float], float]:
    return value_schedule if callable(value_schedule) else constant_fn(value_schedule)


ConstantSchedule, FloatSchedule, get_linear_fn = constant_fn, get_schedule_fn, LinearSchedule


def safe_mean(arr: Any) -> float:
    return float(np.mean(arr)) if len(arr) else np.nan


def explained_variance(y_pred: np.ndarray, y_true: np.ndarray) -> float:
    spread = np.var(y_true)
    return float(1 - np.var(y_true - y_pred) / spread) if spread else np.nan


def get_latest_run_id(log_path: Any = "", log_name: str = "") -> int:
    parts = (path.name.rpartition("_") for path in Path(log_path).glob("*_*"))
    return max((int(n) for name, _, n in parts if name == log_name and n.isdecimal()), default=0)


def obs_as_tensor(obs: Any, device: Any) -> Any:
    raise UsageError(
        "Canter has no tensors. Give NumPy observations to model.predict_values, "
        "model.predict_q_values or model.action_probabilities."
    )
