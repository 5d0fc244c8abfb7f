"""The settings that every algorithm has, whatever its learning rule."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from canter.core.errors import SettingError, SettingTypeError, brief
from canter.core.normalising import check_normalize
from canter.core.settings import (
    Settings,
    flag,
    keywords,
    limit,
    one_of,
    optional,
    setting,
    text,
    whole,
)
from canter.envs.joint import Casting, is_script
from canter.envs.make import Recipe
from canter.envs.tally import check_info_keys
from canter.report.trackers import check_loggers
from canter.run.folder import check_path
from canter.run.pool import Where
from canter.run.runtime import check_device


def _wrappers(name: str, value: Any) -> list[Any]:
    wrappers = [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
    if not all(map(callable, wrappers)):
        raise SettingTypeError(
            f"{name} must be a list of classes or functions that take an environment and return "
            f"one, not {brief(value)}."
        )
    return wrappers


def _mapping(name: str, value: Any) -> Any:
    if not (value is None or callable(value) or isinstance(value, Mapping)):
        raise SettingTypeError(f"{name} must be a dict or a function, not {brief(value)}.")
    return dict(value) if isinstance(value, Mapping) else value


def _policies(name: str, value: Any) -> dict[str, Any]:
    for key, given in (policies := keywords(name, value)).items():
        source = given[0] if isinstance(given, list | tuple) and len(given) == 2 else given
        if not (
            isinstance(source, str | os.PathLike) or callable(given) or hasattr(source, "predict")
        ):
            raise SettingTypeError(
                f"{name}[{key!r}] must be 'random', a function of the observation, a model, its "
                f"path, or a pair of that and a policy's name, not {brief(given)}."
            )
    return policies


def _frozen(name: str, value: Any) -> list[str]:
    names = [] if value is None else value if isinstance(value, list | tuple | set) else [value]
    return sorted(text(f"Each of {name}", each) for each in names)


@dataclass(frozen=True)
class RunSettings(Settings):
    seed: int | None = setting(
        None,
        optional(whole(0)),
        "The root of all random numbers. By default one is drawn, and kept as `model.seed`.",
        fixed=True,
    )
    device: str = setting(
        "auto",
        check_device,
        "'cpu', 'cuda', 'cuda:N', or 'auto' for a GPU where there is one and it should help.",
        fixed=True,
    )
    n_devices: int | None = setting(
        None,
        optional(whole(1)),
        "Devices that each minibatch is split across. By default all of `device`'s kind in "
        "asynchronous learning, and otherwise one.",
        fixed=True,
    )
    verbose: int = setting(
        0,
        lambda name, value: whole(0, 2)(name, int(value) if isinstance(value, bool) else value),
        "Above 0, print each row of the log.",
    )
    tensorboard_log: str | None = setting(
        None, optional(check_path), "A folder for TensorBoard logs."
    )
    stats_window_size: int = setting(
        100, whole(1), "Episodes that the logged means cover.", fixed=True
    )
    n_envs: int | None = setting(
        None,
        optional(whole(1, 2**16)),
        "Environment copies in all: by default one, or one a worker. Several need an id or a "
        "function.",
        fixed=True,
    )
    workers: int = setting(
        0, whole(0, 1024), "Processes that hold the copies and act; 0 for none.", fixed=True
    )
    backend: str = setting(
        "process",
        one_of("process", "ray"),
        "Where the workers run: 'process' or 'ray'.",
        fixed=True,
    )
    ray_address: str | None = setting(
        None,
        optional(text),
        "The Ray cluster to join. By default RAY_ADDRESS, or else a new local one.",
        fixed=True,
    )
    step_timeout: float | None = setting(
        None, limit, "Seconds that one reset or step may take in a worker.", fixed=True
    )
    max_restarts: int = setting(3, whole(0), "Of failed workers, before the run stops.", fixed=True)
    env_kwargs: dict[str, Any] = setting(
        None, keywords, "Arguments for `gymnasium.make`, or for your function.", fixed=True
    )
    wrappers: list[Any] = setting(
        None, _wrappers, "Applied to each copy, innermost first.", fixed=True
    )
    frame_stack: int | None = setting(
        None, optional(whole(1, 2**12)), "Observe this many frames, after the wrappers.", fixed=True
    )
    atari_preprocessing: bool = setting(
        True,
        flag,
        "Give an Atari game with no wrappers the standard ones, and stack four frames.",
        fixed=True,
    )
    normalize: Any = setting(
        False,
        check_normalize,
        "Normalise observations and rewards, inside the model: True, or a dict of options.",
        fixed=True,
    )
    policy_mapping: Any = setting(
        None,
        _mapping,
        "With several agents: a dict or a function from each to its policy's name. By default, "
        "agents with equal spaces share one.",
        fixed=True,
    )
    policies: dict[str, Any] = setting(
        None,
        _policies,
        "Policies that do not learn, by name: 'random', a function, a model or its path.",
        fixed=True,
    )
    frozen: list[str] = setting(
        None,
        _frozen,
        "Further policies that do not learn, and have this model's networks.",
        fixed=True,
    )
    run_dir: str | None = setting(
        None, optional(check_path), "A folder for settings, logs and models.", fixed=True
    )
    checkpoint_freq: int | None = setting(
        None,
        optional(whole(1)),
        "Steps between checkpoints in `run_dir`. By default, one every five minutes.",
    )
    keep_checkpoints: int = setting(3, whole(1), "How many of the newest checkpoints stay.")
    info_keys: dict[str, str] = setting(
        None,
        check_info_keys,
        "Numbers to log from `info`: keys to sum over each episode, or a dict from key to 'sum', "
        "'mean' or 'last'.",
        fixed=True,
    )
    loggers: list[Any] = setting(
        None,
        check_loggers,
        "Further places to log to: 'jsonl', 'tensorboard', 'wandb', or your own tracker.",
        fixed=True,
    )
    replay_episodes: bool = setting(
        True,
        flag,
        "After `load`, replay the running episodes' actions so as to go on exactly. Turn it off "
        "for a real device.",
    )
    preset: str | None = setting(
        None,
        optional(text),
        "Tuned settings: an environment's id, or 'auto' for those of `env`. Yours win.",
        fixed=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.workers:
            self.refuse(("backend", "step_timeout", "max_restarts"), "workers")
        if self.backend != "ray":
            self.refuse(["ray_address"], "backend='ray'")
        if not self.run_dir:
            self.refuse(("checkpoint_freq", "keep_checkpoints"), "a run_dir to save into")
            for name in ("csv", "jsonl", *["tensorboard"] * (not self.tensorboard_log)):
                if name in self.loggers:
                    raise SettingError(f"The logger {name!r} needs a run_dir to write into.")

    def where(self) -> Where:
        return Where(self.backend, self.ray_address, self.step_timeout, self.max_restarts)

    def recipe(self, config: Any) -> Recipe:
        scripts = {name: each for name, each in self.policies.items() if is_script(each)}
        casting = Casting(
            self.policy_mapping, scripts, {}, getattr(config, "central_critic", False)
        )
        partners = (config.partners, config.active) if hasattr(config, "partners") else None
        making = self.n_envs, self.env_kwargs, self.wrappers, self.frame_stack
        return Recipe(*making, self.atari_preprocessing, casting, partners)
