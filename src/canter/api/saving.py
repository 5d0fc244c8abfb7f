"""What a model file holds. docs/formats.md describes it."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import canter
from canter.api import stored_settings
from canter.api.arguments import Arguments
from canter.api.lineup import Lineup
from canter.api.sb3 import statistics
from canter.api.sb3.loading import ARGUMENTS
from canter.api.settings import RunSettings
from canter.core.errors import (
    FormatError,
    MissingFileError,
    NewerFormatError,
    ReplayMismatchError,
    SettingError,
    UsageError,
    warn,
)
from canter.core.normalising import check_normalize
from canter.core.records import State
from canter.core.roster import Roster
from canter.core.settings import refuse_unknown
from canter.core.spaces import Layout, space_from_state, space_to_state
from canter.envs.make import describing_id, is_instance, kept_kwargs
from canter.nets.layers import at_most
from canter.run import archive
from canter.run.folder import RunFolder, find_model, model_path

if TYPE_CHECKING:
    from canter.api.model import Model

# These belong to the machine that saved. A file must not choose what a later run opens.
LOCAL = (
    *("device", "run_dir", "checkpoint_freq", "keep_checkpoints"),
    *("tensorboard_log", "loggers", "prefill", "dataset", "n_devices", "backend", "ray_address"),
)
# The saved arrays have no meaning under other values of these.
_STRUCTURAL = (
    "policy",
    "normalize",
    "use_sde",
    "use_rms_prop",
    "frame_stack",
    "preset",
    "value_rescaling",
    "asynchronous",
    "central_critic",
)
_OF_WORKERS = ("step_timeout", "max_restarts", "replay_shards")
_NEEDED = ("features_extractor_class", "features_extractor_kwargs", "activation_fn")
_FREE_OPTIONS = ("optimizer_kwargs", "features_extractor_kwargs")


def model_state(model: "Model") -> State:
    settings = {name: value for name, value in model._settings().items() if name not in LOCAL}
    return {
        "canter": canter.__version__,
        "algorithm": model._arguments.algorithm,
        "env": model._env_id,
        "observation_space": space_to_state(model._observations.space),
        "action_space": space_to_state(model._actions.space),
        "settings": stored_settings.store(settings, tables=True),
        "network_seed": model._network_seed,
        "team": model._lineup and model._lineup.get_state(),
        "masked": model._masked,
        "vec_normalize": model._outer_statistics(),
        "parameters": model.get_parameters(),
        "trainer": model._trainer.get_state(),
        "predictor": model._predictor.get_state(),
        "episodes": model._episodes.get_state(),
    }


def save_model(model: "Model", path: Any, replay: bool) -> None:
    with model._timing("saving"):
        more = {"replay": replay_contents(model)} if replay and model._has_replay else {}
        target = archive.open_file(path, "write") or model_path(path)
        archive.write(target, model_state(model) | more)


def replay_state(model: "Model") -> State:
    """What a replay's own file holds."""
    return {
        "observation_space": space_to_state(model._observations.space),
        "action_space": space_to_state(model._actions.space),
        "moment": model._trainer.moment,
        "gradient_steps": model._trainer.progress.gradient_steps,
        "replay": replay_contents(model),
    }


def replay_contents(model: "Model") -> State:
    store: Any = model._trainer.store
    if (contents := store.contents()) is None:
        raise UsageError("This model has no replay to save: it was loaded without one.")
    return contents


class Parked:
    """The store of a model with no environment. It keeps what was loaded, for the next save."""

    added = 0
    _state: Any = None
    _contents: Any = None

    def get_state(self) -> State:
        return self._state

    def set_state(self, state: State) -> None:
        self._state = state

    def contents(self) -> State | None:
        return self._contents

    def set_contents(self, contents: State) -> None:
        self._contents = contents

    def interrupt(self) -> None:
        """Nothing is due: with no running episodes saved, the next run interrupts the replay."""


class SavedModel:
    def __init__(self, path: Path, state: State) -> None:
        self.path, self.state = path, state
        with self.reading():
            self.algorithm = str(state["algorithm"])
            self.env_id = None if state["env"] is None else str(state["env"])
            self.network_seed = int(state["network_seed"])
            self.observations = Layout(space_from_state(state["observation_space"]), "observation")
            self.actions = Layout(space_from_state(state["action_space"]), "action")
            self.parameters = dict(state["parameters"])
            values = stored_settings.restore(state["settings"])
            self.values = {name: value for name, value in values.items() if name not in LOCAL}

    @classmethod
    def read(cls, path: Any) -> "SavedModel":
        file = archive.open_file(path, "read")
        found = Path(str(getattr(path, "name", "<file>"))) if file else find_model(path)
        if isinstance(found, RunFolder):
            return _furthest(found)
        if archive.is_sb3_model(file or found):
            from canter.api.sb3.importing import Sb3Model

            return Sb3Model(found, file or found)
        return cls(found, archive.read(found, file=file))

    def adapt(self, observations: Layout) -> None:
        """To the environment's own form of the observation, where the file leaves that open."""

    def absorb(self, source: Any) -> None:
        """Take a VecNormalize's statistics inside: from its file, or for True the model's own."""
        state = self.state
        found = state.get("vec_normalize") if source is True else statistics.read(source)
        if not found or self.values["normalize"] or state.get("team"):
            cause = "normalises already" if found else "holds no statistics: give their path"
            raise SettingError(f"vec_normalize does not apply, since {self.path} {cause}.")
        gamma, theirs = self.values.get("gamma"), found["options"]
        if theirs["norm_reward"] and gamma not in (None, theirs["gamma"]):
            warn(
                f"Further rewards are scaled by the return at gamma={gamma}, not {theirs['gamma']}."
            )
        how, arrays = statistics.as_normalize(found, self.observations)
        if normalize := check_normalize("normalize", how):
            self.values["normalize"], self.parameters["normalize"] = normalize, arrays
            state["trainer"]["normaliser"] = {"running": [], "waiting": []}
        state["vec_normalize"] = state["trainer"]["collector"] = None

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except ReplayMismatchError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, AssertionError) as error:
            raise archive.damaged(self.path, error) from None

    @contextlib.contextmanager
    def bounding_networks(self) -> Iterator[None]:
        """With some room, so that a network of merely another shape gets the better message."""
        with self.reading():
            held = sum(array.size for array in self.parameters["policy"].values())
        try:
            with at_most(4 * held + 2**20):
                yield
        except FormatError as error:
            raise archive.damaged(self.path, error) from None

    def settings(
        self, arguments: Arguments, env: Any, overrides: Mapping[str, Any]
    ) -> tuple[Any, RunSettings]:
        with self.reading():
            before = arguments.split(self.values)
        saved = dict(self.values)
        if overrides.get("workers") == 0:  # then what only workers have goes with them
            saved = {k: x for k, x in saved.items() if k not in _OF_WORKERS}
        if env is not None and is_instance(env):
            saved["n_envs"] = None  # an instance has as many slots as it has
        if env is not None and "env_kwargs" not in overrides:
            saved["env_kwargs"] = kept_kwargs(saved["env_kwargs"], self.env_id, env)
        elif env is not None and (is_instance(env) or describing_id(env) != self.env_id):
            saved["env_kwargs"] = {}  # the new ones replace them, and do not add to them
        refuse_unknown(overrides, [*arguments.fields, *ARGUMENTS, *_lacking(saved)], "load")
        config, run = arguments.split(stored_settings.with_overrides(saved, overrides))
        self._refuse_changes(before, (config, run))
        options = _options(config)
        needed = [options.get(name) for name in _NEEDED]
        needed += [] if env is None else [run.wrappers, run.env_kwargs]
        for lacking in stored_settings.absent(needed):
            lacking()
        return config, run

    @staticmethod
    def _refuse_changes(before: tuple[Any, Any], after: tuple[Any, Any]) -> None:
        def structure(config: Any, run: RunSettings) -> dict[str, Any]:
            values, options = config.values() | run.values(), _options(config)
            kept = {name: values[name] for name in _STRUCTURAL if name in values}
            return kept | {name: options[name] for name in options if name not in _FREE_OPTIONS}

        new = structure(*after)
        for name, old in structure(*before).items():
            if not any(stored_settings.absent(old)) and new[name] != old:
                raise SettingError(
                    f"{name} cannot change on load: the saved weights were learnt with {old!r}."
                )

    def lineup(self, run: RunSettings) -> Lineup | None:
        with self.reading():
            roster = (team := self.state.get("team")) and Roster.from_state(team["roster"])
        return Lineup(roster, run, team) if roster else None

    def fill(self, model: "Model") -> None:
        """Give a model that was just built all that the saved one had learnt and counted."""
        state, trainer = self.state, model._trainer
        lacks_optimiser = any(stored_settings.absent(model._settings().get("policy_kwargs")))
        with self.reading():
            if lacks_optimiser:  # then the model can predict and be saved, but cannot learn
                trainer.optimiser = tuple(self.parameters["policy.optimizer"].values())
        try:
            model.set_parameters(self.parameters)
        except SettingError as error:
            raise SettingError(
                f"The arrays in {self.path} do not fit the network or optimiser that these "
                f"settings build. {error}"
            ) from None
        with self.reading():
            reseeded, fresh = model.seed != self.values["seed"], trainer.store.get_state()
            trainer.set_state(state["trainer"])
            model._episodes.set_state(state["episodes"])
            model._predictor.set_state(state["predictor"])
            model._masked, model._vec_statistics = bool(state["masked"]), state.get("vec_normalize")
            if "replay" in state:
                trainer.store.set_contents(state["replay"])  # type: ignore[attr-defined]
        recast = (
            "frozen",
            "active_partners",
            "replay_mode",
            "plan_horizon",
        )  # which episodes depend on
        if any(model._settings().get(x) != self.values[x] for x in recast if x in self.values):
            trainer.leave_episodes()
        if model._has_replay and model._envs and "replay" not in state:
            self._find_replay(model)
        if reseeded:  # then every random number comes from the new seed
            trainer.leave_episodes()
            learnt = {
                key: x for key, x in (trainer.store.get_state() or {}).items() if key == "notes"
            }
            trainer.store.set_state(fresh | learnt if fresh else trainer.store.get_state())

    def _find_replay(self, model: "Model") -> None:
        """A run folder keeps one, beside its newest checkpoint."""
        trainer: Any = model._trainer
        folder = RunFolder(self.path.parent.parent if "run" in self.state else self.path.parent)
        belongs = self.path.absolute() in (folder.model, *folder.list_checkpoints())
        files = folder.list_checkpoints(".replay") if belongs else []
        moment = list(trainer.moment), trainer.progress.gradient_steps
        for file in sorted(files, key=lambda file: file.stem != self.path.stem):
            try:
                found = archive.read(file, "replay")
                with self.reading():
                    trainer.store.set_contents(found["replay"])
            except (FormatError, ReplayMismatchError) as error:
                warn(f"{file} was not used. {error}")
                continue
            if (list(found["moment"]), found["gradient_steps"]) != moment:
                trainer.leave_episodes()
                model._inexact = f"the replay is that of {file.name}, and new episodes start"
            return
        if self.state["trainer"]["progress"]["stored"]:
            model._inexact = "the model was saved without its replay, which must fill again first"


def _lacking(values: Mapping[str, Any]) -> list[str]:
    return [each.setting for each in stored_settings.absent(dict(values))]


def _options(config: Any) -> dict[str, Any]:
    return config.policy_kwargs.values() if hasattr(config, "policy_kwargs") else {}


def newest_checkpoint(folder: RunFolder) -> SavedModel:
    return _first_whole(folder.list_checkpoints())


def _first_whole(paths: list[Path]) -> SavedModel:
    for path, earlier in itertools.pairwise(paths):
        try:
            return SavedModel(path, archive.read(path))
        except NewerFormatError:
            raise
        except FormatError:
            warn(f"{path} is damaged, so the one before it is used: {earlier}.")
    return SavedModel(paths[-1], archive.read(paths[-1]))


def _furthest(folder: RunFolder) -> SavedModel:
    """Of a run's whole models, the one that has learnt the most."""
    groups = [[folder.model], folder.list_checkpoints(), [folder.rescued]]
    found, failures = [], []
    for paths in groups:
        try:
            found += [_first_whole(paths)] if paths and paths[0].is_file() else []
        except NewerFormatError:
            raise
        except FormatError as error:
            failures.append(error)
    if not found:
        raise (*failures, MissingFileError(f"The run in {folder.path} has saved no model yet."))[0]
    with found[0].reading():
        chosen = max(found, key=lambda saved: saved.state["trainer"]["progress"]["gradient_steps"])
    for failure in failures:
        warn(f"{failure} Canter uses {chosen.path}.")
    return chosen
