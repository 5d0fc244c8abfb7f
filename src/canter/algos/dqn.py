"""Deep Q-learning (Mnih et al. 2015), with Stable-Baselines3's defaults.

Its options: double (van Hasselt et al. 2016), dueling (Wang et al. 2016), quantile (Dabney et al.
2018), and recurrent with stored state and burn-in (Kapturowski et al. 2019).
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from canter.algos import fields, replay_config
from canter.algos.bundle import Hyper
from canter.algos.off_policy import Descent, Minibatch, OffPolicy
from canter.core import seeds
from canter.core.errors import SettingError
from canter.core.records import Progress, Sequences
from canter.core.schedules import Schedule, schedule, value_at
from canter.core.settings import flag, optional, real, setting, whole
from canter.core.spaces import Layout
from canter.data.ring import Shape
from canter.data.views import Episodes, FixedSequences, Steps
from canter.nets.inputs import Inputs
from canter.nets.layers import Initialiser
from canter.nets.lstm import starting_from
from canter.nets.options import RECURRENT, QOptions
from canter.nets.q_network import QPolicy, best, expected
from canter.ops.losses import huber, quantile_huber

_LINEAR = ("exploration_fraction", "exploration_initial_eps", "exploration_final_eps")
_WINDOWS = ("sequence_overlap", "burn_in", "stored_state")


@dataclass(frozen=True)
class DQNConfig(replay_config.ReplayConfig):
    learning_rate: Schedule = fields.learning_rate(1e-4)
    batch_size: int = fields.batch_size(32)
    tau: float = replay_config.tau(1.0)
    train_freq: int | tuple[int, str] = replay_config.train_freq(4)
    max_grad_norm: float | None = fields.max_grad_norm(10)
    target_update_interval: int = replay_config.target_update_interval(10_000)
    exploration_fraction: float = setting(0.1, real(0, 1), "The share of the run that ε falls in.")
    exploration_initial_eps: float = setting(1.0, real(0, 1), "The first share of random actions.")
    exploration_final_eps: float = setting(0.05, real(0, 1), "The last.")
    exploration_schedule: Schedule | None = setting(
        None,
        optional(schedule(real(0, 1))),
        "ε as a number or a schedule, in place of those three.",
    )
    double_q: bool = setting(False, flag, "The online network picks the target's action.")
    dueling: bool = setting(False, flag, "Separate heads for value and advantage.", fixed=True)
    sequence_length: int | str = setting(
        32,
        lambda name, value: value if value == "episode" else whole(1)(name, value),
        "LSTM policies: steps in an item of the replay, or 'episode'.",
        fixed=True,
    )
    sequence_overlap: int = setting(0, whole(0), "Steps that two such items share.", fixed=True)
    burn_in: int = setting(0, whole(0), "Steps before one that only set the state.", fixed=True)
    stored_state: bool = setting(
        True, flag, "Start one from the state that acting had there, not from zero.", fixed=True
    )
    use_masking: bool | None = fields.use_masking()
    policy_kwargs: QOptions = fields.policy_kwargs(QOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.exploration_schedule is not None:
            self.refuse(_LINEAR, "exploration_schedule=None")
        if not self.recurrent:
            self.refuse(("sequence_length", *_WINDOWS), RECURRENT)
        elif isinstance(self.sequence_length, str):
            self.refuse(_WINDOWS, "a sequence_length in steps")
        elif self.sequence_overlap >= self.sequence_length:
            raise SettingError("sequence_overlap must be less than sequence_length.")

    def epsilon(self, progress: Progress) -> float:
        if self.exploration_schedule is not None:
            return value_at("exploration_schedule", self.exploration_schedule, progress, 1)
        done, start = 1 - progress.remaining, self.exploration_initial_eps
        if done >= self.exploration_fraction:
            return self.exploration_final_eps
        return start + (self.exploration_final_eps - start) * done / self.exploration_fraction

    def hyperparameters(self, progress: Progress) -> dict[str, float]:
        hyper = super().hyperparameters(progress)
        return {**hyper, "double_q": 1} if self.double_q else hyper

    def target_move(self, progress: Progress) -> float:
        """The weights stood still through the rollout, so its moves can be made as one."""
        now, every = progress.lifetime, self.target_update_interval
        return 1 - (1 - self.tau) ** (now // every - (now - progress.rollout_steps) // every)

    def view(self, shape: Shape) -> Steps:
        if not self.recurrent:
            return super().view(shape)
        if isinstance(self.sequence_length, str):
            return Episodes(self.n_steps)
        window = self.sequence_length, self.sequence_overlap, self.burn_in
        state = 2, self.policy_kwargs.n_lstm_layers, self.policy_kwargs.lstm_hidden_size
        return FixedSequences(*window, state if self.stored_state else (), self.n_steps)


def td_losses(
    returns: Array, choice: Array, data: Any, following: Array, greedy: Array, quantile: bool
) -> tuple[Array, Array]:
    """Each row's loss and error, toward r + discount * Q_target(s', greedy).

    Args:
        returns: [..., action, atom], from the online network at s.
        following: the same from the target network at s'.
    """

    def of(returns: Array, choice: Array) -> Array:
        chosen = choice[..., None, None] == jnp.arange(returns.shape[-2])[:, None]
        return jnp.where(chosen, returns, 0).sum(-2)

    taken = of(returns, choice)
    target = data.reward[..., None] + data.discount[..., None] * of(following, greedy)
    errors = expected(target) - expected(taken)
    return quantile_huber(taken, target).sum(-1) if quantile else huber(errors), errors


class QLearning:
    needs_key, plain = False, ()

    def __init__(self, config: DQNConfig, policy: QPolicy) -> None:
        self.policy, self._burn_in = policy, config.burn_in
        self._quantile = config.policy_kwargs.n_quantiles is not None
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
        return td_losses(now, choice, data, following, best(expected(judge), mask), self._quantile)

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
        found = td_losses(online[:, :length], choice, data, following, greedy, self._quantile)
        losses, errors = (jnp.where(data.valid, jnp.abs(x), 0) for x in found)
        steps = data.valid.sum(1)
        # Every real step counts the same, and a priority mixes the largest and the mean error.
        return losses.sum(1) / steps.mean(), 0.9 * errors.max(1) + 0.1 * errors.sum(1) / steps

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
    config: DQNConfig, observations: Layout, actions: Layout, *, seed: int, normalize: bool
) -> OffPolicy:
    options = config.policy_kwargs
    policy = QPolicy(
        config.policy,
        Inputs(observations, normalize, options.normalize_images),
        actions,
        options,
        Initialiser(seeds.generator(seed, seeds.Stream.WEIGHTS), orthogonal=False),
        dueling=config.dueling,
        norm=bool(config.param_noise),
    )
    return OffPolicy(config, QLearning(config, policy))
