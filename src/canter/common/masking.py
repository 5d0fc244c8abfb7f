"""What sb3-contrib has under `common.maskable`."""

from typing import Any

import numpy as np

from canter.api import evaluation
from canter.api.stock_callbacks import EvalCallback
from canter.core.settings import flag
from canter.envs.reach import reach


def is_masking_supported(env: Any) -> bool:
    return (
        env.has_attr("action_masks")
        if hasattr(env, "num_envs")
        else reach(env, "has", "action_masks")
    )


def get_action_masks(env: Any) -> np.ndarray:
    if hasattr(env, "num_envs"):
        return np.stack(env.env_method("action_masks"))
    return reach(env, "call", "action_masks", (), {})


def evaluate_policy(*arguments: Any, use_masking: bool = True, **more: Any) -> Any:
    """`canter.evaluate_policy`, which here insists on masks."""
    return evaluation.evaluate_policy(*arguments, use_masking=use_masking, **more)


class MaskableEvalCallback(EvalCallback):
    def __init__(self, *arguments: Any, use_masking: bool = True, **more: Any) -> None:
        super().__init__(*arguments, **more)
        self.use_masking = flag("use_masking", use_masking)

    def _open(self) -> Any:
        (evaluator := super()._open())._envs.use_masking = self.use_masking
        return evaluator
