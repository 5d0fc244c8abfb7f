"""From whatever the user passed as `env` to `Envs`."""

import importlib
import inspect
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import load_env_creator

from canter.core.errors import CanterError, EnvError, SettingError, brief, nearest, suggestion, warn
from canter.core.settings import Absent, optional, refuse_unknown, whole
from canter.envs import atari
from canter.envs.copies import Copies
from canter.envs.frame_stack import FrameStack
from canter.envs.interface import (
    check_interface,
    functional_core,
    is_as_registered,
    is_functional_class,
    is_pure,
    layers,
    name_of,
    old_interface,
    spec_id,
    time_limit,
)
from canter.envs.joint import Casting, Joint, has_agents
from canter.envs.partnered import Partnered
from canter.envs.stepping import Envs
from canter.envs.vector import GymVector, Sb3Vector

_LIMIT = "max_episode_steps"
_EXTRAS = {"box2d": "Box2D", "mujoco": "MuJoCo"}


@dataclass(frozen=True)
class Recipe:
    """How many copies to make, and how to make each."""

    n_envs: int | None = None
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Sequence[Callable[[Any], Any]] = ()
    frame_stack: int | None = None
    atari_preprocessing: bool = True
    casting: Casting = Casting()  # for several agents
    partners: tuple[Sequence[Any], Sequence[Any]] | None = None  # all, and those that take turns
    compiles: bool = True  # a JAX environment, where nothing above needs an ordinary one


def is_instance(source: Any) -> bool:
    """Whether `source` is a live environment, and not a way to make one."""
    if isinstance(source, str | type) or is_pure(source):  # which has no state of its own
        return False
    return hasattr(source, "step") or not callable(source)


def registered_id(source: Any) -> str | None:
    """The id of an environment that was named, or that `gymnasium.make` made."""
    if isinstance(source, str):
        spec = find_spec(source)
        return source if isinstance(spec, _Factory) else spec.id
    return spec_id(source) if is_instance(source) else None


def describing_id(source: Any) -> str | None:
    """The id, with its version and any module, that makes this environment again."""
    if isinstance(source, str):
        return "".join([*source.rpartition(":")[:2], find_spec(source).id])
    return spec_id(source) if is_as_registered(source) else None


def kept_kwargs(kwargs: Mapping[str, Any], made_from: str | None, source: Any) -> dict[str, Any]:
    """A model's `env_kwargs`, if `source` is the same way of making an environment as before.

    `made_from` is the id that they were for, or None if they were for a function.
    """
    if not kwargs or is_instance(source):
        return {}
    if registered_id(source) in (made_from, made_from and made_from.rpartition(":")[2]):
        return dict(kwargs)
    warn(
        f"The model's env_kwargs {brief(dict(kwargs))} were for {made_from or 'a function'}, and "
        f"are not used for {brief(source)}."
    )
    return {}


def make_envs(source: Any, recipe: Recipe) -> Envs:
    owned = not is_instance(source)
    if not owned and recipe.env_kwargs:
        raise SettingError(
            "env_kwargs cannot apply to an environment that is already made. Pass an id or a "
            "function that makes one."
        )
    for value in recipe.env_kwargs.values():
        if isinstance(value, Absent):
            value()
    lead = make_one(source, recipe) if owned else source
    if compiled := _as_compiled(lead, recipe):
        return compiled
    if vector := _as_vector(lead, recipe, owned):
        return vector
    if (count := recipe.n_envs or 1) > 1 and not owned:
        raise SettingError(
            f"n_envs={count} needs several copies, and one instance cannot be copied. Pass a "
            "registered id or a function that makes the environment."
        )
    return Copies([_wrap(lead, recipe), *make_copies(source, recipe, count - 1)], owned=owned)


def make_copies(source: Any, recipe: Recipe, count: int) -> list[Any]:
    """From an id or a function that makes one environment."""
    envs = []
    for _ in range(count):
        if _is_vector(env := make_one(source, recipe)):
            raise SettingError(
                "A worker needs a function that makes one environment, not a vector."
            )
        envs.append(_wrap(env, recipe))
    return envs


def _as_compiled(env: Any, recipe: Recipe) -> Envs | None:
    pure, core = getattr(env, "_pure", None), functional_core(env)
    plain = not (recipe.wrappers or recipe.partners or (recipe.frame_stack or 1) > 1)
    if not (plain and recipe.compiles and (core or type(env).__name__ == "AsGymnasium")):
        return None
    from canter.envs.compiled import Compiled
    from canter.envs.pure import Pure

    return Compiled(pure or Pure(core, name_of(env), time_limit(env)), recipe.n_envs or 1)


def _from_pure(source: Any, kwargs: dict[str, Any]) -> Any:
    from canter.envs.pure import AsGymnasium, Pure

    refuse_unknown(kwargs, [_LIMIT], "A JAX environment that is already made")
    return AsGymnasium(Pure(source, limit=optional(whole(1))(_LIMIT, kwargs.get(_LIMIT))))


def _is_vector(env: Any) -> bool:
    sb3s = all(hasattr(env, name) for name in ("num_envs", "step_async", "step_wait"))
    return sb3s or isinstance(env, gymnasium.vector.VectorEnv)


def _as_vector(env: Any, recipe: Recipe, owned: bool) -> Envs | None:
    if not _is_vector(env):
        return None
    kind = GymVector if isinstance(env, gymnasium.vector.VectorEnv) else Sb3Vector
    if recipe.n_envs not in (None, env.num_envs):
        raise SettingError(
            f"n_envs={recipe.n_envs}, but the vector environment has {env.num_envs} slots. "
            "Leave n_envs out."
        )
    if recipe.partners:
        raise SettingError(
            "Each copy is told its partner: pass one environment, an id or a function."
        )
    if recipe.wrappers or (recipe.frame_stack or 1) > 1:
        raise SettingError(
            "wrappers and frame_stack apply to each copy, and a vector environment's copies are "
            "already made. Wrap them yourself, or pass an id or a function that makes one copy."
        )
    return kind(env, owned=owned)


def _wrap(env: Any, recipe: Recipe) -> Any:
    check_interface(env)
    if any(isinstance(layer, Joint | Partnered) for layer in layers(env)):
        return env  # as `make_envs` once gave it
    frames = recipe.frame_stack
    if (
        recipe.atari_preprocessing
        and not (recipe.wrappers or has_agents(env))
        and atari.is_raw_game(env)
    ):
        env, frames = atari.AtariWrapper(env), frames or 4
    for wrapper in recipe.wrappers:
        env = wrapper(env)
        if not hasattr(env, "step"):
            raise EnvError(f"The wrapper {brief(wrapper)} must return the wrapped environment.")
        check_interface(env)
    if has_agents(env):
        if recipe.partners:
            raise SettingError(
                "PartnerPPO trains one agent, whose partners are in its environment."
            )
        return Joint(env, recipe.casting, frames)
    env = FrameStack(env, frames) if frames and frames > 1 else env
    return Partnered(env, *recipe.partners) if recipe.partners else env


def make_one(source: Any, recipe: Recipe) -> Any:
    kwargs = dict(recipe.env_kwargs)
    if isinstance(source, str):
        return _make_registered(source, kwargs)
    if is_pure(source):
        return _from_pure(source, kwargs)
    return _call(source, kwargs, getattr(source, "__name__", "The environment's function"))


def _call(make: Any, kwargs: dict[str, Any], name: str) -> Any:
    """A time limit that `make` does not take is for the JAX environment that it may make."""
    own = {key: value for key, value in kwargs.items() if key != _LIMIT}
    functional = is_functional_class(make)
    given = own if functional or _misfit(make, kwargs) else kwargs
    _check_arguments(make, given, name, [_LIMIT] * functional)
    if is_pure(made := make(**given)):
        return _from_pure(made, {key: kwargs[key] for key in kwargs.keys() - given.keys()})
    if given.keys() != kwargs.keys():
        getattr(made, "close", bool)()
        _check_arguments(make, kwargs, name)
    return made


def _misfit(make: Any, kwargs: Mapping[str, Any]) -> TypeError | None:
    try:
        inspect.signature(make).bind(**kwargs)
    except ValueError:  # a built-in that does not tell
        return None
    except TypeError as error:
        return error
    return None


def _check_arguments(
    make: Any, kwargs: Mapping[str, Any], name: str, further: Sequence[str] = ()
) -> None:
    if error := _misfit(make, kwargs):
        known = [*inspect.signature(make).parameters, *further]
        unknown = [key for key in kwargs if key not in known]
        hint = suggestion(unknown[0], known) if unknown else ""
        raise SettingError(f"env_kwargs do not fit {name}: {error}. {hint}".strip())


def _make_registered(source: str, kwargs: dict[str, Any]) -> Any:
    spec = find_spec(source)
    if isinstance(spec, _Factory):
        return _call(spec.make, kwargs, source)
    try:
        entry = spec.entry_point
        creator = load_env_creator(entry) if isinstance(entry, str) else entry
        if creator is None:
            raise EnvError(f"{spec.id} is vector-only. Pass gymnasium.make_vec({spec.id!r}).")
        if isinstance(creator, type) and not issubclass(creator, gymnasium.Env):
            raise old_interface(spec.id, "it does not derive from gymnasium.Env")
        own = {key: value for key, value in kwargs.items() if key != _LIMIT}
        _check_arguments(creator, {**spec.kwargs, **own}, spec.id, [_LIMIT])
        # Our own checks cover Gymnasium's, at every step and with the slot's name.
        return gymnasium.make(spec.id, disable_env_checker=True, **kwargs)
    except gymnasium.error.DependencyNotInstalled as error:
        extra = next((extra for extra in _EXTRAS if extra in str(error).lower()), None)
        if extra is None:
            raise EnvError(f"{spec.id} needs another package: {error}") from None
        raise EnvError(
            f'{spec.id} needs {_EXTRAS[extra]}. Install it: pip install "gymnasium[{extra}]"'
        ) from None
    except ImportError as error:
        missing = isinstance(error, ModuleNotFoundError) and str(error.name).partition(".")[0]
        if missing and str(spec.entry_point).startswith("gymnasium."):
            raise EnvError(f"{spec.id} needs another package: pip install {missing}") from None
        # Gymnasium keeps retired ids registered, with a function that says what replaces them.
        if not getattr(spec.entry_point, "__module__", "").startswith("gymnasium."):
            raise
        raise EnvError(f"{spec.id} cannot be made: {error}") from None
    except (AssertionError, LookupError, TypeError, ValueError) as error:
        theirs = str(spec.entry_point).startswith("gymnasium.")
        if isinstance(error, CanterError) or not (kwargs and theirs):
            raise  # from the user's own code, and so with its traceback
        raise SettingError(
            f"{spec.id} refuses the env_kwargs {brief(kwargs)}: {error!r}."
        ) from None


class _Factory(NamedTuple):
    id: str
    make: Callable[..., Any]


def find_spec(source: str) -> Any:
    """The registry's entry for "Id" or "module:Id"; with no version, the newest. Failing that,
    the function "module:name", which is how a PettingZoo environment is named."""
    module, _, env_id = source.rpartition(":")
    if module:
        _import(module, source)
    registry = gymnasium.registry
    if env_id not in registry:
        atari.register(env_id)
    if env_id in registry:
        return registry[env_id]
    name = re.sub(r"-v\d+$", "", env_id)
    versions = [spec for key, spec in registry.items() if re.sub(r"-v\d+$", "", key) == name]
    newest = max(versions, key=lambda spec: spec.version or 0, default=None)
    if newest and name == env_id:
        return newest
    if module and callable(make := getattr(sys.modules[module], env_id, None)):
        return _Factory(env_id, make)
    match = newest.id if newest else nearest(env_id, registry)
    hint = f" Did you mean {match!r}?" if match else ""
    raise EnvError(
        f"No environment is registered as {env_id!r}.{hint} If a module of yours registers it, "
        f"name that too: 'my_module:{env_id}'."
    )


def _import(module: str, source: str) -> None:
    if not all(part.isidentifier() for part in module.split(".")):
        raise EnvError(f"{source!r} should be 'module:Id', with a module name as in an import.")
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports failed
        raise EnvError(
            f"There is no module {module!r} for the environment {source!r}. Install it, or run "
            "from the folder that holds it."
        ) from None
