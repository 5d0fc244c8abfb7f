"""`canter train`."""

import argparse
import re
import time
from pathlib import Path
from typing import Any

from canter.api.algorithms import ALGORITHMS
from canter.api.presets import find_preset, presets
from canter.cli.values import command_line, parse_settings, parse_value
from canter.core.errors import SettingError, suggestion
from canter.core.settings import whole
from canter.envs.make import registered_id
from canter.run.folder import numbered

_DEFAULT_STEPS = 100_000


def run(arguments: argparse.Namespace) -> None:
    name = arguments.algorithm.upper()
    by_upper = {known.upper(): known for known in ALGORITHMS}
    if name not in by_upper:
        hint = suggestion(name, [known.lower() for known in ALGORITHMS])
        raise SettingError(f"There is no algorithm {arguments.algorithm!r}. {hint}")
    name = by_upper[name]
    settings = _settings(arguments, name)
    preset = settings["preset"]
    steps = find_preset(name, str(preset)).steps if preset else _DEFAULT_STEPS
    if arguments.steps is not None:
        steps = whole(1)("--steps", parse_value(arguments.steps))

    with ALGORITHMS[name](settings.pop("policy", "auto"), arguments.env, **settings) as model:
        tuning = f"the preset {preset}" if preset else "default settings"
        print(f"{name} on {arguments.env} with {tuning}, seed {model.seed}.", flush=True)
        started = time.perf_counter()
        model.learn(steps, progress_bar=True)
    seconds = time.perf_counter() - started
    print(
        f"Trained for {model.num_timesteps:,} steps in {seconds:.1f} s. Saved in {model.run_dir}."
    )
    again = ["--env", arguments.env] if ":" in arguments.env else []
    print(f"To score it: {command_line('canter', 'eval', model.run_dir, *again)}")


def _settings(arguments: argparse.Namespace, algorithm: str) -> dict[str, Any]:
    settings, env_id = parse_settings(arguments.set), str(registered_id(arguments.env))
    if "env" in settings:
        raise SettingError("The environment is the argument ENV. Leave out --set env.")
    flags = {
        "seed": None if arguments.seed is None else whole(0)("--seed", parse_value(arguments.seed)),
        "run_dir": arguments.run_dir,
    }
    for key, value in flags.items():
        if value is not None and settings.setdefault(key, value) != value:
            raise SettingError(f"{key} is given by a flag and by --set. Keep one.")
    if arguments.no_preset and settings.setdefault("preset", None):
        raise SettingError("--no-preset and --set preset contradict each other. Keep one.")
    if settings.get("preset", "auto") == "auto":
        settings["preset"] = env_id if env_id in presets(algorithm) else None
    if "run_dir" not in settings:
        stem = Path("runs", re.sub(r"[^\w.-]", "-", f"{algorithm.lower()}-{env_id}"))
        settings["run_dir"] = next(path for path in numbered(stem, "-") if not path.exists())
    return settings
