"""The user's own function or model, as the script that first fills a replay."""

import os
from typing import Any

import canter
from canter.api.model import Model
from canter.envs.stepping import Envs
from canter.run.scripts import Script, from_user


def prefill_script(actor: Any, envs: Envs) -> Script:
    if isinstance(actor, str | os.PathLike):
        actor = canter.load(actor)
    if isinstance(actor, Model):
        envs.check_spaces(actor._observations, actor._actions, exactly=False)
    return from_user(actor, envs, "prefill", masks=isinstance(actor, Model))
