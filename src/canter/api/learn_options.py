"""The arguments of `learn`, checked."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from canter.api.callbacks import as_callback
from canter.core.settings import Settings, flag, limit, optional, setting, text, whole
from canter.run.folder import check_path

EVAL_FREQ = 10_000


@dataclass(frozen=True)
class LearnOptions(Settings):
    """`Model.learn` describes each."""

    total_timesteps: int = setting(0, whole(0), "")
    callback: Any = setting(None, optional(lambda _, value: as_callback(value)), "")
    log_interval: int | None = setting(None, optional(whole(1)), "")
    tb_log_name: str | None = setting(None, optional(text), "")
    reset_num_timesteps: bool = setting(True, flag, "")
    progress_bar: bool = setting(False, flag, "")
    eval_env: Any = dataclasses.field(default=None, metadata={"check": lambda _, value: value})
    eval_freq: int | None = setting(None, optional(whole(1)), "")
    n_eval_episodes: int = setting(5, whole(1), "")
    eval_log_path: str | None = setting(None, optional(check_path), "")
    max_seconds: float | None = setting(None, limit, "")
    eval_workers: int = setting(0, whole(0, 1024), "")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eval_env is not None and self.eval_freq is None:
            object.__setattr__(self, "eval_freq", EVAL_FREQ)
        if self.eval_freq is None:
            self.refuse(
                ("n_eval_episodes", "eval_log_path", "eval_workers"), "eval_env or eval_freq"
            )
