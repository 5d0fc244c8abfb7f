"""The user's own function or model, as the script that first fills a replay."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

import canter
from canter.api.model import Model
from canter.core.errors import SpaceError
from canter.core.records import Arrays, Chunk
from canter.envs.stepping import Envs
from canter.envs.values import VALUE_ERRORS, read
from canter.run.scripts import Script


def prefill_script(actor: Any, envs: Envs) -> Script:
    """A model acts deterministically, on the batch; a function on one observation at a time."""
    if isinstance(actor, str | os.PathLike):
        actor = canter.load(actor)
    if isinstance(actor, Model):
        envs.check_spaces(actor._observations, actor._actions, exactly=False)
    state = None

    def ask(chunk: Chunk, t: int) -> Arrays:
        nonlocal state
        rows, mask = [leaf[t].copy() for leaf in chunk.observation.leaves], chunk.observation.mask
        if not hasattr(actor, "predict"):
            answers = [actor(envs.observations.member(rows, slot)) for slot in range(envs.count)]
            return tuple(map(np.stack, zip(*(_members(envs, answer) for answer in answers))))
        masks = {"action_masks": mask[t]} if mask is not None and isinstance(actor, Model) else {}
        observation, first = envs.observations.join(rows), chunk.first[t]
        answer, state = actor.predict(observation, state, first, deterministic=True, **masks)
        return _members(envs, answer, envs.count)

    def script(chunk: Chunk, t: int, generators: Sequence[np.random.Generator]) -> Arrays:
        action, mask = ask(chunk, t), chunk.observation.mask
        if mask is not None:
            choices = action[0] - envs.actions.leaves[0].low
            if not mask[t, np.arange(envs.count), choices].all():
                raise SpaceError(f"At step {envs.steps:,}, prefill returned a masked action.")
        return action

    return script


def _members(envs: Envs, answer: Any, *leading: int) -> Arrays:
    try:
        action = read(envs.actions, answer, leading)
        for leaf, values in zip(envs.actions.leaves, action):
            if ((values < leaf.low) | (values > leaf.high)).any():
                raise SpaceError(f"the {leaf.name} {values}, which is outside {leaf.space}")
    except VALUE_ERRORS as error:
        raise type(error)(f"At step {envs.steps:,}, prefill returned {error}.") from None
    return tuple(values.copy() for values in action)
