"""`predict(deterministic=True)` as an ONNX model: raw observations in, legal actions out."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import onnx

import canter
from canter.api.prediction import Predictor
from canter.core.records import Arrays, Observation, Params
from canter.core.spaces import Layout, Leaf
from canter.envs.masks import MaskReader
from canter.nets.onnx_graph import BATCH, Graph, Value
from canter.nets.onnx_rules import translate

if TYPE_CHECKING:
    from canter.api.model import Model

_STATE = ("hidden", "cell")
_SWAP = (1, 0, 2)  # users hold the state as [layers, batch, width], and policies batch first


def to_onnx(model: "Model", seat: Predictor) -> onnx.ModelProto:
    graph, policy, actions = Graph(), seat.policy, seat.actions
    leaves = tuple(
        graph.cast(graph.input(name, (BATCH, *leaf.shape), leaf.dtype), dtype)
        for (name, leaf), dtype in zip(_named(seat.observations).items(), policy.input_dtypes)
    )
    state = tuple(
        graph.transpose(graph.input(f"state.{name}", (len(x), BATCH, x.shape[1]), x.dtype), _SWAP)
        for name, (x,) in zip(_STATE, policy.initial_state(1))
    )
    first = graph.input("episode_start", (BATCH,), bool) if state else None
    mask = None
    if model._masked or (seat.finds_masks and MaskReader(actions).size):
        mask = graph.input("action_masks", (BATCH, MaskReader(actions).size), bool)

    params = jax.tree.map(np.asarray, seat.params)
    results = _act(graph, policy, params, (state, Observation(leaves, mask), first))
    outputs = {
        name: _decode(graph, leaf, x) for (name, leaf), x in zip(_named(actions).items(), results)
    }
    for name, x in zip(_STATE, results[len(actions.leaves) :]):
        outputs[f"next_state.{name}"] = graph.transpose(x, _SWAP)
    about = {"producer_name": "canter", "producer_version": canter.__version__}
    return graph.finish(model._arguments.algorithm, outputs, **about)


def _named(layout: Layout) -> dict[str, Leaf]:
    """Keys with dots in them can make two names alike. The later one gets an underscore."""
    named: dict[str, Leaf] = {}
    for leaf in layout.leaves:
        name = ".".join(map(str, (layout.role, *leaf.path)))
        while name in named:
            name += "_"
        named[name] = leaf
    return named


def _act(graph: Graph, policy: Any, params: Params, inputs: tuple) -> list[Value]:
    """The leaves of the action and of the next state."""
    noise = tuple(np.zeros((1, *noise.shape), np.float32) for noise in policy.noise)

    # Mapping a batch of one lets networks use their batch's size as a plain number.
    def act_once(params: Params, row: tuple) -> tuple[Arrays, Arrays]:
        state, observation, first = jax.tree.map(lambda x: x[None], row)
        first = np.zeros(1, bool) if first is None else first
        results = policy.act(params, state, observation, first, noise)[:2]
        return jax.tree.map(lambda x: jax.numpy.squeeze(x, 0), results)

    values, structure = jax.tree.flatten((params, inputs), is_leaf=lambda x: hasattr(x, "dtype"))
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in values]
    traced = jax.make_jaxpr(jax.vmap(act_once, (None, 0)))(*jax.tree.unflatten(structure, shapes))
    constants = [
        x.astype(aval.dtype, copy=False) if isinstance(x, np.ndarray) else x
        for x, aval in zip(values, traced.in_avals)
    ]
    return translate(graph, traced, constants)


def _decode(graph: Graph, leaf: Leaf, x: Value) -> Value:
    """What `action_decoder` does. It is not traced with the policy, as JAX has no 64-bit types."""
    low, high = np.asarray(leaf.low), np.asarray(leaf.high)
    if not leaf.is_box:
        x = graph.node("Add", graph.cast(x, np.int64), low) if low.any() else x
    elif leaf.is_float:
        wide, largest = np.result_type(leaf.dtype, np.float32), np.finfo(leaf.dtype).max
        x = _clip(graph, x, low.clip(-largest), high.clip(None, largest), wide)
    else:
        # The ends of 64-bit integers are not floats, so the exact clip comes after the cast.
        least, most = (end.astype(np.float64).clip(-(2.0**62), 2.0**62) for end in (low, high))
        x = _clip(graph, graph.node("Round", x), least, most, np.float64)
        if leaf.dtype.itemsize == 8:
            x = _clip(graph, x, low, high, leaf.dtype)
    return graph.cast(x, leaf.dtype)


def _clip(graph: Graph, x: Value, low: Any, high: Any, dtype: Any) -> Value:
    return graph.clip(graph.cast(x, dtype), np.asarray(low, dtype), np.asarray(high, dtype))
