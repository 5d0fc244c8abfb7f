"""What acts in a learnt policy's place: chance, or the user's own code."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from canter.core.errors import SpaceError
from canter.core.records import Arrays, Chunk
from canter.core.spaces import Layout, Leaf
from canter.envs.actions import action_decoder
from canter.envs.stepping import Envs
from canter.envs.values import VALUE_ERRORS, read

Script = Callable[[Chunk, int, Sequence[np.random.Generator]], Arrays]
"""Members of the action space for row t of the chunk. Each slot has its own generator."""


def at_random(actions: Layout) -> Script:
    """Uniform over bounded Boxes and over legal choices. Without bounds, about a unit normal."""
    decode = action_decoder(actions)

    def script(chunk: Chunk, t: int, generators: Sequence[np.random.Generator]) -> Arrays:
        mask, at, drawn = chunk.observation.mask, 0, []
        for leaf in actions.leaves:
            if leaf.is_box:
                drawn.append(_within(leaf, generators))
                continue
            choices = []
            for count in leaf.counts.ravel().tolist():
                chances = np.array([1 - generator.random(count) for generator in generators])
                legal = chances if mask is None else chances * mask[t, :, at : at + count]
                choices.append(legal.argmax(1))
                at += count
            drawn.append(np.stack(choices, 1).reshape(-1, *leaf.shape))
        return decode(tuple(drawn))

    return script


def _within(leaf: Leaf, generators: Sequence[np.random.Generator]) -> np.ndarray:
    chances = np.array([1 - generator.random(leaf.shape) for generator in generators])
    margin = 0.0 if leaf.is_float else 0.5  # so that rounding favours no value
    low, high = leaf.low - margin, leaf.high + margin
    above, below = np.isfinite(low), np.isfinite(high)
    if above.all() and below.all():
        return low * chances + high * (1 - chances)
    normal = np.array([generator.normal(size=leaf.shape) for generator in generators])
    low, high = np.where(above, low, 0), np.where(below, high, 0)
    options = low * chances + high * (1 - chances), low + abs(normal), high - abs(normal)
    return np.select([above & below, above, below], options, normal)


def random_script(envs: Envs) -> Script:
    return at_random(envs.actions)


def from_user(actor: Any, envs: Envs, name: str = "the policy", masks: bool = False) -> Script:
    """A model acts deterministically, on the batch; a function on one observation at a time.

    `masks` says that the model's `predict` takes them.
    """
    state = None

    def members(answer: Any, *leading: int) -> Arrays:
        try:
            action = read(envs.actions, answer, leading)
            for leaf, values in zip(envs.actions.leaves, action):
                if ((values < leaf.low) | (values > leaf.high)).any():
                    raise SpaceError(f"the {leaf.name} {values}, which is outside {leaf.space}")
        except VALUE_ERRORS as error:
            raise type(error)(f"At step {envs.steps:,}, {name} returned {error}.") from None
        return tuple(values.copy() for values in action)

    def ask(chunk: Chunk, t: int) -> Arrays:
        nonlocal state
        rows, mask = [leaf[t].copy() for leaf in chunk.observation.leaves], chunk.observation.mask
        if not hasattr(actor, "predict"):
            answers = [actor(envs.observations.member(rows, slot)) for slot in range(envs.count)]
            return tuple(map(np.stack, zip(*map(members, answers))))
        legal = {"action_masks": mask[t]} if masks and mask is not None else {}
        observation, first = envs.observations.join(rows), chunk.first[t]
        answer, state = actor.predict(observation, state, first, deterministic=True, **legal)
        return members(answer, envs.count)

    def script(chunk: Chunk, t: int, generators: Sequence[np.random.Generator]) -> Arrays:
        action, mask, at = ask(chunk, t), chunk.observation.mask, 0
        for leaf, values in zip(envs.actions.leaves, action):
            if mask is not None and not leaf.is_box:
                counts, choices = leaf.counts.ravel(), (values - leaf.low).reshape(envs.count, -1)
                if not np.take_along_axis(
                    mask[t], at + counts.cumsum() - counts + choices, 1
                ).all():
                    raise SpaceError(f"At step {envs.steps:,}, {name} returned a masked action.")
                at += counts.sum()
        return action

    return script
