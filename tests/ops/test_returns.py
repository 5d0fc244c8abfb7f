import numpy as np
import pytest

from canter.ops.averages import explained_variance, standardise
from canter.ops.returns import bootstrap_values, generalised_advantages


def slow_advantages(rewards, values, finals, terminated, truncated, gamma, lam):
    """For one slot, as the sum of (gamma * lambda)^k * delta[t + k] up to the episode's end."""
    advantages = np.zeros(len(rewards))
    for t in range(len(rewards)):
        for k in range(t, len(rewards)):
            following = 0 if terminated[k] else finals[k] if truncated[k] else values[k + 1]
            advantages[t] += (gamma * lam) ** (k - t) * (rewards[k] + gamma * following - values[k])
            if terminated[k] or truncated[k]:
                break
    return advantages


@pytest.mark.parametrize(("gamma", "lam"), [(0.99, 0.95), (1, 1), (0.9, 0), (0, 0.5)])
def test_advantages_equal_the_sum_that_defines_them(gamma, lam):
    rng = np.random.default_rng(0)
    rewards, finals = rng.normal(size=(2, 30, 5))
    values, (terminated, truncated) = rng.normal(size=(31, 5)), rng.random((2, 30, 5)) < 0.2
    assert (terminated & truncated).any()
    bootstraps = bootstrap_values(values[1:], finals, terminated, truncated)
    ended = terminated | truncated
    fast = generalised_advantages(rewards, values[:-1], bootstraps, ended, gamma, lam)
    columns = zip(rewards.T, values.T, finals.T, terminated.T, truncated.T)
    slow = [slow_advantages(*column, gamma, lam) for column in columns]
    np.testing.assert_allclose(fast.T, slow, atol=1e-5)


def test_padding_counts_in_no_statistic():
    values, valid = np.array([1.0, 4, 1e6, 2]), np.array([1.0, 1, 0, 1])
    real = values[valid == 1]
    expected = (real - real.mean()) / real.std(ddof=1)
    np.testing.assert_allclose(standardise(values, valid)[valid == 1], expected, rtol=1e-5)
    assert explained_variance(values / 2, values, valid) == pytest.approx(0.75)


def test_a_lone_advantage_is_left_as_it_is():
    assert standardise(np.array([3.0, 9.0]), np.array([1.0, 0.0]))[0] == 3
