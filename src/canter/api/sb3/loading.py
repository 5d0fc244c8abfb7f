"""The arguments of `load` and `save` that are SB3's, and no settings."""

import platform
from collections.abc import Mapping
from importlib import metadata
from typing import Any, NamedTuple

from canter.core.errors import SettingError, SpaceError
from canter.core.settings import flag, keywords
from canter.core.spaces import Layout

ARGUMENTS = ("custom_objects", "print_system_info", "force_reset", "vec_normalize")
# Scripts replace these to get round pickles that do not load, and SB3 then builds them anew.
_REBUILT = ("lr_schedule", "exploration_schedule", "_last_obs", "_last_episode_starts")
_SPACES = ("observation_space", "action_space")


class Extras(NamedTuple):
    force_reset: bool
    vec_normalize: Any
    spaces: dict[str, Any]  # that the user expects

    def finish(self, model: Any) -> None:
        for name, space in self.spaces.items():
            if not Layout(space, name).matches(Layout(getattr(model, name), name), exactly=False):
                raise SpaceError(f"custom_objects has another {name} than the model's weights.")
        if self.force_reset:
            model._trainer.leave_episodes()
        model._check_normalised(getattr(model._envs, "env", None), "loaded")


def get_system_info(print_info: bool = True) -> tuple[dict[str, str], str]:
    found = {"OS": platform.platform(), "Python": platform.python_version()}
    found |= {name: metadata.version(name) for name in ("canter", "jax", "numpy", "gymnasium")}
    text = "".join(f"- {name}: {value}\n" for name, value in found.items())
    if print_info:
        print(text)
    return found, text


def split_overrides(given: Mapping[str, Any]) -> tuple[dict[str, Any], Extras]:
    """`custom_objects` are further settings."""
    objects = keywords("custom_objects", given.get("custom_objects"))
    settings = {name: x for name, x in objects.items() if name not in (*_REBUILT, *_SPACES)}
    settings |= {name: x for name, x in given.items() if name not in ARGUMENTS}
    if flag("print_system_info", given.get("print_system_info", False)):
        get_system_info()
    spaces = {name: objects[name] for name in _SPACES if name in objects}
    reset = flag("force_reset", given.get("force_reset", False))
    return settings, Extras(reset, given.get("vec_normalize") or None, spaces)


def wants_replay(model: Any, exclude: Any, include: Any) -> bool:
    """From the arguments of SB3's `save`."""
    if kept := [name for name in exclude or () if name in (*model._arguments.fields, *_SPACES)]:
        raise SettingError(f"A model's file needs {kept[0]}, so exclude cannot name it.")
    if other := [name for name in include or () if name != "replay_buffer"]:
        raise SettingError(f"include takes only 'replay_buffer'. Save {other[0]} yourself.")
    return bool(include)
