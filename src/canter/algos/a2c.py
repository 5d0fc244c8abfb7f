"""Advantage actor-critic (Mnih et al. 2016, synchronous), with Stable-Baselines3's defaults."""

import functools
from dataclasses import dataclass
from typing import Any

from jax import Array

from canter.algos import fields, on_policy
from canter.algos.bundle import Hyper
from canter.algos.policy_gradient import Judgement, Targets
from canter.core.errors import SettingError
from canter.core.records import Update
from canter.core.schedules import Schedule
from canter.core.settings import flag, real, setting

_EPS = 1e-5


@dataclass(frozen=True)
class A2CConfig(on_policy.OnPolicyConfig):
    learning_rate: Schedule = fields.learning_rate(7e-4)
    n_steps: int = on_policy.n_steps(5)
    gae_lambda: float = on_policy.gae_lambda(1.0)
    normalize_advantage: bool = on_policy.normalize_advantage(False)
    rms_prop_eps: float = setting(_EPS, real(0, above=True), "RMSProp's epsilon.", fixed=True)
    use_rms_prop: bool = setting(True, flag, "Use RMSProp, and not Adam.", fixed=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        replaced = not self.use_rms_prop or self.policy_kwargs.optimizer_class is not None
        if replaced and self.rms_prop_eps != _EPS:
            raise SettingError(
                "rms_prop_eps applies to the default RMSProp only. For another optimiser, use "
                "policy_kwargs=dict(optimizer_kwargs=dict(eps=...))."
            )

    def request(self) -> Update:
        return Update(sequence_length=self.n_steps if self.recurrent else None)

    def default_optimiser(self) -> tuple[str, dict[str, Any]]:
        if self.use_rms_prop:
            return "rmsprop", {"eps": self.rms_prop_eps}
        return "adam", {"eps": _EPS}


def loss(now: Judgement, then: Targets, hyper: Hyper) -> dict[str, Array]:
    """-A log pi(a|s) + c1 (V - G)^2 - c2 H."""
    policy_loss = -then.advantage * now.log_prob
    value_loss = (then.returns - now.value) ** 2
    return {
        "loss": policy_loss + hyper["vf_coef"] * value_loss - hyper["ent_coef"] * now.entropy,
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy_loss": -now.entropy,
    }


assemble = functools.partial(on_policy.assemble, loss=loss)
