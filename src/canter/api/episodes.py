"""Playing whole episodes with a model."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from canter.api.sb3.live import InWorkers
from canter.api.step_locals import step_locals
from canter.api.stored_settings import absent
from canter.core import errors, seeds
from canter.core.errors import SettingError, UsageError
from canter.core.records import Episode
from canter.core.spaces import is_turned
from canter.envs.interface import is_bare
from canter.envs.make import Recipe, is_instance, kept_kwargs, make_envs
from canter.envs.slots import Slots, closed_on_failure
from canter.envs.stepping import Envs
from canter.envs.values import VALUE_ERRORS, read
from canter.run.player import Player
from canter.run.pool import Where
from canter.run.workers import Workers

if TYPE_CHECKING:
    from canter.api.model import Model

EPISODE_CAP = 30_000  # steps, in an environment with no time limit; Atari's own is 27,000
_CHANGE_REWARDS = frozenset({"RewardWrapper", "NormalizeReward", "VecNormalize"})


class Play(NamedTuple):
    episodes: int
    deterministic: bool = True
    render: bool = False
    warn: bool = True
    cap: int | None = None
    callback: Callable[[Any, Any], Any] | None = None
    seed: int | None = None


def _recipe(model: "Model", env: Any) -> Recipe:
    if env is None:
        raise SettingError("Evaluation needs an environment: an id, a function or an instance.")
    recipe = model._run.recipe(model._algorithm.config)
    kwargs = kept_kwargs(recipe.env_kwargs, model._env_id, env)
    if not is_instance(env) or env is model._source:
        for lacking in absent([recipe.wrappers, kwargs]):
            lacking()
    return dataclasses.replace(recipe, n_envs=None, env_kwargs=kwargs)


def players_for(model: "Model", env: Any, workers: int, where: Where) -> Workers:
    envs = Workers(env, _recipe(model, env), workers, where, Player)
    envs.use_masking = getattr(model, "use_masking", None)
    with closed_on_failure(envs):
        model._check_agents(envs)
        envs.check_spaces(model._observations, model._actions, exactly=False)
    return envs


def open_for(
    model: "Model",
    env: Any,
    *,
    beside_training: bool = False,
    opponents: Any = None,
    partner: Any = None,
) -> Envs:
    env = model._source if isinstance(env, InWorkers) else env
    recipe = _recipe(model, env)
    if opponents:
        if not (model._lineup and isinstance(opponents, Mapping)):
            raise SettingError("opponents is a dict by agent, and needs a model of several agents.")
        recipe = dataclasses.replace(recipe, casting=recipe.casting._replace(opponents=opponents))
    if partner is not None:
        model._seat(None, partner)  # which checks it
        recipe = dataclasses.replace(recipe, partners=(model.partners, [partner]))
    if is_instance(env) and env is not model._source:
        raw = recipe.atari_preprocessing and not recipe.wrappers
        as_given = Recipe(None, {}, (), None, raw, recipe.casting, recipe.partners)
        envs = make_envs(env, as_given)
        if recipe.frame_stack and not model._observations.matches(envs.observations, exactly=False):
            envs = make_envs(env, dataclasses.replace(as_given, frame_stack=recipe.frame_stack))
        if recipe.wrappers and is_bare(env) and env is not model._vec_env:
            errors.warn(
                "The model learnt with wrappers, and this instance has none. Wrap it, or pass an "
                "id or a function, so that Canter does."
            )
    else:
        envs = make_envs(env, recipe)
    model._check_agents(envs)
    seen = envs.observations if is_turned(envs.observations, model._observations) else None
    envs.check_spaces(seen or model._observations, model._actions, exactly=False)
    model._check_normalised(envs.env, "evaluated")
    _protect_training(model, envs, beside_training)
    envs.use_masking = getattr(model, "use_masking", None)
    return envs


def _protect_training(model: "Model", envs: Envs, beside_training: bool) -> None:
    """Evaluating in the training environment ends the episodes that training had running."""
    if model._envs is None or model._envs.identities().isdisjoint(envs.identities()):
        return
    if beside_training or model._learning:
        raise UsageError(
            "The model trains in this very environment, and evaluating there would end its "
            "episodes. Evaluate on a separate instance."
        )
    model._trainer.leave_episodes()


def check_rewards(envs: Slots) -> None:
    if not envs.traits.monitored and _CHANGE_REWARDS & envs.traits.classes:
        errors.warn(
            f"A wrapper changes the rewards of {envs.name}, so these are not its true returns. "
            "Evaluate without it, or put RecordEpisodeStatistics or Monitor inside it."
        )


def play(model: Any, envs: Envs, how: Play) -> list[Episode]:
    """Each slot plays a fixed share of the episodes, so that short ones are not favoured."""
    owed = np.array([(how.episodes + slot) // envs.count for slot in range(envs.count)])
    cap, cut = how.cap or max(envs.traits.time_limit or 0, EPISODE_CAP), 0
    played: list[Episode] = []
    envs.refresh()
    while owed.any():  # one slot of a vector cannot be reset alone, so a cut starts a new round
        path = (len(played),) if played else ()
        stream, slots = seeds.Stream.EVALUATION, range(envs.count)
        given = (
            None if how.seed is None else [seeds.derive(how.seed, stream, i, *path) for i in slots]
        )
        cut += _round(model, envs, how, given, cap, owed, played)
    if cut:
        warn_of_cuts(cut, len(played), envs, cap)
    return played


def warn_of_cuts(cut: int, played: int, envs: Slots, cap: int) -> None:
    errors.warn(
        f"{cut} of {played} episodes of {envs.name} had not ended after {cap:,} steps, and were "
        "cut there. Give the environment a time limit, or raise max_episode_steps."
    )


def _round(
    model: Any, envs: Envs, how: Play, given: Any, cap: int, owed: Any, played: list[Episode]
) -> int:
    """Play until each slot has paid what it owes or reached the cap. Returns the latter's count."""
    joint = getattr(model, "_joint", False) is True
    predict = model._predict_joint if joint else model.predict
    chunk, step = envs.start(given), step_locals(model if joint else None, envs)
    envs.finished.clear()
    (leaves, mask), state, cut = chunk.observation, None, 0
    playing = set(owed.nonzero()[0].tolist())
    returns, lengths = [0.0] * envs.count, [0] * envs.count
    while playing:
        observations = envs.observations.join([leaf[0].copy() for leaf in leaves])
        masks = {} if mask is None else {"action_masks": mask[0].copy()}
        actions, state = predict(
            observations,
            state=state,
            episode_start=chunk.first[0].copy(),
            deterministic=how.deterministic,
            **masks,
        )
        try:
            action = read(envs.actions, actions, (envs.count,))
        except VALUE_ERRORS as error:
            raise type(error)(f"predict returned {error}.") from None
        envs.step(action, chunk, 0)
        step.move_to(chunk, 0, envs.finished)
        ended = {episode.slot: episode for episode in envs.finished}
        for i in sorted(slot for slot in playing if chunk.valid[0, slot]):
            if how.callback:
                batch = {"model": model, "observations": observations, **step}
                batch |= {} if joint else {"actions": actions}
                own = {name: batch[f"{name}s"][i] for name in ("reward", "done", "info")}
                how.callback({**batch, **own, "i": i}, {})
            returns[i] += chunk.reward.item(0, i)
            lengths[i] += 1
            if i in ended or lengths[i] >= cap:
                played.append(ended.get(i) or envs.cut_short(i, returns[i], lengths[i]))
                returns[i], lengths[i], owed[i], cut = 0.0, 0, owed[i] - 1, cut + (i not in ended)
                if not owed[i] or i not in ended:
                    playing.remove(i)
        envs.finished.clear()
        if how.render:
            envs.render()
        chunk.rewind()
    return cut
