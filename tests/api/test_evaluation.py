import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import canter
from canter.common.evaluation import evaluate_policy
from tests.environments import Counter, InfoMasked
from tests.models import small

LSTM = {"policy": "MlpLstmPolicy", "policy_kwargs": {"lstm_hidden_size": 4}}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_short_episodes_get_no_more_than_their_share(mode):
    env = SyncVectorEnv([lambda: Counter(1), lambda: Counter(9)], autoreset_mode=mode)
    returns, lengths = evaluate_policy(small(Counter), env, 5, return_episode_rewards=True)
    assert (returns, lengths) == ([1, 1, 45, 45, 45], [1, 1, 9, 9, 9])


def test_the_score_is_that_of_a_plain_loop_with_state():
    model, env, returns = small("Pendulum-v1", **LSTM), gymnasium.make("Pendulum-v1", 20), []
    rng, named = np.random.default_rng(0), model.get_parameters()["policy"]
    model.set_parameters({"policy": {k: rng.normal(0, 0.3, x.shape) for k, x in named.items()}})
    env.reset(seed=1)
    for _ in range(3):
        observation, state, total = env.reset()[0], None, 0
        for _ in range(20):
            action, state = model.predict(observation, state, deterministic=True)
            observation, reward, *_ = env.step(action)
            total += reward
        returns.append(total)
    env.reset(seed=1)
    assert evaluate_policy(model, env, 3) == pytest.approx((np.mean(returns), np.std(returns)))


def test_a_seed_repeats_the_episodes():
    scores = [evaluate_policy(small("Pendulum-v1"), "Pendulum-v1", 1, seed=s) for s in (0, 0, 1)]
    assert scores[0] == scores[1] != scores[2]


def test_masks_are_obeyed():
    assert evaluate_policy(small(InfoMasked), InfoMasked, 4, deterministic=False) == (6, 0)


def test_callback_render_and_threshold():
    env, seen = Counter(), []
    env.render = lambda: seen.append("frame")
    with pytest.raises(AssertionError, match="6.00 < 6.00"):
        evaluate_policy(
            small(Counter), env, 1, True, True, lambda at, _: seen.append(at["reward"]), 6
        )
    assert seen == [1, "frame", 2, "frame", 3, "frame"]


def test_any_object_with_predict_can_be_scored():
    class Left:
        def predict(self, observation, **_):
            return np.zeros(len(observation), int), None

    assert 8 <= evaluate_policy(Left(), "CartPole-v1")[0] <= 11


def test_changed_rewards_get_a_warning():
    env = gymnasium.wrappers.TransformReward(Counter(), np.sign)
    with pytest.warns(canter.CanterWarning, match="not its true returns"):
        evaluate_policy(small(Counter), env)
    assert evaluate_policy(small(Counter), env, warn=False) == (3, 0)


def test_training_does_not_go_on_in_an_episode_that_evaluation_ended():
    env, seen = Counter(), []
    model = small(env).learn(16)
    evaluate_policy(model, env, 1)
    model.learn(16, lambda at, _: seen.append(at["infos"][0]), reset_num_timesteps=False)
    assert seen[2]["episode"].items() >= {"r": 6, "l": 3}.items()
    with pytest.raises(RuntimeError, match="separate instance"):
        model.learn(16, lambda *_: evaluate_policy(model, env))


def test_another_task_is_refused():
    with pytest.raises(ValueError, match="observation space"):
        evaluate_policy(small(), "Acrobot-v1")


@pytest.mark.parametrize(
    ("source", "again", "kwargs", "length"),
    [
        (Counter, Counter, {"length": 2}, 2),
        ("Pendulum", "gymnasium:Pendulum-v1", {"max_episode_steps": 4}, 4),
    ],
)
def test_a_loaded_model_is_scored_on_the_task_that_it_learnt(source, again, kwargs, length):
    small(source, env_kwargs=kwargs).save("agent")
    for model in canter.load("agent"), canter.load("agent", again):
        assert evaluate_policy(model, again, 1, return_episode_rewards=True)[1] == [length]


def test_arguments_for_another_environment_are_dropped_with_a_warning():
    model = small(env_kwargs={"max_episode_steps": 2})
    with pytest.warns(canter.CanterWarning, match="are not used"):
        assert evaluate_policy(model, lambda: gymnasium.make("CartPole-v1"))[0] > 2


def test_an_episode_that_ends_outside_the_monitor_still_counts():
    env = gymnasium.wrappers.TimeLimit(gymnasium.wrappers.RecordEpisodeStatistics(Counter()), 2)
    assert evaluate_policy(small(Counter), env) == (3, 0)


def test_wrappers_apply_to_the_instance_that_they_were_given_with():
    env = Counter()
    model = small(env, wrappers=[lambda env: gymnasium.wrappers.TimeLimit(env, 2)])
    assert evaluate_policy(model, env) == (3, 0)
    with pytest.warns(canter.CanterWarning, match="this instance has none"):
        evaluate_policy(model, Counter())


@pytest.mark.parametrize("form", [lambda make: make, lambda make: SyncVectorEnv([make])])
def test_the_training_environment_is_known_under_any_form(form):
    env = Counter()
    model = small(form(lambda: env))
    with pytest.raises(RuntimeError, match="separate instance"):
        model.learn(16, lambda *_: evaluate_policy(model, env))
