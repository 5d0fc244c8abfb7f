"""The running statistics of Gymnasium's and SB3's normalising wrappers."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from canter.core.records import State
from canter.envs.interface import all_layers

# Each class's switch for updating them.
_SWITCHES = {
    "NormalizeObservation": "update_running_mean",
    "NormalizeReward": "update_running_mean",
    "VecNormalize": "training",
}
NORMALISERS = frozenset(_SWITCHES)
_KEPT = ("obs_rms", "ret_rms", "return_rms", "discounted_reward")


def normalises(layer: Any) -> bool:
    return type(layer).__name__ in NORMALISERS


def get_statistics(layer: Any) -> State:
    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return copy.deepcopy(getattr(value, "__dict__", value))

    return plain({name: value for name, value in vars(layer).items() if name in _KEPT})


def set_statistics(layer: Any, state: State) -> None:
    def fill(present: dict[str, Any], saved: State) -> None:
        for key in present.keys() & saved.keys():
            if isinstance(saved[key], dict):
                fill(getattr(present[key], "__dict__", present[key]), saved[key])
            else:
                present[key] = copy.deepcopy(saved[key])

    fill(vars(layer), state)


def all_statistics(env: Any) -> list[tuple[str, State]]:
    return [(type(x).__name__, get_statistics(x)) for x in all_layers(env) if normalises(x)]


def adopt_statistics(env: Any, saved: list[tuple[str, State]]) -> None:
    """Wrappers of one class take them in order, and any more of that class the last."""
    left = list(saved)
    for layer in filter(normalises, all_layers(env)):
        if alike := [index for index, (name, _) in enumerate(left) if name == type(layer).__name__]:
            set_statistics(layer, left[alike[0]][1])
            if len(alike) > 1:
                del left[alike[0]]


@contextlib.contextmanager
def frozen_at(env: Any, statistics: list[tuple[str, State]]) -> Iterator[None]:
    """Have `env` normalise with these, and learn none meanwhile."""
    adopt_statistics(env, statistics)
    with contextlib.ExitStack() as stack:
        for layer in filter(normalises, all_layers(env)):
            switch = _SWITCHES[type(layer).__name__]
            stack.callback(setattr, layer, switch, getattr(layer, switch))
            setattr(layer, switch, False)
        yield
