"""A model's settings, read and assigned as its attributes."""

import dataclasses
from types import MappingProxyType
from typing import Any, ClassVar

from canter.api import stored_settings
from canter.api.arguments import Arguments
from canter.api.sb3.habits import Sb3Habits
from canter.api.settings import RunSettings
from canter.core.settings import Settings


class Attributes(Sb3Habits):
    _arguments: ClassVar[Arguments]
    _run: RunSettings

    def _settings(self) -> dict[str, Any]:
        return stored_settings.plain(self._algorithm.config) | stored_settings.plain(self._run)

    def __getattr__(self, name: str) -> Any:
        if name not in self._arguments.fields:
            network = name in ("actor", "critic", "critic_target", "q_net", "q_net_target")
            hint = (
                ". Its networks answer through predict, predict_q_values and get_parameters"
                * network
            )
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}{hint}")
        holder = self._run if name in self._arguments.run_names else self._algorithm.config
        value = getattr(holder, name)
        if isinstance(value, Settings):
            value = stored_settings.plain(holder)[name]
        # Read-only, since a change would be ignored; and a copy, for what lies deeper.
        return MappingProxyType(_copied(value)) if isinstance(value, dict) else _copied(value)

    def __setattr__(self, name: str, value: Any) -> None:
        settable = getattr(getattr(type(self), name, None), "fset", None)
        if name.startswith("_") or settable or not self._arguments.is_assignable(name):
            super().__setattr__(name, value)
        elif name in self._arguments.run_names:
            if name == "tensorboard_log":
                self._refuse_while_learning(name)
            self._run = dataclasses.replace(self._run, **{name: value})
        else:
            config = dataclasses.replace(self._algorithm.config, **{name: value})
            config.check_slots(self.n_envs)
            self._algorithm.config = config

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._arguments.fields]


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if type(value) is list else value
