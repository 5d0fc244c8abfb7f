"""Values as people type them. Nothing is evaluated."""

import ast
import math
from collections.abc import Sequence
from typing import Any

from canter.core.errors import SettingError
from canter.core.settings import whole

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def parse_value(text: str) -> Any:
    """A Python or JSON literal, or `dict(a=1)`. A bare word, or anything else, is text."""
    try:
        return _literal(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return int(text) if text.isdecimal() and len(text) < 20 else text


def _literal(node: Any) -> Any:
    match node:
        case ast.Name(id=word):
            return float(word) if word in ("inf", "nan") else _WORDS.get(word.lower(), word)
        case ast.UnaryOp(op=ast.USub(), operand=ast.Name(id="inf")):
            return -math.inf
        case ast.List(elts=items):
            return [_literal(item) for item in items]
        case ast.Tuple(elts=items):
            return tuple(_literal(item) for item in items)
        case ast.Dict(keys=keys, values=values):
            return {_literal(key): _literal(value) for key, value in zip(keys, values)}
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
            return {keyword.arg: _literal(keyword.value) for keyword in keywords}
    return ast.literal_eval(node)


def parse_settings(assignments: Sequence[str]) -> dict[str, Any]:
    """KEY=VALUE pairs. A dotted key reaches into a dict; a later pair wins."""
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        key = key.strip()
        if not equals or not all(key.split(".")):
            raise SettingError(f"--set takes KEY=VALUE, such as gamma=0.98, not {assignment!r}.")
        value = text if key in ("run_dir", "tensorboard_log") else parse_value(text)
        assign(settings, key, value, replace=True)
    return settings


def assign(settings: dict[str, Any], key: str, value: Any, *, replace: bool) -> None:
    """Set a key, which dots take into nested dicts."""
    *parents, name = key.split(".")
    for parent in parents:
        settings = settings.setdefault(parent, {})
        if not isinstance(settings, dict):
            raise SettingError(f"{key} cannot be set: {parent} is something that is no dict.")
    if name in settings and not replace:
        raise SettingError(f"{key} is given twice. Keep one.")
    settings[name] = value


def parse_seeds(text: str) -> list[int]:
    words = text.strip("[] ").replace(",", " ").split() or [text]
    seeds = [whole(0)("Each of --seeds, as in 0,1,2,", parse_value(word)) for word in words]
    if len(set(seeds)) < len(seeds):
        raise SettingError(f"--seeds {text} has a seed twice, which would give the same run.")
    return seeds
