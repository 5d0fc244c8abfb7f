"""From the actor's last features to a distribution over any action space."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.errors import SettingError, brief
from canter.core.records import Arrays, Noise
from canter.core.spaces import Layout, Leaf
from canter.nets.layers import Dense, Initialiser
from canter.nets.options import ActorCriticOptions
from canter.ops.distributions import Categorical, Gaussian, expln, tanh_log_slope


class ActionHead(eqx.Module):
    """One Gaussian over all Box elements, then one Categorical for each block of discrete ones.

    Noise and samples have one array for each of these distributions, in that order. With gSDE
    (Raffin et al. 2021) the Gaussian's noise is the features times a random matrix.
    """

    dense: Dense
    log_std: Array | None
    layout: Layout = eqx.field(static=True)
    continuous: int = eqx.field(static=True)
    sde: bool = eqx.field(static=True)
    use_expln: bool = eqx.field(static=True)
    squash: bool = eqx.field(static=True)

    def __init__(
        self, inputs: int, layout: Layout, sde: bool, options: ActorCriticOptions, init: Initialiser
    ) -> None:
        _check(layout, sde, options)
        self.layout, self.sde = layout, sde
        self.use_expln, self.squash = options.use_expln, options.squash_output
        boxes = [leaf for leaf in layout.leaves if leaf.is_box]
        self.continuous = size = sum(leaf.size for leaf in boxes)
        logits = sum(n if leaf.is_binary else n * count for leaf, n, count in _blocks(layout))
        dense = Dense(inputs, size + logits, init, gain=0.01)
        if boxes and not self.squash:
            centre = np.concatenate([*map(_first_mean, boxes), np.zeros(logits)])
            dense = eqx.tree_at(lambda d: d.bias, dense, dense.bias + centre.astype(np.float32))
        self.dense = dense
        shape = (inputs, size if options.full_std else 1) if sde else (size,)
        log_std = np.full(shape, options.log_std_init, np.float32)
        self.log_std = jax.device_put(log_std) if boxes else None

    @property
    def noise(self) -> tuple[Noise, ...]:
        gumbels = tuple(Noise("gumbel", (n, count)) for _, n, count in _blocks(self.layout))
        if not self.continuous:
            return gumbels
        shape = (len(self.dense.weight), self.continuous) if self.sde else (self.continuous,)
        return (Noise("normal", shape, "rollout" if self.sde else "step"), *gumbels)

    def std(self) -> Array:
        assert self.log_std is not None
        return expln(self.log_std) if self.use_expln else jnp.exp(self.log_std)

    def distributions(self, latent: Array, mask: Array | None) -> list[Gaussian | Categorical]:
        outputs, rows = self.dense(latent), len(latent)
        found: list[Gaussian | Categorical] = []
        if self.log_std is not None:
            log_std = self.log_std
            if self.sde:
                variance = jax.lax.stop_gradient(latent) ** 2 @ self.std() ** 2
                log_std = 0.5 * jnp.log(variance + 1e-6)
            mean = outputs[:, : self.continuous]
            found.append(Gaussian(mean, log_std + np.zeros(self.continuous, np.float32)))
        at, mask_at = self.continuous, 0
        for leaf, n, count in _blocks(self.layout):
            size = n if leaf.is_binary else n * count
            logits = outputs[:, at : at + size].reshape(rows, n, -1)
            if leaf.is_binary:  # a Bernoulli's logit l is the two logits (0, l)
                logits = logits * np.array([0, 1], np.float32)
            block = Categorical(logits)
            if mask is not None:
                block = block.masked(mask[:, mask_at : mask_at + n * count].reshape(rows, n, count))
            found.append(block)
            at, mask_at = at + size, mask_at + n * count
        return found

    def sample(self, latent: Array, mask: Array | None, noise: Arrays) -> Arrays:
        return tuple(
            part.mean + (latent[:, :, None] * (self.std() * drawn)).sum(1)
            if self.sde and isinstance(part, Gaussian)
            else part.sample(drawn)
            for part, drawn in zip(self.distributions(latent, mask), noise)
        )

    def action(self, samples: Arrays) -> Arrays:
        """The samples laid out as the leaves of the action space."""
        blocks, at, leaves = iter(samples[1:] if self.continuous else samples), 0, []
        for leaf in self.layout.leaves:
            if leaf.is_box:
                flat, at = samples[0][:, at : at + leaf.size], at + leaf.size
                if self.squash:
                    centre, radius = centre_and_radius(leaf)
                    flat = jnp.tanh(flat) * radius + centre
            else:
                flat = jnp.concatenate([next(blocks) for _ in leaf.blocks], axis=1)
            leaves.append(flat.reshape(len(flat), *leaf.shape))
        return tuple(leaves)

    def samples(self, action: Arrays) -> Arrays:
        """The samples that give these members of the action space."""
        boxes, blocks = [], []
        for leaf, values in zip(self.layout.leaves, action):
            flat, at = values.reshape(len(values), -1), 0
            if leaf.is_box:
                boxes.append(flat.astype(jnp.float32))
                continue
            choices = flat.astype(jnp.int32) - leaf.low.ravel().astype(np.int32)
            for elements, _ in leaf.blocks:
                blocks.append(choices[:, at : at + elements])
                at += elements
        return (*([jnp.concatenate(boxes, 1)] if boxes else ()), *blocks)

    def probabilities(self, latent: Array, mask: Array | None) -> Array:
        """Of each discrete choice, flat as a mask is."""
        parts = self.distributions(latent, mask)
        blocks = [part.probabilities() for part in parts if isinstance(part, Categorical)]
        return jnp.concatenate([block.reshape(len(block), -1) for block in blocks], axis=1)

    def judge(self, latent: Array, mask: Array | None, samples: Arrays) -> tuple[Array, Array]:
        """The samples' log-probability and the distribution's entropy, [N] each."""
        log_prob = entropy = jnp.zeros(len(latent))
        for part, sample in zip(self.distributions(latent, mask), samples):
            if self.squash and isinstance(part, Gaussian):
                # A squashed Gaussian's entropy has no closed form: the sample estimates it.
                term = part.log_prob(sample) - tanh_log_slope(sample)
                log_prob, entropy = log_prob + term, entropy - term
            else:
                log_prob, entropy = log_prob + part.log_prob(sample), entropy + part.entropy()
        return log_prob, entropy


def centre_and_radius(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """Of a bounded Box, flat."""
    low, high = (np.asarray(bound, np.float64).ravel() / 2 for bound in (leaf.low, leaf.high))
    return (high + low).astype(np.float32), (high - low).astype(np.float32)


def _blocks(layout: Layout) -> list[tuple[Leaf, int, int]]:
    return [(leaf, *block) for leaf in layout.leaves if not leaf.is_box for block in leaf.blocks]


def _first_mean(leaf: Leaf) -> np.ndarray:
    """Zero, unless that is out of bounds, where every sample would be clipped to one action."""
    low, high = np.float64(leaf.low).ravel(), np.float64(leaf.high).ravel()
    return np.clip(0.0, low, high) + np.where(low > 0, 1, np.where(high < 0, -1, 0)) * np.minimum(
        high / 2 - low / 2, 1.0
    )


def _check(layout: Layout, sde: bool, options: ActorCriticOptions) -> None:
    boxes = [leaf for leaf in layout.leaves if leaf.is_box]
    if sde and not boxes:
        raise SettingError(
            f"use_sde needs continuous actions, and the action space is {brief(layout.space)}."
        )
    if not sde:
        options.refuse(("full_std", "use_expln", "squash_output"), "use_sde=True")
    if not boxes:
        options.refuse(("log_std_init",), "continuous actions")
    if options.squash_output and not all(leaf.space.is_bounded() for leaf in boxes):
        raise SettingError("squash_output needs an action space with finite bounds.")
