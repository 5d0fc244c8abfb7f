"""Behaviour cloning: the maximum likelihood of demonstrated actions."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from canter.algos import fields
from canter.algos.bundle import Hyper
from canter.algos.fitting import Fitting
from canter.core import seeds
from canter.core.errors import SettingError
from canter.core.protocols import Advanced, Context, LearnerState
from canter.core.records import Advance, Arrays, Done, Params, Progress
from canter.core.schedules import Schedule
from canter.core.settings import real, setting
from canter.core.spaces import Layout
from canter.data.dataset import Dataset
from canter.data.notes import Notes
from canter.nets.inputs import Inputs
from canter.nets.optimisers import Optimiser
from canter.nets.options import FEED_FORWARD, PolicyOptions
from canter.nets.plain_actor import PlainPolicy
from canter.ops import compiler
from canter.ops.devices import Devices, narrowed

_BLOCK = 64  # gradient steps in an iteration
_HELD_ROWS = 8192  # the most that the held-out loss is measured on
_PIECE = 512


@dataclass(frozen=True)
class BCConfig(fields.Gradual):
    policy: str = fields.policy(FEED_FORWARD)
    learning_rate: Schedule = fields.learning_rate(1e-3)
    dataset: Any = fields.dataset()
    batch_size: int = fields.batch_size(64)
    held_out: float = setting(
        0.1, real(0, 0.9), "The share of episodes that only measure the loss.", fixed=True
    )
    ent_coef: float = setting(0.0, real(0), "Weight of an entropy bonus.")
    max_grad_norm: float | None = fields.max_grad_norm(None)
    policy_kwargs: PolicyOptions = fields.policy_kwargs(PolicyOptions)

    def hyperparameters(self, progress: Progress) -> dict[str, float]:
        return super().hyperparameters(progress) | {"ent_coef": self.ent_coef}


class Cloning:
    plays = False

    def __init__(
        self,
        config: BCConfig,
        observations: Layout,
        actions: Layout,
        *,
        seed: int,
        normalize: bool,
        devices: Devices,
    ) -> None:
        options, self.config, self._seed = config.policy_kwargs, config, seed
        inputs = Inputs(observations, normalize, options.normalize_images)
        generator = seeds.generator(seed, seeds.Stream.WEIGHTS)
        self.policy = policy = PlainPolicy(
            config.policy, inputs, actions, options, generator, stochastic=True
        )
        self.packings = [("", policy.packing)]
        optimiser = Optimiser(
            options.optimizer_class or "adam", options.optimizer_kwargs, policy.packing
        )
        self._fit = Fitting(self.loss, optimiser, devices, policy.heavy)
        self._judge = jax.jit(
            lambda params, rows: -self._judged(params, rows)[0],
            compiler_options=compiler.for_convolutions() if policy.heavy else None,
        )

    def use(self, dataset: Dataset) -> None:
        """Hold whole episodes out, or the end of a lone one."""
        generator, episode = (
            seeds.generator(self._seed, seeds.Stream.SAMPLING, 0),
            dataset.episode_of,
        )
        groups = episode if episode[-1] else np.arange(dataset.steps)
        order = generator.permutation(groups[-1] + 1) if episode[-1] else groups[::-1]
        count = self.config.held_out and max(round(self.config.held_out * len(order)), 1)
        if count >= len(order):
            raise SettingError("held_out leaves no demonstration to learn from. Lower it.")
        held = np.isin(groups, order[: int(count)])
        self._data, self._rows = (dataset.observations, dataset.actions), (~held).nonzero()[0]
        self._held = generator.permutation(held.nonzero()[0])[:_HELD_ROWS]

    def _judged(self, params: Params, rows: tuple[Arrays, Arrays]) -> tuple[Array, Array]:
        head, latent = self.policy.latent(params, rows[0])
        return head.judge(latent, None, head.samples(rows[1]))

    def loss(self, weights: Array, batch: Any, statistics: Any, hyper: Hyper) -> dict[str, Array]:
        log_prob, entropy = (x.mean() for x in self._judged(Params(weights, *statistics), batch))
        total = -log_prob - hyper["ent_coef"] * entropy
        return {"loss": total, "neg_log_prob": -log_prob, "entropy": entropy}

    def _taken(self, rows: np.ndarray) -> Any:
        return jax.tree.map(lambda x: x[rows], self._data)

    def _held_out_loss(self, params: Params) -> float:
        size = min(_PIECE, len(self._held))
        pieces = np.resize(self._held, (-(-len(self._held) // size), size))
        found = [self._judge(params, jax.tree.map(narrowed, self._taken(rows))) for rows in pieces]
        return float(np.concatenate(found)[: len(self._held)].mean())

    def make_store(self, seed: int, shape: Any) -> Notes:
        return Notes(seed)

    def epsilon(self, progress: Progress) -> float:
        return 0.0

    def initial_weights(self) -> Arrays:
        return (self.policy.packing.initial,)

    def initial_optimiser(self) -> Arrays:
        return self._fit.optimiser.initial_state()

    def next(self, progress: Progress) -> Advance | Done:
        return Done() if progress.spent else Advance()

    def advance(self, state: LearnerState, progress: Progress, context: Context) -> Advanced:
        config, params = self.config, context.params
        count = min(progress.budget - progress.steps, _BLOCK - progress.gradient_steps % _BLOCK)
        # Only those that are used are drawn, so that where a run stops makes no difference.
        drawn = context.store.generator.random((count, config.batch_size)) * len(self._rows)
        rows = self._rows[np.resize(drawn.astype(np.int64), (_BLOCK, config.batch_size))]
        block, statistics = (
            self._taken(rows),
            (params.shifts, params.scales),
        )
        outcome = self._fit(state, block, statistics, count, config.hyperparameters(progress))

        def metrics() -> dict[str, float]:
            after = params._replace(weights=outcome.state.weights[0])
            held = {"held_out_loss": self._held_out_loss(after)} if len(self._held) else {}
            return outcome.metrics() | held

        return Advanced(outcome._replace(metrics=metrics), [], {})
