"""Ape-X (Horgan et al. 2018) and R2D2 (Kapturowski et al. 2019), on DQN's learner."""

from dataclasses import dataclass
from typing import Any

from canter.algos import dqn, fields, replay_config
from canter.core.errors import SettingError
from canter.core.records import Collect, Progress
from canter.core.schedules import Schedule
from canter.core.settings import one_of, real, setting
from canter.nets.options import FEED_FORWARD, POLICIES, RECURRENT


@dataclass(frozen=True)
class ApeXConfig(dqn.QConfig):
    learning_rate: Schedule = fields.learning_rate(5e-4)
    learning_starts: int = replay_config.learning_starts(1000)
    batch_size: int = fields.batch_size(128)
    train_freq: int | tuple[int, str] = replay_config.train_freq(50)
    gradient_steps: int = replay_config.gradient_steps(8)
    max_grad_norm: float | None = fields.max_grad_norm(40)
    n_steps: int = replay_config.n_steps(3)
    prioritized: bool = replay_config.prioritized(True)
    target_update_interval: int = replay_config.target_update_interval(2500)
    double_q: bool = dqn.double_q(True)
    dueling: bool = dqn.dueling(True)
    exploration_base: float = setting(0.4, real(0, 1), "The first actor's share of random actions.")
    exploration_alpha: float = setting(7.0, real(0), "Actor i of N has base^(1 + alpha i/(N-1)).")
    max_policy_lag: int = fields.max_policy_lag(4)
    publish_interval: int = fields.publish_interval()
    replay_shards: int = replay_config.replay_shards()

    asynchronous = True

    def epsilon(self, progress: Progress) -> float:
        """The last actor's, which `predict` uses."""
        return self.exploration_base ** (1 + self.exploration_alpha)

    def exploring(self, job: Collect) -> Collect:
        return job._replace(epsilon=self.exploration_base, epsilon_spread=self.exploration_alpha)

    @property
    def scripted_start(self) -> bool:
        return self.prefill is not None


def _with_memory(name: str, value: Any) -> str:
    value = one_of(*POLICIES)(name, value)
    if value != "auto" and value in FEED_FORWARD:
        raise SettingError(
            f"R2D2 needs {RECURRENT}, or 'auto', not {value!r}. ApeX takes that one."
        )
    return value


@dataclass(frozen=True)
class R2D2Config(ApeXConfig):
    policy: str = setting("auto", _with_memory, "The kind of network.", fixed=True)
    gamma: float = fields.gamma(0.997)
    batch_size: int = fields.batch_size(64)
    train_freq: int | tuple[int, str] = replay_config.train_freq(200)
    gradient_steps: int = replay_config.gradient_steps(1)
    n_steps: int = replay_config.n_steps(5)
    priority_alpha: float = replay_config.priority_alpha(0.9)
    priority_beta: Schedule = replay_config.priority_beta(0.6)
    value_rescaling: bool = dqn.value_rescaling(True)
    sequence_length: int | str = dqn.sequence_length(80)
    sequence_overlap: int | None = dqn.sequence_overlap(None)
    burn_in: int = dqn.burn_in(40)

    @property
    def recurrent(self) -> bool:
        return True
