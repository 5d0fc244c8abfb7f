"""Plan commitment, an option of SAC and TD3: its settings, and the training of its dynamics."""

from dataclasses import dataclass
from typing import Any

from jax import Array

from canter.algos.bundle import Hyper
from canter.algos.descent import Descent
from canter.algos.off_policy import Minibatch, Rule
from canter.algos.replay_config import ReplayConfig
from canter.core import seeds
from canter.core.settings import optional, real, setting, whole
from canter.nets.actors import ActorPolicy
from canter.nets.layers import Initialiser
from canter.nets.planning import PlanningPolicy


@dataclass(frozen=True)
class Committing(ReplayConfig):
    plan_horizon: int | None = setting(
        None, optional(whole(2, 1000)), "Hold a plan of so many actions.", fixed=True
    )
    plan_delta: float = setting(
        1.0,
        real(0),
        "Keep a planned action while its Q-value is this near the fresh one's.",
        fixed=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.plan_horizon is None:
            self.refuse(["plan_delta"], "plan_horizon")
        else:
            self.refuse(("n_steps", "param_noise"), "plan_horizon=None")

    @property
    def steady(self) -> bool:
        """A plan reads the critics at each step, and steps taken ahead keep only the actor."""
        return super().steady and self.plan_horizon is None

    @property
    def policy_class(self) -> type[ActorPolicy]:
        return PlanningPolicy if self.plan_horizon else ActorPolicy


class WithDynamics:
    """A rule that also fits a one-step model to each minibatch."""

    def __init__(self, rule: Rule) -> None:
        self._rule, self.policy, self.needs_key = rule, rule.policy, rule.needs_key
        self.packings, self.plain = {**rule.packings, "dynamics": rule.policy.dynamics}, rule.plain

    def noise(self, rows: int) -> tuple[tuple[int, ...], ...]:
        return self._rule.noise(rows)

    def step(
        self, descent: Descent, batch: Minibatch, hyper: Hyper
    ) -> tuple[dict[str, Array], Array]:
        policy, data = self.policy, batch.data
        now, after = (
            policy.inputs(x.leaves, batch.params) for x in (data.observation, data.next_observation)
        )

        def loss(weights: Array) -> tuple[Any, None]:
            found = policy.dynamics.module(weights)(now, policy.to_choice(data.action))
            return sum(((x - y) ** 2).sum() for x, y in zip(found, after)) / sum(
                x.size for x in after
            ), None

        terms, errors = self._rule.step(descent, batch, hyper)
        return {**terms, "model_error": descent.minimise("dynamics", loss, hyper)[0]}, errors


def committed(config: Any, rule: Rule, seed: int) -> Rule:
    if config.plan_horizon is None:
        return rule
    init = Initialiser(seeds.generator(seed, seeds.Stream.WEIGHTS, 0), orthogonal=False)
    widths = config.policy_kwargs.widths("qf", [256, 256])
    rule.policy.plan_with(config.plan_horizon, config.plan_delta, init, widths)
    return WithDynamics(rule)
