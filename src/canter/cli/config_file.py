"""From a YAML, TOML or JSON file, as people save them, to plain values. Nothing is evaluated."""

import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from canter.cli.plain_yaml import parse_yaml
from canter.core.errors import FormatError, MissingFileError, brief

# A string, which stays; then what JSON lacks: a comment, the "_" of 100_000, a trailing comma.
_COMMENT = r"//[^\n]*+|/\*(?>.*?\*/)"
_JSON_EXTRAS = re.compile(
    rf'("(?:\\.|[^"\\\n])*+")|{_COMMENT}|(?<=\d)_(?=\d)|,(?=(?:\s|{_COMMENT})*+[]}}])', re.DOTALL
)


def _parse_json(text: str) -> Any:
    strict = _JSON_EXTRAS.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
    return json.loads(strict, object_pairs_hook=_without_repeats) if strict.strip() else None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key} is given twice. Keep one")
        mapping[key] = value
    return mapping


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".yaml": parse_yaml,
    ".yml": parse_yaml,
    ".toml": tomllib.loads,
    ".json": _parse_json,
}


def read_config(path: Path) -> dict[str, Any]:
    """The file's keys and values. Its suffix says which language it is in."""
    if not path.is_file():
        raise MissingFileError(f"There is no file {path}. Give a YAML, TOML or JSON file.")
    if path.suffix.lower() not in _PARSERS:
        raise FormatError(f"{path} must have a name that ends in .yaml, .yml, .toml or .json.")
    text = _read_text(path).replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    try:
        values = _PARSERS[path.suffix.lower()](text)
    except (ValueError, yaml.YAMLError) as error:
        raise FormatError(_explain(path, text, error)) from None
    except RecursionError:
        raise FormatError(f"{path} is nested too deeply, or holds itself. Flatten it.") from None
    if values is None or values == {}:
        raise FormatError(f"{path} holds no settings. Add some, such as gamma, or leave it out.")
    if not isinstance(values, dict):
        raise FormatError(
            f"{path} must hold names with their values, such as 'gamma: 0.98' in YAML, not "
            f"{brief(values)}."
        )
    return values


def _read_text(path: Path) -> str:
    try:
        return path.read_text(json.detect_encoding(path.read_bytes()))
    except UnicodeError:
        raise FormatError(f"{path} is not Unicode text. Save it as UTF-8.") from None
    except OSError as error:
        raise MissingFileError(f"Could not read {path}: {error.strerror or error}.") from None


def _explain(path: Path, text: str, error: Exception) -> str:
    """The parser's complaint, with the line that it is about, since that shows the key."""
    problem, lines = str(error).partition("\n")[0], text.rstrip().split("\n")
    numbers = []
    if isinstance(error, yaml.MarkedYAMLError):
        problem = ", ".join(filter(None, [error.context, error.problem]))
        numbers = [mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark]
    elif isinstance(error, json.JSONDecodeError):
        problem, numbers = error.msg.removesuffix(" at"), [error.lineno]
    elif isinstance(error, tomllib.TOMLDecodeError):
        problem, _, place = problem.rpartition(" (at ")
        problem = problem.replace("Cannot overwrite a value", "A key is given twice. Keep one")
        numbers = [int(found[1]) if (found := re.match(r"line (\d+)", place)) else len(lines)]
    shown = sorted({min(number, len(lines)) for number in numbers})
    quoted = [f"  line {number}: {brief(lines[number - 1].strip())}" for number in shown]
    return "\n".join([f"{path}: {problem}.", *quoted])
