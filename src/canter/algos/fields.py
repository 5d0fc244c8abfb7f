"""Settings that several algorithms have, each with its own default."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from canter.core.errors import SettingError, SettingTypeError, brief
from canter.core.records import Progress
from canter.core.schedules import Schedule, schedule, value_at
from canter.core.settings import (
    Absent,
    Opaque,
    Settings,
    flag,
    limit,
    nested,
    one_of,
    optional,
    real,
    setting,
    whole,
)
from canter.nets.options import POLICIES, PolicyOptions


def policy(names: tuple[str, ...]) -> Any:
    return setting("auto", one_of(*names), "The kind of network.", fixed=True)


def learning_rate(default: float) -> Any:
    return setting(default, schedule(real(0)), "The optimiser's step size: a number or a schedule.")


def batch_size(default: int) -> Any:
    return setting(default, whole(1), "Items in a minibatch.")


def max_grad_norm(default: float | None) -> Any:
    return setting(default, limit, "Longer gradients are scaled down to this norm; None for none.")


def use_sde() -> Any:
    return setting(False, flag, "Explore with gSDE, not step-wise noise.", fixed=True)


def sde_sample_freq() -> Any:
    def check(name: str, value: Any) -> int:
        return whole(-1)(name, value) or -1

    return setting(-1, check, "Steps between draws of gSDE's noise; -1 for once a rollout.")


def gamma(default: float) -> Any:
    return setting(default, real(0, 1), "The discount.")


def max_policy_lag(default: int) -> Any:
    help = "Most updates between the weights that act and those that learn from it."
    return setting(default, whole(0), help, fixed=True)


def publish_interval() -> Any:
    return setting(1, whole(1), "Updates between new weights for the actors.", fixed=True)


def use_masking() -> Any:
    help = "Obey action masks. By default, whenever the environment offers them."
    return setting(None, optional(flag), help, fixed=True)


def policy_kwargs(options: type[PolicyOptions]) -> Any:
    return setting(None, nested(options), "The network and the optimiser.", fixed=True)


def dataset() -> Any:
    def check(name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return Opaque(value)
        known = isinstance(value, str | Opaque | Absent | None)
        if not (known or hasattr(value, "__fspath__") or hasattr(value, "iterate_episodes")):
            raise SettingTypeError(
                f"{name} must be a path, a Minari data set or a dict of arrays, not {brief(value)}."
            )
        return value

    help = "Demonstrations: a path, a Minari data set, or a dict of D4RL's arrays."
    return setting(None, check, help, fixed=True)


def max_episode_steps() -> Any:
    return setting(30_000, whole(1), "An episode is cut here.")


@dataclass(frozen=True)
class Gradual(Settings):
    """What every algorithm has."""

    policy: str = policy(POLICIES)
    learning_rate: Schedule = learning_rate(3e-4)

    asynchronous = False  # one that is also has max_policy_lag and publish_interval

    def check_slots(self, slots: int) -> None:
        """Refuse a number of environment copies that these settings cannot work with."""

    def shortfall(self, budget: int, progress: Progress, slots: int) -> str | None:
        """Why this budget is less than one update needs, if it is."""
        return None if budget else "(one step), so nothing is learnt. Raise the budget"

    def hyperparameters(self, progress: Progress) -> dict[str, Any]:
        """The learner's numbers at this point of the run."""
        hyper = {"learning_rate": value_at("learning_rate", self.learning_rate, progress)}
        limit = getattr(self, "max_grad_norm", None)
        return {**hyper, "max_grad_norm": limit} if limit else hyper


@dataclass(frozen=True)
class Config(Gradual):
    gamma: float = gamma(0.99)

    def __post_init__(self) -> None:
        super().__post_init__()
        paced: Any = self
        if self.asynchronous and paced.publish_interval > paced.max_policy_lag + 1:
            raise SettingError(
                f"publish_interval={paced.publish_interval} makes the actors lag by up to "
                f"{paced.publish_interval - 1} updates. Raise max_policy_lag to that."
            )

    @property
    def recurrent(self) -> bool:
        return "Lstm" in self.policy
