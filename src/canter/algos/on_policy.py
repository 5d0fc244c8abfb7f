"""What the actor-critics share: most settings, and the plan "collect a rollout, then learn"."""

import abc
import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

from canter.algos import fields
from canter.algos.policy_gradient import Loss, PolicyGradient
from canter.core import seeds
from canter.core.errors import SettingError
from canter.core.protocols import LearnerState, Outcome
from canter.core.records import Arrays, Collect, Done, Params, Progress, Rollout, Update
from canter.core.schedules import Schedule, foreseeable, schedule, value_at
from canter.core.settings import flag, real, setting, whole
from canter.core.spaces import Layout
from canter.data.ring import Shape
from canter.data.rollouts import RolloutStore
from canter.nets.actor_critic import ActorCriticPolicy
from canter.nets.optimisers import Optimiser
from canter.nets.options import ActorCriticOptions
from canter.ops.devices import Devices


def n_steps(default: int) -> Any:
    return setting(default, whole(1), "Steps in each environment copy between two updates.")


def gae_lambda(default: float) -> Any:
    return setting(default, real(0, 1), "GAE's trade of bias (at 0) for variance (at 1).")


def ent_coef(default: float) -> Any:
    help = "Weight of the entropy bonus: a number or a schedule."
    return setting(default, schedule(real(0)), help)


def normalize_advantage(default: bool) -> Any:
    return setting(default, flag, "Standardise the advantages in each minibatch.")


@dataclass(frozen=True)
class OnPolicyConfig(fields.Config, abc.ABC):
    n_steps: int = n_steps(2048)
    gae_lambda: float = gae_lambda(0.95)
    normalize_advantage: bool = normalize_advantage(True)
    ent_coef: Schedule = ent_coef(0.0)
    vf_coef: float = setting(0.5, real(0), "Weight of the value loss.")
    max_grad_norm: float | None = fields.max_grad_norm(0.5)
    use_sde: bool = fields.use_sde()
    sde_sample_freq: int = fields.sde_sample_freq()
    use_masking: bool | None = fields.use_masking()
    central_critic: bool = setting(
        False, flag, "With several agents: the critic also sees `state()` (MAPPO).", fixed=True
    )
    policy_kwargs: ActorCriticOptions = fields.policy_kwargs(ActorCriticOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.use_sde:
            self.refuse(["sde_sample_freq"], "use_sde=True")

    def shortfall(self, budget: int, progress: Progress, slots: int) -> str | None:
        if budget >= (rollout := self.n_steps * slots):
            return None
        outcome = f"it is rounded up to {rollout:,}" if budget else "nothing is learnt"
        return f"(n_steps * n_envs = {rollout:,}), so {outcome}. Raise the budget, or lower n_steps"

    def check_slots(self, slots: int) -> None:
        if self.normalize_advantage and self.n_steps * slots < 2:
            raise SettingError(
                "n_steps * n_envs must be at least 2, since one advantage cannot be standardised. "
                "Raise n_steps, or set normalize_advantage=False."
            )

    def hyperparameters(self, progress: Progress) -> dict[str, float | None]:
        """The learner's numbers at this point of the run; None switches one off."""
        return {
            "learning_rate": value_at("learning_rate", self.learning_rate, progress),
            "ent_coef": value_at("ent_coef", self.ent_coef, progress),
            "vf_coef": self.vf_coef,
            "gamma": self.gamma,
            "gae_lambda": self.gae_lambda,
            "max_grad_norm": self.max_grad_norm,
            "normalize_advantage": self.normalize_advantage or None,
        }

    @functools.cached_property
    def foreseeable(self) -> bool:
        """Whether the numbers of later updates can be worked out now."""
        return all(foreseeable(getattr(self, x.name)) for x in dataclasses.fields(self))

    def collect(self, progress: Progress) -> Collect:
        return Collect(self.n_steps, self.sde_sample_freq)

    @abc.abstractmethod
    def request(self) -> Update:
        """How a rollout is dealt into minibatches."""

    @abc.abstractmethod
    def default_optimiser(self) -> tuple[str, dict[str, Any]]:
        """The optimiser's name and arguments, unless `policy_kwargs` names one."""


def actor_critic(
    config: OnPolicyConfig,
    observations: Layout,
    actions: Layout,
    seed: int,
    normalize: bool,
    state: Layout | None,
) -> ActorCriticPolicy:
    given = config.policy, observations, actions, config.policy_kwargs
    generator = seeds.generator(seed, seeds.Stream.WEIGHTS)
    return ActorCriticPolicy(
        *given, generator, normalize=normalize, sde=config.use_sde, state=state
    )


def optimiser_for(config: OnPolicyConfig, policy: ActorCriticPolicy) -> Optimiser:
    (kind, defaults), options = config.default_optimiser(), config.policy_kwargs
    if options.optimizer_class is not None:
        kind = options.optimizer_class
        defaults = {"eps": 1e-5} if kind == "adam" else {}
    return Optimiser(kind, defaults | options.optimizer_kwargs, policy.packing)


def plan(config: OnPolicyConfig, progress: Progress) -> Collect | Update | Done:
    if progress.due:
        return config.request()
    return Done() if progress.spent else config.collect(progress)


class OnPolicy:
    """A `Fusible` algorithm, assembled from a config and a loss."""

    def __init__(
        self,
        config: OnPolicyConfig,
        policy: ActorCriticPolicy,
        loss: Loss,
        devices: Devices,
        trained: Any = None,
    ) -> None:
        self.config, self.policy, self.behaviour = config, policy, policy
        self._optimiser = optimiser_for(config, policy)
        self.packings = [("", policy.packing)]
        self.learner = PolicyGradient(policy, self._optimiser, loss, devices, trained)
        self.whole, self.outcome = self.learner.whole, self.learner.outcome

    def make_store(self, seed: int, shape: Shape) -> RolloutStore:
        return RolloutStore(seed)

    def epsilon(self, progress: Progress) -> float:
        return 0.0

    def initial_weights(self) -> Arrays:
        return (self.policy.packing.initial,)

    def initial_optimiser(self) -> Arrays:
        return self._optimiser.initial_state()

    def next(self, progress: Progress) -> Collect | Update | Done:
        return plan(self.config, progress)

    def update(
        self,
        state: LearnerState,
        batch: Rollout,
        progress: Progress,
        params: Params,
        reward_scale: float | None,
    ) -> Outcome:
        return self.learner.update(state, batch, self.numbers(progress, reward_scale))

    def numbers(self, progress: Progress, reward_scale: float | None) -> dict[str, float]:
        numbers = self.config.hyperparameters(progress) | {"reward_scale": reward_scale}
        return {name: value for name, value in numbers.items() if value is not None}


def assemble(
    config: OnPolicyConfig,
    observations: Layout,
    actions: Layout,
    *,
    loss: Loss,
    seed: int,
    normalize: bool,
    devices: Devices,
    state: Layout | None = None,
) -> OnPolicy:
    policy = actor_critic(config, observations, actions, seed, normalize, state)
    return OnPolicy(config, policy, loss, devices)
