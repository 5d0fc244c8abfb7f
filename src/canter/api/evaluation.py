"""Scoring a policy on whole episodes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from canter.api.episodes import Play, check_rewards, open_for, play
from canter.api.model import Model
from canter.api.sb3.habits import PolicyName
from canter.core.errors import SettingError, SettingTypeError, ThresholdError, brief
from canter.core.settings import flag, optional, real, whole
from canter.envs.make import Recipe, make_envs
from canter.report.episodes import returns_by_name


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
    max_episode_steps: int | None = None,
    by_agent: bool = False,
    opponents: Any = None,
    partner: Any = None,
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
        max_episode_steps: an episode is cut here, with a warning. By default 30,000, or the
            environment's own time limit if that is longer.
        by_agent: with several agents, each result is a dict by agent. Otherwise an episode's
            return is the mean of theirs.
        opponents: agents that the model does not play here: a dict from each to "random", or to a
            function of its observation.
        partner: for `PartnerPPO`. By default the partners take turns.
    """
    episodes = whole(1)("n_eval_episodes", n_eval_episodes)
    threshold = optional(real())("reward_threshold", reward_threshold)
    seed = optional(whole(0))("seed", seed)
    use_masking = optional(flag)("use_masking", use_masking)
    model = model._model if isinstance(model, PolicyName) else model
    if not hasattr(model, "predict"):
        raise SettingTypeError(f"{brief(model)} is no model. Open a file with canter.load.")
    if not (callback is None or callable(callback)):
        raise SettingTypeError("callback must be a function of (locals, globals).")
    cap = optional(whole(1))("max_episode_steps", max_episode_steps)
    if isinstance(model, Model):
        envs = open_for(model, env, opponents=opponents, partner=partner)
        envs.use_masking = envs.use_masking if use_masking is None else use_masking
    elif opponents or partner is not None:
        raise SettingError("opponents and partner need a Canter model.")
    else:
        envs = make_envs(env, Recipe(atari_preprocessing=False))
        envs.use_masking = bool(use_masking)
    try:
        if flag("by_agent", by_agent) and not envs.traits.roster:
            raise SettingError("by_agent needs an environment with several agents.")
        if envs.traits.roster and not isinstance(model, Model):
            raise SettingError(f"{envs.name} has several agents, and needs a Canter model.")
        if warn:
            check_rewards(envs)
        played = play(model, envs, Play(episodes, deterministic, render, warn, cap, callback, seed))
    finally:
        envs.close()
    returns = [episode.reward for episode in played]
    mean = float(np.mean(returns))
    if threshold is not None and not mean > threshold:
        raise ThresholdError(f"Mean reward below threshold: {mean:.2f} < {threshold:.2f}")
    lengths, own = [episode.length for episode in played], returns_by_name(played)
    if return_episode_rewards:
        return own if by_agent else returns, lengths
    if by_agent:
        return tuple({k: float(f(x)) for k, x in own.items()} for f in (np.mean, np.std))
    return mean, float(np.std(returns))
