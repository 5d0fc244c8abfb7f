"""Updates that are worked out ahead, against the same ones taken one at a time."""

import jax
import numpy as np
import pytest

import canter
from canter.common.env_util import make_vec_env
from canter.common.vec_env import VecNormalize
from canter.core.errors import NonFiniteError
from tests.models import WITH_WORKERS, count_steps, same_weights, small, stop_at, weights

EVERY_STEP = {"train_freq": 1, "gradient_steps": 1, "learning_starts": 700}


def stepwise(algorithm="DQN", env=..., **settings):
    return small(env, algorithm, **EVERY_STEP | settings)


def one_at_a_time(model):
    algorithm = model._algorithm

    def take(config, hyper, state, data, at, done):
        own = jax.tree.map(lambda x: x[at : at + 1], data[:3])
        return algorithm._take(hyper, state, (*own, data[3]), 1, done)

    algorithm._ahead.take = take
    return model


def spy(owner, name):
    """The results of its calls."""
    method, results = getattr(owner, name), []

    def call(*arguments):
        results.append(method(*arguments))
        return results[-1]

    setattr(owner, name, call)
    return results


def meddle(locals_, _):
    model = locals_["self"]
    if model.num_timesteps == 723:
        model.learning_rate = 3e-3
    if model.num_timesteps == 745:
        halved = {k: x / 2 for k, x in model.get_parameters()["policy"].items()}
        model.set_parameters({"policy": halved}, exact_match=False)
    if model.num_timesteps in (757, 760):
        model.gradient_steps = 3 - model.gradient_steps
    return True


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        pytest.param(
            "DQN",
            {"target_update_interval": 105, "prioritized": True, "n_steps": 2},
            marks=pytest.mark.further,
        ),
        pytest.param("DQN", {"policy_kwargs": {"optimizer_class": "sgd"}}, marks=pytest.mark.slow),
        pytest.param("SAC", {"env": "Pendulum-v1"}, marks=pytest.mark.slow),
        pytest.param("TD3", {"policy_delay": 3}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.further("TD3")
def test_each_update_is_the_one_it_would_be_alone(algorithm, settings):
    def run(model):
        trail = []

        def watch(locals_, globals_):
            if model.num_timesteps > 701:
                state, losses = model._trainer.learner, list(model._trainer.metrics().values())
                trail.extend([*state.weights, *state.optimiser, losses])  # read only at the end
            return meddle(locals_, globals_)

        model.learn(790, watch)
        return np.concatenate(trail, axis=None, dtype=np.float32)

    fast = stepwise(algorithm, **settings)
    calls = spy(fast._algorithm._ahead, "_work_out")
    expected = run(one_at_a_time(stepwise(algorithm, **settings)))
    np.testing.assert_allclose(run(fast), expected, rtol=1e-3, atol=1e-5)
    assert 10 < len(calls) < 35


@pytest.mark.slow
def test_reading_a_critic_at_every_step_changes_nothing_and_costs_little():
    def read(locals_, _):
        values.append(model.predict_q_values(np.zeros(3, np.float32), np.zeros(1, np.float32)))
        return True

    model, values = stepwise("SAC", "Pendulum-v1"), []
    steps = count_steps(model)
    unread = stepwise("SAC", "Pendulum-v1").learn(795)
    assert same_weights(model.learn(795, read), unread)
    assert len(np.unique(values[701:])) == 94 and 95 < sum(steps) < 95 * 1.35


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"policy_kwargs": {"activation_fn": "gelu"}}, marks=pytest.mark.slow),
        pytest.param({"workers": 1}, marks=[*WITH_WORKERS[:2], pytest.mark.further]),
    ],
    ids=["numpy", "compiled policy", "workers"],
)
def test_acting_makes_no_step_be_taken_twice(settings):
    model = stepwise("SAC", "Pendulum-v1", **settings)
    steps = count_steps(model)
    model.learn(750, lambda *_: model.predict(model.observation_space.sample()) is not None)
    assert max(steps) > 8 and 50 <= sum(steps) < 50 + max(steps)
    model.close()


def test_a_call_is_shorter_for_a_larger_step():
    def rows(algorithm, **settings):
        model = getattr(canter, algorithm)("MlpPolicy", "Pendulum-v1", **settings)
        return model._algorithm._most_ahead()

    assert (rows("SAC"), rows("TD3"), rows("SAC", batch_size=4096)) == (16, 11, 1)


@pytest.mark.slow
def test_a_model_with_an_assigned_batch_size_goes_on_as_its_saved_copy_does():
    model = stepwise(learning_starts=1100, policy_kwargs={"net_arch": [256, 256]})
    model.batch_size = 1280  # for which a call takes 12 steps, and wider vectors are not used
    model.learn(1103).save("model", replay=True)
    pair = model, canter.load("model", "CartPole-v1")
    assert same_weights(*(x.learn(40, reset_num_timesteps=False) for x in pair))


def test_a_small_replay_draws_no_minibatch_that_goes_unused():
    model = stepwise(learning_starts=0)
    draws = spy(model._trainer.store, "_minibatches")
    model.learn(200)
    assert 200 <= sum(len(batch.numbers) for batch in draws) < 203


@pytest.mark.parametrize("prioritized", [False, True])
def test_a_run_that_stops_among_them_resumes_exactly(prioritized):
    settings = {"prioritized": prioritized, "buffer_size": 640}
    stopped = stepwise(**settings, run_dir="run").learn(760, stop_at(715))
    assert stopped._trainer.store._hand.get_state()["at"] < stopped._algorithm._most_ahead() - 1
    resumed = canter.resume("run", callback=stop_at(None))
    assert same_weights(resumed, stepwise(**settings).learn(760))


def test_a_minibatch_misses_at_most_a_64th_of_the_replay():
    model = stepwise(learning_starts=0, train_freq=2, batch_size=512, buffer_size=100_000)
    store, missed = model._trainer.store, []
    draws, sample = spy(store, "_minibatches"), store.sample
    drawn_at = {}

    def noting(request):
        batch = sample(request)
        missed.append(1 - drawn_at.setdefault(len(draws), len(store)) / len(store))
        return batch

    store.sample = noting
    model.learn(2400)
    assert 1 / 100 < max(missed) <= 1 / 64


def test_a_new_setting_reaches_the_next_minibatch():
    model = stepwise().learn(703)
    batches = spy(model._trainer.store, "sample")
    model.gamma = 0.5
    model.learn(1, reset_num_timesteps=False)
    assert batches[0].data.discount.max() == 0.5


def test_no_step_is_wasted_on_a_setting_that_changes_at_every_update():
    def anneal(locals_, _):
        model.learning_rate *= 0.99
        return True

    model = stepwise()
    steps = spy(model._algorithm._ahead, "_work_out")
    model.learn(730, anneal)
    assert sum(map(len, steps)) == 30


def test_nothing_drawn_ahead_outlives_its_environment_or_its_seed():
    def next_minibatch(model):
        batches = spy(model._trainer.store, "sample")
        model.learn(1, reset_num_timesteps=False)
        return batches[0]

    model = stepwise(run_dir="run").learn(702)
    with pytest.warns(canter.CanterWarning, match="will differ"):
        one, other = (next_minibatch(canter.load("run", model._env_id, seed=x)) for x in (1, 2))
    assert not np.array_equal(one.numbers, other.numbers)
    before = next_minibatch(model)
    assert np.array_equal(next_minibatch(model).data.reward, before.data.reward)
    model.set_env(model._env_id)
    assert next_minibatch(model).at < before.at  # a new draw


def test_a_step_that_goes_wrong_stops_the_run_at_its_own_update():
    def failure(model):
        model.learn(702)
        hand = model._trainer.store._hand
        hand._batch.data.reward[-2] = np.nan
        model._algorithm._ahead._next = None
        with pytest.raises(NonFiniteError) as raised:
            model.learn(20, reset_num_timesteps=False)
        return str(raised.value), weights(model)

    found, expected = failure(stepwise()), failure(one_at_a_time(stepwise()))
    assert found[0] == expected[0] and "step 709" in found[0]
    np.testing.assert_allclose(found[1], expected[1], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"normalize": True},
        {"mix_in": 0.5},
        {"learning_rate": "lin_1e-3"},
        {"target_update_interval": 10},
        {"buffer_size": 255},
        pytest.param({"plan_horizon": 2, "algorithm": "TD3"}, marks=pytest.mark.further),
        {"env": lambda: VecNormalize(make_vec_env("CartPole-v1"))},
    ],
    ids=lambda x: next(iter(x)),
)
def test_nothing_is_drawn_ahead_of_what_changes_with_each_update(settings):
    model = stepwise(**{k: x() if k == "env" else x for k, x in settings.items()})
    batches = spy(model._trainer.store, "sample")
    model.learn(705)
    assert [batch.at for batch in batches] == [None] * 5
