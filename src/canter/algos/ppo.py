"""Proximal policy optimisation (Schulman et al. 2017), with Stable-Baselines3's defaults."""

import functools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from canter.algos import fields, on_policy
from canter.algos.bundle import Hyper
from canter.algos.on_policy import OnPolicyConfig
from canter.algos.policy_gradient import Judgement, Targets
from canter.core.errors import SettingError
from canter.core.records import Progress, Update
from canter.core.schedules import Schedule, schedule, value_at
from canter.core.settings import optional, real, setting, whole
from canter.nets.options import RECURRENT

_POSITIVE = real(0, above=True)


@dataclass(frozen=True)
class PPOConfig(OnPolicyConfig):
    batch_size: int = fields.batch_size(64)
    n_epochs: int = setting(10, whole(1), "Passes over each rollout.")
    clip_range: Schedule = setting(
        0.2, schedule(_POSITIVE), "How far the probability ratio may move: a number or a schedule."
    )
    clip_range_vf: Schedule | None = setting(
        None, optional(schedule(_POSITIVE)), "The same for the value, in units of reward."
    )
    target_kl: float | None = setting(
        None, optional(_POSITIVE), "End an update once the KL divergence is 1.5 times this."
    )
    sequence_length: int | None = setting(
        None,
        optional(whole(1)),
        "LSTM policies: how many steps gradients flow back. By default, and at most, the smaller "
        "of n_steps and batch_size.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.normalize_advantage and self.batch_size < 2:
            raise SettingError(
                "batch_size must be at least 2, since one advantage cannot be standardised. "
                "Raise it, or set normalize_advantage=False."
            )
        if not self.recurrent:
            self.refuse(["sequence_length"], RECURRENT)
        if self.sequence_length is None:
            return
        if self.batch_size % self.sequence_length or self.sequence_length > self.n_steps:
            raise SettingError(
                f"sequence_length={self.sequence_length} must divide batch_size={self.batch_size} "
                f"and be at most n_steps={self.n_steps}."
            )

    def hyperparameters(self, progress: Progress) -> dict[str, float | None]:
        value_clip = self.clip_range_vf
        return super().hyperparameters(progress) | {
            "clip_range": value_at("clip_range", self.clip_range, progress),
            "clip_range_vf": value_clip and value_at("clip_range_vf", value_clip, progress),
            "target_kl": self.target_kl,
        }

    def request(self) -> Update:
        length = (self.sequence_length or self.batch_size) if self.recurrent else None
        return Update(self.batch_size, epochs=self.n_epochs, sequence_length=length)

    def default_optimiser(self) -> tuple[str, dict[str, Any]]:
        return "adam", {"eps": 1e-5}


def loss(now: Judgement, then: Targets, hyper: Hyper) -> dict[str, Array]:
    """-min(r A, clip(r, 1 - e, 1 + e) A) + c1 (V - G)^2 - c2 H: the paper's equations 7 and 9."""
    log_ratio = now.log_prob - then.log_prob
    ratio, clip = jnp.exp(log_ratio), hyper["clip_range"]
    clipped = jnp.clip(ratio, 1 - clip, 1 + clip)
    policy_loss = -jnp.minimum(ratio * then.advantage, clipped * then.advantage)

    value = now.value
    if "clip_range_vf" in hyper:
        limit = hyper["clip_range_vf"]
        value = then.value + jnp.clip(value - then.value, -limit, limit)
    value_loss = (then.returns - value) ** 2

    return {
        "loss": policy_loss + hyper["vf_coef"] * value_loss - hyper["ent_coef"] * now.entropy,
        "policy_gradient_loss": policy_loss,
        "value_loss": value_loss,
        "entropy_loss": -now.entropy,
        "approx_kl": ratio - 1 - log_ratio,  # Schulman's low-variance estimate
        "clip_fraction": (jnp.abs(ratio - 1) > clip).astype(jnp.float32),
    }


assemble = functools.partial(on_policy.assemble, loss=loss)
