"""SB3's interface for a batch of environments, and the base of its wrappers."""

import abc
import copy
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from canter.core import seeds
from canter.core.errors import MissingPackageError, SettingError, warn
from canter.envs.interface import layers

VecEnvIndices = int | Iterable[int] | None
VecEnvObs = np.ndarray | dict[str, np.ndarray] | tuple[np.ndarray, ...]
VecEnvStepReturn = tuple[VecEnvObs, np.ndarray, np.ndarray, list[dict]]


class VecEnv(abc.ABC):
    """A finished episode is reset at once. Its last observation is in the step's info, as
    "terminal_observation", and "TimeLimit.truncated" says whether it was cut short."""

    _seeds: list[Any]

    def __init__(self, num_envs: int, observation_space: Any, action_space: Any) -> None:
        self.num_envs = num_envs
        self.observation_space, self.action_space = observation_space, action_space
        self.reset_infos: list[dict[str, Any]] = [{} for _ in range(num_envs)]
        self._reset_seeds()
        self._reset_options()
        try:
            self.render_mode = self.get_attr("render_mode")[0]
        except (AttributeError, NotImplementedError, LookupError, TypeError):
            self.render_mode = None
        self.metadata: dict[str, Any] = {
            "render_modes": [self.render_mode] * bool(self.render_mode)
        }

    @abc.abstractmethod
    def reset(self) -> Any: ...

    @abc.abstractmethod
    def step_async(self, actions: Any) -> None: ...

    @abc.abstractmethod
    def step_wait(self) -> Any:
        """Observations, rewards, dones and infos."""

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]: ...

    @abc.abstractmethod
    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None: ...

    @abc.abstractmethod
    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]: ...

    @abc.abstractmethod
    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]: ...

    def step(self, actions: Any) -> Any:
        self.step_async(actions)
        return self.step_wait()

    def has_attr(self, attr_name: str) -> bool:
        try:
            self.get_attr(attr_name)
        except AttributeError:
            return False
        return True

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """For the next reset, at which copy i gets `seed + i`."""
        first = seeds.fresh_seed() if seed is None else int(seed)
        self._seeds = [first + slot for slot in range(self.num_envs)]
        return self._seeds

    def set_options(self, options: Any = None) -> None:
        """For the next reset: a dict for all copies, or a list with one for each."""
        given = options if isinstance(options, list) else [options or {}] * self.num_envs
        if len(given) != self.num_envs:
            raise SettingError(f"There are {len(given)} options for {self.num_envs} environments.")
        self._options = [copy.deepcopy(each) for each in given]

    def _reset_seeds(self) -> None:
        self._seeds = [None] * self.num_envs

    def _reset_options(self) -> None:
        self.set_options()

    def _get_indices(self, indices: VecEnvIndices) -> list[int]:
        slots = range(self.num_envs)
        if indices is None:
            return list(slots)
        return [slots[i] for i in (indices if isinstance(indices, Iterable) else [indices])]

    def get_images(self) -> Sequence[Any]:
        return self.env_method("render")

    def render(self, mode: str | None = None) -> np.ndarray | None:
        """Pictures are tiled into one, which the mode "human" shows in a window."""
        own = self.render_mode
        if own is None or mode not in (None, own, "human" if own == "rgb_array" else own):
            warn(f"The render_mode is {own!r}. Make the environments with the one that you need.")
        elif own != "rgb_array":
            self.env_method("render")
        elif mode == "human":
            _show(tile_images(self.get_images()))
        else:
            return tile_images(self.get_images())
        return None

    @property
    def unwrapped(self) -> "VecEnv":
        return list(layers(self))[-1]


def tile_images(images: Sequence[Any]) -> np.ndarray:
    """In a grid that is as near square as can be, with black in the places left over."""
    rows = math.ceil(math.sqrt(len(images)))
    columns = -(-len(images) // rows)
    cells = [*images, *[np.zeros_like(images[0])] * (rows * columns - len(images))]
    return np.vstack([np.hstack(cells[at : at + columns]) for at in range(0, len(cells), columns)])


def _show(image: np.ndarray) -> None:
    try:
        import pygame
    except ModuleNotFoundError:
        raise MissingPackageError("A window needs: pip install pygame-ce") from None
    surface = pygame.surfarray.make_surface(image.swapaxes(0, 1))
    pygame.display.init()
    window = pygame.display.get_surface()
    if window is None or window.get_size() != surface.get_size():
        window = pygame.display.set_mode(surface.get_size())
    window.blit(surface, (0, 0))
    pygame.event.pump()
    pygame.display.flip()


class VecEnvWrapper(VecEnv):
    """Write `reset` and `step_wait`. All else, attributes too, is that of `venv`."""

    def __init__(self, venv: Any, observation_space: Any = None, action_space: Any = None) -> None:
        if not hasattr(venv, "step_wait"):
            raise SettingError(
                f"{type(self).__name__} wraps a VecEnv. Use DummyVecEnv([lambda: env]) around a "
                "plain environment."
            )
        self.venv, self.num_envs = venv, venv.num_envs
        self.observation_space = (
            venv.observation_space if observation_space is None else observation_space
        )
        self.action_space = venv.action_space if action_space is None else action_space

    def step_async(self, actions: Any) -> None:
        self.venv.step_async(actions)

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        return self.venv.seed(seed)

    def set_options(self, options: Any = None) -> None:
        self.venv.set_options(options)

    def close(self) -> None:
        self.venv.close()

    def render(self, mode: str | None = None) -> np.ndarray | None:
        return self.venv.render(mode)

    def get_images(self) -> Sequence[Any]:
        return self.venv.get_images()

    def has_attr(self, attr_name: str) -> bool:
        return self.venv.has_attr(attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self.venv.get_attr(attr_name, indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self.venv.set_attr(attr_name, value, indices)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        return self.venv.env_method(method_name, *args, indices=indices, **kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return self.venv.env_is_wrapped(wrapper_class, indices)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "venv" not in self.__dict__:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self.venv, name)


class OfCopies(VecEnv):
    """A VecEnv of Gymnasium environments, wherever they are. `_reach` is how it gets to them."""

    moves = 0  # resets and steps, by which a model sees that its episodes are gone

    @abc.abstractmethod
    def _reach(self, indices: VecEnvIndices, action: str, *arguments: Any) -> list[Any]:
        """`envs.reach.reach(copy, action, *arguments)` for each of these copies."""

    def has_attr(self, attr_name: str) -> bool:
        return all(self._reach(None, "has", attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._reach(indices, "get", attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """On the wrapper or environment that has it; failing that, on the outermost."""
        self._reach(indices, "set", attr_name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        return self._reach(indices, "call", method_name, args, kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return self._reach(indices, "wrapped", wrapper_class)
