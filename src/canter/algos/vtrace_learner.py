"""The learner of IMPALA and APPO: V-trace targets from whole unrolls, and steps on a given loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.algos.bundle import Bundled, Hyper
from canter.algos.descent import Descent
from canter.algos.on_policy import actor_critic, optimiser_for, plan
from canter.algos.policy_gradient import first_fault
from canter.core.protocols import LearnerState, Outcome
from canter.core.records import CLIP, Arrays, Chunk, Params, Progress, Unrolls
from canter.core.spaces import Layout
from canter.data.ring import Shape
from canter.data.unrolls import UnrollStore
from canter.nets.actor_critic import WithLogProb
from canter.nets.lstm import starting_from
from canter.nets.weights import Packing
from canter.ops.averages import explained_variance, mean, standardise
from canter.ops.devices import Devices
from canter.ops.returns import bootstrap_values, vtrace

_KL_COEF_RANGE = (1e-6, 1e6)


class Corrected(NamedTuple):
    """Each step of a minibatch. Gradients pass through the first four."""

    log_prob: Array
    entropy: Array
    value: Array
    kl: Array  # of the policy being trained from the target
    target_log_prob: Array  # with no target network, the policy's own
    behaviour_log_prob: Array
    advantage: Array
    returns: Array


Loss = Callable[[Corrected, Hyper], dict[str, Array]]


class VTrace:
    """An `Algorithm`, assembled from a config and a loss."""

    def __init__(
        self,
        config: Any,
        observations: Layout,
        actions: Layout,
        *,
        loss: Loss,
        seed: int,
        normalize: bool,
        devices: Devices,
        state: Layout | None = None,
        with_target: bool = False,
    ) -> None:
        self.config, self._loss, self._with_target = config, loss, with_target
        self.policy = actor_critic(config, observations, actions, seed, normalize, state)
        self.behaviour, self._devices = WithLogProb(self.policy), devices
        self.packings: list[tuple[str, Packing]] = [("", self.policy.packing)]
        if with_target:
            penalty = Packing({"coef": np.array([config.kl_coef], np.float32)})
            self.packings += [("target.", self.policy.packing), ("kl.", penalty)]
        self._optimisers = {"net": optimiser_for(config, self.policy)}
        self._run = Bundled(self._minibatches, _minibatch_rows, self.policy.heavy)
        self._terms: list[str] = []  # their names, known once the loss has been traced

    def make_store(self, seed: int, shape: Shape) -> UnrollStore:
        return UnrollStore(seed, self.config.mix_in, self.config.buffer_size, self.policy.heavy)

    def epsilon(self, progress: Progress) -> float:
        return 0.0

    def initial_weights(self) -> Arrays:
        return tuple(packing.initial for _, packing in self.packings)

    def initial_optimiser(self) -> Arrays:
        return self._optimisers["net"].initial_state()

    def next(self, progress: Progress) -> Any:
        return plan(self.config, progress)

    def update(
        self,
        state: LearnerState,
        batch: Unrolls,
        progress: Progress,
        params: Params,
        reward_scale: float | None,
    ) -> Outcome:
        numbers = self.config.hyperparameters(progress) | {"reward_scale": reward_scale}
        hyper, before = {name: x for name, x in numbers.items() if x is not None}, state
        if self._with_target and progress.iterations % self.config.target_update_interval == 0:
            online, _, penalty = state.weights
            state = state._replace(weights=(online, online, penalty))
        # A convolution is slow inside a compiled loop.
        calls, found = batch.indices[:, None] if self.policy.heavy else [batch.indices], []
        for indices in calls:
            data = batch.chunk, indices, (params.shifts, params.scales)
            state, terms = self._run(hyper, state, data)
            found.append(np.asarray(terms))
        table = np.concatenate(found)
        if not np.isfinite(table).all():
            return Outcome(before, first_fault(self._terms, table), 0, 0, dict)
        means = dict(zip(self._terms, table.mean(0).tolist()))
        if "target_kl" in hyper:
            state, means["kl_coef"] = self._adapted(state, means["kl"] / hyper["target_kl"])
        means |= {name: hyper[name] for name in ("learning_rate", "clip_range") if name in hyper}
        return Outcome(state, None, batch.epochs, len(table), lambda: means)

    def _adapted(self, state: LearnerState, excess: float) -> tuple[LearnerState, float]:
        """The rule of Schulman et al. 2017, section 4."""
        factor = 2.0 if excess > 1.5 else 0.5 if excess < 1 / 1.5 else 1.0
        coef = np.clip(np.asarray(state.weights[-1]) * factor, *_KL_COEF_RANGE)
        weights = (*state.weights[:-1], jax.device_put(coef, self._devices.everywhere))
        return state._replace(weights=weights), coef.item()

    def _minibatches(self, hyper: Hyper, state: LearnerState, data: tuple) -> tuple:
        """The new state, and [minibatch, term], with a last column that shows a bad gradient."""
        chunk, indices, statistics = data

        def step(state: LearnerState, columns: Array) -> tuple[LearnerState, Array]:
            batch = chunk.columns(jnp.maximum(columns, 0))
            batch = self._devices.split(batch._replace(state=()), 1)._replace(state=batch.state)
            batch = batch._replace(valid=batch.valid & (columns >= 0))
            descent = Descent(["net", "target", "kl"], self._optimisers, state)
            params = Params(None, statistics[0], statistics[1], state.weights[1:])
            _, terms = descent.minimise(
                "net", lambda w: self.objective(params._replace(weights=w), batch, hyper), hyper
            )
            return descent.state(), jnp.append(terms, descent.soundness())

        if len(indices) > 1:
            return jax.lax.scan(step, state, indices)
        state, terms = step(state, indices[0])
        return state, terms[None]

    def _unroll(self, weights: Array, params: Params, chunk: Chunk) -> tuple[Any, ...]:
        """The network, the actor's last features for each step, V(s) and what each bootstraps."""
        network, slots = self.policy.packing.module(weights), chunk.reward.shape[1]

        def encode(leaves: Arrays) -> Any:
            rows = tuple(x.reshape(-1, *x.shape[2:]) for x in leaves)
            found = network.encode(self.policy.inputs(rows, params))
            return tuple(x.reshape(-1, slots, x.shape[1]) for x in found)

        features = encode(chunk.observation.leaves)
        final = encode(chunk.final) if chunk.final else None
        if network.memory:
            features, after = network.memory(features, *starting_from(chunk.state, chunk.first))
            final = final and network.memory(final, tuple(x[:-1] for x in after))[0]
        values = network.values(features[1])
        finals = network.values(final[1]) if final else values[1:]
        bootstraps = bootstrap_values(values[1:], finals, chunk.terminated, chunk.truncated)
        return network, network.actor(_rows(features[0][:-1])), values[:-1], bootstraps

    def objective(self, params: Params, chunk: Chunk, hyper: Hyper) -> tuple[Array, Array]:
        """The loss of a minibatch of unrolls, and all its terms."""
        *samples, behaviour = map(_rows, chunk.extras)
        mask = None if chunk.observation.mask is None else _rows(chunk.observation.mask[:-1])
        network, latent, values, bootstraps = self._unroll(params.weights, params, chunk)
        log_prob, entropy = network.action.judge(latent, mask, tuple(samples))
        target, kl = log_prob, jnp.zeros_like(log_prob)
        if self._with_target:
            old, old_latent, *_ = self._unroll(params.others[0], params, chunk)
            target, _ = old.action.judge(old_latent, mask, tuple(samples))
            parts = old.action.distributions(old_latent, mask)
            pairs = zip(parts, network.action.distributions(latent, mask))
            kl = sum((ours.kl(theirs) for ours, theirs in pairs), kl)
            hyper = {**hyper, "kl_coef": params.others[1][0]}

        rewards = chunk.reward
        if "reward_scale" in hyper:
            rewards = jnp.clip(rewards * hyper["reward_scale"], -CLIP, CLIP)
        ratios = jnp.exp(target - behaviour).reshape(rewards.shape)
        ended = chunk.terminated | chunk.truncated | ~chunk.valid
        numbers = (hyper[name] for name in ("gamma", "gae_lambda", "rho_clip", "c_clip"))
        given = jax.lax.stop_gradient((rewards, values, bootstraps, ended, ratios))
        returns, advantages = map(_rows, vtrace(*given, *numbers))
        valid, values = _rows(chunk.valid).astype(jnp.float32), _rows(values)
        if "normalize_advantage" in hyper:
            advantages = standardise(advantages, valid)

        step = Corrected(log_prob, entropy, values, kl, target, behaviour, advantages, returns)
        terms = self._loss(step, hyper) | {"importance_ratio": jnp.minimum(_rows(ratios), 1e6)}
        means = {name: mean(rows, valid) for name, rows in sorted(terms.items())}
        means["explained_variance"] = jnp.nan_to_num(explained_variance(values, returns, valid))
        self._terms = list(means)
        return means["loss"], jnp.stack(list(means.values()))


def _rows(array: Array) -> Array:
    return array.reshape(-1, *array.shape[2:])


def _minibatch_rows(data: tuple) -> int:
    chunk, indices, _ = data
    return len(chunk.reward) * indices.shape[1]
