"""What a checkpoint says about the call of `learn` that wrote it, beyond the model."""

import contextlib
import functools
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import canter
from canter.api import stored_settings
from canter.api.learn_options import LearnOptions
from canter.api.saving import LOCAL
from canter.core.records import State
from canter.core.shell import command_line
from canter.envs.make import describing_id
from canter.envs.stepping import Envs
from canter.ops import compiler
from canter.run.workers import Workers

if TYPE_CHECKING:
    from canter.api.model import Model

PATHS = ("tensorboard_log", "prefill", "dataset", "eval_log_path")


def describe(model: "Model", options: LearnOptions) -> State:
    values = _values(model, options)
    assert model._folder is not None
    for name in PATHS:  # the run may be resumed from another folder, or be moved
        if isinstance(values.get(name), str | os.PathLike):
            path, run = Path(values[name]).expanduser().absolute(), model._folder.path
            values[name] = path.relative_to(run) if path.is_relative_to(run) else path
    return {
        "values": stored_settings.store(values, tables=False),
        "machine": machine(model),
        "offline": not isinstance(model._envs, Envs | Workers)
        or not getattr(model._algorithm, "plays", True),
        "constants": model._constants,
    }


def _values(model: "Model", options: LearnOptions) -> dict[str, Any]:
    settings, env = model._settings(), options.eval_env
    local = {name: settings[name] for name in LOCAL if name in settings and name != "run_dir"}
    made_alike = isinstance(env, str) or not (settings["env_kwargs"] or settings["wrappers"])
    if env is not None and made_alike and (named := describing_id(env)):
        env = named
    if (isinstance(env, str | None) and env == model._env_id) or env is model._source:
        env = None  # a copy of the training environment
    return local | options.values() | {"eval_env": env}


def machine(model: "Model") -> dict[str, Any]:
    """What the last bits of a result depend on."""
    return {
        "Canter": canter.__version__,
        **{name: _version(name) for name in ("jax", "jaxlib", "numpy", "gymnasium")},
        "the processor": _processor(),
        "the device": model._trainer.device.device_kind,
        "the number of cores": compiler.cores(),
    }


@functools.cache
def _version(package: str) -> str:
    return metadata.version(package)


@functools.cache
def _processor() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def resume_command(model: "Model", options: LearnOptions) -> str:
    """For the shell where that can do it, and otherwise in Python, naming what to pass again."""
    values = model._settings() | _values(model, options)
    stored = stored_settings.restore(stored_settings.store(values, tables=False))
    lacking = list(dict.fromkeys(x.setting for x in stored_settings.absent(stored)))
    if ":" in str(stored["eval_env"]):
        lacking.append("eval_env")
    folder, env = str(model._folder and model._folder.path), model._env_id
    if env and not lacking:
        return command_line("canter", "resume", folder, *(["--env", env] if ":" in env else []))
    given = ["env=..."] if env is None else [f"env={env!r}"] if ":" in env else []
    return f"canter.resume({', '.join([repr(folder), *given, *(f'{x}=...' for x in lacking)])})"
