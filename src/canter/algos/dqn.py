"""Deep Q-learning (Mnih et al. 2015), with Stable-Baselines3's defaults.

Its options: double (van Hasselt et al. 2016), dueling (Wang et al. 2016), quantile (Dabney et al.
2018), and recurrent with stored state and burn-in (Kapturowski et al. 2019).
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from canter.algos import fields, replay_config
from canter.algos.bundle import Hyper
from canter.algos.descent import Descent
from canter.algos.off_policy import Minibatch, OffPolicy
from canter.core import seeds
from canter.core.errors import SettingError
from canter.core.records import Appraisal, Progress, Sequences
from canter.core.schedules import Schedule, schedule, value_at
from canter.core.settings import flag, optional, real, setting, whole
from canter.core.spaces import Layout
from canter.data.ring import Shape
from canter.data.views import Episodes, FixedSequences, Steps, mixed_error
from canter.nets.inputs import Inputs
from canter.nets.layers import Initialiser
from canter.nets.lstm import starting_from
from canter.nets.options import RECURRENT, QOptions
from canter.nets.q_network import QPolicy, best, expected
from canter.ops.devices import Devices
from canter.ops.losses import huber, quantile_huber
from canter.ops.rescaling import rescale, unscale

_LINEAR = ("exploration_fraction", "exploration_initial_eps", "exploration_final_eps")
_WINDOWS = ("sequence_overlap", "burn_in", "stored_state")
_RARE_MOVES = 100  # steps


def double_q(default: bool) -> Any:
    return setting(default, flag, "The online network picks the target's action.")


def dueling(default: bool) -> Any:
    return setting(default, flag, "Separate heads for value and advantage.", fixed=True)


def value_rescaling(default: bool) -> Any:
    return setting(default, flag, "Learn values on a square-root scale.", fixed=True)


def sequence_length(default: int) -> Any:
    def check(name: str, value: Any) -> int | str:
        return value if value == "episode" else whole(1)(name, value)

    help = "LSTM policies: steps in an item of the replay, or 'episode'."
    return setting(default, check, help, fixed=True)


def sequence_overlap(default: int | None) -> Any:
    help = "Steps that two such items share; None for half."
    return setting(default, optional(whole(0)), help, fixed=True)


def burn_in(default: int) -> Any:
    return setting(default, whole(0), "Steps before one that only set the state.", fixed=True)


@dataclass(frozen=True)
class QConfig(replay_config.ReplayConfig):
    """All but how it explores."""

    learning_rate: Schedule = fields.learning_rate(1e-4)
    batch_size: int = fields.batch_size(32)
    tau: float = replay_config.tau(1.0)
    train_freq: int | tuple[int, str] = replay_config.train_freq(4)
    max_grad_norm: float | None = fields.max_grad_norm(10)
    target_update_interval: int = replay_config.target_update_interval(10_000)
    double_q: bool = double_q(False)
    dueling: bool = dueling(False)
    value_rescaling: bool = value_rescaling(False)
    sequence_length: int | str = sequence_length(32)
    sequence_overlap: int | None = sequence_overlap(0)
    burn_in: int = burn_in(0)
    stored_state: bool = setting(
        True, flag, "Start one from the state that acting had there, not from zero.", fixed=True
    )
    use_masking: bool | None = fields.use_masking()
    policy_kwargs: QOptions = fields.policy_kwargs(QOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.recurrent:
            self.refuse(("sequence_length", *_WINDOWS), RECURRENT)
        elif isinstance(self.sequence_length, str):
            self.refuse(_WINDOWS, "a sequence_length in steps")
            if self.asynchronous:
                raise SettingError("Asynchronous learning needs a sequence_length in steps.")
        elif (self.sequence_overlap or 0) >= self.sequence_length:
            raise SettingError("sequence_overlap must be less than sequence_length.")

    @property
    def appraisal(self) -> Appraisal | None:
        plain = super().appraisal
        return plain and plain._replace(rescaled=self.value_rescaling)

    def hyperparameters(self, progress: Progress) -> dict[str, float]:
        hyper = super().hyperparameters(progress)
        return {**hyper, "double_q": 1} if self.double_q else hyper

    def target_move(self, progress: Progress) -> float:
        """The weights stood still through the rollout, so its moves can be made as one."""
        now, every = progress.lifetime, self.target_update_interval
        return 1 - (1 - self.tau) ** (now // every - (now - progress.rollout_steps) // every)

    @functools.cached_property
    def steady(self) -> bool:
        """Each move of the target voids the steps that were taken ahead."""
        return super().steady and self.target_update_interval >= _RARE_MOVES

    @property
    def window(self) -> tuple[int, int, int]:
        """A sequence's length, overlap and burn-in."""
        length, overlap = int(self.sequence_length), self.sequence_overlap
        return length, length // 2 if overlap is None else overlap, self.burn_in

    def view(self, shape: Shape) -> Steps:
        if not self.recurrent:
            return super().view(shape)
        if isinstance(self.sequence_length, str):
            return Episodes(self.n_steps)
        state = 2, self.policy_kwargs.n_lstm_layers, self.policy_kwargs.lstm_hidden_size
        return FixedSequences(*self.window, state if self.stored_state else (), self.n_steps)


@dataclass(frozen=True)
class DQNConfig(QConfig):
    exploration_fraction: float = setting(0.1, real(0, 1), "The share of the run that ε falls in.")
    exploration_initial_eps: float = setting(1.0, real(0, 1), "The first share of random actions.")
    exploration_final_eps: float = setting(0.05, real(0, 1), "The last.")
    exploration_schedule: Schedule | None = setting(
        None,
        optional(schedule(real(0, 1))),
        "ε as a number or a schedule, in place of those three.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.exploration_schedule is not None:
            self.refuse(_LINEAR, "exploration_schedule=None")

    def epsilon(self, progress: Progress) -> float:
        if self.exploration_schedule is not None:
            return value_at("exploration_schedule", self.exploration_schedule, progress, 1)
        done, start = 1 - progress.remaining, self.exploration_initial_eps
        if done >= self.exploration_fraction:
            return self.exploration_final_eps
        return start + (self.exploration_final_eps - start) * done / self.exploration_fraction


def td_losses(
    returns: Array,
    choice: Array,
    data: Any,
    following: Array,
    greedy: Array,
    quantile: bool,
    rescaled: bool = False,
) -> tuple[Array, Array]:
    """Each row's loss and error, toward r + discount * Q_target(s', greedy).

    Args:
        returns: [..., action, atom], from the online network at s.
        following: the same from the target network at s'.
        rescaled: the networks give h(Q), and the target is h(r + discount * Q).
    """

    def of(returns: Array, choice: Array) -> Array:
        chosen = choice[..., None, None] == jnp.arange(returns.shape[-2])[:, None]
        return jnp.where(chosen, returns, 0).sum(-2)

    taken, after = of(returns, choice), of(following, greedy)
    target = data.reward[..., None] + data.discount[..., None] * (
        unscale(after) if rescaled else after
    )
    target = rescale(target) if rescaled else target
    errors = expected(target) - expected(taken)
    return quantile_huber(taken, target).sum(-1) if quantile else huber(errors), errors


class QLearning:
    needs_key, plain = False, ()

    def __init__(self, config: QConfig, policy: QPolicy) -> None:
        self.policy, self._burn_in = policy, config.burn_in
        self._kind = config.policy_kwargs.n_quantiles is not None, config.value_rescaling
        self.packings = {"q_net": policy.packing, "q_net_target": policy.packing}

    def noise(self, rows: int) -> tuple[tuple[int, ...], ...]:
        return ()

    def step(
        self, descent: Descent, batch: Minibatch, hyper: Hyper
    ) -> tuple[dict[str, Array], Array]:
        losses = self._sequence_losses if isinstance(batch.data, Sequences) else self._step_losses

        def loss(weights: Array) -> tuple[Array, Array]:
            rows, errors = losses(weights, descent.weights["q_net_target"], batch, hyper)
            return (batch.weights * rows).mean(), errors

        value, errors = descent.minimise("q_net", loss, hyper)
        return {"loss": value}, errors

    def _step_losses(self, weights: Array, target: Array, batch: Minibatch, hyper: Hyper) -> tuple:
        def returns(weights: Array, leaves: Any) -> Array:
            network = self.policy.packing.module(weights)
            return network.returns(network.encoder(self.policy.inputs(leaves, batch.params)))

        data = batch.data
        after, mask = data.next_observation
        following = returns(target, after)
        judge = returns(jax.lax.stop_gradient(weights), after) if "double_q" in hyper else following
        now, choice = returns(weights, data.observation.leaves), self.policy.to_choice(data.action)
        return td_losses(now, choice, data, following, best(expected(judge), mask), *self._kind)

    def _sequence_losses(
        self, weights: Array, target: Array, batch: Minibatch, hyper: Hyper
    ) -> tuple:
        data, (_, mask) = batch.data, batch.data.observation
        online, length = self._unroll(weights, batch), data.reward.shape[1]
        rows = jnp.arange(len(online))[:, None]
        following = self._unroll(target, batch)[rows, data.following]
        judge = online[rows, data.following] if "double_q" in hyper else following
        legal = None if mask is None else mask[rows, self._burn_in + data.following]
        choice, greedy = self.policy.to_choice(data.action), best(expected(judge), legal)
        found = td_losses(online[:, :length], choice, data, following, greedy, *self._kind)
        losses, errors = (jnp.where(data.valid, jnp.abs(x), 0) for x in found)
        steps = data.valid.sum(1)
        # Every real step counts the same, and a priority mixes the largest and the mean error.
        return losses.sum(1) / steps.mean(), mixed_error(errors.max(1), errors.sum(1) / steps)

    def _unroll(self, weights: Array, batch: Minibatch) -> Array:
        """[row, time, action, atom] from the end of the burn-in on."""
        network, data, burn_in = self.policy.packing.module(weights), batch.data, self._burn_in
        rows, restart = len(data.restart), data.restart.T
        leaves = [x.swapaxes(0, 1).reshape(-1, *x.shape[2:]) for x in data.observation.leaves]
        features = network.encoder(self.policy.inputs(tuple(leaves), batch.params))
        features = features.reshape(len(restart), rows, -1)
        state = data.state or self.policy.initial_state(rows)
        if burn_in:
            _, states = network.memory(features[:burn_in], *starting_from(state, restart[:burn_in]))
            state = jax.lax.stop_gradient(tuple(x[-1] for x in states))
        latent, _ = network.memory(features[burn_in:], *starting_from(state, restart[burn_in:]))
        return network.returns(latent).swapaxes(0, 1)


def assemble(
    config: QConfig,
    observations: Layout,
    actions: Layout,
    *,
    seed: int,
    normalize: bool,
    devices: Devices,
) -> OffPolicy:
    options = config.policy_kwargs
    policy = QPolicy(
        config.policy,
        config.recurrent,
        Inputs(observations, normalize, options.normalize_images),
        actions,
        options,
        Initialiser(seeds.generator(seed, seeds.Stream.WEIGHTS), orthogonal=False),
        dueling=config.dueling,
        rescaled=config.value_rescaling,
        norm=bool(config.param_noise),
    )
    return OffPolicy(config, QLearning(config, policy), devices)
