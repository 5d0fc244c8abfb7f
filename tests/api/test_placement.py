import numpy as np
import pytest

import canter
from canter.api.placement import choose_device
from tests.environments import Sampled, box
from tests.models import small

PIXELS = box(8, 8, 1, low=0, high=255, dtype=np.uint8)


@pytest.mark.parametrize(
    ("algorithm", "policy", "settings", "copies", "chosen"),
    [
        ("PPO", "MlpPolicy", {}, 0, "cpu"),
        ("DQN", "MlpPolicy", {"buffer_size": 10}, 0, "cpu"),
        ("PPO", "MlpPolicy", {}, 1024, "auto"),
        ("PPO", "CnnPolicy", {}, 0, "auto"),
        ("PPO", "MlpPolicy", {"policy_kwargs": {"net_arch": [512]}}, 0, "auto"),
        ("SAC", "MlpPolicy", {"buffer_size": 10}, 0, "auto"),
    ],
)
def test_auto_keeps_small_networks_off_a_gpu(
    algorithm, policy, settings, copies, chosen, monkeypatch
):
    model = getattr(canter, algorithm)(policy, Sampled(PIXELS), device="cpu", **settings)
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    given = model._algorithm.config, model._observations, copies
    assert (choose_device("auto", *given), choose_device("cuda", *given)) == (chosen, "cuda")


def test_the_choice_is_told(capsys):
    assert small(verbose=1).device == "cpu" and "Using cpu device" in capsys.readouterr().out
