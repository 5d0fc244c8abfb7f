"""Optimisers over one flat vector of weights. Named ones follow PyTorch's rules and defaults."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from canter.core.errors import SettingError, SettingTypeError, brief, suggestion
from canter.core.records import Arrays
from canter.core.settings import Absent, flag, real, refuse_unknown
from canter.nets.weights import Packing


def _adam(
    learning_rate: Any, betas: Any = (0.9, 0.999), eps: float = 1e-8, weight_decay: float = 0.0
) -> Any:
    return _decayed(weight_decay, optax.adam(learning_rate, *betas, eps))


def _adamw(
    learning_rate: Any, betas: Any = (0.9, 0.999), eps: float = 1e-8, weight_decay: float = 0.01
) -> Any:
    return optax.adamw(learning_rate, betas[0], betas[1], eps, weight_decay=weight_decay)


def _rmsprop(*, tensorflow: bool) -> Callable[..., Any]:
    """TensorFlow's form starts the mean square at one and adds eps under the root."""

    def make(
        learning_rate: Any,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
    ) -> Any:
        scale = optax.scale_by_stddev if centered else optax.scale_by_rms
        rule = optax.chain(
            scale(alpha, eps, initial_scale=float(tensorflow), eps_in_sqrt=tensorflow),
            optax.sgd(learning_rate, momentum or None),
        )
        return _decayed(weight_decay, rule)

    return make


def _sgd(
    learning_rate: Any, momentum: float = 0.0, weight_decay: float = 0.0, nesterov: bool = False
) -> Any:
    if nesterov and not momentum:
        raise SettingError("optimizer_kwargs['nesterov'] needs a momentum above 0.")
    return _decayed(weight_decay, optax.sgd(learning_rate, momentum or None, nesterov))


def _decayed(weight_decay: float, rule: Any) -> Any:
    return optax.chain(optax.add_decayed_weights(weight_decay), rule) if weight_decay else rule


def _betas(name: str, value: Any) -> tuple[float, ...]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise SettingTypeError(f"{name} must be two numbers, not {brief(value)}.")
    return tuple(real(0, 1 - 1e-7)(name, beta) for beta in value)


_NAMED: dict[str, Callable[..., Any]] = {
    "adam": _adam,
    "adamw": _adamw,
    "rmsprop": _rmsprop(tensorflow=False),
    "rmsproptflike": _rmsprop(tensorflow=True),
    "sgd": _sgd,
}
_CHECKS = {
    "alpha": real(0, 1),
    "betas": _betas,
    "centered": flag,
    "eps": real(0, above=True),
    "momentum": real(0, 1),
    "nesterov": flag,
    "weight_decay": real(0),
}


def check_optimiser_class(name: str, value: Any) -> Any:
    if isinstance(value, str | type):
        given = value if isinstance(value, str) else value.__name__
        if given.lower() not in _NAMED:
            raise SettingError(
                f"Unknown {name} {given!r}. {suggestion(given, _NAMED)} An optax optimiser, "
                "such as optax.lion, works too."
            )
        return given.lower()
    if not callable(value):
        raise SettingTypeError(
            f"{name} must be a name, or a function of learning_rate such as optax.lion (not yet "
            f"called). Got {brief(value)}."
        )
    return value


class Optimiser:
    """An optax rule whose learning rate is given anew at each step."""

    def __init__(self, kind: Any, kwargs: Mapping[str, Any], packing: Packing) -> None:
        self._packing = packing
        # Named rules work element by element. Others may look at each array's shape or norm.
        self._flat = isinstance(kind, str)
        self._make = _NAMED[kind] if self._flat else kind
        if {"lr", "learning_rate"} & kwargs.keys():
            raise SettingError("Set learning_rate on the algorithm, not in optimizer_kwargs.")
        if not isinstance(kind, Absent):
            parameters = inspect.signature(self._make).parameters
            if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
                known = [name for name in parameters if name != "learning_rate"]
                refuse_unknown(kwargs, known, f"The optimiser {getattr(kind, '__name__', kind)}")
        self._kwargs = {
            name: _CHECKS[name](f"optimizer_kwargs[{name!r}]", value) if self._flat else value
            for name, value in kwargs.items()
        }
        if not (self._flat or isinstance(kind, Absent)):
            self._try_out(getattr(kind, "__name__", brief(kind)))

    def _try_out(self, name: str) -> None:
        def step(weights: Array) -> Any:
            state = _storable(self._rule(1.0).init(self._view(weights)))
            return self.step(weights, state, weights, jnp.float32(1))

        try:
            jax.eval_shape(step, self._packing.initial)
        except (AttributeError, TypeError, ValueError) as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            raise SettingTypeError(
                f"The optimiser {name} cannot take a step: {reason}. Use an "
                "optax rule that takes a learning_rate and needs only the gradient and the weights."
            ) from error

    def _rule(self, learning_rate: Any) -> Any:
        return self._make(learning_rate=learning_rate, **self._kwargs)

    def _view(self, flat: Any) -> Any:
        return flat if self._flat else self._packing.arrays(flat)

    def initial_state(self) -> Arrays:
        def leaves(weights: Array) -> Arrays:
            return _storable(self._rule(1.0).init(self._view(weights)))

        # As NumPy arrays, which is how a loaded model has them: both then compile alike.
        return tuple(np.asarray(leaf) for leaf in jax.jit(leaves)(self._packing.initial))

    @functools.cached_property
    def _layout(self) -> tuple[list[Any], Any]:
        """The shapes and dtypes of the rule's own state, and its structure."""

        def init(weights: Array) -> Any:
            return self._rule(1.0).init(self._view(weights))

        return jax.tree.flatten(jax.eval_shape(init, self._packing.initial))

    @property
    def size(self) -> int:
        """The number of arrays in its state."""
        return len(self._layout[0])

    def step(
        self, weights: Array, state: Arrays, gradient: Array, learning_rate: Array
    ) -> tuple[Array, Arrays]:
        rule, view = self._rule(learning_rate), self._view(weights)
        own, structure = self._layout
        before = jax.tree.unflatten(structure, map(_restored, state, own))
        updates, after = rule.update(self._view(gradient), before, view)
        flat = updates if self._flat else jnp.concatenate([x.ravel() for x in updates])
        return weights + flat, _storable(after)


def _is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _is_exotic(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating) and not np.issubdtype(array.dtype, np.floating)


def _storable(state: Any) -> Arrays:
    """NumPy and our files have no random keys, bfloat16 or float8. Nothing is lost this way."""
    return tuple(
        jax.random.key_data(x) if _is_key(x) else x.astype(jnp.float32) if _is_exotic(x) else x
        for x in map(jnp.asarray, jax.tree.leaves(state))
    )


def _restored(stored: Array, own: Any) -> Array:
    if _is_key(own):
        return jax.random.wrap_key_data(stored, impl=jax.random.key_impl(jnp.zeros((), own.dtype)))
    return stored.astype(own.dtype) if _is_exotic(own) else stored


def clip_by_norm(gradient: Array, limit: Array) -> Array:
    """PyTorch's `clip_grad_norm_`. A norm that overflows gives NaN, and so is noticed."""
    norm = jnp.sqrt(jnp.sum(gradient**2))
    return gradient * jnp.where(jnp.isinf(norm), jnp.nan, jnp.minimum(limit / (norm + 1e-6), 1.0))
