"""LSTM layers (Hochreiter and Schmidhuber 1997), with gates in PyTorch's order."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.records import Arrays
from canter.nets.layers import Initialiser, product


class Lstm(eqx.Module):
    input_weight: Array  # [inputs, 4 * width]
    hidden_weight: Array  # [width, 4 * width]
    bias: Array

    def __init__(self, inputs: int, width: int, init: Initialiser) -> None:
        self.input_weight = init.uniform(width, inputs, 4 * width)
        self.hidden_weight = init.uniform(width, width, 4 * width)
        self.bias = init.uniform(width, 4 * width)

    def __call__(
        self, x: Array, hidden: Array, cell: Array, restart: Array | None = None
    ) -> tuple[Array, Array]:
        """The hidden and cell states after each input.

        With no `restart`, this is one step on [B, ...] arrays. With it, [L, B], every array has
        L steps in front: step t starts from the given state where t is 0 or `restart[t]` is
        set, and from the step before it elsewhere.
        """
        gates = product(False, x, self.input_weight) + self.bias
        if restart is None:
            return _gate(gates + hidden @ self.hidden_weight, cell)
        restart = jnp.asarray(restart).at[0].set(True)[..., None]
        return _unroll(self.hidden_weight, gates, hidden, cell, restart)


class LstmStack(eqx.Module):
    """Layers one on another. State is (hidden, cell), each [..., layers, width]."""

    layers: tuple[Lstm, ...]

    def __init__(self, inputs: int, width: int, depth: int, init: Initialiser) -> None:
        self.layers = tuple(Lstm(width if index else inputs, width, init) for index in range(depth))

    def __call__(
        self, x: Array, state: Arrays, restart: Array | None = None
    ) -> tuple[Array, Arrays]:
        after = []
        for index, layer in enumerate(self.layers):
            x, cell = layer(x, state[0][..., index, :], state[1][..., index, :], restart)
            after.append((x, cell))
        return x, tuple(jnp.stack(parts, axis=-2) for parts in zip(*after))


def forget(state: Arrays, first: Array) -> Arrays:
    """Zero the state, [B, layers, width], of the rows whose episode has just begun."""
    kept = (~first).astype(jnp.float32)[:, None, None]
    return tuple(part * kept for part in state)


def starting_from(state: Arrays, restart: Array) -> tuple[Arrays, Array]:
    """The `state` and `restart` of a sequence that goes on from `state`, and restarts from zero."""
    given = tuple(
        jnp.zeros((len(restart), *x.shape)).at[0].set(x) for x in forget(state, restart[0])
    )
    return given, jnp.asarray(restart).at[0].set(True)


def _gate(gates: Array, cell: Array) -> tuple[Array, Array]:
    enter, forget, new, leave = jnp.split(gates, 4, axis=-1)
    cell = jax.nn.sigmoid(forget) * cell + jax.nn.sigmoid(enter) * jnp.tanh(new)
    return jax.nn.sigmoid(leave) * jnp.tanh(cell), cell


def _gate_in_one_pass(gates: Array, cell: Array) -> tuple[Array, Array]:
    """`_gate`, by sigmoid(x) = (1 + tanh(x / 2)) / 2: quicker in a loop, unlike its gradient."""
    scale = np.repeat(np.array([0.5, 0.5, 1, 0.5], np.float32), cell.shape[-1])
    enter, forget, new, leave = jnp.split(jnp.tanh(gates * scale) * scale + (1 - scale), 4, axis=-1)
    cell = forget * cell + enter * new
    return leave * jnp.tanh(cell), cell


def _unroll_forward(
    weight: Array, gates: Array, hidden: Array, cell: Array, restart: Array
) -> tuple:
    def step(state: tuple[Array, Array], inputs: tuple[Array, ...]) -> tuple:
        gates, hidden, cell, restart = inputs
        hidden, cell = jnp.where(restart, hidden, state[0]), jnp.where(restart, cell, state[1])
        gates += hidden @ weight
        after = _gate_in_one_pass(gates, cell)
        return after, (after, gates)

    after: Arrays
    _, (after, gates) = jax.lax.scan(step, (hidden[0], cell[0]), (gates, hidden, cell, restart))
    before = [jnp.where(restart, x, jnp.roll(y, 1, 0)) for x, y in zip((hidden, cell), after)]
    return after, (weight, gates, *before, restart)


def _unroll_backward(saved: tuple, cotangents: tuple[Array, Array]) -> tuple:
    """Left to itself, JAX keeps every intermediate value of every step, and adds one outer product
    to the weight's gradient at each. Here the gates are kept, and one product gives the sum."""
    weight, gates, hidden, cell, restart = saved

    def step(later: tuple[Array, Array], inputs: tuple) -> tuple:
        gates, cell, restart, own = inputs
        gates, cell = jax.vjp(_gate, gates, cell)[1](jax.tree.map(jnp.add, own, later))
        state = gates @ weight.T, cell
        return tuple(jnp.where(restart, 0.0, x) for x in state), (gates, state)

    none = jnp.zeros_like(cell[0])
    state: Arrays
    _, (gates, state) = jax.lax.scan(
        step, (none, none), (gates, cell, restart, cotangents), reverse=True
    )
    given = (jnp.where(restart, x, 0.0) for x in state)
    return jnp.einsum("lbh,lbg->hg", hidden, gates), gates, *given, None


@jax.custom_vjp
def _unroll(*arguments: Array) -> tuple[Array, Array]:
    return _unroll_forward(*arguments)[0]


_unroll.defvjp(_unroll_forward, _unroll_backward)
