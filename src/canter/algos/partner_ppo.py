"""PPO with several partners (Shih et al. 2021): a shared task module, and one for each partner."""

from dataclasses import dataclass
from typing import Any

from jax import Array

from canter.algos import fields, ppo
from canter.algos.bundle import Hyper
from canter.algos.on_policy import OnPolicy
from canter.algos.policy_gradient import Judgement, Targets
from canter.core import seeds
from canter.core.errors import SettingError, SettingTypeError, brief, suggestion
from canter.core.records import Collect, Progress
from canter.core.settings import flag, optional, real, setting, whole
from canter.core.spaces import Layout
from canter.nets.options import FEED_FORWARD, PartnerOptions
from canter.nets.partners import PartnerPolicy
from canter.ops.devices import Devices


def _names(name: str, value: Any) -> list[str | int]:
    names = value if isinstance(value, list | tuple | range) else range(whole(1)(name, value))
    if not names or not all(type(x) in (str, int) for x in names) or len(set(names)) < len(names):
        raise SettingTypeError(
            f"{name} must be a count, or a list of distinct names or numbers, not {brief(value)}."
        )
    return list(names)


@dataclass(frozen=True)
class PartnerPPOConfig(ppo.PPOConfig):
    policy: str = fields.policy(FEED_FORWARD)
    partners: list[Any] = setting(
        1, _names, "What `set_partner` is given: a list, or a count for 0, 1, ...", fixed=True
    )
    active_partners: list[Any] | None = setting(
        None, optional(_names), "Those that are trained with; by default all.", fixed=True
    )
    freeze_task: bool = setting(False, flag, "Train the partners' modules only.", fixed=True)
    marginal_coef: float = setting(
        0.0, real(0), "Weight of the task module's L1 distance from the partners' mean policy."
    )
    policy_kwargs: PartnerOptions = fields.policy_kwargs(PartnerOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse(("use_sde", "central_critic"), "PPO")
        for partner in self.active:
            self.number_of(partner)

    @property
    def active(self) -> list[Any]:
        return self.active_partners or self.partners

    def number_of(self, partner: Any) -> int:
        if partner not in self.partners:
            hint = suggestion(partner, map(str, self.partners))
            raise SettingError(f"There is no partner {brief(partner)}. {hint}")
        return self.partners.index(partner)

    def collect(self, progress: Progress) -> Collect:
        return super().collect(progress)._replace(turn=progress.iterations)

    def hyperparameters(self, progress: Progress) -> dict[str, float | None]:
        return super().hyperparameters(progress) | {"marginal_coef": self.marginal_coef or None}


def loss(now: Judgement, then: Targets, hyper: Hyper) -> dict[str, Array]:
    terms = ppo.loss(now, then, hyper)
    if "marginal_coef" in hyper:
        terms["marginal_loss"] = now.penalty
        terms["loss"] += hyper["marginal_coef"] * now.penalty
    return terms


def assemble(
    config: PartnerPPOConfig,
    observations: Layout,
    actions: Layout,
    *,
    seed: int,
    normalize: bool,
    devices: Devices,
) -> OnPolicy:
    if all(leaf.is_box for leaf in actions.leaves):
        config.refuse(["marginal_coef"], "discrete actions")
    generator, options = seeds.generator(seed, seeds.Stream.WEIGHTS), config.policy_kwargs
    policy = PartnerPolicy(
        config.policy, observations, actions, options, generator, normalize=normalize
    )
    trained = policy.trained(list(map(config.number_of, config.active)), not config.freeze_task)
    return OnPolicy(config, policy, loss, devices, None if trained.all() else trained)
