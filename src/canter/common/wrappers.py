"""sb3-contrib's wrappers."""

from collections.abc import Callable
from typing import Any

import gymnasium

from canter.core.errors import SettingError, brief
from canter.envs.interface import find_method

__all__ = ["ActionMasker"]


class ActionMasker(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Offers `action_masks()`, from a function of the environment or the name of its method."""

    def __init__(self, env: Any, action_mask_fn: str | Callable[[Any], Any]) -> None:
        super().__init__(env)
        named = isinstance(action_mask_fn, str)
        self._method = find_method(env, str(action_mask_fn)) if named else None
        self._function: Any = action_mask_fn
        if not callable(self._method if named else action_mask_fn):
            raise SettingError(
                f"{brief(action_mask_fn)} is no function, or method of the environment."
            )

    def action_masks(self) -> Any:
        return self._method() if self._method else self._function(self.env)
