"""Frozen dataclasses whose fields check themselves and carry their own help."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np

from canter.core.errors import SettingError, SettingTypeError, brief, suggestion

Check = Callable[[str, Any], Any]
"""Takes a setting's name and value; returns the value in its plain form, or raises."""

_ALIASES = {"lr": "learning_rate", "lr_schedule": "learning_rate", "num_envs": "n_envs"}


def setting(default: Any, check: Check, help: str, *, fixed: bool = False) -> Any:
    """A field of a `Settings` class. A fixed one cannot change once the model is built."""
    metadata = {"check": check, "help": help, "fixed": fixed}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Settings:
    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = field.metadata["check"](field.name, getattr(self, field.name))
            object.__setattr__(self, field.name, value)

    @classmethod
    def fields(cls) -> dict[str, dataclasses.Field[Any]]:
        return {field.name: field for field in dataclasses.fields(cls)}

    @classmethod
    def parse(cls, values: Mapping[str, Any], owner: str) -> Self:
        refuse_unknown(values, cls.fields(), owner)
        return cls(**values)

    def refuse(self, names: Iterable[str], need: str) -> None:
        """Raise if one of these settings is set, since without `need` it would do nothing."""
        for name in names:
            field = self.fields()[name]
            if getattr(self, name) != field.metadata["check"](name, field.default):
                raise SettingError(f"{name} needs {need}. Remove it otherwise.")

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.fields()}


@dataclass(frozen=True)
class Absent:
    """Stands for a user's function or class, of which a file holds only the name."""

    setting: str
    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise SettingError(
            f"This model was made with {self.setting}={self.name}, and a saved file never holds "
            f"code. Pass it again, to canter.load or canter.resume: {self.setting}=..."
        )


class Opaque:
    """Holds a user's data, which is no setting to be copied into files."""

    def __init__(self, value: Any) -> None:
        self.value = value


def refuse_unknown(names: Iterable[str], known: Iterable[str], owner: str) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            hint = suggestion(_ALIASES.get(name, name), known)
            raise SettingTypeError(f"{owner} has no setting {name!r}. {hint}")


def _number(name: str, value: Any, wanted: str) -> Any:
    if getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise SettingTypeError(f"{name} must be {wanted}, not {brief(value)}.")
    return value


def whole(low: int, high: float = math.inf) -> Check:
    """An integer in [low, high]. 1e5 and 64.0 are whole."""
    limits = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    wanted = f"a whole number {limits}"

    def check(name: str, value: Any) -> int:
        value = _number(name, value, wanted)
        if not low <= value <= high or value == math.inf or value != int(value):
            raise SettingError(f"{name} must be {wanted}, not {value}.")
        return int(value)

    return check


def real(low: float = -math.inf, high: float = math.inf, *, above: bool = False) -> Check:
    """A finite number in [low, high], or in (low, high] with `above`."""
    wanted = "a finite number"
    if high < math.inf:
        wanted = f"a number {'above' if above else 'from'} {low:g} {'and up ' * above}to {high:g}"
    elif low > -math.inf:
        wanted += f" above {low:g}" if above else f" of at least {low:g}"

    def check(name: str, value: Any) -> float:
        value = float(_number(name, value, wanted))
        if not math.isfinite(value) or not low <= value <= high or (above and value == low):
            raise SettingError(f"{name} must be {wanted}, not {value}.")
        return value

    return check


def flag(name: str, value: Any) -> bool:
    if isinstance(value, int | np.bool_) and value in (0, 1):
        return bool(value)
    raise SettingTypeError(f"{name} must be True or False, not {brief(value)}.")


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise SettingTypeError(f"{name} must be a name, not {brief(value)}.")
    return value


def limit(name: str, value: Any) -> float | None:
    """A positive number, or None (as infinity becomes) for no limit."""
    return None if value is None or value == math.inf else real(0, above=True)(name, value)


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def one_of(*choices: str) -> Check:
    def check(name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise SettingError(f"Unknown {name} {brief(value)}. {suggestion(value, choices)}")
        return value

    return check


def keywords(name: str, value: Any) -> dict[str, Any]:
    """Keyword arguments for some other call; None stands for none."""
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise SettingTypeError(f"{name} must be a dict of names to values, not {brief(value)}.")
    return dict(value)


def nested(cls: type[Settings]) -> Check:
    """A dict of further settings, such as `policy_kwargs`."""
    return lambda name, value: (
        value if isinstance(value, cls) else cls.parse(keywords(name, value), name)
    )
