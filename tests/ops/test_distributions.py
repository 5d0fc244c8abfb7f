import jax
import numpy as np
import pytest
from scipy import special, stats

from canter.core.records import Noise
from canter.ops.distributions import Categorical, Gaussian, expln, tanh_log_slope

LOGITS = np.array([[[0.3, -1.0, 2.0], [0.0, 0.5, 0.1]]], np.float32)


def test_gaussian_agrees_with_scipy():
    mean, log_std, sample = np.random.default_rng(0).normal(size=(3, 4, 2))
    ours, theirs = Gaussian(mean, log_std), stats.norm(mean, np.exp(log_std))
    np.testing.assert_allclose(ours.log_prob(sample), theirs.logpdf(sample).sum(1), rtol=1e-5)
    np.testing.assert_allclose(ours.entropy(), theirs.entropy().sum(1), rtol=1e-5)


def test_categorical_agrees_with_scipy():
    ours, p = Categorical(LOGITS), special.softmax(LOGITS[0], axis=1)
    assert ours.log_prob(np.array([[2, 0]]))[0] == pytest.approx(np.log(p[0, 2] * p[1, 0]))
    assert ours.entropy()[0] == pytest.approx(stats.entropy(p, axis=1).sum())


def test_samples_follow_the_probabilities():
    noise = Noise("gumbel", (2, 3)).draw([np.random.default_rng(0)], 40_000)[:, 0]
    samples = np.asarray(Categorical(LOGITS).sample(noise))
    shares = (samples[..., None] == np.arange(3)).mean(0)
    np.testing.assert_allclose(shares, special.softmax(LOGITS[0], axis=1), atol=0.01)


def test_a_masked_choice_is_as_if_it_did_not_exist():
    def terms(distribution):
        return (distribution.entropy() + distribution.log_prob(np.array([[1, 0]]))).sum()

    legal = np.array([True, True, False])
    masked, gradient = jax.value_and_grad(lambda x: terms(Categorical(x).masked(legal)))(LOGITS)
    fewer, expected = jax.value_and_grad(lambda x: terms(Categorical(x)))(LOGITS[..., :2])
    assert masked == pytest.approx(fewer)
    np.testing.assert_allclose(gradient, np.pad(expected, [(0, 0), (0, 0), (0, 1)]), atol=1e-6)


def test_tanh_slope_stays_exact_where_tanh_saturates():
    u = np.array([[0.0], [-0.7], [30.0]])
    np.testing.assert_allclose(tanh_log_slope(u), -2 * np.log(np.cosh(u[:, 0])), atol=1e-5)


def test_expln_has_its_two_branches():
    np.testing.assert_allclose(expln(np.array([-1.0, 0, 2])), [1 / np.e, 1, np.log(3) + 1], 1e-6)
