"""Runs that are stopped, killed or short of room. The contract suite resumes every algorithm."""

import itertools
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

import canter
from benchmarks.soak import logged, soak
from canter.cli.main import main
from canter.common.callbacks import BaseCallback
from tests.api.test_saving import Encoder
from tests.environments import Counter, Faulty, Sampled
from tests.models import same_weights, small, stop_at

posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")


def stopped(at=50, env=..., algorithm="PPO", **settings):
    """Stop one run in "half", and return the same run whole."""
    small(env, algorithm, run_dir="half", **settings).learn(96, stop_at(at), 1)
    return small(env, algorithm, run_dir="whole", **settings).learn(96, log_interval=1)


def resume(env=None, **objects):
    return canter.resume("half", env, **{"callback": None, **objects})


def names(pattern="half/checkpoints/*"):
    return sorted(path.name for path in Path().glob(pattern))


@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
@pytest.mark.parametrize("at", [1, 32, 96])
def test_a_stop_at_the_edge_of_a_rollout_resumes_exactly(algorithm, at):
    whole = stopped(at, algorithm=algorithm, learning_rate="lin_1e-3")
    assert same_weights(resume(), whole) and logged("half") == logged("whole")


def test_a_finished_run_is_left_as_it_is():
    model = small(run_dir="half").learn(32)
    before = Path("half/progress.csv").read_bytes()
    assert same_weights(canter.resume("half"), model)
    assert Path("half/progress.csv").read_bytes() == before


def test_a_second_learn_resumes_to_its_own_budget():
    small(run_dir="half").learn(64).learn(48, stop_at(20))
    assert same_weights(resume(), small(run_dir="whole").learn(64).learn(48))
    assert logged("half") == logged("whole")


def signalling(*numbers):
    def wrap(env):
        steps = iter(range(1, 1000))

        def send(action):
            for number in numbers if next(steps) == 40 else ():
                signal.raise_signal(number)
            return action

        return gymnasium.wrappers.TransformAction(env, send, None)

    return wrap


@posix
@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_the_step_that_it_fell_in(default_signals, capsys, number, error):
    handler = signal.getsignal(number)
    with pytest.raises(error):
        small(run_dir="half", wrappers=signalling(number)).learn(96)
    assert names() == ["0.zip", "40.zip"] and signal.getsignal(number) == handler
    assert f"canter.resume({os.path.abspath('half')!r}, wrappers=...)" in capsys.readouterr().err
    assert same_weights(canter.resume("half", wrappers=signalling()), small().learn(96))


def test_a_second_ctrl_c_leaves_without_saving(default_signals):
    with pytest.raises(KeyboardInterrupt):
        small(run_dir="half", wrappers=signalling(signal.SIGINT, signal.SIGINT)).learn(96)
    assert names("half/**/*.zip") == ["0.zip"]


@posix
@pytest.mark.slow
def test_sigterm_prints_the_command_that_resumes_and_the_folder_has_one_writer():
    words = "train", "ppo", "CartPole-v1", "--seed", "0", "--steps", "2e4", "--run-dir", "my run"
    command = [sys.executable, "-m", "canter", *words]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while not Path("my run/config.json").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(FileExistsError, match="Another run is writing"):
                canter.resume("my run")
        finally:
            process.terminate()
            process.send_signal(signal.SIGCONT)
        printed = process.communicate()[1].partition("To go on: canter ")[2].splitlines()[0]
    assert process.returncode == 130 and canter.load("my run").num_timesteps < 20_000
    assert main(shlex.split(printed)) == 0
    whole = canter.PPO("auto", "CartPole-v1", seed=0, preset="auto").learn(20_000)
    assert same_weights(canter.load("my run"), whole)


@posix
@pytest.mark.slow
def test_kills_at_random_moments_change_nothing(optimised):
    found = soak(".", kills=3, steps=6_000)
    assert found["same weights"] and found["same log"]


def test_a_damaged_checkpoint_is_named_and_the_one_before_it_is_used():
    whole = stopped(checkpoint_freq=20)
    assert names() == ["20.zip", "40.zip", "50.zip"]
    data = bytearray((newest := Path("half/checkpoints/50.zip")).read_bytes())
    data[len(data) // 2] ^= 1
    newest.write_bytes(data)
    with pytest.warns(canter.CanterWarning, match=r"50.zip is damaged.*40.zip"):
        assert same_weights(resume(), whole)
    assert logged("half") == logged("whole") and "50.damaged" in names()


def test_only_the_newest_checkpoint_has_the_replay_and_an_older_one_says_so():
    stopped(algorithm="DQN", checkpoint_freq=20, keep_checkpoints=2)
    assert names() == ["40.zip", "50.replay", "50.zip"]
    Path("half/checkpoints/50.zip").write_bytes(b"")
    with pytest.warns(canter.CanterWarning) as caught:
        assert resume().num_timesteps >= 96
    assert "will differ from one that never stopped" in str(caught[-1].message)


def test_a_full_disk_leaves_the_last_checkpoint_and_the_run_goes_on():
    resource = pytest.importorskip("resource")
    whole, limits = small().learn(96), resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(locals_, _):
        if locals_["self"].num_timesteps == 50:
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))

    model = small(run_dir="half", checkpoint_freq=40)
    try:
        with pytest.warns(canter.CanterWarning, match="run goes on"), pytest.raises(OSError):
            model.learn(96, fill)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert names() == ["0.zip", "40.zip"] and same_weights(model, whole)
    assert same_weights(resume(), whole)


def large_replay():
    env = Sampled(spaces.Box(0, 255, (100_000,), np.uint8))
    env.observation_space.sample = lambda: np.full(100_000, env.t, np.uint8)
    settings = {"buffer_size": 640, "gradient_steps": 0, "policy_kwargs": {"net_arch": []}}
    return small(env, "DQN", learning_starts=1000, **settings).learn(640)


def test_a_large_replay_is_streamed_and_checked_against_the_free_space(monkeypatch):
    model = large_replay()
    tracemalloc.start()
    model.save_replay_buffer("replay")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Path("replay.pkl").stat().st_size / 4
    before = model._trainer.store.contents()["ring"]["columns"]["observation0"].copy()
    model.load_replay_buffer("replay")
    assert np.array_equal(
        model._trainer.store.contents()["ring"]["columns"]["observation0"], before
    )
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10**7))
    with pytest.raises(OSError, match=r"it needs \d+.\d MB, and the disk has 10.0 MB free"):
        model.save_replay_buffer("again")
    assert os.listdir() == ["replay.pkl"]


def test_two_models_cannot_share_a_folder():
    first, second = small(run_dir="half"), small(run_dir="half")
    first.learn(96, stop_at(20))
    with pytest.raises(FileExistsError, match="canter resume"):
        second.learn(16)
    resume()
    with pytest.raises(FileExistsError, match="has been resumed since"):
        first.learn(16)


class Hooked(Counter):
    def get_state(self):
        return {"episode": self.episode, "t": self.t}

    def set_state(self, state):
        vars(self).update(state)


@pytest.mark.slow
def test_an_environment_with_hooks_resumes_under_its_wrappers():
    def make():
        return gymnasium.wrappers.TimeLimit(Hooked(9), 7)

    whole = stopped(env=make, frame_stack=3)
    assert same_weights(resume(make), whole) and logged("half") == logged("whole")


class Tallying(gymnasium.Wrapper):
    """Its hooks keep its own count, and nothing of the environment under it."""

    episodes = 0

    def reset(self, **arguments):
        self.episodes += 1
        observation, info = self.env.reset(**arguments)
        return observation + np.float32(self.episodes), info

    def get_state(self):
        return self.episodes

    def set_state(self, state):
        self.episodes = state


class Covering(gymnasium.Wrapper):
    def get_state(self):
        return {name: getattr(self.env, name) for name in ("episode", "t", "steps", "seeds")}

    def set_state(self, state):
        vars(self.env).update(state)


@pytest.mark.parametrize(
    ("env", "wrappers"),
    [
        ("CartPole-v1", [Tallying]),
        (Counter, [Covering]),
        ("CartPole-v1", [NormalizeObservation, NormalizeReward]),
        (Hooked, [NormalizeObservation, NormalizeReward]),
    ],
)
def test_wrappers_that_remember_resume_exactly(env, wrappers):
    whole = stopped(env=env, wrappers=wrappers)
    assert same_weights(resume(env, wrappers=wrappers), whole)


def test_vec_normalize_keeps_its_statistics(sb3):
    def make():
        return sb3.common.vec_env.VecNormalize(sb3.common.vec_env.DummyVecEnv([Counter]))

    small(make(), run_dir="half").learn(96, stop_at(50))
    with pytest.warns(canter.CanterWarning, match="will differ"):
        resume(env := make())
    assert env.obs_rms.count > 96


def test_an_instance_that_was_changed_is_not_remade_in_silence():
    env = gymnasium.make("CartPole-v1")
    env.unwrapped.gravity = 3.0
    small(env, run_dir="half").learn(96, stop_at(5))
    with pytest.raises(canter.CanterWarning, match="gravity was 3.0 and is 9.8"):
        resume()


@pytest.mark.slow
def test_a_moved_folder_takes_its_paths_along_and_a_finished_run_learns_on():
    given = {"eval_freq": 32, "eval_log_path": "old/eval"}
    small(run_dir="old", tensorboard_log="old/tb").learn(96, stop_at(50), **given)
    os.rename("old", "half")
    resume()
    resume("CartPole-v1").learn(
        32, reset_num_timesteps=False, **given | {"eval_log_path": "half/eval"}
    )
    assert os.listdir() == ["half"]
    assert np.load("half/eval/evaluations.npz")["timesteps"].tolist() == [32, 64, 96, 128]


def test_ctrl_c_that_also_ends_the_environment_still_saves(default_signals):
    def die(*result):
        signal.raise_signal(signal.SIGINT)
        raise EOFError

    with pytest.raises(KeyboardInterrupt):
        small(Faulty(40, die), run_dir="half").learn(96)
    assert names() == ["0.zip", "39.zip"]
    with pytest.warns(canter.CanterWarning, match="not exact"):
        assert resume(Counter).num_timesteps >= 96


class Deck(Counter):
    """Each one that is made deals another hand, and only that card can be played."""

    hands = itertools.count()

    def __init__(self):
        super().__init__(100)
        self.card = next(self.hands) % 3

    def action_masks(self):
        return np.arange(3) == self.card

    def step(self, action):
        [self.card].remove(action)
        return super().step(action)


@pytest.mark.parametrize(
    "make",
    [
        Counter,
        lambda: gymnasium.make_vec("CartPole-v1", 2),
        lambda: gymnasium.wrappers.TimeAwareObservation(gymnasium.wrappers.TimeLimit(Hooked(), 9)),
        Deck,
    ],
    ids=["hidden state", "vector", "wrapper over hooks", "refused actions"],
)
@pytest.mark.slow
def test_a_resume_that_cannot_be_exact_says_so(make):
    small(make, run_dir="half").learn(96, stop_at(50))
    with pytest.warns(canter.CanterWarning, match="will differ from one that never stopped"):
        assert resume(make).num_timesteps >= 96


@pytest.mark.slow
def test_an_atari_game_resumes_exactly_after_a_lost_life():
    pytest.importorskip("ale_py")
    settings = {"buffer_size": 500, "policy_kwargs": {"net_arch": []}, "gradient_steps": 0}
    lives = []

    def note(locals_, _):
        lives.append((locals_["infos"][0]["lives"], locals_["new_obs"].sum()))
        return len(lives) != stop

    stop, game = None, "ALE/Breakout-v5"
    small(game, "DQN", **settings).learn(400, note)
    whole, lives = lives, []
    second_game = next(t for t in range(1, 400) if whole[t][0] > whole[t - 1][0])
    stop = next(t for t in range(second_game, 400) if whole[t][0] < 5) + 3
    small(game, "DQN", run_dir="half", **settings).learn(400, note)
    canter.resume("half", callback=note)
    assert lives == whole


class Halver(BaseCallback):
    """Changes the training, by a count of its own."""

    rollouts = 0

    def _on_rollout_start(self):
        self.rollouts += 1
        self.model.learning_rate = 1e-2 / 2**self.rollouts

    def get_state(self):
        return {"rollouts": self.rollouts}

    def set_state(self, state):
        self.rollouts = state["rollouts"]


@pytest.mark.slow
def test_the_users_objects_are_asked_for_and_a_callback_gets_its_state_back():
    options = {"policy_kwargs": {"features_extractor_class": Encoder}}
    small(run_dir="half", **options).learn(96, [Halver(), stop_at(50)])
    shutil.copytree("half", "copy")
    with pytest.raises(ValueError, match="features_extractor_class=Encoder"):
        resume()
    model = resume(callback=Halver(), features_extractor_class=Encoder)
    assert same_weights(model, small(**options).learn(96, Halver()))
    with pytest.warns(canter.CanterWarning, match="goes on without it"):
        canter.resume("copy", features_extractor_class=Encoder)


@pytest.mark.parametrize(
    ("folder", "objects", "message"),
    [
        ("nowhere", {}, "no checkpoint to resume from"),
        ("half", {"callback": None}, "Pass it again"),
        ("half", {"total_timesteps": 5}, "keeps its total_timesteps"),
        ("half", {"calback": None}, "Did you mean 'callback'"),
    ],
)
def test_bad_input_to_resume_changes_nothing(folder, objects, message):
    small(Counter, run_dir="half").learn(96, stop_at(5))
    before = names("**/*")
    with pytest.raises(canter.CanterError, match=message):
        canter.resume(folder, **objects)
    assert names("**/*") == before
