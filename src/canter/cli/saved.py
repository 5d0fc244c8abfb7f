"""The model that a command is given, and the environment that its file names."""

import argparse

from canter.api import algorithms
from canter.api.saving import SavedModel
from canter.core.errors import SettingError
from canter.core.shell import command_line


def saved_model(arguments: argparse.Namespace) -> algorithms.Model:
    """A command gives raw observations, so a VecNormalize's statistics go into the model."""
    saved = SavedModel.read(arguments.model)
    own = saved.state.get("vec_normalize")
    with saved.reading():
        source = arguments.vec_normalize or bool(own and own["options"]["norm_obs"])
    return algorithms.Model._open_saved(saved, None, {"vec_normalize": source})


def saved_env(env_id: str | None, *command: str) -> str:
    """`env_id`, if it needs no module. `command` is what the user would type before the id."""
    if env_id is None:
        raise SettingError(
            "The file names no environment. Give its id, or for one of your own module:Id: "
            f"{command_line('canter', *command, 'ID')}"
        )
    if ":" in env_id:
        raise SettingError(
            "The environment needs a module, and Canter imports none on a file's word. "
            f"If you trust it, name it: {command_line('canter', *command, env_id)}"
        )
    return env_id
