"""Finishing a run from its newest whole checkpoint."""

import os
from typing import Any

from canter.api import run_record, stored_settings
from canter.api.algorithms import ALGORITHMS
from canter.api.learn_options import LearnOptions
from canter.api.model import Model
from canter.api.saving import SavedModel, newest_checkpoint
from canter.core.errors import MissingFileError, SettingError, SettingTypeError, warn
from canter.core.settings import refuse_unknown
from canter.core.shell import command_line
from canter.report.trackers import check_loggers
from canter.run.folder import RunFolder, check_path

_SETTLED = ("total_timesteps", "reset_num_timesteps", "tb_log_name", "run_dir", "seed", "n_envs")


def resume(run_dir: Any, env: Any = None, **objects: Any) -> Model:
    """Finish an interrupted run to its original budget, and return its model.

    `env` is needed unless the run's environment has an id with no module. `objects` give back what
    a file never holds, such as `callback`, `eval_env`, `loggers` or `features_extractor_class`.
    They may also replace a setting, or an argument of `learn`.
    """
    return finish(run_dir, env, objects)[0]


def finish(run_dir: Any, env: Any, objects: dict[str, Any]) -> tuple[Model, bool]:
    """Also returns whether there was anything left to do."""
    folder = RunFolder(check_path("run_dir", run_dir))
    if settled := [name for name in _SETTLED if name in objects]:
        raise SettingTypeError(
            f"A resumed run keeps its {settled[0]}. To learn on in another way, use canter.load."
        )
    if not folder.list_checkpoints():
        raise MissingFileError(
            f"There is no checkpoint to resume from in {folder.path}. Give the run_dir of a run, "
            "or open a model file with canter.load."
        )
    with folder.locked():
        saved = newest_checkpoint(folder)
        with saved.reading():
            run = saved.state["run"]
            values, done = stored_settings.restore(run["values"]), bool(run["finished"])
            values |= {
                x: str(folder.path / values[x]) for x in run_record.PATHS if _is_path(values, x)
            }
            values["max_seconds"] = run["session"]["seconds_left"]
        if saved.algorithm in ALGORITHMS:
            lacking = [x.setting for x in stored_settings.absent(saved.values)]
            known = [*ALGORITHMS[saved.algorithm]._arguments.fields, *values, *lacking]
            refuse_unknown(objects, known, "resume")
        given = objects if done else _with_objects(saved, values, objects)
        options = {name: x for name, x in given.items() if name in LearnOptions.fields()}
        settings = {name: x for name, x in given.items() if name not in options}
        # A run that steps no environment needs one only to evaluate in.
        unplayed = run.get("offline") and not (saved.env_id and options.get("eval_freq"))
        remade = env is None and not done and not unplayed
        model = Model._open_saved(
            saved, _saved_env(saved, run_dir) if remade else env, settings, folder
        )
        folder.adopt(saved.path)
        if remade:
            _say_what_was_changed(model, run["constants"])
        if not done:
            _say_what_differs(model, run["machine"], saved.state["trainer"]["collector"])
            model._learn(LearnOptions(**options), run["session"])
    return model, not done


def _is_path(values: dict[str, Any], name: str) -> bool:
    return isinstance(values.get(name), str)


def _with_objects(saved: SavedModel, values: dict[str, Any], objects: dict[str, Any]) -> Any:
    """The run's own values, with the user's objects in the places that only have their names."""
    values, progress = dict(values), saved.state["trainer"]["progress"]
    if ":" in str(values["eval_env"]) and "eval_env" not in objects:
        raise SettingError(
            "This run's eval_env needs a module, and Canter imports none on a file's word. If you "
            f"trust it, name it: canter.resume(run_dir, eval_env={values['eval_env']!r})."
        )
    if objects.get("workers") == 0 or objects.get("backend") == "process":
        values |= {"backend": "process", "ray_address": None}
    address = values.pop("ray_address", None)
    if address and "ray_address" not in objects and not os.environ.get("RAY_ADDRESS"):
        raise SettingError(
            f"This run was on the Ray cluster at {address!r}, and Canter contacts no host on a "
            "file's word. Name it again, in RAY_ADDRESS or as ray_address."
        )
    for name in values.keys() - objects.keys():
        for lacking in stored_settings.absent(values[name]):
            if name == "loggers":
                warn(f"This run logged to {lacking.name}. To go on with that, pass loggers=[...].")
                values[name] = [x for x in values[name] if not any(stored_settings.absent(x))]
            elif name == "callback":
                warn(
                    f"This run had the callback {lacking.name}, and goes on without it. If that "
                    "changed the training, the run will differ: pass callback=... to resume."
                )
                values[name] = None
            elif name == "dataset" and progress["stored"]:
                values[name] = None  # it is in the replay
            elif name == "prefill" and progress["stored"] >= saved.values["learning_starts"]:
                values[name] = None  # its work is done
            else:
                lacking()
    if not objects.get("eval_freq", True):
        values |= {"eval_env": None, "n_eval_episodes": 5, "eval_log_path": None, "eval_workers": 0}
    trackers = check_loggers("loggers", objects.get("loggers"))
    if trackers and not any(isinstance(x, str | dict) for x in trackers):  # only what it lacked
        named = [x for x in values["loggers"] if isinstance(x, str | dict)]
        objects = objects | {"loggers": named + trackers}
    return values | objects


def _saved_env(saved: SavedModel, run_dir: Any) -> str:
    if saved.env_id is None:
        raise SettingError(
            "This run learnt on an object or a function of yours, and a file never holds code. "
            "Pass it again: canter.resume(run_dir, env=...), or with --env module:Id."
        )
    if ":" in saved.env_id:
        again = command_line("canter", "resume", str(run_dir), "--env", saved.env_id)
        raise SettingError(
            "This run's environment needs a module, and Canter imports none on a file's word. If "
            f"you trust it, name it as env, or: {again}"
        )
    return saved.env_id


def _changes(then: dict[str, Any], now: dict[str, Any]) -> str:
    return "; ".join(f"{k} was {then[k]} and is {x}" for k, x in now.items() if then.get(k, x) != x)


def _say_what_was_changed(model: Model, then: dict[str, float]) -> None:
    if changes := _changes(then, model._constants):
        warn(
            f"{model._env_id} was made again from its id, and its {changes}. If you had "
            "changed it, pass it again: canter.resume(run_dir, env=...)."
        )


def _say_what_differs(model: Model, then: dict[str, Any], episodes: Any) -> None:
    if changes := _changes(then, run_record.machine(model)):
        warn(f"This resume may not be exact to the last bit: {changes}.")
    if not model.replay_episodes:
        warn("With replay_episodes=False new episodes start, so this resume is not exact.")
    elif episodes is None and model._trainer.progress.lifetime:
        warn("The running episodes ended with their processes, so this resume is not exact.")
