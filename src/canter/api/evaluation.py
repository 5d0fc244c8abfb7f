"""Scoring a policy on whole episodes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from canter.api.model import Model, check_spaces
from canter.api.step_locals import StepLocals
from canter.api.stored_settings import absent
from canter.core import errors, seeds
from canter.core.errors import SettingError, SettingTypeError, ThresholdError, UsageError
from canter.core.records import Episode
from canter.core.settings import flag, optional, real, whole
from canter.envs.interface import class_names, is_bare
from canter.envs.make import Recipe, is_instance, kept_kwargs, make_envs
from canter.envs.slots import VALUE_ERRORS, Envs
from canter.envs.values import read

_LONG_EPISODE = 50_000
_CHANGE_REWARDS = frozenset({"RewardWrapper", "NormalizeReward", "VecNormalize"})


def evaluate_policy(
    model: Any,
    env: Any,
    n_eval_episodes: int = 10,
    deterministic: bool = True,
    render: bool = False,
    callback: Callable[[Any, Any], Any] | None = None,
    reward_threshold: float | None = None,
    return_episode_rewards: bool = False,
    warn: bool = True,
    *,
    use_masking: bool | None = None,
    seed: int | None = None,
) -> Any:
    """The mean and standard deviation of the return over `n_eval_episodes` episodes.

    Args:
        model: a Canter model, or anything with SB3's `predict`.
        env: in any form that a model takes. From an id or a function, the copy gets the model's
            `wrappers` and `frame_stack`. Each slot of a vector plays a fixed share of the
            episodes, so that short ones are not favoured.
        render: call `env.render()` after every step.
        callback: `fn(locals, globals)`, after each step of each slot.
        reward_threshold: raise unless the mean is above this.
        return_episode_rewards: return the lists of returns and of lengths instead.
        warn: warn if a wrapper changes the rewards and no monitor reports the true ones.
        use_masking: pass action masks to `predict`. By default, as the model would learn.
        seed: makes the episodes repeatable. By default the environment goes on as it is.
    """
    episodes = whole(1)("n_eval_episodes", n_eval_episodes)
    threshold = optional(real())("reward_threshold", reward_threshold)
    seed = optional(whole(0))("seed", seed)
    use_masking = optional(flag)("use_masking", use_masking)
    if not hasattr(model, "predict"):
        raise SettingTypeError(f"{errors.brief(model)} is no model. Open a file with canter.load.")
    if not (callback is None or callable(callback)):
        raise SettingTypeError("callback must be a function of (locals, globals).")
    if isinstance(model, Model):
        envs = _open_for(model, env)
        envs.use_masking = (
            getattr(model, "use_masking", None) if use_masking is None else use_masking
        )
    else:
        envs = make_envs(env, Recipe(atari_preprocessing=False))
        envs.use_masking = bool(use_masking)
    try:
        if warn and not envs.monitored and _CHANGE_REWARDS & class_names(envs.env):
            errors.warn(
                f"A wrapper changes the rewards of {envs.name}, so these are not its true returns. "
                "Evaluate without it, or put RecordEpisodeStatistics or Monitor inside it."
            )
        played = _play(model, envs, episodes, deterministic, render, callback, seed)
    finally:
        envs.close()
    returns = [episode.reward for episode in played]
    mean = float(np.mean(returns))
    if threshold is not None and not mean > threshold:
        raise ThresholdError(f"Mean reward below threshold: {mean:.2f} < {threshold:.2f}")
    if return_episode_rewards:
        return returns, [episode.length for episode in played]
    return mean, float(np.std(returns))


def _open_for(model: Model, env: Any) -> Envs:
    if env is None:
        raise SettingError(
            "evaluate_policy needs an environment: an id, a function or an instance."
        )
    spaces, recipe = (model._observations, model._actions), model._run.recipe()
    kwargs = kept_kwargs(recipe.env_kwargs, model._env_id, env)
    recipe = dataclasses.replace(recipe, n_envs=None, env_kwargs=kwargs)
    if is_instance(env) and env is not model._source:
        as_given = Recipe(atari_preprocessing=recipe.atari_preprocessing and not recipe.wrappers)
        envs = make_envs(env, as_given)
        if recipe.frame_stack and not model._observations.matches(envs.observations, exactly=False):
            envs = make_envs(env, dataclasses.replace(as_given, frame_stack=recipe.frame_stack))
        if recipe.wrappers and is_bare(env):
            errors.warn(
                "The model learnt with wrappers, and this instance has none. Wrap it, or pass an "
                "id or a function, so that Canter does."
            )
    else:
        for lacking in absent([recipe.wrappers, recipe.env_kwargs]):
            lacking()
        envs = make_envs(env, recipe)
    check_spaces(envs, *spaces, exactly=False)
    _protect_training(model, envs)
    return envs


def _protect_training(model: Model, envs: Envs) -> None:
    """Evaluating in the training environment ends the episodes that training had running."""
    if model._envs is None or model._envs.identities().isdisjoint(envs.identities()):
        return
    if model._learning:
        raise UsageError(
            "This environment is in the middle of the model's training episodes. Evaluate on a "
            "separate instance."
        )
    model._trainer.leave_episodes()


def _play(
    model: Any,
    envs: Envs,
    episodes: int,
    deterministic: bool,
    render: bool,
    callback: Callable[[Any, Any], Any] | None,
    seed: int | None,
) -> list[Episode]:
    slots = range(envs.count)
    owed = [(episodes + slot) // envs.count for slot in slots]
    stream = seeds.Stream.EVALUATION
    chunk = envs.start(None if seed is None else [seeds.derive(seed, stream, i) for i in slots])
    step = StepLocals(envs)
    step.step, step.finished = (chunk, 0), envs.finished
    (leaves, mask), state = chunk.observation, None
    played: list[Episode] = []
    waited = 0
    while any(owed):
        observations = envs.observations.join([leaf[0].copy() for leaf in leaves])
        masks = {} if mask is None else {"action_masks": mask[0].copy()}
        actions, state = model.predict(
            observations,
            state=state,
            episode_start=chunk.first[0].copy(),
            deterministic=deterministic,
            **masks,
        )
        try:
            action = read(envs.actions, actions, (envs.count,))
        except VALUE_ERRORS as error:
            raise type(error)(f"predict returned {error}.") from None
        envs.step(action, chunk, 0)
        if callback:
            batch = {"model": model, "observations": observations, **step, "actions": actions}
            for i in (slot for slot in slots if owed[slot] and chunk.valid[0, slot]):
                own = {name: batch[f"{name}s"][i] for name in ("reward", "done", "info")}
                callback({**batch, **own, "i": i}, {})
        for episode in envs.finished:
            if owed[episode.slot]:
                owed[episode.slot] -= 1
                played.append(episode)
        waited = 0 if envs.finished else waited + 1
        if waited == _LONG_EPISODE:
            errors.warn(
                f"An episode of {envs.name} has run for {waited:,} steps. If it may never end, "
                "stop this and give the environment a time limit."
            )
        envs.finished.clear()
        if render:
            envs.render()
        chunk.rewind()
    return played
