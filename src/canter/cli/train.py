"""`canter train`."""

import argparse
import re
import time
from pathlib import Path
from typing import Any

from canter.cli.experiment import CLASSES, Experiment, read_experiment
from canter.cli.values import parse_seeds
from canter.core.errors import SettingError
from canter.core.shell import command_line
from canter.envs.make import registered_id
from canter.run.folder import RunFolder, numbered


def run(arguments: argparse.Namespace) -> None:
    seeds = None if arguments.seeds is None else parse_seeds(arguments.seeds)
    experiment = read_experiment(arguments)
    folder = experiment.settings.get("run_dir") or str(_new_folder(experiment))
    if seeds is None:
        _train(experiment, arguments.config, run_dir=folder)
        again = ["--env", experiment.env] if ":" in experiment.env else []
        print(f"To score it: {command_line('canter', 'eval', folder, *again)}")
        return
    folders = {seed: str(Path(folder, f"seed-{seed}")) for seed in seeds}
    for path in (folder, *folders.values()):
        RunFolder(path).check_free()
    for seed, path in folders.items():
        _train(experiment, arguments.config, run_dir=path, seed=seed)
    print(f"To see them: {command_line('canter', 'report', folder)}")


def _new_folder(experiment: Experiment) -> Path:
    name = f"{experiment.algorithm.lower()}-{registered_id(experiment.env)}"
    stem = Path("runs", re.sub(r"[^\w.-]", "-", name))
    return next(path for path in numbered(stem, "-") if not path.exists())


def _train(experiment: Experiment, config: str | None, **own: Any) -> None:
    name, env, settings = experiment.algorithm, experiment.env, experiment.settings | own
    try:
        model = CLASSES[name](settings.pop("policy", "auto"), env, **settings)
    except SettingError as error:
        if config:
            error.add_note(f"Settings were read from {config}.")
        raise
    with model:
        sources = [config, model.preset and f"the preset {model.preset}"]
        tuning = " over ".join(filter(None, sources)) or "default settings"
        print(f"{name} on {env} with {tuning}, seed {model.seed}, on {model.device}.", flush=True)
        started = time.perf_counter()
        model.learn(experiment.steps, progress_bar=True, **experiment.learn)
    seconds = time.perf_counter() - started
    print(
        f"Trained for {model.num_timesteps:,} steps in {seconds:.1f} s. Saved in {model.run_dir}."
    )
