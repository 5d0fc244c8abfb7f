"""An environment that is told its partner between episodes, and says which it has."""

from collections.abc import Sequence
from typing import Any

import gymnasium
from gymnasium import spaces

from canter.core.errors import EnvError
from canter.core.records import PARTS, State
from canter.envs.interface import find_method, name_of, unpack_reset


class Partnered(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Observes (the environment's observation, the partner's number among `partners`).

    The `active` ones take turns. Training says whose turn it is, and otherwise each episode is one.
    At a reset with a seed, `turn` says who begins.
    """

    def __init__(self, env: Any, partners: Sequence[Any], active: Sequence[Any]) -> None:
        super().__init__(env)
        self._tell = find_method(env, "set_partner")
        if self._tell is None and len(partners) > 1:
            raise EnvError(
                f"With several partners, {name_of(env)} needs a method set_partner(partner). It is "
                "called before each reset."
            )
        self._partners, self._active = list(partners), list(active)
        self.observation_space = spaces.Tuple(
            [env.observation_space, spaces.Discrete(len(partners))]
        )
        self.turn: int | None = None
        self._began, self._seat = 0, 0  # the turn that the episode began in, and who in `active`
        self.midway = False

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        # After any change of turn comes the next partner, and not the one whose turn it is: long
        # episodes could otherwise always end in the same few partners' turns.
        if seed is not None:
            self._seat, self._began = (self.turn or 0) % len(self._active), 0
        elif self.turn != self._began:
            self._seat, self._began = (self._seat + 1) % len(self._active), self.turn or 0
        if self._tell:
            if self.midway:  # a run that starts anew leaves its episode
                self.env.reset(seed=seed)
            self._tell(self._active[self._seat])
        self.midway = False
        self._number = self._partners.index(self._active[self._seat])
        observation, info = unpack_reset(
            name_of(self.env), self.env.reset(seed=seed, options=options)
        )
        return (observation, self._number), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Any]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.midway = not (terminated or truncated)
        if not self.midway:
            info = {**info, PARTS: {self._active[self._seat]: None}}
        return (observation, self._number), reward, terminated, truncated, info

    def parts(self, reward: float) -> dict[Any, float]:
        return {self._active[self._seat]: reward}

    def get_state(self) -> State:
        return {"turn": self.turn, "began": self._began, "seat": self._seat}

    def set_state(self, state: State) -> None:
        self.turn, self._began, self._seat = state["turn"], state["began"], state["seat"]
        self._number = self._partners.index(self._active[self._seat % len(self._active)])
