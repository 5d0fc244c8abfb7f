"""Telling a Gymnasium environment from an old Gym one, and looking through wrappers."""

import inspect
from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium.wrappers import TimeLimit

from canter.core.errors import EnvError, brief

MONITORS = frozenset({"Monitor", "VecMonitor", "RecordEpisodeStatistics"})
_HARMLESS = MONITORS | {"TimeLimit", "OrderEnforcing", "PassiveEnvChecker"}


def old_interface(name: str, sign: str) -> EnvError:
    return EnvError(
        f"{name} has the old Gym interface: {sign}. Update it to Gymnasium's: derive from "
        "gymnasium.Env and use gymnasium.spaces; let reset(self, *, seed=None, options=None) "
        "return (observation, info), and step(action) return (observation, reward, terminated, "
        "truncated, info). Or wrap it with shimmy.GymV21CompatibilityV0."
    )


def is_functional_class(source: Any) -> bool:
    return any(cls.__name__ == "FuncEnv" for cls in getattr(source, "__mro__", ()))


def is_pure(source: Any) -> bool:
    """Whether it is a JAX environment, or a pair of one and its parameters."""
    env = source[0] if isinstance(source, tuple) and len(source) == 2 else source
    if isinstance(env, type):
        return False
    gymnax = callable(getattr(type(env), "reset", None)) and hasattr(env, "default_params")
    functional = is_functional_class(type(env))
    return functional or (gymnax and callable(getattr(env, "observation_space", None)))


def functional_core(env: Any) -> Any:
    """The FuncEnv of one of Gymnasium's JAX environments, if nothing around it would be lost."""
    *wrappers, inner = layers(env)
    if any(type(x).__name__ not in _HARMLESS - MONITORS for x in wrappers):
        return None
    methods = (
        getattr(getattr(type(inner), x, None), "__qualname__", "") for x in ("reset", "step")
    )
    plain = all(name.startswith("FunctionalJaxEnv.") for name in methods)
    return inner.func_env if plain and inner.render_mode is None else None


def layers(env: Any) -> Iterator[Any]:
    """The environment and all that it wraps, outermost first."""
    yield env
    if isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        yield from layers(env.env)
    elif "venv" in getattr(env, "__dict__", ()):  # SB3's VecEnvWrapper
        yield from layers(env.venv)


def all_layers(env: Any) -> Iterator[Any]:
    """As `layers`, and on into the copies of a vector environment, if they are in this process."""
    for layer in layers(env):
        yield layer
        if "num_envs" in (own := getattr(layer, "__dict__", {})):
            for copy in own.get("envs", ()):
                yield from layers(copy)


def class_names(env: Any) -> set[str]:
    return {cls.__name__ for layer in all_layers(env) for cls in type(layer).__mro__}


def is_bare(env: Any) -> bool:
    """Whether it has no wrappers but those that `gymnasium.make` adds, and monitors."""
    wrappers = (layer for layer in all_layers(env) if len(list(layers(layer))) > 1)
    return all(type(wrapper).__name__ in _HARMLESS for wrapper in wrappers)


def _innermost(env: Any) -> Any:
    *_, inner = all_layers(env)
    return inner


def spec_id(env: Any) -> str | None:
    return getattr(getattr(_innermost(env), "spec", None), "id", None)


def name_of(env: Any) -> str:
    return spec_id(env) or type(_innermost(env)).__name__


def time_limit(env: Any) -> int | None:
    limits = (layer._max_episode_steps for layer in all_layers(env) if type(layer) is TimeLimit)
    return min(limits, default=None)


def is_as_registered(env: Any) -> bool:
    """Whether `gymnasium.make` with the bare id gives an environment like this one."""
    registered = gymnasium.registry.get(spec_id(env) or "")
    if registered is None or not isinstance(env, gymnasium.Env):
        return False
    *_, inner = layers(env)
    return (
        is_bare(env)
        and time_limit(env) == registered.max_episode_steps
        and repr(_without_rendering(inner.spec.kwargs))
        == repr(_without_rendering(registered.kwargs))
    )


def constants(env: Any) -> dict[str, float]:
    """The public numbers of the environment under all wrappers, such as a pendulum's mass."""
    own = getattr(_innermost(env), "__dict__", {}).items()
    return {name: x for name, x in own if type(x) in (int, float) and not name.startswith("_")}


def _without_rendering(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in kwargs.items() if key != "render_mode"}


def check_interface(env: Any) -> None:
    """Refuse what can be seen to be no Gymnasium environment without running it."""
    name = name_of(env)
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise EnvError(
            f"{brief(env)} is not an environment. Pass a registered id, a gymnasium.Env, a "
            "function that makes one, or a vector environment."
        )
    if hasattr(env, "possible_agents"):
        return  # `Joint` checks it
    for layer in layers(env):
        if not isinstance(layer, gymnasium.Env | gymnasium.Wrapper) and any(
            cls.__module__.partition(".")[0] == "gym" for cls in type(layer).__mro__
        ):
            raise old_interface(name, "it derives from gym.Env")
        try:
            wrapped = layer is not env
            inspect.signature(layer.reset).bind(seed=0, **({"options": None} if wrapped else {}))
        except TypeError:
            raise old_interface(name, "its reset() does not take seed and options") from None
    for attribute in ("observation_space", "action_space"):
        space = getattr(env, attribute, None)
        if space is None:
            raise EnvError(f"{name} has no {attribute}. Set self.{attribute} in its __init__.")
        if type(space).__module__.partition(".")[0] == "gym":
            raise old_interface(name, f"its {attribute} comes from gym.spaces")


def unpack_reset(name: str, result: Any) -> tuple[Any, dict[str, Any]]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise old_interface(name, "its reset() does not return (observation, info)")
    return result


def check_step_error(name: str, error: ValueError) -> None:
    """Name the old interface when four results were unpacked as five, here or in a wrapper."""
    if "(expected 5, got 4)" in str(error):
        raise old_interface(name, "its step() returns 4 values") from None


def find_method(env: Any, name: str) -> Any:
    return next(filter(callable, (getattr(layer, name, None) for layer in layers(env))), None)
