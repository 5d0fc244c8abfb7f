"""What `canter train` is asked to run. Flags and --set beat --config, which beats the preset."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from canter.api import stored_settings
from canter.api.algorithms import ALGORITHMS
from canter.api.presets import NESTED, find_preset, presets
from canter.api.sb3.contrib import CONTRIB
from canter.cli import zoo
from canter.cli.config_file import read_config
from canter.cli.run_config import LEARN_KEYS, is_run_config, run_values
from canter.cli.saved import saved_env
from canter.cli.values import assign, parse_settings, parse_value
from canter.core.errors import SettingError, SettingTypeError, brief, suggestion
from canter.core.settings import Check, limit, optional, refuse_unknown, text, whole
from canter.envs.make import registered_id
from canter.run.folder import RunFolder, check_path

CLASSES = ALGORITHMS | CONTRIB
_DEFAULT_STEPS = 100_000
_FLAGS: dict[str, tuple[str, Check]] = {
    "steps": ("--steps", whole(1)),
    "seed": ("--seed", whole(0)),
    "run_dir": ("--run-dir", check_path),
    "workers": ("--workers", whole(0)),
    "backend": ("--backend", text),
    "eval_workers": ("--eval-workers", whole(0)),
    "eval_freq": ("--eval-freq", whole(1)),
    "n_eval_episodes": ("--eval-episodes", whole(1)),
    "max_seconds": ("--max-seconds", limit),
}
# The nearest setting to these is n_steps, which would be a costly hint to follow.
_BUDGET_NAMES = ("total_timesteps", "n_timesteps", "timesteps")


@dataclass(frozen=True)
class Experiment:
    algorithm: str
    env: str
    steps: int
    settings: dict[str, Any]  # for the algorithm's class
    learn: dict[str, Any]  # for its `learn`


def read_experiment(arguments: argparse.Namespace) -> Experiment:
    typed = _typed(arguments)
    filed = {} if arguments.config is None else _filed(arguments.config, arguments.env)
    algorithm, env = _subject(arguments, filed)
    values = {key: v for key, v in _merge(filed, typed).items() if key not in ("algorithm", "env")}
    for name in values.keys() & _BUDGET_NAMES:
        raise SettingTypeError(f"There is no setting {name!r}. The budget is called 'steps'.")
    refuse_unknown(values, {**CLASSES[algorithm]._arguments.fields, **_FLAGS}, algorithm)
    values |= {key: optional(_FLAGS[key][1])(key, values[key]) for key in _FLAGS if key in values}

    learn = _take_learn_arguments(values, env)
    if values.get("preset", "auto") == "auto":
        values["preset"] = name if (name := str(registered_id(env))) in presets(algorithm) else None
    preset = optional(text)("preset", values["preset"])
    usual_steps = find_preset(algorithm, preset).steps if preset else _DEFAULT_STEPS
    steps = values.pop("steps", None) or usual_steps
    settings = {key: _restore(key, value) for key, value in values.items()}
    return Experiment(algorithm, env, steps, settings, learn)


def _typed(arguments: argparse.Namespace) -> dict[str, Any]:
    values = parse_settings(arguments.set)
    for key, word in {"algorithm": "ALGO", "env": "ENV"}.items():
        if key in values:
            raise SettingError(f"That is the argument {word}. Leave out --set {key}.")
    for key, (flag, check) in _FLAGS.items():
        if (word := getattr(arguments, key)) is not None:
            value = check(flag, word if key == "run_dir" else parse_value(word))
            if values.setdefault(key, value) != value:
                raise SettingError(f"{key} is given by {flag} and by --set. Keep one.")
    if arguments.no_preset and values.setdefault("preset", None):
        raise SettingError("--no-preset and --set preset contradict each other. Keep one.")
    if arguments.seeds is not None and "seed" in values:
        raise SettingError("A seed is given beside --seeds. Keep one.")
    return values


def _filed(name: str, env: str | None) -> dict[str, Any]:
    path = Path(check_path("--config", name))
    path = path / RunFolder(path).config.name if path.is_dir() else path
    config = read_config(path)
    if is_run_config(config):
        # The file leaves out nested defaults, so a preset under it could bring back what the run
        # had turned off.
        return _with_infinities(run_values(path, config)) | {"preset": None}
    if zoo.has_entries(config):
        config = zoo.translate(zoo.pick_entry(config, env), env)
    elif zoo.is_entry(config):
        config = zoo.translate(config, env)
    values: dict[str, Any] = {}
    for key, value in sorted(config.items(), key=lambda item: str(item[0]).count(".")):
        # RL Baselines3 Zoo's files hold these as "dict(...)".
        value = (
            zoo.literal(value)
            if key in (*NESTED, "normalize") and isinstance(value, str)
            else value
        )
        assign(values, str(key), value, replace=False)
    return values


def _with_infinities(value: Any) -> Any:
    """config.json holds as text the numbers that JSON lacks."""
    if isinstance(value, dict):
        return {key: _with_infinities(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_infinities(item) for item in value]
    return float(value) if value in ("inf", "-inf", "nan") else value


def _merge(below: Any, above: Any) -> Any:
    if not (isinstance(below, dict) and isinstance(above, dict)) or "$kind" in above:
        return above
    return below | {key: _merge(below.get(key), value) for key, value in above.items()}


def _subject(arguments: argparse.Namespace, filed: dict[str, Any]) -> tuple[str, str]:
    """The algorithm's name and the environment's id."""
    given = arguments.algorithm or optional(text)("algorithm", filed.get("algorithm"))
    if given is None or not (arguments.env or "env" in filed):
        raise SettingError(
            "Name the algorithm and the environment, as in: canter train ppo CartPole-v1. Or give "
            "a --config with the keys algorithm and env."
        )
    by_lower = {known.lower(): known for known in CLASSES} | {"ppo_lstm": "RecurrentPPO"}
    if given.lower() not in by_lower:
        raise SettingError(f"There is no algorithm {given!r}. {suggestion(given, by_lower)}")
    env = arguments.env or saved_env(
        optional(text)("env", filed["env"]), "train", "--config", arguments.config, given.lower()
    )
    return by_lower[given.lower()], env


def _take_learn_arguments(values: dict[str, Any], env: str) -> dict[str, Any]:
    if values.get("n_eval_episodes") and "eval_freq" not in values:
        raise SettingError("--eval-episodes (n_eval_episodes) needs --eval-freq (eval_freq).")
    if values.get("eval_workers") and "eval_freq" not in values:
        raise SettingError("--eval-workers (eval_workers) needs --eval-freq (eval_freq).")
    learn = {key: value for key in LEARN_KEYS if (value := values.pop(key, None)) is not None}
    if "eval_freq" in learn:
        return learn | {"eval_env": env}
    # eval_freq=None turns a file's evaluation off.
    return {key: x for key, x in learn.items() if key not in ("n_eval_episodes", "eval_workers")}


def _restore(key: str, stored: Any) -> Any:
    """Schedules, noises and optimisers, from the form in which config.json holds them."""
    try:
        value = stored_settings.restore({key: stored})[key]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = error if isinstance(error, SettingError) else "Write it as a config.json does."
        raise SettingError(f"{key} cannot be {brief(stored)}. {cause}") from None
    for lacking in stored_settings.absent(value):
        path = key if lacking.setting == key else f"{key}.{lacking.setting}"
        raise SettingError(
            f"{path} was your own code, {lacking.name}, and a file never holds code. Repeat the "
            f"run from Python, or give another value: --set {path}=VALUE"
        )
    return value
