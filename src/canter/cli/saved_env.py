"""The environment that a file names. A module is imported only on the user's word."""

from canter.core.errors import SettingError
from canter.core.shell import command_line


def saved_env(env_id: str | None, *command: str) -> str:
    """`env_id`, if it needs no module. `command` is what the user would type before the id."""
    if env_id is None:
        raise SettingError(
            "The file records an environment that no id describes. Register it, and name it: "
            f"{command_line('canter', *command, 'module:Id')}"
        )
    if ":" in env_id:
        raise SettingError(
            "The environment needs a module, and Canter imports none on a file's word. "
            f"If you trust it, name it: {command_line('canter', *command, env_id)}"
        )
    return env_id
