from pathlib import Path

import pytest

from canter import CanterError, load
from canter.cli.experiment import read_experiment
from canter.cli.main import _parse
from canter.common.noise import OrnsteinUhlenbeckActionNoise
from canter.core.schedules import LinearSchedule

ZOO = """
atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 2
  policy: 'CnnPolicy'
  n_timesteps: !!float 1e7

Pendulum-v1: &swing
  n_timesteps: !!float 1.2e1
  policy: 'MlpPolicy'
  learning_rate: lin_3e-4
  train_freq: [1, "step"]
  normalize: "{'norm_obs': True, 'norm_reward': False}"
  noise_type: 'ornstein-uhlenbeck'
  noise_std: 0.5
  learning_starts: 10
  policy_kwargs: "dict(
                    activation_fn=nn.Tanh,
                    net_arch=dict(pi=[8], qf=[4]),
                  )"

MountainCarContinuous-v0:
  <<: *swing
  env_wrapper: my_module.Wrapper

Acrobot-v1:
  n_timesteps: 10
  policy_kwargs: "__import__('pathlib').Path('ran').touch()"
"""


def asked(*words):
    Path("zoo.yml").write_text(ZOO)
    return read_experiment(_parse(["train", *words, "--config", "zoo.yml"]))


@pytest.mark.parametrize("algorithm", ["td3", "tqc"])
@pytest.mark.slow
def test_an_entry_trains_as_it_reads(canter, algorithm):
    Path("zoo.yml").write_text(ZOO)
    assert (
        canter("train", algorithm, "Pendulum-v1", "--config", "zoo.yml", "--run-dir", "r")[0] == 0
    )
    model = load("r")
    assert (model.num_timesteps, model.preset, model.batch_size) == (12, None, 256)
    assert model.learning_rate == LinearSchedule(3e-4, 0) and model.normalize == {
        "norm_reward": False
    }
    assert model.action_noise == OrnsteinUhlenbeckActionNoise(0, 0.5)
    assert model.policy_kwargs["activation_fn"] == "tanh"
    assert model.policy_kwargs.get("n_quantiles") == (25 if algorithm == "tqc" else None)


def test_a_game_takes_the_entry_for_atari():
    experiment = asked("dqn", "PongNoFrameskip-v4", "--steps", "5")
    assert experiment.settings == {"frame_stack": 2, "policy": "CnnPolicy", "preset": None}
    assert experiment.steps == 5


def test_code_and_missing_entries_are_refused(canter):
    for env, message in {
        "MountainCarContinuous-v0": "imports no code",
        "CartPole-v1": "no settings for CartPole-v1",
    }.items():
        with pytest.raises(CanterError, match=message):
            asked("ppo", env)
    assert canter("train", "ppo", "Acrobot-v1", "--config", "zoo.yml")[0] == 2
    assert not Path("ran").exists()
