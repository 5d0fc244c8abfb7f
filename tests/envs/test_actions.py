import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from canter import CanterError
from canter.core.spaces import Layout
from canter.envs.actions import action_decoder
from canter.envs.masks import MaskReader
from tests.environments import box
from tests.generated_spaces import action_spaces


@given(action_spaces, st.sampled_from([0.1, 10, 1e30]))
def test_any_output_of_a_policy_becomes_a_member(space, scale):
    layout, rng = Layout(space, "action"), np.random.default_rng(0)
    outputs = tuple(
        (scale * rng.normal(size=(6, *leaf.shape))).astype(np.float32)
        if leaf.is_box
        else rng.integers(leaf.counts, size=(6, *leaf.shape))
        for leaf in layout.leaves
    )
    batch = action_decoder(layout)(outputs)
    assert all(space.contains(layout.member(batch, row)) for row in range(6))


def test_integer_actions_are_rounded_to_the_nearest():
    decode = action_decoder(Layout(box(3, low=-2, high=2, dtype=np.int8), "action"))
    assert decode((np.array([[-0.7, 0.6, 9]], np.float32),))[0].tolist() == [[-1, 1, 2]]


MIXED = spaces.Dict(a=spaces.MultiDiscrete([2, 3]), b=box(1), c=spaces.MultiBinary(1))


@pytest.mark.parametrize(
    "mask",
    [
        [1, 0, 0, 1, 1, 0, 1],
        ([True, False], np.array([0, 1, 1], np.int8), [0.0, 1.0]),
        {"c": [0, 1], "a": ([1, 0], [0, 1, 1])},
    ],
)
def test_a_mask_may_be_flat_or_nested(mask):
    assert MaskReader(Layout(MIXED, "action")).read(mask).tolist() == [1, 0, 0, 1, 1, 0, 1]


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        ([1], "shape"),
        ([1, 0, 0, 0, 0, 1, 1], "no legal action for element 1"),
        ([0, -np.inf, 0, 0, 0, 0, 0], "more than true and false"),
        ({"a": [1] * 5}, "no entry"),
        (None, "not made of numbers"),
    ],
)
def test_a_mask_that_cannot_be_obeyed_is_refused(mask, cause):
    with pytest.raises(CanterError, match=cause):
        MaskReader(Layout(MIXED, "action")).read(mask)
