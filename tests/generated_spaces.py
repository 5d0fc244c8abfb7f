"""Hypothesis strategies for every kind of space that Canter takes."""

import math

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
some_axes = st.lists(st.integers(1, 3), min_size=1, max_size=2).map(tuple)


def _arrays(draw, elements, shape, dtype):
    size = math.prod(shape)
    return np.array(draw(st.lists(elements, min_size=size, max_size=size)), dtype).reshape(shape)


@st.composite
def float_boxes(draw):
    shape, dtype = draw(shapes), draw(st.sampled_from([np.float16, np.float32, np.float64]))
    low = _arrays(draw, st.sampled_from([-100, -0.3, 0, 0.1, 50]), shape, dtype)
    high = low + _arrays(draw, st.sampled_from([0, 0.7, 200, np.inf]), shape, dtype)
    low = np.where(_arrays(draw, st.booleans(), shape, bool), dtype(-np.inf), low)
    return spaces.Box(low, np.asarray(high), shape, dtype)


@st.composite
def integer_boxes(draw):
    dtype = draw(st.sampled_from([np.int8, np.uint8, np.int16, np.uint32, np.int64, np.bool_]))
    if dtype is np.bool_:
        return spaces.Box(0, 1, draw(shapes), dtype)
    lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    low, high = draw(st.sampled_from([(lowest + 2, highest - 2), (3, 9), (max(lowest, -5), 1)]))
    return spaces.Box(low, high, draw(shapes), dtype)


@st.composite
def multi_discretes(draw):
    shape = draw(some_axes)
    counts = _arrays(draw, st.integers(1, 4), shape, np.int64)
    dtype = draw(st.sampled_from([np.int64, np.int8]))
    return spaces.MultiDiscrete(
        counts, dtype, start=_arrays(draw, st.integers(-3, 3), shape, dtype)
    )


leaves = st.one_of(
    float_boxes(),
    integer_boxes(),
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-4, 4)),
    multi_discretes(),
    st.builds(spaces.MultiBinary, st.integers(1, 3) | some_axes),
)
images = st.sampled_from([(3, 8, 9), (9, 8, 1)]).map(lambda s: spaces.Box(0, 255, s, np.uint8))


def nested(parts):
    def containers(children):
        items = st.lists(children, min_size=1, max_size=3)
        as_dict = items.map(lambda found: spaces.Dict(list(zip(["z", "a.b", "é"], found))))
        return items.map(spaces.Tuple) | as_dict

    return st.recursive(parts, containers, max_leaves=5)


observation_spaces = nested(st.one_of(leaves, leaves, leaves, images))
action_spaces = nested(leaves)
discretes = st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-4, 4))
bounded_boxes = nested((float_boxes() | integer_boxes()).filter(lambda box: box.is_bounded()))
