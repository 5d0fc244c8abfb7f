"""Asynchronous PPO (IMPACT, Luo et al. 2020): V-trace, the clipped objective and a target."""

import functools
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from canter.algos import impala
from canter.algos.bundle import Hyper
from canter.algos.vtrace_learner import Corrected, VTrace
from canter.core.records import Progress
from canter.core.schedules import Schedule, schedule, value_at
from canter.core.settings import optional, real, setting, whole

_POSITIVE = real(0, above=True)
_TARGET_CLIP = 2.0  # the most that the behaviour's probability counts for against the target's


@dataclass(frozen=True)
class APPOConfig(impala.IMPALAConfig):
    n_epochs: int = impala.n_epochs(2)
    clip_range: Schedule = setting(
        0.4, schedule(_POSITIVE), "How far the probability ratio may move: a number or a schedule."
    )
    target_update_interval: int = setting(1, whole(1), "Updates between copies to the target.")
    target_kl: float | None = setting(
        None, optional(_POSITIVE), "Add a KL penalty, whose weight adapts to keep the KL near this."
    )
    kl_coef: float = setting(1.0, _POSITIVE, "That penalty's first weight.", fixed=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target_kl is None:
            self.refuse(["kl_coef"], "target_kl")

    def hyperparameters(self, progress: Progress) -> dict[str, float | None]:
        return super().hyperparameters(progress) | {
            "clip_range": value_at("clip_range", self.clip_range, progress),
            "target_kl": self.target_kl,
        }


def loss(step: Corrected, hyper: Hyper) -> dict[str, Array]:
    """PPO's objective with the ratio pi / max(pi_target, mu / 2); mu is the actor's policy."""
    below = jnp.maximum(step.target_log_prob, step.behaviour_log_prob - jnp.log(_TARGET_CLIP))
    ratio, clip = jnp.exp(step.log_prob - below), hyper["clip_range"]
    clipped = jnp.clip(ratio, 1 - clip, 1 + clip)
    policy_loss = -jnp.minimum(ratio * step.advantage, clipped * step.advantage)
    value_loss = (step.returns - step.value) ** 2
    total = policy_loss + hyper["vf_coef"] * value_loss - hyper["ent_coef"] * step.entropy
    return {
        "loss": total + hyper["kl_coef"] * step.kl if "target_kl" in hyper else total,
        "policy_gradient_loss": policy_loss,
        "value_loss": value_loss,
        "entropy_loss": -step.entropy,
        "kl": step.kl,
        "clip_fraction": (jnp.abs(ratio - 1) > clip).astype(jnp.float32),
    }


assemble = functools.partial(VTrace, loss=loss, with_target=True)
