"""One copy's part in a VecEnv, in this process or in a worker."""

import copy
from typing import Any

from canter.envs.interface import check_step_error, name_of, unpack_reset


def reset_copy(env: Any, seed: int | None, options: Any) -> tuple[Any, dict[str, Any]]:
    result = env.reset(seed=seed, **({"options": options} if options else {}))
    return unpack_reset(name_of(env), result)


def step_copy(env: Any, action: Any) -> tuple:
    """The observation to act on, the reward, done, the info, and the info of any reset."""
    try:
        observation, reward, terminated, truncated, info = env.step(action)
    except ValueError as error:
        check_step_error(name_of(env), error)
        raise
    info = copy.deepcopy(info) if info else {}  # the environment may reuse it
    info["TimeLimit.truncated"] = bool(truncated and not terminated)
    reward = reward.item() if getattr(reward, "size", 0) == 1 else reward
    if not (terminated or truncated):
        return observation, reward, False, info, None
    info["terminal_observation"] = copy.deepcopy(observation)
    observation, reset_info = reset_copy(env, None, None)
    return observation, reward, True, info, reset_info
