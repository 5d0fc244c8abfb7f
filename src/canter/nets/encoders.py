"""Encoders turn the float leaves of N observations into [N, outputs] features."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from gymnasium import spaces
from jax import Array

from canter.core.errors import SettingError, SettingTypeError, SpaceError, brief
from canter.core.settings import refuse_unknown, whole
from canter.core.spaces import Layout, Leaf, replace_leaves
from canter.core.traces import convolves
from canter.nets.inputs import Inputs
from canter.nets.layers import Conv, Dense, Initialiser

# (channels, kernel, stride). The first is from Mnih et al. 2015, and needs 36 pixels a side.
_NATURE = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_SMALL = ((32, 3, 1), (64, 3, 2))


class Cnn(eqx.Module):
    convs: tuple[Conv, ...]
    dense: Dense
    channels_first: bool = eqx.field(static=True)

    def __init__(self, leaf: Leaf, outputs: int, init: Initialiser) -> None:
        shape = leaf.shape if len(leaf.shape) == 3 else (*leaf.shape, 1)
        self.channels_first = len(leaf.shape) == 3 and leaf.channels_first
        height, width, channels = (*shape[1:], shape[0]) if self.channels_first else shape
        convs = []
        for filters, size, stride in _NATURE if min(height, width) >= 36 else _SMALL:
            size = min(size, height, width)
            convs.append(Conv(channels, filters, size, stride, init))
            height, width = (height - size) // stride + 1, (width - size) // stride + 1
            channels = filters
        self.convs, self.dense = tuple(convs), Dense(height * width * channels, outputs, init)

    def __call__(self, x: Array) -> Array:
        if x.ndim == 3:
            x = x[..., None]
        elif self.channels_first:
            x = x.transpose(0, 2, 3, 1)
        for conv in self.convs:
            x = jax.nn.relu(conv(x))
        return jax.nn.relu(self.dense(x.reshape(len(x), -1)))


class Encoder(eqx.Module):
    """Side by side: a CNN's features for each image, and every other leaf flattened."""

    cnns: tuple[Cnn | None, ...]
    outputs: int = eqx.field(static=True)

    def __init__(
        self, inputs: Inputs, images: Sequence[bool], width: int, init: Initialiser
    ) -> None:
        leaves = inputs.layout.leaves
        self.cnns = tuple(
            Cnn(x, width, init) if image else None for x, image in zip(leaves, images)
        )
        self.outputs = int(sum(width if image else n for n, image in zip(inputs.sizes, images)))

    def __call__(self, leaves: Sequence[Array]) -> Array:
        parts = [cnn(x) if cnn else x.reshape(len(x), -1) for cnn, x in zip(self.cnns, leaves)]
        return jnp.concatenate(parts, axis=1)


def find_images(policy: str, layout: Layout, normalize_images: bool) -> list[bool]:
    """Which leaves get a CNN under this policy name."""
    if policy.startswith("Mlp"):
        return [False] * len(layout.leaves)
    images = [
        leaf.is_box and len(leaf.shape) == 3 and (leaf.is_pixels or not normalize_images)
        for leaf in layout.leaves
    ]
    if policy.startswith("Cnn") and not any(images):
        images = [Inputs.is_image(leaf) for leaf in layout.leaves]  # grey, with no channel axis
        if not any(images):
            raise SpaceError(
                f"{policy} needs an image: a uint8 Box from 0 to 255. The observation space is "
                f"{brief(layout.space)}. Use 'MlpPolicy' or 'auto', or for an image that is "
                "already scaled, policy_kwargs=dict(normalize_images=False)."
            )
    return images


def check_encoder_class(name: str, value: Any) -> Callable[..., Any]:
    bases = getattr(value, "__mro__", ())
    if not callable(value) or any(base.__module__.startswith("torch") for base in bases):
        raise SettingTypeError(
            f"{name} must be an Equinox module's class, with __init__(self, observation_space, *, "
            f"key) and a __call__ that maps one observation to a vector. Got {brief(value)}."
        )
    return value


class UserEncoder(eqx.Module):
    """The user's module for one observation, mapped over the batch. It gets channels first."""

    module: Any
    layout: Layout = eqx.field(static=True)
    outputs: int = eqx.field(static=True)

    def __init__(
        self, make: Callable[..., Any], kwargs: Mapping[str, Any], inputs: Inputs, init: Initialiser
    ) -> None:
        self.layout = layout = inputs.layout
        space = replace_leaves(layout.space, map(_space_as_seen, layout.leaves))
        key = jax.random.key(int(init.generator.integers(2**31)))
        self.module = make(space, key=key, **kwargs)
        if not jax.tree.leaves(eqx.filter(self.module, eqx.is_array)) and not isinstance(
            self.module, eqx.Module
        ):
            raise SettingTypeError(
                f"features_extractor_class made {brief(self.module)}, whose weights JAX cannot "
                "see, so they would never be trained. Derive its class from equinox.Module."
            )
        features = jax.eval_shape(lambda x: _apply(self.module, layout, x), inputs.example())
        if len(getattr(features, "shape", ())) != 2:
            raise SettingError(
                "The features extractor must return one vector for one observation; it returned "
                f"{brief(jax.tree.map(lambda x: x.shape[1:], features))} as the shape. Flatten it."
            )
        self.outputs = math.prod(features.shape)

    def __call__(self, leaves: Sequence[Array]) -> Array:
        return _apply(self.module, self.layout, leaves)


def make_encoder(policy: str, inputs: Inputs, options: Any, init: Initialiser) -> Any:
    kwargs = options.features_extractor_kwargs
    if options.features_extractor_class is not None:
        return UserEncoder(options.features_extractor_class, kwargs, inputs, init)
    images = find_images(policy, inputs.layout, options.normalize_images)
    key, width = ("features_dim", 512) if inputs.layout.is_plain else ("cnn_output_dim", 256)
    refuse_unknown(kwargs, [key] if any(images) else [], "The built-in encoder")
    return Encoder(inputs, images, whole(1)(key, kwargs.get(key, width)), init)


def is_lone_cnn(encoder: Any) -> bool:
    return isinstance(encoder, Encoder) and len(encoder.cnns) == 1 and encoder.cnns[0] is not None


def is_heavy(encoder: Any, inputs: Inputs) -> bool:
    """Whether it convolves. Its minibatches are then large, and on a CPU XLA's own convolution
    runs several times slower inside a compiled loop: two reasons to drive the loop from Python."""
    if isinstance(encoder, Encoder):
        return any(encoder.cnns)
    return convolves(jax.make_jaxpr(lambda leaves: encoder(leaves))(inputs.example()))


def _is_turned(leaf: Leaf) -> bool:
    return leaf.is_image and not leaf.channels_first


def _space_as_seen(leaf: Leaf) -> Any:
    if not _is_turned(leaf):
        return leaf.space
    return spaces.Box(0, 255, (leaf.shape[2], *leaf.shape[:2]), leaf.space.dtype)


def _apply(module: Any, layout: Layout, leaves: Sequence[Array]) -> Array:
    pairs = zip(layout.leaves, leaves)
    turned = [x.transpose(0, 3, 1, 2) if _is_turned(leaf) else x for leaf, x in pairs]
    return jax.vmap(lambda parts: module(layout.join(parts)))(turned)
