"""Returns and advantages. T counts steps and B counts slots."""

import jax
import jax.numpy as jnp
from jax import Array


def bootstrap_values(
    next_values: Array, final_values: Array, terminated: Array, truncated: Array
) -> Array:
    """The value of what follows each step. All arrays are [T, B].

    Termination stops bootstrapping. Truncation bootstraps from the true final observation.
    With both set, termination wins.
    """
    return jnp.where(terminated, 0.0, jnp.where(truncated, final_values, next_values))


def generalised_advantages(
    rewards: Array, values: Array, bootstraps: Array, ended: Array, gamma: Array, lam: Array
) -> Array:
    """A[t] = delta[t] + gamma * lambda * A[t+1], within one episode (Schulman et al. 2016).

    Here delta[t] = r[t] + gamma * bootstraps[t] - V[t]. All arrays are [T, B].
    """
    deltas = rewards + gamma * bootstraps - values
    decays = jnp.where(ended, 0.0, gamma * lam)

    def back(following: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        delta, decay = step
        advantage = delta + decay * following
        return advantage, advantage

    return jax.lax.scan(back, jnp.zeros_like(deltas[0]), (deltas, decays), reverse=True)[1]
