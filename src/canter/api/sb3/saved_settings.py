"""From the `data` of SB3's model file to Canter's settings."""

import base64
from collections.abc import Mapping
from typing import Any

from canter.api.sb3 import inert, weights
from canter.api.sb3.stand_ins import OWN_ENCODER
from canter.core.action_noise import NOISES
from canter.core.errors import FormatError, warn
from canter.core.schedules import LinearSchedule
from canter.core.settings import Absent

_SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf")
_APART: tuple[str, ...] = (
    *_SCHEDULES,
    "policy",
    "policy_kwargs",
    "train_freq",
    "action_noise",
    "device",
)
_APART += ("replay_buffer_class", "replay_buffer_kwargs", "exploration_schedule", "tensorboard_log")
_ENCODERS = ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
_OPTIONS = ("normalize_images", "share_features_extractor", "optimizer_kwargs")
_SDE_OPTIONS = ("full_std", "use_expln", "squash_output", "clip_mean")
_BUFFER = ("handle_timeout_termination", "n_sampled_goal", "copy_info_dict")


class Data:
    """Its entries are JSON, or pickles, each of which is read when it is asked for."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self.entries = entries

    def get(self, name: str, calls: list[inert.Inert] | None = None) -> Any:
        value = self.entries.get(name)
        if isinstance(value, dict) and ":serialized:" in value:
            return inert.plain(inert.loads(base64.b64decode(value[":serialized:"]), calls))
        return value


def algorithm_of(data: Data) -> str:
    """The file does not name it."""
    policy, has = inert.origin(data.get("policy_class")), data.entries.__contains__
    usual = policy.startswith(("stable_baselines3.", "sb3_contrib.common.maskable."))
    if not usual or has("cg_max_steps"):
        raise FormatError(
            "is not of SB3's PPO, A2C, DQN, SAC, TD3 or DDPG with one of its own policy classes. "
            "Record its episodes with canter.rollout, and clone them with canter.BC"
        )
    if has("gae_lambda"):
        return "PPO" if has("n_epochs") else "A2C"
    if has("policy_delay"):
        return (
            "DDPG" if (data.get("policy_delay"), data.get("target_noise_clip")) == (1, 0) else "TD3"
        )
    return "DQN" if has("exploration_fraction") else "SAC"


def _schedule(data: Data, name: str) -> Any:
    """SB3's constant and linear ones. A function of the user's must be passed again."""
    calls: list[inert.Inert] = []
    value = data.get(name, calls)
    while inert.name(value) == "FloatSchedule":
        value = inert.plain(value.state)["value_schedule"]
    match inert.name(value), value:
        case "", None | int() | float():
            return value
        case "ConstantSchedule", _:
            return inert.plain(value.state)["val"]
        case "LinearSchedule", _:
            return LinearSchedule(
                *map(inert.plain(value.state).get, ("start", "end", "end_fraction"))
            )
    # Before 2.7 a constant was a closure, whose name and one number are all that is read.
    about = [x.arguments[1][1] for x in calls if inert.name(x) == "_function_setstate"]
    names = {each["__qualname__"].partition(".")[0] for each in about}
    cells = [inert.plain(x.arguments) for each in about for x in each["__closure__"] or ()]
    numbers = [cell[0] for cell in cells if cell and isinstance(cell[0], float)]
    if names - {"get_schedule_fn"} == {"constant_fn"} and len(numbers) == 1:
        return numbers[0]
    return Absent(name, "<a function in SB3's file>")


def _noise(value: Any) -> Any:
    if inert.name(value) == "VectorizedActionNoise":
        value = value.state["_base_noise"]
    if inert.name(value) not in NOISES:
        if value is not None:
            warn("The action noise was a class of your own. To learn on, pass action_noise=...")
        return None
    own = inert.plain(value.state)
    more = [own[key] for key in ("_theta", "_dt", "initial_noise") if key in own]
    return NOISES[inert.name(value)](own["_mu"], own["_sigma"], *more)


def _member(value: Any, names: Any) -> Any:
    """Of an enum, which is pickled by its value or by its name."""
    if isinstance(value, inert.Inert):
        value = value.arguments[-1]
    return names[value] if isinstance(value, int) else value.lower()


def _replaying(data: Data) -> dict[str, Any]:
    count, unit = getattr(every := data.get("train_freq"), "arguments", None) or (every, "step")
    given, kind = data.get("replay_buffer_kwargs") or {}, data.get("replay_buffer_class")
    options = {name: given[name] for name in _BUFFER if name in given}
    if "goal_selection_strategy" in given:
        strategies = "future", "final", "episode"
        options["goal_selection_strategy"] = _member(given["goal_selection_strategy"], strategies)
    if kind and not inert.origin(kind).startswith("stable_baselines3."):
        warn("The replay was a class of your own, and Canter's takes its place.")
    return {
        "train_freq": (count, _member(unit, ())),
        "replay_buffer_class": "HerReplayBuffer" if inert.name(kind) == "HerReplayBuffer" else None,
        "replay_buffer_kwargs": options,
    }


def _architecture(algorithm: str, theirs: Mapping[str, Any]) -> dict[str, Any]:
    """From the weights' shapes, since the defaults have changed between SB3's versions."""
    if algorithm == "DQN":
        return {"net_arch": weights.widths(theirs, "q_net.q_net")[:-1]}
    if algorithm in ("PPO", "A2C"):
        nets = {"pi": "mlp_extractor.policy_net", "vf": "mlp_extractor.value_net"}
        return {"net_arch": {key: weights.widths(theirs, net) for key, net in nets.items()}}
    soft = weights.widths(theirs, "actor.latent_pi")
    actor = soft if algorithm == "SAC" else weights.widths(theirs, "actor.mu")[:-1]
    arch = {"pi": actor, "qf": weights.widths(theirs, "critic.qf0")[:-1]}
    return {"net_arch": arch, "n_critics": weights.count_critics(theirs)}


def _policy_kwargs(data: Data) -> dict[str, Any]:
    given = data.get("policy_kwargs") or {}
    encoder = given.get("features_extractor_class")
    known = inert.name(encoder) in _ENCODERS and inert.origin(encoder).startswith("stable_b")
    if encoder and not known:
        raise FormatError(f"has a PyTorch feature extractor of your own. {OWN_ENCODER}")
    kept = (*_OPTIONS, *(_SDE_OPTIONS if data.get("use_sde") else ()))
    options = {name: given[name] for name in kept if given.get(name) is not None}
    sizes = (given.get("features_extractor_kwargs") or {}).items()
    options["features_extractor_kwargs"] = {k: x for k, x in sizes if k.endswith("_dim")}
    for name in given.keys() & {"activation_fn", "optimizer_class"}:
        if not inert.origin(given[name]).startswith(("torch.", "stable_baselines3.")):
            raise FormatError(f"has an {name} of your own, which a file cannot bring along")
        options[name] = inert.name(given[name])
    return options


def settings_of(
    algorithm: str, data: Data, theirs: Mapping[str, Any], fields: Mapping[str, Any]
) -> dict[str, Any]:
    values = {name: data.get(name) for name in fields.keys() & data.entries.keys() - set(_APART)}
    values |= {name: _schedule(data, name) for name in _SCHEDULES if name in fields}
    values["stats_window_size"] = data.get("_stats_window_size") or 100
    if "train_freq" in fields:
        values |= _replaying(data)
    if "action_noise" in fields:
        values["action_noise"] = _noise(data.get("action_noise"))
    idle = [] if values.get("use_sde") else ["sde_sample_freq", "use_sde_at_warmup"]
    idle += [] if isinstance(values.get("ent_coef"), str) else ["target_entropy"]
    values = {name: value for name, value in values.items() if name not in idle}
    options = _policy_kwargs(data) | _architecture(algorithm, theirs)
    convolves = any(".cnn." in name for name in theirs)
    if not convolves:
        del options["features_extractor_kwargs"]
    return values | {"policy": "auto" if convolves else "MlpPolicy", "policy_kwargs": options}
