import runpy
from collections import Counter

import pytest

from tests.pages import ROOT

pytestmark = pytest.mark.slow


def example(name):
    return runpy.run_path(ROOT / "examples" / f"{name}.py")["main"]


def test_own_environment_is_learnt():
    before, after = example("own_environment")()
    assert before < -8 < -4 < after


def test_resumable_run_starts_and_is_taken_up_again():
    assert [example("resumable_run")(1_024).num_timesteps for _ in range(2)] == [1_024] * 2


def test_optuna_finishes_some_trials_and_prunes_others():
    study = example("tune_with_optuna")(["--steps", "512", "--trials", "5"])
    assert Counter(trial.state.name for trial in study.trials).keys() == {"COMPLETE", "PRUNED"}
