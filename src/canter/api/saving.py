"""What a model file holds. docs/formats.md describes it."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import canter
from canter.api import stored_settings
from canter.api.arguments import Arguments
from canter.api.settings import RunSettings
from canter.core.errors import ReplayMismatchError, SettingError, UsageError
from canter.core.records import State
from canter.core.spaces import Layout, space_from_state, space_to_state
from canter.envs.make import describing_id, is_instance, kept_kwargs
from canter.run import archive
from canter.run.folder import find_model, model_path

if TYPE_CHECKING:
    from canter.api.model import Model

# These belong to the machine that saved. A file must not choose what a later run opens.
_LOCAL = ("device", "run_dir", "checkpoint_freq", "tensorboard_log", "prefill")
# The saved arrays have no meaning under other values of these.
_STRUCTURAL = ("policy", "normalize", "use_sde", "use_rms_prop", "frame_stack", "preset")
_FREE_OPTIONS = ("optimizer_kwargs", "features_extractor_kwargs")


def save_model(model: "Model", path: Any, replay: bool) -> None:
    settings = {name: value for name, value in model._settings().items() if name not in _LOCAL}
    state = {
        "canter": canter.__version__,
        "algorithm": model._arguments.algorithm,
        "env": model._env_id,
        "observation_space": space_to_state(model.observation_space),
        "action_space": space_to_state(model.action_space),
        "settings": stored_settings.store(settings, tables=True),
        "network_seed": model._network_seed,
        "masked": model._masked,
        "parameters": model.get_parameters(),
        "trainer": model._trainer.get_state(),
        "predictor": model._predictor.get_state(),
        "episodes": model._episodes.get_state(),
    }
    if replay and model._has_replay:
        state["replay"] = replay_contents(model)
    archive.write(model_path(path), state)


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
        self.path, self._state = path, state
        with self._reading():
            self.algorithm = str(state["algorithm"])
            self.env_id = None if state["env"] is None else str(state["env"])
            self.network_seed = int(state["network_seed"])
            self.observations = Layout(space_from_state(state["observation_space"]), "observation")
            self.actions = Layout(space_from_state(state["action_space"]), "action")
            self.parameters = dict(state["parameters"])
            values = stored_settings.restore(state["settings"])
            self._values = {name: value for name, value in values.items() if name not in _LOCAL}

    @classmethod
    def read(cls, path: Any) -> Self:
        found = find_model(path)
        return cls(found, archive.read(found))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except ReplayMismatchError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, AssertionError) as error:
            raise archive.damaged(self.path, error) from None

    def settings(
        self, arguments: Arguments, env: Any, overrides: Mapping[str, Any]
    ) -> tuple[Any, RunSettings]:
        with self._reading():
            before = arguments.split(self._values)
        saved = dict(self._values)
        if env is not None and is_instance(env):
            saved["n_envs"] = None  # an instance has as many slots as it has
        if env is not None and "env_kwargs" not in overrides:
            saved["env_kwargs"] = kept_kwargs(saved["env_kwargs"], self.env_id, env)
        elif env is not None and (is_instance(env) or describing_id(env) != self.env_id):
            saved["env_kwargs"] = {}  # the new ones replace them, and do not add to them
        config, run = arguments.split(stored_settings.with_overrides(saved, overrides))
        self._refuse_changes(before, (config, run))
        options = config.policy_kwargs
        needed = [options.features_extractor_class, options.features_extractor_kwargs]
        needed += [options.activation_fn, *(() if env is None else (run.wrappers, run.env_kwargs))]
        for lacking in stored_settings.absent(needed):
            lacking()
        return config, run

    @staticmethod
    def _refuse_changes(before: tuple[Any, Any], after: tuple[Any, Any]) -> None:
        def structure(config: Any, run: RunSettings) -> dict[str, Any]:
            values, options = config.values() | run.values(), config.policy_kwargs.values()
            kept = {name: values[name] for name in _STRUCTURAL if name in values}
            return kept | {name: options[name] for name in options if name not in _FREE_OPTIONS}

        new = structure(*after)
        for name, old in structure(*before).items():
            if not any(stored_settings.absent(old)) and new[name] != old:
                raise SettingError(
                    f"{name} cannot change on load: the saved weights were learnt with {old!r}."
                )

    def fill(self, model: "Model") -> None:
        """Give a model that was just built all that the saved one had learnt and counted."""
        state, trainer = self._state, model._trainer
        lacks_optimiser = any(stored_settings.absent(model._settings()["policy_kwargs"]))
        with self._reading():
            if lacks_optimiser:  # then the model can predict and be saved, but cannot learn
                trainer.optimiser = tuple(self.parameters["policy.optimizer"].values())
            reseeded, fresh = model.seed != self._values["seed"], trainer.store.get_state()
            trainer.set_state(state["trainer"])
            model._episodes.set_state(state["episodes"])
            model._predictor.set_state(state["predictor"])
            model._masked = bool(state["masked"])
            if "replay" in state:
                trainer.store.set_contents(state["replay"])  # type: ignore[attr-defined]
        try:
            model.set_parameters(self.parameters)
        except SettingError as error:
            raise SettingError(
                f"The arrays in {self.path} do not fit the network or optimiser that these "
                f"settings build. {error}"
            ) from None
        if reseeded:  # then every random number comes from the new seed
            trainer.leave_episodes()
            trainer.store.set_state(fresh or trainer.store.get_state())
