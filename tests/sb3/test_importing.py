import base64
import json
import pickle
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import canter
from canter import CanterError, CanterWarning
from canter.common.env_util import make_vec_env
from canter.common.vec_env import VecNormalize
from canter.core.schedules import LinearSchedule
from tests.environments import Sampled, box
from tests.sb3.saved_models import ENVS, FIXTURES, observations, seeing, trained

ACTIONS = json.loads((FIXTURES / "actions.json").read_text())
IMAGE = box(36, 44, 3, low=0, high=255, dtype=np.uint8)
FIRST = box(2, 44, 44, low=0, high=255, dtype=np.uint8)
MIXED = spaces.Dict(
    a=spaces.MultiDiscrete([2, 3]), b=IMAGE, c=spaces.MultiBinary(2), d=box(2), e=spaces.Discrete(3)
)
WIDE = spaces.Box(np.float32([-1, 0]), np.float32([3, 0.5]))


def assert_acts(model, seen, wanted):
    np.testing.assert_allclose(model.predict(seen, deterministic=True)[0], wanted, atol=1e-5)


@pytest.mark.parametrize("name", ENVS)
@pytest.mark.slow
def test_fixtures_act_as_sb3_did_and_learn_on(name):
    model = canter.load(FIXTURES / name, ENVS[name])
    assert (type(model).__name__, model.num_timesteps) == (name, 32)
    assert_acts(model, observations(model.observation_space, 20), ACTIONS[name])
    before = model._n_updates
    assert model.learn(32, reset_num_timesteps=False)._n_updates > before > 0


def test_a_fixture_with_images_needs_no_environment():
    model = canter.PPO.load(FIXTURES / "images.zip")
    assert_acts(model, observations(seeing().observation_space, 20), ACTIONS["images"])


def test_statistics_come_into_the_model_or_into_a_vec_normalize():
    path, statistics = FIXTURES / "normalised", FIXTURES / "normalised.pkl"
    with pytest.warns(CanterWarning, match="learnt under a VecNormalize.*vec_normalize=path"):
        canter.load(path, "Pendulum-v1")
    canter.load(path, "Pendulum-v1", vec_normalize=statistics).save("inside")
    model = canter.load("inside", "Pendulum-v1")
    assert_acts(model, seen := observations(model.observation_space, 20), ACTIONS["normalised"])
    assert model.learn(16).normalize == {"clip_obs": 4}
    env = VecNormalize.load(statistics, make_vec_env("Pendulum-v1"))
    assert_acts(canter.load(path, env), env.normalize_obs(seen), ACTIONS["normalised"])


UNSHARED, SHARED = {"share_features_extractor": False}, {"share_features_extractor": True}
CASES = [
    *((name, "CnnPolicy", IMAGE, WIDE, {}) for name in ("PPO", "SAC", "TD3")),
    ("PPO", "MultiInputPolicy", MIXED, WIDE, UNSHARED),
    pytest.param("SAC", "MultiInputPolicy", MIXED, WIDE, UNSHARED, marks=pytest.mark.further),
    ("DDPG", "MultiInputPolicy", MIXED, WIDE, UNSHARED),
    *((name, "MultiInputPolicy", MIXED, WIDE, SHARED) for name in ("A2C", "SAC", "TD3")),
    ("DQN", "CnnPolicy", FIRST, spaces.Discrete(4), {}),
    ("DQN", "MultiInputPolicy", MIXED, spaces.Discrete(4), {"net_arch": []}),
    ("DQN", "MlpPolicy", IMAGE, spaces.Discrete(4), {"normalize_images": False}),
    ("PPO", "MlpPolicy", spaces.Discrete(9), spaces.MultiDiscrete([2, 2, 5]), {}),
    ("A2C", "MlpPolicy", box(2, 3), spaces.MultiBinary(3), {"net_arch": {"pi": [], "vf": [4]}}),
    ("PPO", "MlpPolicy", box(3), WIDE, {"use_sde": True, "squash_output": True}),
    ("SAC", "MlpPolicy", box(3), WIDE, {"use_sde": True, "n_critics": 3}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "policy", "seen", "done", "options"), CASES)
@pytest.mark.further("(TD3|DQN)-Cnn|(A2C|TD3|DQN)-Multi")
def test_actions_and_values_equal_sb3s(sb3, algorithm, policy, seen, done, options):
    import torch

    def env():
        return Sampled(seen, done)

    options = {**options, "activation_fn": torch.nn.ELU}
    sde = {"use_sde": True} if options.pop("use_sde", False) else {}
    theirs = trained(sb3, algorithm, env(), policy, 22, policy_kwargs=options, **sde)
    with torch.no_grad():  # so that the observation matters, and biases are not zero
        for weights in theirs.policy.parameters():
            weights += torch.randn_like(weights) * (0.3 if weights.numel() < 500 else 0.01)
    theirs.save("theirs")
    ours, batch = canter.load("theirs", env), observations(seen, 1000)
    actions, _ = theirs.predict(batch, deterministic=True)
    assert_acts(ours, batch, actions)
    tensor, _ = theirs.policy.obs_to_tensor(few := observations(seen, 10))
    with torch.no_grad():
        if algorithm in ("PPO", "A2C"):
            pair = ours.predict_values(few), theirs.policy.predict_values(tensor)[:, 0]
        elif algorithm == "DQN":
            pair = ours.predict_q_values(few), theirs.q_net(tensor)
        else:
            scaled = torch.tensor(theirs.policy.scale_action(actions[:10]))
            lowest = torch.cat(theirs.critic(tensor, scaled), 1).min(1).values
            pair = ours.predict_q_values(few, actions[:10]), lowest
    assert pair[0].std(0).min() > 1e-3, "the observation must matter"
    np.testing.assert_allclose(pair[0], pair[1].numpy(), 1e-4, 1e-4)


@pytest.mark.slow
def test_settings_and_the_optimiser_come_along(sb3):
    noise = sb3.common.noise.OrnsteinUhlenbeckActionNoise(np.zeros(1), np.full(1, 0.3), theta=0.2)
    rate = sb3.common.utils.LinearSchedule(1e-3, 1e-4, 0.5)
    own = {"action_noise": noise, "learning_rate": rate, "gamma": 0.9, "train_freq": (2, "step")}
    (theirs := trained(sb3, "TD3", "Pendulum-v1", **own)).save("theirs")
    ours = canter.TD3.load("theirs", tau=0.5)
    assert (ours.gamma, ours.tau, ours.train_freq, ours.action_noise.theta) == (0.9, 0.5, 2, 0.2)
    assert ours.learning_rate == LinearSchedule(1e-3, 1e-4, 0.5)
    count, mean, *_ = ours.get_parameters()["policy.optimizer"].values()
    first = theirs.actor.optimizer.state[theirs.actor.mu[0].weight]
    assert count == first["step"] and np.array_equal(mean[:24], first["exp_avg"].T.ravel())

    trained(sb3, "PPO", "CartPole-v1", learning_rate=lambda left: left).save("own")
    with pytest.raises(CanterError, match=r"Pass it again.*learning_rate="):
        canter.load("own", "CartPole-v1").learn(16)
    assert canter.load("own", "CartPole-v1", learning_rate=1e-3).learn(16).clip_range == 0.2


@pytest.mark.slow
def test_what_cannot_be_imported_is_refused(sb3):
    import sb3_contrib
    import torch

    class Own(sb3.common.torch_layers.FlattenExtractor):
        def forward(self, x):
            return torch.sin(x)

    options = {"features_extractor_class": Own}
    trained(sb3, "A2C", "CartPole-v1", steps=0, policy_kwargs=options).save("own")
    with pytest.raises(CanterError, match=r"(?s)feature extractor of your own.*equinox"):
        canter.load("own")
    with pytest.raises(CanterError, match=r"(?s)PyTorch module.*equinox"):
        canter.PPO("MlpPolicy", "CartPole-v1", policy_kwargs=options)
    for name in "TRPO", "QRDQN":
        getattr(sb3_contrib, name)("MlpPolicy", gymnasium.make("CartPole-v1")).save("other")
        with pytest.raises(CanterError, match="is not of SB3's PPO"):
            canter.load("other")


class Bomb:
    def __reduce__(self):
        return Path("ran").touch, ()


@pytest.mark.parametrize(
    "place", ["observation_space", "policy_kwargs", "clip_range", "policy.pth"]
)
def test_nothing_in_a_file_is_run(place):
    bomb = pickle.dumps(Bomb())
    with zipfile.ZipFile(FIXTURES / "PPO.zip") as old, zipfile.ZipFile("bad.zip", "w") as new:
        members = {name: old.read(name) for name in old.namelist()}
        data = json.loads(members["data"]) | {
            place: {":serialized:": base64.b64encode(bomb).decode()}
        }
        with zipfile.ZipFile("inner", "w") as inner:
            inner.writestr("archive/data.pkl", bomb)
        members |= {"data": json.dumps(data), place: Path("inner").read_bytes()}
        for name, content in members.items():
            new.writestr(name, content)
    Path("bad.pkl").write_bytes(bomb)
    with pytest.raises(CanterError):
        canter.load("bad", "CartPole-v1").learn(16)
    with pytest.raises(CanterError, match="not saved by a VecNormalize"):
        canter.load(FIXTURES / "PPO", vec_normalize="bad.pkl")
    assert not Path("ran").exists()
    pickle.loads(bomb)
    assert Path("ran").exists()
