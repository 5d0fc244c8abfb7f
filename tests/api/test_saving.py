import json
import shutil
import warnings
import zipfile
from pathlib import Path

import equinox as eqx
import gymnasium
import jax
import numpy as np
import optax
import pytest

import canter
from benchmarks.soak import logged
from canter.run import archive
from tests.environments import Counter
from tests.models import same_weights, small, weights

FIXTURES = Path(__file__).parents[1] / "fixtures"


def rewritten(change):
    """A saved model whose JSON went through `change`."""
    small().save("good")
    with zipfile.ZipFile("good.zip") as good, zipfile.ZipFile("changed.zip", "w") as changed:
        tree = json.loads(good.read("model.json"))
        change(tree)
        changed.writestr("model.json", json.dumps(tree))
        changed.writestr("arrays.safetensors", good.read("arrays.safetensors"))
    return "changed.zip"


def test_format_version_1_opens_predicts_and_resumes():
    shutil.copytree(FIXTURES / "run-v1", "run")
    model = canter.load("run")
    expected = json.loads((FIXTURES / "run-v1.expected.json").read_text())
    observation = expected["observation"]
    assert model.predict_values(observation) == pytest.approx(expected["value"], rel=1e-4)
    assert model.action_probabilities(observation) == pytest.approx(expected["policy"], rel=1e-4)
    assert (model.learning_rate(0.5), model.num_timesteps) == (0.005, expected["steps"])
    with warnings.catch_warnings():  # on another processor or version it cannot be exact
        warnings.filterwarnings("ignore", ".*(to the last bit|could not be played back)")
        assert canter.resume("run", callback=None).num_timesteps in (128, 132)
    assert [row["time/iterations"] for row in logged("run")] == ["1", "2", "3", "4"]


@pytest.mark.parametrize("name", ["agent", "agent.zip", "lr0.1 é", "new/folder/a.b", "~/agent"])
def test_a_model_loads_from_the_name_it_was_saved_under(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model = small()
    model.save(name)
    assert same_weights(canter.PPO.load(Path(name)), model)
    assert [path.suffix for path in tmp_path.rglob("*") if path.is_file()] == [".zip"]


def test_any_state_survives_a_file():
    state = {"a": [(1, None), {2: "x", "$array": "y"}], "b": float("inf"), "c": 2**100}
    archive.write(
        Path("state.zip"), {**state, "f": np.float32(1), "d": np.array(2.5), "e": np.eye(2, 3, 1).T}
    )
    again = archive.read(Path("state.zip"))
    assert again.pop("d").shape == () and np.array_equal(again.pop("e"), np.eye(3, 2, -1))
    assert type(again.pop("f")) is np.float32 and again == state


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tree: tree.update(version=99), "format version 99"),
        (lambda tree: tree.update(format="other"), "not a Canter model"),
        (lambda tree: tree.update(algorithm="os.system"), "does not have"),
        (lambda tree: tree.pop("trainer"), "damaged"),
        (lambda tree: tree.update(large=[["x", "float32", [2**40]]]), "holds no such data"),
        (lambda tree: tree["settings"].update(policy_kwargs={"net_arch": [2**30]}), "far larger"),
        (lambda tree: tree["settings"].update(gamma="high"), "damaged"),
        (
            lambda tree: tree["settings"].update(wrappers=[{"$dict": [["$kind", "optax"]]}]),
            "damaged",
        ),
        (lambda tree: tree["settings"].update(policy_kwargs={"net_arch": [3]}), "do not fit"),
    ],
)
def test_a_changed_file_is_refused(change, message):
    with pytest.raises(canter.CanterError, match=message):
        canter.load(rewritten(change))


def test_a_file_does_not_choose_where_a_run_writes():
    path = rewritten(lambda tree: tree["settings"].update(run_dir="x", tensorboard_log="y"))
    model = canter.load(path)
    assert model.run_dir is model.tensorboard_log is None


def test_truncated_missing_and_other_algorithms_files_are_named():
    small().save("agent")
    Path("cut.zip").write_bytes(Path("agent.zip").read_bytes()[:-100])
    with pytest.raises(ValueError, match="cut.zip is damaged"):
        canter.load("cut")
    with pytest.raises(FileNotFoundError, match="Did you mean agent.zip"):
        canter.load("agnet")
    with pytest.raises(ValueError, match="holds a PPO model"):
        canter.A2C.load("agent")


def test_a_failed_save_keeps_the_older_model():
    resource = pytest.importorskip("resource")
    older = small()
    older.save("agent")
    newer, limits = small(seed=1), resource.getrlimit(resource.RLIMIT_FSIZE)
    newer.get_parameters()
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(canter.CanterError, match="Could not write agent.zip"):
            newer.save("agent")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert same_weights(canter.load("agent"), older)
    assert [path.name for path in Path().iterdir()] == ["agent.zip"]


@pytest.mark.parametrize(
    ("env", "overrides", "message"),
    [
        ("Acrobot-v1", {}, "observation space"),
        (None, {"gama": 0.9}, "Did you mean 'gamma'"),
        (None, {"normalize": True}, "normalize cannot change"),
        (None, {"policy_kwargs": {"activation_fn": "relu"}}, "activation_fn cannot change"),
    ],
)
def test_load_refuses_what_would_not_fit_the_weights(env, overrides, message):
    small().save("agent")
    with pytest.raises(canter.CanterError, match=message):
        canter.load("agent", env, **overrides)


def test_learning_needs_an_environment():
    small().save("agent")
    with pytest.raises(RuntimeError, match="env="):
        canter.load("agent").learn(16)


def test_overrides_apply_and_a_new_seed_gives_a_new_run():
    small().learn(16).save("agent")

    def continued(**overrides):
        return canter.load("agent", "CartPole-v1", **overrides).learn(16, reset_num_timesteps=False)

    assert same_weights(continued(learning_rate=0), canter.load("agent"))
    assert same_weights(continued(seed=5), continued(seed=5))
    assert not same_weights(continued(seed=5), continued())


class Encoder(eqx.Module):
    linear: eqx.nn.Linear

    def __init__(self, observation_space, *, key, width=3):
        self.linear = eqx.nn.Linear(observation_space.shape[0], width, key=key)

    def __call__(self, observation):
        return self.linear(observation)


@pytest.mark.parametrize("nested", [False, True])
def test_an_encoder_is_asked_for_by_name(nested):
    given = {"features_extractor_class": Encoder}
    model = small(policy_kwargs={**given, "features_extractor_kwargs": {"width": 5}})
    model.save("agent")
    with pytest.raises(ValueError, match="features_extractor_class=Encoder"):
        canter.load("agent")
    loaded = canter.load("agent", **({"policy_kwargs": given} if nested else given))
    assert loaded.predict_values(np.ones(4)) == model.predict_values(np.ones(4))


@pytest.mark.slow
def test_wrappers_and_optimisers_are_asked_for_only_when_needed():
    def rule(learning_rate):
        return optax.lion(learning_rate)

    wrappers = [gymnasium.wrappers.FlattenObservation]
    model = small(wrappers=wrappers, policy_kwargs={"optimizer_class": rule}).learn(16)
    model.save("agent")
    canter.load("agent").save("again")
    with pytest.raises(ValueError, match="wrappers=FlattenObservation"):
        canter.load("again", "CartPole-v1")
    with pytest.raises(ValueError, match="optimizer_class=.*rule"):
        canter.load("again", "CartPole-v1", wrappers=wrappers).learn(16)
    loaded = canter.load("again", "CartPole-v1", wrappers=wrappers, optimizer_class=rule)
    assert same_weights(*(m.learn(16, reset_num_timesteps=False) for m in (model, loaded)))


@pytest.mark.slow
def test_an_optimiser_with_bfloat16_a_random_key_and_a_plain_number_goes_on_exactly():
    def rule(learning_rate):
        noise = optax.add_noise(0.01, 0.55, jax.random.key(0))
        counter = optax.GradientTransformation(lambda _: 0, lambda x, count, _: (x, count + 1))
        return optax.chain(noise, counter, optax.adam(learning_rate, mu_dtype="bfloat16"))

    model = small(policy_kwargs={"optimizer_class": rule}).learn(16)
    model.save("agent")
    loaded = canter.load("agent", "CartPole-v1", optimizer_class=rule)
    assert same_weights(*(m.learn(16, reset_num_timesteps=False) for m in (model, loaded)))


def test_a_lambda_schedule_goes_on_as_a_table():
    model = small(learning_rate=lambda p: 1e-3 * (1 + p) ** 2).learn(16)
    model.save("agent")
    with pytest.warns(canter.CanterWarning, match="table of its values"):
        loaded = canter.load("agent", "CartPole-v1").learn(32, reset_num_timesteps=False)
    model.learn(32, reset_num_timesteps=False)
    np.testing.assert_allclose(weights(loaded), weights(model), atol=1e-6)


def test_episodes_that_cannot_be_replayed_start_afresh_with_a_notice():
    model = small(Counter).learn(16)  # which numbers its episodes, outside np_random
    model.save("agent")
    with pytest.warns(canter.CanterWarning, match="could not be played back"):
        assert canter.load("agent", Counter).learn(16, None, 1, "", False).num_timesteps == 32


def test_replay_can_be_turned_off_for_a_real_device():
    small(Counter).learn(16).save("agent")
    canter.load("agent", env := Counter(), replay_episodes=False).learn(16, None, 1, "", False)
    assert env.steps == 16


def test_parameters_are_copies_and_carry_the_statistics():
    trained, blank = small(normalize=True).learn(32), small(normalize=True, seed=1)
    parameters = trained.get_parameters()
    blank.set_parameters(parameters)
    for group in parameters.values():
        for array in group.values():
            array[...] = 0
    assert blank.predict_values(np.ones(4)) == trained.predict_values(np.ones(4)) != 0


@pytest.mark.parametrize(
    ("arrays", "exact", "message"),
    [
        ({"value.bias": np.ones(1)}, True, "exact_match=False"),
        ({"value.bias": np.ones(1), "value.weight": np.ones(1)}, False, "has shape"),
        ({"value.bias": np.full(1, np.nan)}, False, "finite"),
        ({"value.bais": np.ones(1)}, False, "Did you mean 'value.bias'"),
    ],
)
def test_bad_parameters_change_nothing(arrays, exact, message):
    model = small()
    with pytest.raises(ValueError, match=message):
        model.set_parameters({"policy": arrays}, exact)
    assert same_weights(model, small())
