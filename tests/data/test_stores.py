import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from canter.core.records import Update
from canter.data.normaliser import Moments, Normaliser
from canter.data.rollouts import RolloutStore
from canter.envs.make import Recipe, make_envs
from tests.environments import Counter
from tests.models import small


def blank_chunk(steps, slots):
    return make_envs(Counter, Recipe(slots)).allocate(steps)


@given(st.integers(1, 20), st.integers(1, 3), st.integers(1, 30), st.none() | st.integers(1, 30))
def test_each_epoch_meets_each_row_once_in_unbroken_sequences(steps, slots, size, length):
    store, rows = RolloutStore(0), steps * slots
    store.add(blank_chunk(steps, slots))
    indices = store.sample(Update(size, epochs=3, sequence_length=length)).indices
    assert indices[0].size <= size
    for epoch in np.split(indices, 3):
        assert sorted(epoch[epoch >= 0]) == list(range(rows))
    following = indices[:, 1:]
    assert ((following == (indices[:, :-1] + 1) % rows) | (following == -1)).all()


@pytest.mark.parametrize("length", [None, 8])
def test_epochs_are_dealt_differently(length):
    store = RolloutStore(0)
    store.add(blank_chunk(32, 2))
    minibatches = store.sample(Update(8, epochs=4, sequence_length=length)).indices
    assert len({frozenset(rows.flat) for rows in minibatches}) > 8


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6).filter(any))
def test_merged_moments_equal_those_of_all_rows(sizes):
    rows = 1e6 + np.random.default_rng(0).normal(size=(sum(sizes), 2))
    moments = Moments((2,))
    for batch in np.split(rows, np.cumsum(sizes)[:-1]):
        moments.add(batch)
    np.testing.assert_allclose(moments.mean, rows.mean(0), rtol=1e-12)
    np.testing.assert_allclose(moments.variance, rows.var(0), atol=1e-7)


def test_filler_steps_count_in_no_statistic_and_returns_span_chunks():
    chunk, normaliser = blank_chunk(4, 1), Normaliser({0: (2,)})
    chunk.observation.leaves[0][:, 0, 0] = 1, 2, 1000, 6, 1000
    chunk.reward[:, 0], chunk.terminated[1], chunk.valid[2] = (4, 1, 1000, 2), True, False
    for _ in range(2):
        normaliser.observe(chunk, gamma=0.5)
        normaliser.merge()
    assert normaliser.shifts_and_scales()[0][0][0] == 3
    assert normaliser.reward_scale == pytest.approx(1 / np.std([4, 3, 2, 5, 3.5, 2]))


@pytest.mark.slow
def test_many_slots_get_the_statistics_that_a_loop_over_them_gives(monkeypatch):
    def statistics():
        env = gymnasium.make_vec("CartPole-v1", 64)
        return small(env, normalize=True, batch_size=1024).learn(2048).get_parameters()["normalize"]

    by_rows = statistics()
    monkeypatch.setattr("canter.data.normaliser._MANY", 100)
    assert all(np.array_equal(x, by_rows[name]) for name, x in statistics().items())
