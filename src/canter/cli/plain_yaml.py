"""YAML as plain values, with numbers read as Python writes them.

PyYAML's own rules are those of YAML 1.1: 3e-4 is text, 010 is 8, 1:30 is 90, and the last of two
equal keys wins in silence. So PyYAML only parses here, and the values are built from its nodes.
"""

import contextlib
import itertools
import math
import re
from typing import Any, NoReturn

import yaml

_MOST_VALUES = 100_000  # a few lines of aliases can stand for billions
_STANDARD = "tag:yaml.org,2002:"
_UNQUOTED = "unquoted"
_TYPES = {"int": int, "float": int | float, "bool": bool, "null": type(None)}
_WORDS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("", "~", "null", "none"), None),
    ".inf": math.inf,
    "+.inf": math.inf,
    "-.inf": -math.inf,
    ".nan": math.nan,
}


class _Composer(yaml.BaseLoader):
    pass


_Composer.add_implicit_resolver(_UNQUOTED, re.compile(""), None)


def parse_yaml(text: str) -> Any:
    root = yaml.compose(text, _Composer)
    return root and _Builder().build(root, "")


class _Builder:
    def __init__(self) -> None:
        self._count = itertools.count()

    def build(self, node: yaml.Node, key: str) -> Any:
        """`key` is the dotted path to the node."""
        if next(self._count) > _MOST_VALUES:
            _refuse(node, f"{key} expands to over {_MOST_VALUES:,} values. Use fewer aliases")
        tag = node.tag.removeprefix(_STANDARD)
        match node:
            case yaml.MappingNode() if tag == "map":
                return self._mapping(node, key)
            case yaml.SequenceNode() if tag == "seq":
                return [self.build(item, key) for item in node.value]
            case yaml.ScalarNode() if tag == "str":
                return node.value
            case yaml.ScalarNode() if tag == _UNQUOTED or tag in _TYPES:
                value = _scalar(node.value)
                if not isinstance(value, _TYPES.get(tag, object)):
                    _refuse(node, f"{key} is tagged !!{tag}, and is none. Remove the tag")
                return value
        shown = node.tag.replace(_STANDARD, "!!")
        _refuse(node, f"{key or 'The file'} has the tag {shown}. Write a plain value")

    def _mapping(self, node: yaml.MappingNode, key: str) -> dict[Any, Any]:
        own: dict[Any, Any] = {}
        merged: dict[Any, Any] = {}
        for name_node, value_node in node.value:
            if not isinstance(name_node, yaml.ScalarNode):
                _refuse(name_node, "A key must be a name")
            name = self.build(name_node, key)
            name = name if type(name) is int else name_node.value  # "on" and "no" are names here
            path = f"{key}.{name}" if key else str(name)
            if name in own:
                _refuse(name_node, f"{path} is given twice. Keep one")
            value = self.build(value_node, path)
            if name != "<<":
                own[name] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    _refuse(name_node, f"{path} must merge names with their values")
                merged = source | merged
        return merged | own


def _scalar(text: str) -> Any:
    for read in (int, lambda digits: int(digits, 0), float):
        with contextlib.suppress(ValueError):
            return read(text)
    return _WORDS.get(text.lower(), text)


def _refuse(node: yaml.Node, problem: str) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
