"""Evolution strategies (Salimans et al. 2017)."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from canter.algos import fields
from canter.core import seeds
from canter.core.protocols import Advanced, Context, LearnerState, Outcome
from canter.core.records import Advance, Arrays, Done, Progress, Scores, Trial
from canter.core.schedules import Schedule, schedule, value_at
from canter.core.settings import real, setting, whole
from canter.core.spaces import Layout
from canter.data.notes import Notes
from canter.nets.inputs import Inputs
from canter.nets.optimisers import Optimiser
from canter.nets.options import FEED_FORWARD, PolicyOptions
from canter.nets.plain_actor import PlainPolicy
from canter.ops.devices import Devices


@dataclass(frozen=True)
class ESConfig(fields.Gradual):
    policy: str = fields.policy(FEED_FORWARD)
    learning_rate: Schedule = fields.learning_rate(0.02)
    sigma: Schedule = setting(0.05, schedule(real(0, above=True)), "The perturbations' deviation.")
    weight_decay: float = setting(0.005, real(0), "Of the weights, added to the gradient.")
    episodes_per_generation: int = setting(64, whole(2), "A generation has at least so many.")
    steps_per_generation: int = setting(0, whole(0), "And at least so many steps.")
    max_episode_steps: int = fields.max_episode_steps()
    n_test_episodes: int = setting(8, whole(1), "Of the unperturbed policy, in each generation.")
    use_masking: bool | None = fields.use_masking()
    policy_kwargs: PolicyOptions = fields.policy_kwargs(PolicyOptions)

    def hyperparameters(self, progress: Progress) -> dict[str, float]:
        return super().hyperparameters(progress) | {
            "sigma": value_at("sigma", self.sigma, progress)
        }


def centred_ranks(scores: np.ndarray) -> np.ndarray:
    """From -0.5 to 0.5. Equal scores share the mean of their ranks."""
    _, places, counts = np.unique(scores, return_inverse=True, return_counts=True)
    ranks = np.cumsum(counts) - (counts + 1) / 2
    return ranks[places].reshape(scores.shape) / (scores.size - 1) - 0.5


def ascent(trials: list[Trial], returns: np.ndarray, size: int) -> Any:
    """The sum of rank * noise over (episodes * sigma): the paper's algorithm 2.

    Args:
        returns: [trial, pair, 2], of each perturbation and its mirror image.
    """
    ranks = centred_ranks(returns).astype(np.float32)
    total = sum((own[:, 0] - own[:, 1]) @ trial.noise(size) for trial, own in zip(trials, ranks))
    return total / np.float32(returns.size * (trials[0].sigma or 1))


class Evolution:
    def __init__(
        self,
        config: ESConfig,
        observations: Layout,
        actions: Layout,
        *,
        seed: int,
        normalize: bool,
        devices: Devices,
    ) -> None:
        options, self.config = config.policy_kwargs, config
        inputs = Inputs(observations, normalize, options.normalize_images)
        generator = seeds.generator(seed, seeds.Stream.WEIGHTS)
        self.policy = policy = PlainPolicy(
            config.policy, inputs, actions, options, generator, stochastic=False
        )
        self.packings = [("", policy.packing)]
        self._optimiser = Optimiser(
            options.optimizer_class or "adam", options.optimizer_kwargs, policy.packing
        )
        self._step = jax.jit(self._optimiser.step)

    def make_store(self, seed: int, shape: Any) -> Notes:
        return Notes(seed)

    def epsilon(self, progress: Progress) -> float:
        return 0.0

    def initial_weights(self) -> Arrays:
        return (self.policy.packing.initial,)

    def initial_optimiser(self) -> Arrays:
        return self._optimiser.initial_state()

    def next(self, progress: Progress) -> Advance | Done:
        return Done() if progress.spent else Advance()

    def advance(self, state: LearnerState, progress: Progress, context: Context) -> Advanced:
        """One generation. The unperturbed policy is scored as it was before it."""
        config, hyper, params = self.config, self.config.hyperparameters(progress), context.params
        pairs, cap = max(context.group // 2, 1), config.max_episode_steps

        def trial(number: int) -> Trial:
            path = progress.updates, number
            own = seeds.generator(context.seed, seeds.Stream.ENVIRONMENT, *path).integers(
                2**31, size=pairs
            )
            key = seeds.derive(context.seed, seeds.Stream.NOISE, *path)
            return Trial(own.repeat(2).tolist(), cap, key=key, sigma=hyper["sigma"], observed=True)

        fresh = seeds.generator(context.seed, seeds.Stream.EVALUATION, progress.updates)
        test = Trial(fresh.integers(2**31, size=config.n_test_episodes).tolist(), cap)
        trials = list(map(trial, range(-(-config.episodes_per_generation // (2 * pairs)))))
        *found, tested = context.play(params, [*trials, test])
        while (lacking := config.steps_per_generation - (steps := sum(x.steps for x in found))) > 0:
            more = list(
                map(trial, range(len(trials), len(trials) + -(-lacking * len(trials) // steps)))
            )
            trials, found = trials + more, found + context.play(params, more)

        returns = np.array(list(map(returns_of, found))).reshape(len(trials), pairs, 2)
        gradient = config.weight_decay * params.weights - ascent(
            trials, returns, params.weights.size
        )
        rate = np.float32(hyper["learning_rate"])
        weights, moments = self._step(state.weights[0], state.optimiser, gradient, rate)
        if not np.isfinite(weights).all():
            return Advanced(Outcome(state, "gradient", 0, 0, dict), [], {})
        notes, score = context.store.notes, float(np.mean(returns_of(tested)))
        if score >= notes.get("best_return", -np.inf):
            notes |= {
                "best_return": score,
                "best": params.weights,
                "statistics": context.statistics(),
            }
        terms = {
            "population_return": float(returns.mean()),
            "unperturbed_return": score,
            "best_return": notes["best_return"],
            "episodes": returns.size,
            **hyper,
        }
        outcome = Outcome(LearnerState((weights,), moments), None, 1, 1, lambda: terms)
        return Advanced(outcome, tested.episodes, {})


def returns_of(scores: Scores) -> list[float]:
    return [episode.reward for episode in scores.episodes]
