"""How a slot's episode began and what was done since: enough to play it again."""

from typing import Any

import numpy as np

from canter.core.records import Arrays, State
from canter.envs import atari

MAX_LOGGED_ACTIONS = 30_000


class Journal:
    __slots__ = ("actions", "digest", "origin", "tick", "wrappers")

    def __init__(self, origin: int | State | None, tick: int, wrappers: list[Any]) -> None:
        self.origin = origin  # the seed, or the random state before the reset; None if unknown
        self.wrappers = wrappers  # the state before the reset of each one that has hooks
        self.tick = tick  # of the `Envs`, at the reset
        self.actions: list[Arrays] = []  # whole batches, shared with the other slots
        self.digest = 0  # of the episode's observations


def random_state(env: Any, game: Any) -> State | None:
    """All that decides the next episode. `game` is the Atari game under `env`, if any."""
    generator = _bit_generator(env)
    if generator is None:
        return None
    return {"np_random": generator.state, "emulator": game and atari.emulator_state(game)}


def set_random_state(env: Any, game: Any, state: State) -> bool:
    generator = _bit_generator(env)
    if generator is None or (game is None) != (state["emulator"] is None):
        return False
    generator.state = state["np_random"]
    if game:
        atari.set_emulator_state(game, state["emulator"])
    return True


def _bit_generator(env: Any) -> Any:
    generator = getattr(getattr(env, "np_random", None), "bit_generator", None)
    return generator if isinstance(generator, np.random.PCG64) else None
