"""YAML or JSON text to plain dicts, lists and scalars.

YAML scalars stay text, for the key's type to interpret. YAML's own guesses would read a client named `no` as false,
`1:30` as 90 and `010` as 8.
"""

import json
from collections.abc import Iterator
from typing import Any

import yaml

from replayer.core.errors import InputError

MAX_VALUES = 200_000
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_TAG + name for name in ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value")}


def parse_document(text: str, is_json: bool) -> object:
    try:
        if is_json:
            return json.loads(text, object_pairs_hook=_unique)
        root = yaml.compose(text, yaml.SafeLoader)
        return None if root is None else _plain(root, iter(range(MAX_VALUES)))
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}.") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        advice = " Indent with spaces, not tabs." if r"'\t'" in problem else ""
        if "\xa0" in text:
            advice += " The file has no-break spaces, as text pasted from a page may: make them ordinary spaces."
        raise InputError(f"{place}not valid YAML: {problem}.{advice}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"cannot be read: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise InputError("it is nested too deeply, or an alias refers to itself.") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise InputError(f"the key {key!r} appears twice. Keep one.")
        mapping[key] = value
    return mapping


def _plain(node: yaml.Node, budget: Iterator[int]) -> object:
    # Aliases of aliases multiply, so it is the expanded size that has to be bounded.
    if next(budget, None) is None:
        raise InputError(f"it holds over {MAX_VALUES:,} values once its aliases are expanded. Use fewer aliases.")
    if node.tag not in _PLAIN_TAGS:
        raise InputError(f"line {node.start_mark.line + 1}: the YAML tag {node.tag!r} is not supported. Remove it.")
    if isinstance(node, yaml.MappingNode):
        return _mapping(node, budget)
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, budget) for item in node.value]
    return None if node.tag == _TAG + "null" else node.value


def _mapping(node: yaml.MappingNode, budget: Iterator[int]) -> dict[str, object]:
    own: dict[str, object] = {}
    inherited: dict[str, object] = {}
    lines: dict[str, int] = {}
    for key, value_node in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise InputError(f"line {line}: a key must be a plain word.")
        if key.value in lines:
            raise InputError(f"line {line}: the key {key.value!r} is already on line {lines[key.value]}. Keep one.")
        lines[key.value] = line
        value = _plain(value_node, budget)
        if key.tag != _TAG + "merge":
            own[key.value] = value
            continue
        for parent in value if isinstance(value, list) else [value]:
            if not isinstance(parent, dict):
                raise InputError(f"line {line}: '<<' takes the alias of a mapping, as in '<<: *base'.")
            inherited = parent | inherited
    return inherited | own
