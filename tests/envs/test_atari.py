"""Real ALE games."""

import gymnasium
import numpy as np
import pytest

import canter
from canter.common.atari_wrappers import AtariWrapper
from canter.core.records import Update
from canter.envs.make import Recipe, make_envs
from tests.models import small

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("game", ["ALE/Pong-v5", "PongNoFrameskip-v4"])
def test_a_step_is_four_frames_and_an_observation_four_steps(game):
    envs = make_envs(game, Recipe())
    chunk = envs.start([0])
    before = envs.env.unwrapped.ale.getEpisodeFrameNumber()
    envs.step((np.zeros(1, np.int64),), chunk, 0)
    assert envs.env.unwrapped.ale.getEpisodeFrameNumber() == before + 4
    assert chunk.observation.leaves[0].shape[2:] == (84, 84, 4)
    assert make_envs(game, Recipe(atari_preprocessing=False)).observations.space.shape == (
        210,
        160,
        3,
    )


def test_learning_sees_lives_and_signs_and_the_log_whole_unclipped_games():
    envs = make_envs("SpaceInvadersNoFrameskip-v4", Recipe())
    chunk, rng, rewards, ends = envs.start([0]), np.random.default_rng(0), [], 0
    while not envs.finished:
        envs.step((rng.integers(6, size=1),), chunk, 0)
        rewards.append(chunk.reward[0, 0])
        ends += chunk.terminated[0, 0]
        chunk.rewind()
    assert ends == 3 and set(rewards) == {0, 1}
    assert envs.finished[0].reward >= 5 * sum(rewards)  # no invader is worth less
    assert envs.finished[0].length >= len(rewards)


def test_evaluation_scores_whole_games_as_the_bare_game_counts_them():
    class Shooter:
        def predict(self, observation, **_):
            return np.ones(1, int), None

    make_envs("SpaceInvadersNoFrameskip-v4", Recipe())  # which registers the games
    game = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("SpaceInvadersNoFrameskip-v4"))
    scores, _ = canter.evaluate_policy(
        Shooter(), AtariWrapper(game), 1, return_episode_rewards=True, seed=0
    )
    assert scores == list(game.return_queue) and scores[0] > 50


def test_dqn_trains_on_pong_with_each_frame_stored_once():
    model = small("PongNoFrameskip-v4", "DQN", "CnnPolicy", policy_kwargs={}).learn(32)
    replay = model._trainer.store
    assert replay.bytes_needed() < 1.02 * 84 * 84 * model.buffer_size
    observations = replay.sample(Update(4)).data.observation.leaves[0][0]
    model.save("agent")
    values = canter.load("agent").predict_q_values(observations)
    assert values.shape == (4, 6) and np.array_equal(values, model.predict_q_values(observations))


@pytest.mark.parametrize("skip", [2, 4])
def test_the_wrappers_skip_replaces_the_games_own_while_it_is_in_use(skip):
    make_envs("ALE/Pong-v5", Recipe())  # which registers the games
    env = AtariWrapper(game := gymnasium.make("ALE/Pong-v5"), frame_skip=skip)
    before = env.reset(seed=0)[1]["episode_frame_number"]
    assert [x.step(0)[4]["episode_frame_number"] - before for x in (env, game)] == [skip, skip + 4]
    with pytest.raises(ValueError, match="needs an Atari game"):
        AtariWrapper(gymnasium.make("CartPole-v1"))
    with pytest.warns(canter.CanterWarning, match="clips rewards"):
        make_envs(gymnasium.make_vec("ALE/Pong-v5", 1), Recipe())
