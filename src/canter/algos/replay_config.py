"""The settings that all off-policy algorithms have, and the replay that they describe."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from canter.algos import fields
from canter.core.action_noise import check_action_noise
from canter.core.errors import SettingError, SettingTypeError, brief
from canter.core.records import Appraisal, Collect, Progress
from canter.core.schedules import LinearSchedule, Schedule, schedule
from canter.core.settings import (
    Settings,
    flag,
    nested,
    one_of,
    optional,
    real,
    setting,
    whole,
)
from canter.data.hindsight import STRATEGIES, Hindsight
from canter.data.replay import Replay, ReplayRecipe
from canter.data.ring import Shape
from canter.data.views import Steps

HINDSIGHT = "HerReplayBuffer"
_ASYNCHRONOUS = "asynchronous learning"


def tau(default: float) -> Any:
    return setting(default, real(0, 1, above=True), "How far a target network moves at a time.")


def train_freq(default: int) -> Any:
    def check(name: str, value: Any) -> int | tuple[int, str]:
        if not isinstance(value, list | tuple):
            return whole(1)(name, value)
        if len(value) != 2:
            raise SettingError(f"{name} must be a number of steps, or a pair like (1, 'episode').")
        unit = one_of("step", "episode")(f"unit of {name}", getattr(value[1], "value", value[1]))
        return whole(1)(name, value[0]) if unit == "step" else (whole(1)(name, value[0]), unit)

    return setting(default, check, "Steps in each copy between updates, or `(n, 'episode')`.")


def buffer_size(default: int) -> Any:
    return setting(default, whole(1), "Steps that the replay holds.", fixed=True)


def learning_starts(default: int) -> Any:
    return setting(default, whole(0), "Updates wait until the replay has more steps.")


def gradient_steps(default: int) -> Any:
    help = "Gradient steps in each update: -1 for one per collected step, 0 for none."
    return setting(default, whole(-1), help)


def n_steps(default: int) -> Any:
    return setting(default, whole(1), "Rewards in a target before it bootstraps.", fixed=True)


def prioritized(default: bool) -> Any:
    return setting(default, flag, "Replay items with large errors more.", fixed=True)


def priority_alpha(default: float) -> Any:
    return setting(default, real(0, 1), "The exponent of priorities.", fixed=True)


def priority_beta(default: Schedule) -> Any:
    help = "The exponent of importance weights: a number or a schedule."
    return setting(default, schedule(real(0, 1)), help)


def replay_shards() -> Any:
    help = "Further workers that hold the replay between them; 0 keeps it with the learner."
    return setting(0, whole(0), help, fixed=True)


def target_update_interval(default: int) -> Any:
    help = "Between moves of the target: environment steps for DQN, gradient steps for SAC."
    return setting(default, whole(1), help)


def policy_delay(default: int) -> Any:
    return setting(default, whole(1), "The actor learns at one gradient step in so many.")


def action_noise() -> Any:
    help = "Noise on continuous actions, from `canter.common.noise`; or a normal deviation."
    return setting(None, check_action_noise, help, fixed=True)


def _buffer_class(name: str, value: Any) -> str | None:
    given = getattr(value, "__name__", value)
    if given in (None, "ReplayBuffer", "DictReplayBuffer"):
        return None
    if given != HINDSIGHT:
        raise SettingError(
            f"{name} must be {HINDSIGHT} or None, not {brief(value)}. Other kinds of replay are "
            "settings: prioritized, mix_in and n_steps."
        )
    return HINDSIGHT


def _strategy(name: str, value: Any) -> str:
    return one_of(*STRATEGIES)(name, str(getattr(value, "name", value)).lower())


def _prefill(name: str, value: Any) -> Any:
    if value is None or (isinstance(value, str) and value == "random"):
        return None
    if isinstance(value, str) or any(
        hasattr(value, a) for a in ("__call__", "predict", "__fspath__")
    ):
        return value
    raise SettingTypeError(
        f"{name} must be 'random', a function from an observation to an action, a model, or a "
        f"saved model's path, not {brief(value)}."
    )


@dataclass(frozen=True)
class BufferOptions(Settings):
    handle_timeout_termination: bool = setting(
        True, flag, "Bootstrap at a time-out. False treats it as a termination."
    )
    n_sampled_goal: int = setting(4, whole(0), "Rows with a hindsight goal for each row without.")
    goal_selection_strategy: str = setting("future", _strategy, "'future', 'final' or 'episode'.")
    copy_info_dict: bool = setting(False, flag, "Give `compute_reward` each step's `info`.")


@dataclass(frozen=True)
class ReplayConfig(fields.Config):
    buffer_size: int = buffer_size(1_000_000)
    learning_starts: int = learning_starts(100)
    prefill: Any = setting(
        None,
        _prefill,
        "What takes those first steps: a function, a model or its path. By default, "
        "random actions.",
        fixed=True,
    )
    dataset: Any = fields.dataset()
    batch_size: int = fields.batch_size(256)
    tau: float = tau(0.005)
    train_freq: int | tuple[int, str] = train_freq(1)
    gradient_steps: int = gradient_steps(1)
    max_grad_norm: float | None = fields.max_grad_norm(None)
    n_steps: int = n_steps(1)
    prioritized: bool = prioritized(False)
    priority_alpha: float = priority_alpha(0.6)
    priority_beta: Schedule = priority_beta(LinearSchedule(0.4, 1.0))
    priority_eps: float = setting(1e-6, real(0, above=True), "Added to each error.", fixed=True)
    mix_in: float | None = setting(
        None,
        optional(real(0, 1)),
        "The share of a minibatch that is replayed; the rest is the newest items.",
        fixed=True,
    )
    replay_mode: str = setting(
        "independent",
        one_of("independent", "lockstep"),
        "With several agents: each policy samples its own steps, or all the same time steps.",
        fixed=True,
    )
    replay_buffer_class: str | None = setting(
        None, _buffer_class, "`HerReplayBuffer` for hindsight goals.", fixed=True
    )
    replay_buffer_kwargs: BufferOptions = setting(
        None, nested(BufferOptions), "Its options.", fixed=True
    )
    optimize_memory_usage: bool = setting(
        False,
        flag,
        "SB3's way to store each observation once, which Canter always does.",
        fixed=True,
    )
    param_noise: float | bool = setting(
        False,
        lambda name, value: (
            value if isinstance(value, bool) else real(0, 1, above=True)(name, value)
        ),
        "Explore by perturbing the weights. A number is the target distance; True is 0.2.",
        fixed=True,
    )
    param_noise_sigma: float = setting(
        0.1, real(0, above=True), "The perturbation's first deviation.", fixed=True
    )

    keeps_chances = False  # the replay has each action's log-probability

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dataset is not None:
            self.replay_buffer_kwargs.refuse(["copy_info_dict"], "dataset=None")
        if not self.prioritized:
            self.refuse(("priority_alpha", "priority_beta", "priority_eps"), "prioritized=True")
        if not self.param_noise:
            self.refuse(["param_noise_sigma"], "param_noise")
        hindsight = self.replay_buffer_class == HINDSIGHT
        if not hindsight:
            own = "n_sampled_goal", "goal_selection_strategy", "copy_info_dict"
            self.replay_buffer_kwargs.refuse(own, HINDSIGHT)
        if self.replay_mode == "lockstep":
            self.replay_buffer_kwargs.refuse(["handle_timeout_termination"], "independent replay")
        if self.prefill is not None and not self.learning_starts:
            raise SettingError("prefill acts for the first learning_starts steps, and that is 0.")
        chosen = {
            "prioritized": self.prioritized,
            "mix_in": self.mix_in is not None,
            "n_steps": self.n_steps > 1,
            "param_noise": self.param_noise,
            HINDSIGHT: hindsight,
            "a recurrent policy": self.recurrent,
            _ASYNCHRONOUS: self.asynchronous,
            "a train_freq in episodes": self.episodes,
        }
        for (one, other), reason in _CLASHES.items():
            if chosen[one] and chosen[other]:
                raise SettingError(f"{one} and {other} do not combine: {reason}. Drop one.")

    @property
    def episodes(self) -> int:
        """How many make a rollout, or 0 if it is measured in steps."""
        return self.train_freq[0] if isinstance(self.train_freq, tuple) else 0

    def check_slots(self, slots: int) -> None:
        if self.episodes and slots > 1:
            raise SettingError("A train_freq in episodes needs n_envs=1. Give it in steps.")
        if self.buffer_size < slots:
            raise SettingError(f"buffer_size must be at least n_envs, which is {slots}.")

    def shortfall(self, budget: int, progress: Progress, slots: int) -> str | None:
        rollout = slots * (self.train_freq if isinstance(self.train_freq, int) else 1)
        collected = -(-budget // rollout) * rollout
        if not self.gradient_steps or (
            budget and progress.stored + collected > self.learning_starts
        ):
            return None
        return (
            f"(over learning_starts={self.learning_starts:,} steps in the replay), so nothing is "
            "learnt. Raise the budget, or lower learning_starts"
        )

    def offline_left(self, progress: Progress) -> int:
        """Gradient steps that are still to come before any step is collected."""
        return 0

    def epsilon(self, progress: Progress) -> float:
        """The share of random actions."""
        return 0.0

    def exploring(self, job: Collect) -> Collect:
        """An asynchronous job, with each actor's own exploration."""
        return job

    @property
    def appraisal(self) -> Appraisal | None:
        """How the actors work out first priorities, if they do."""
        wanted = self.asynchronous and self.prioritized
        return Appraisal(self.n_steps, self.gamma) if wanted else None

    def target_move(self, progress: Progress) -> float:
        """How far the acting network's target moves before this iteration's gradient steps."""
        return 0.0

    @functools.cached_property
    def steady(self) -> bool:
        """Whether a run of updates, on single steps, could be worked out before they are due."""
        timely = self.asynchronous or self.mix_in is not None or self.episodes
        changing = callable(self.learning_rate) or self.param_noise
        return not (timely or changing or self.recurrent or self.keeps_chances)

    def gates(self, done: Any) -> dict[str, Any]:
        """Which occasional parts run in the gradient step that follows `done` others."""
        return {}

    @property
    def hold_noise(self) -> int:
        return -1

    @property
    def scripted_start(self) -> bool:
        """Whether the prefill, and not the policy, takes the first steps."""
        return True

    def view(self, shape: Shape) -> Steps:
        if self.replay_buffer_class != HINDSIGHT:
            return Steps(self.n_steps)
        if shape.stacking:
            raise SettingError(
                f"{HINDSIGHT} and frame_stack do not combine: the goals would be stacked too."
            )
        her = self.replay_buffer_kwargs
        strategy = her.goal_selection_strategy
        return Hindsight(shape.observations, strategy, her.n_sampled_goal, her.copy_info_dict)

    def replay(self, seed: int, shape: Shape, view: Steps | None = None) -> Replay:
        recipe = self._recipe(shape, self.buffer_size)
        return recipe._replace(view=view or recipe.view).make(seed)

    def lanes(self, seed: int, shape: Shape, count: int) -> Callable[[int], Replay]:
        """Makes each of `count` replays that together hold `buffer_size` steps."""
        recipe = self._recipe(shape, self.buffer_size // count)
        return functools.partial(recipe._replace(mix_in=None).lane, seed)

    def _recipe(self, shape: Shape, capacity: int) -> ReplayRecipe:
        priorities = (self.priority_alpha, self.priority_eps) if self.prioritized else None
        bootstraps = self.replay_buffer_kwargs.handle_timeout_termination
        return ReplayRecipe(shape, capacity, self.view(shape), priorities, self.mix_in, bootstraps)


_CLASHES = {
    ("prioritized", "mix_in"): "each is a way to choose a minibatch",
    (HINDSIGHT, "n_steps"): "the later steps of a window did not aim at the new goal",
    (HINDSIGHT, "a recurrent policy"): "the recurrent state was formed with the old goal",
    ("param_noise", "a recurrent policy"): "the distance is measured on single steps",
    (_ASYNCHRONOUS, "mix_in"): "no one actor has the newest items",
    (_ASYNCHRONOUS, HINDSIGHT): "the replay is kept apart from compute_reward",
    (_ASYNCHRONOUS, "a train_freq in episodes"): "the actors return chunks of one length",
}
