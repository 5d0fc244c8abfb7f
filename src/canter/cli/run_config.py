"""What a run's `config.json` says about how the run was made."""

from pathlib import Path
from typing import Any

from canter.core.errors import FormatError
from canter.run.folder import FORMAT, VERSION

LEARN_KEYS = ("eval_freq", "n_eval_episodes", "eval_workers", "max_seconds")
# Where the output went, and the name of values that the file spells out anyway.
_INCIDENTAL = ("run_dir", "tensorboard_log", "preset")


def is_run_config(config: dict[str, Any]) -> bool:
    return config.get("format") == FORMAT


def run_values(path: Path, config: dict[str, Any]) -> dict[str, Any]:
    """The algorithm, environment, budget and settings, side by side."""
    if not is_run_config(config):
        raise FormatError(f"{path} is not the config.json of a Canter run.")
    version = config.get("version")
    if isinstance(version, int) and version > VERSION:
        raise FormatError(f"{path} is from a newer Canter (format {version}). Upgrade Canter.")
    for key, kind in {"version": int, "algorithm": str, "settings": dict}.items():
        if not isinstance(config.get(key), kind):
            raise FormatError(f"{path} is damaged: its {key} is missing or of the wrong type.")
    about = {key: config.get(key) for key in ("algorithm", "env", "steps", *LEARN_KEYS)}
    return about | {key: v for key, v in config["settings"].items() if key not in _INCIDENTAL}
