"""RL Baselines3 Zoo's settings files, in Canter's terms. Nothing is evaluated or imported."""

import re
from typing import Any

from canter.cli.values import parse_value
from canter.core.errors import SettingError, brief, suggestion
from canter.core.settings import one_of, real
from canter.envs.make import find_spec

_BUDGET = "n_timesteps"
_ATARI = "stable_baselines3.common.atari_wrappers.AtariWrapper"
_CODE = {"env_wrapper": "wrappers=[...]", "vec_env_wrapper": "a VecEnv", "callback": "callback=..."}
_OWN = (_BUDGET, "noise_type", "noise_std", *_CODE)


def has_entries(config: dict[Any, Any]) -> bool:
    """Whether the file has a block of settings for each environment."""
    return any(isinstance(block, dict) and _BUDGET in block for block in config.values())


def is_entry(config: dict[Any, Any]) -> bool:
    return any(key in config for key in _OWN)


def _is_atari(env: str) -> bool:
    return "AtariEnv" in str(getattr(find_spec(env), "entry_point", ""))


def pick_entry(config: dict[Any, Any], env: str | None) -> dict[Any, Any]:
    """As in the Zoo: the environment's own, or else "atari", or else "default"."""
    if env is None:
        raise SettingError("This file has settings by environment. Give ALGO and ENV.")
    name = find_spec(env).id
    choices = [name, *["atari"] * _is_atari(env), "default"]
    if (found := next((key for key in choices if key in config), None)) is None:
        raise SettingError(
            f"The file has no settings for {name}. {suggestion(name, map(str, config))}"
        )
    if not isinstance(config[found], dict):
        raise SettingError(
            f"{found} must hold names with their values, not {brief(config[found])}."
        )
    if found == "default":
        print(f"The file has no settings for {name}, so its default ones are used.")
    return config[found]


def _noise(kind: Any, deviation: Any) -> dict[str, Any]:
    names = {"normal": "NormalActionNoise", "ornstein-uhlenbeck": "OrnsteinUhlenbeckActionNoise"}
    fields = {"mean": 0.0, "sigma": real(0)("noise_std", deviation)}
    return {"$kind": "noise", "name": names[one_of(*names)("noise_type", kind)], "fields": fields}


def translate(entry: dict[Any, Any], env: str | None) -> dict[Any, Any]:
    values = dict(entry)
    if values.get("env_wrapper") in (_ATARI, [_ATARI]) and env and _is_atari(env):
        del values["env_wrapper"]  # which a game gets in any case
        values.setdefault("frame_stack", 1)
    for key, instead in _CODE.items():
        if named := values.pop(key, None):
            raise SettingError(
                f"{key} names {brief(named)}, and Canter imports no code on a file's word. Remove "
                f"it, or train from Python with {instead}"
            )
    if _BUDGET in values:
        if "steps" in values:
            raise SettingError(f"The budget is given as steps and as {_BUDGET}. Keep one.")
        values["steps"] = values.pop(_BUDGET)
    if values.keys() & {"noise_type", "noise_std"}:
        values["action_noise"] = _noise(
            values.pop("noise_type", None), values.pop("noise_std", None)
        )
    # The Zoo's figures are meant over SB3's defaults, and not over a preset.
    return {"preset": None, **values}


def literal(text: str) -> Any:
    """A dict that a file holds as text. Of `nn.ReLU` and the like, the class's name stays."""
    bare = re.sub(r"""("[^"]*"|'[^']*')|\b(?:(?:th|torch)\.)?(?:nn|optim)\.""", r"\1", text)
    return parse_value(bare)
