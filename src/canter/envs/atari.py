"""The standard preprocessing of Atari games (Mnih et al. 2015), around Gymnasium's own."""

import contextlib
import importlib
import re
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

from canter.core.errors import EnvError, SettingError
from canter.core.settings import flag, real, whole
from canter.envs.interface import MONITORS, class_names, is_bare, layers, name_of, spec_id

_INSTALL = "Install the extra `atari`, or: pip install ale-py opencv-python-headless"


def register(env_id: str) -> None:
    """Have the games registered, if this id may be one of them."""
    certain = env_id.startswith("ALE/") or "NoFrameskip" in env_id
    if certain or re.fullmatch(r"\w+-v[04]", env_id):
        try:
            importlib.import_module("ale_py")
        except ModuleNotFoundError:
            if certain:
                raise EnvError(f"{env_id} is an Atari game. {_INSTALL}") from None


def find_game(env: Any) -> Any:
    *_, inner = layers(env)
    return inner if "AtariEnv" in class_names(inner) else None


def emulator_state(game: Any) -> np.ndarray:
    """With its own random generator, which decides the sticky actions."""
    return np.frombuffer(game.clone_state(include_rng=True).serialize(), np.uint8)


def set_emulator_state(game: Any, state: np.ndarray) -> None:
    game.restore_state(type(game.clone_state())(state.tobytes()))


def is_raw_game(env: Any) -> bool:
    return "AtariEnv" in class_names(env) and is_bare(env) and len(env.observation_space.shape) > 1


class AtariWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Random no-ops at the start, frame skip, 84x84 grey, FIRE to begin, rewards clipped to their
    sign, and an episode's end at each lost life. `info["episode"]` has the whole game's true score.

    Its frame skip, which also removes flicker, replaces the one that the game is registered with.
    """

    def __init__(
        self,
        env: Any,
        noop_max: int = 30,
        frame_skip: int = 4,
        screen_size: int = 84,
        terminal_on_life_loss: bool = True,
        clip_reward: bool = True,
        action_repeat_probability: float = 0.0,
    ) -> None:
        if (game := find_game(env)) is None:
            raise EnvError(f"AtariWrapper needs an Atari game, and {name_of(env)} is none.")
        monitored, frame_skip = MONITORS & class_names(env), whole(1)("frame_skip", frame_skip)
        registered = gymnasium.registry.get(spec_id(env) or "")
        usual = registered.kwargs.get("frameskip") if registered else None
        if game._frameskip not in (1, usual) and frame_skip > 1:
            if frame_skip != 4:
                raise SettingError(
                    "Give the game a frameskip, or AtariWrapper a frame_skip. Not both."
                )
            frame_skip = 1  # the user gave the game its own
        self._game, self._own_skip = game, 1 if frame_skip > 1 else game._frameskip
        if repeat := real(0, 0.999)("action_repeat_probability", action_repeat_probability):
            env = wrappers.StickyAction(env, repeat)
        try:
            with self._skipping():
                env = wrappers.AtariPreprocessing(
                    env,
                    noop_max=whole(0)("noop_max", noop_max),
                    frame_skip=frame_skip,
                    screen_size=whole(1)("screen_size", screen_size),
                    grayscale_newaxis=True,
                )
        except gymnasium.error.DependencyNotInstalled:
            raise EnvError(f"Atari preprocessing needs OpenCV. {_INSTALL}") from None
        super().__init__(env if monitored else wrappers.RecordEpisodeStatistics(env))
        self._by_life = flag("terminal_on_life_loss", terminal_on_life_loss)
        self._clip = flag("clip_reward", clip_reward)
        self._ale, meanings = game.ale, game.get_action_meanings()
        self._opening = [1, 2] if meanings[1] == "FIRE" else []  # some games wait for these
        self._lives, self._playing_on = 0, False

    @contextlib.contextmanager
    def _skipping(self) -> Iterator[None]:
        """Only for a call at a time, since the user may also play the game without this wrapper."""
        before, self._game._frameskip = self._game._frameskip, self._own_skip
        try:
            yield
        finally:
            self._game._frameskip = before

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        with self._skipping():
            return self._reset(seed, options)

    def _reset(self, seed: int | None, options: Any) -> tuple[Any, Any]:
        if self._playing_on and seed is None:
            moves = [0, *self._opening]  # a life was lost: the game itself goes on
        else:
            observation, info = self.env.reset(seed=seed, options=options)
            moves = self._opening
        self._playing_on = False
        for move in moves:
            observation, _, terminated, truncated, info = self.env.step(move)
            if terminated or truncated:
                return self._reset(None, options)
        self._lives = self._ale.lives()
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Any]:
        with self._skipping():
            observation, reward, terminated, truncated, info = self.env.step(action)
        lives, before = self._ale.lives(), self._lives
        self._lives = lives
        # Some games show no lives for a few frames before they are over.
        self._playing_on = self._by_life and 0 < lives < before and not (terminated or truncated)
        reward = float(np.sign(float(reward))) if self._clip else reward
        return observation, reward, terminated or self._playing_on, truncated, info
