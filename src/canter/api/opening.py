"""From a model's `env` and settings to its slots."""

import dataclasses
from typing import Any

from canter.api.sb3.dummy import DummyVecEnv
from canter.api.sb3.raw_replay import outer_normaliser
from canter.api.settings import RunSettings
from canter.core.errors import SettingError
from canter.envs.copies import Copies
from canter.envs.make import make_envs
from canter.envs.slots import Slots, closed_on_failure
from canter.envs.vector import Sb3Vector
from canter.run.workers import Workers


def open_envs(env: Any, config: Any, run: RunSettings, worker: type, compiles: bool) -> Slots:
    envs: Slots
    if config.asynchronous and run.workers and (run.n_envs or 0) % run.workers:
        raise SettingError(
            f"In asynchronous learning every worker has equally many copies. Make n_envs="
            f"{run.n_envs} a multiple of workers={run.workers}."
        )
    if getattr(config, "replay_shards", 0) > run.workers:
        raise SettingError(
            f"replay_shards={config.replay_shards} needs at least as many workers, since each "
            "worker's steps stay in one shard."
        )
    if isinstance(env, Slots):
        envs = env
    elif run.workers:
        envs = Workers(env, run.recipe(config), run.workers, run.where(), worker)
    else:
        envs = make_envs(env, dataclasses.replace(run.recipe(config), compiles=compiles))
        if type(env) is DummyVecEnv and not any(env._options):
            envs = Copies(env.envs, owned=False)  # which is faster, and resumes exactly
        elif isinstance(envs, Sb3Vector):
            envs.normaliser = outer_normaliser(envs)
    envs.use_masking, envs.info_keys = getattr(config, "use_masking", None), run.info_keys
    with closed_on_failure(envs):
        if run.normalize and "VecNormalize" in envs.traits.classes:
            raise SettingError("normalize=True would normalise a VecNormalize again. Use one.")
        config.check_slots(envs.count)
    return envs
