"""Callbacks with SB3's hooks and attributes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from canter.api.logger import Logger
from canter.core.errors import SettingTypeError, brief, warn
from canter.core.records import State

_HOOKS = (
    "init_callback",
    "on_training_start",
    "on_rollout_start",
    "on_step",
    "on_rollout_end",
    "on_training_end",
)


def goes_on(answer: Any) -> bool:
    """Only False stops a run, so that a forgotten `return` does not."""
    return answer is not False and answer is not np.False_


class BaseCallback:
    """Override the hooks that you need. `_on_step` stops the run by returning False."""

    model: Any
    n_calls = 0  # calls of `_on_step`: one for each step of the whole batch of environments
    num_timesteps = 0
    verbose = 0
    parent: Any = None  # the event callback that triggers this one

    def __init__(self, verbose: int = 0) -> None:
        self.verbose = verbose
        self.locals: dict[str, Any] = {}
        self.globals: dict[str, Any] = {}

    @property
    def logger(self) -> Logger:
        return self.model.logger

    @property
    def training_env(self) -> Any:
        return self.model.get_env()

    def update_locals(self, locals_: dict[str, Any]) -> None:
        """For a loop of your own. `learn` keeps `self.locals` current by itself."""
        if locals_ is not self.locals:
            self.locals.update(locals_)
        self.update_child_locals(locals_)

    def update_child_locals(self, locals_: dict[str, Any]) -> None:
        for child in self._children():
            child.update_locals(locals_)

    def init_callback(self, model: Any) -> None:
        self.model = model
        self._init_callback()

    def on_training_start(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        self.locals, self.globals = locals_, globals_
        self.num_timesteps = self.model.num_timesteps
        self._on_training_start()

    def on_rollout_start(self) -> None:
        self._on_rollout_start()

    def on_step(self) -> bool:
        self.n_calls += 1
        self.num_timesteps = self.model.num_timesteps
        return goes_on(self._on_step())

    def on_rollout_end(self) -> None:
        self._on_rollout_end()

    def on_training_end(self) -> None:
        self._on_training_end()

    def get_state(self) -> State:
        """What a checkpoint should keep of your own: numbers, text, arrays, lists and dicts."""
        return {}

    def set_state(self, state: State) -> None:
        """On a resume, after `_on_training_start`."""

    def _children(self) -> Sequence[Any]:
        return ()

    def _init_callback(self) -> None:
        """`self.model` has been set."""

    def _on_training_start(self) -> None:
        """Before the first rollout."""

    def _on_rollout_start(self) -> None:
        """Before a rollout, and after the update on the one before it."""

    def _on_step(self) -> bool | None:
        """After every step of the environments."""
        return True

    def _on_rollout_end(self) -> None:
        """After a rollout, and before the update on it."""

    def _on_training_end(self) -> None:
        """The budget is spent, or a callback stopped the run."""


class ConvertCallback(BaseCallback):
    """Calls `function(locals, globals)` after every step."""

    def __init__(self, callback: Callable[..., Any] | None, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.callback = callback

    def _on_step(self) -> bool | None:
        return self.callback(self.locals, self.globals) if self.callback else True


class CallbackList(BaseCallback):
    """Runs callbacks in order. All of them see the step on which one stops the run."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        super().__init__()
        self.callbacks = [as_callback(callback) for callback in callbacks]

    def _each(self, hook: str, *args: Any) -> list[Any]:
        return [getattr(callback, hook)(*args) for callback in self.callbacks]

    def _children(self) -> Sequence[Any]:
        return self.callbacks

    def _init_callback(self) -> None:
        for callback in self.callbacks:
            callback.parent = self.parent
        self._each("init_callback", self.model)

    def _on_training_start(self) -> None:
        self._each("on_training_start", self.locals, self.globals)

    def _on_rollout_start(self) -> None:
        self._each("on_rollout_start")

    def _on_step(self) -> bool:
        return all(map(goes_on, self._each("on_step")))

    def _on_rollout_end(self) -> None:
        self._each("on_rollout_end")

    def _on_training_end(self) -> None:
        self._each("on_training_end")


class EventCallback(BaseCallback):
    """Runs `callback` whenever a subclass calls `_on_event`."""

    def __init__(self, callback: Any = None, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.callback = None if callback is None else as_callback(callback)

    def _children(self) -> Sequence[Any]:
        return [self.callback] if self.callback else []

    def init_callback(self, model: Any) -> None:
        super().init_callback(model)
        for child in self._children():
            child.parent = self
            child.init_callback(model)

    def on_training_start(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        super().on_training_start(locals_, globals_)
        for child in self._children():
            child.on_training_start(locals_, globals_)

    def _on_event(self) -> bool:
        return self.callback is None or goes_on(self.callback.on_step())


def callback_state(callback: Any) -> State:
    if not isinstance(callback, BaseCallback):
        return {"class": type(callback).__name__}
    return {
        "class": type(callback).__name__,
        "n_calls": callback.n_calls,
        "own": callback.get_state(),
        "children": [callback_state(child) for child in callback._children()],
    }


def restore_callback(callback: Any, state: State) -> None:
    """Each callback gets the state of the first one of its class that the run had."""

    def saved(state: State) -> list[State]:
        return [state, *(x for child in state.get("children", ()) for x in saved(child))]

    def give(callback: Any) -> None:
        own = next((x for x in left if x["class"] == type(callback).__name__), None)
        left[:] = [x for x in left if x is not own]
        if isinstance(callback, BaseCallback):
            if own:
                callback.n_calls = own["n_calls"]
                callback.set_state(own["own"])
            for child in callback._children():
                give(child)

    left = saved(state)
    give(callback)
    if lost := [x["class"] for x in left if x["class"] not in ("CallbackList", "ConvertCallback")]:
        warn(f"This run had the callback {lost[0]}, and goes on without it.")


def as_callback(callback: Any) -> BaseCallback:
    if isinstance(callback, list | tuple):
        return CallbackList(callback)
    if isinstance(callback, type):
        raise SettingTypeError(f"Pass a callback, not its class: {callback.__name__}(...).")
    if all(hasattr(callback, hook) for hook in _HOOKS):
        return callback
    if callable(callback):
        return ConvertCallback(callback)
    raise SettingTypeError(
        "callback must be a BaseCallback, a function of (locals, globals), or a list of them, "
        f"not {brief(callback)}."
    )
