"""All that a user's program can depend on, as plain data. `python -m tests.contract.surface` prints it.

release.json is that output at the last release, and is never edited.
"""

import inspect
import json
import re
from pathlib import Path
from typing import get_args

import msgspec
from typer.testing import CliRunner

import replayer
from replayer.cli import app

SCHEMA = Path(replayer.__file__).parents[1] / "docs" / "scenario.schema.json"


def _help(*words):
    return CliRunner().invoke(app, [*words, "--help"], terminal_width=200).output


def flags():
    """Each command's flags, with whether they take a value."""
    commands = re.findall(r"(?m)^  ([a-z]+)  ", _help().partition("Commands:")[2])
    lines = {name: re.findall(r"(?m)^  (--[\w-]+)( \S)?", _help(name)) for name in commands}
    return {name: sorted(flag + " VALUE" * bool(value) for flag, value in found) for name, found in lines.items()}


def _parameters(function):
    """Positional ones with their place."""
    names = []
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind is each.VAR_KEYWORD:
            names += [name for keys in get_args(each.annotation) for name in keys.__annotations__]
        else:
            names.append(each.name if each.kind is each.KEYWORD_ONLY else f"{place}:{each.name}")
    return sorted(names)


def _paths(node, definitions, prefix=""):
    """Every key of a JSON schema, and every value that it lists."""
    if "$ref" in node:
        node = definitions[node["$ref"].rpartition("/")[2]]
    yield from (f"{prefix}={value}" for value in node.get("enum", ()))
    for key, inner in node.get("properties", {}).items():
        yield f"{prefix}.{key}"
        yield from _paths(inner, definitions, f"{prefix}.{key}")
    for inner in *node.get("anyOf", ()), node.get("items"), node.get("additionalProperties"):
        if isinstance(inner, dict):
            yield from _paths(inner, definitions, prefix)


def keys(schema):
    return sorted(set(_paths(schema, schema["$defs"])))


def surface():
    named = {name: getattr(replayer, name) for name in replayer.__all__}
    records = {name: each for name, each in named.items() if inspect.isclass(each) and issubclass(each, msgspec.Struct)}
    listener = inspect.getmembers(replayer.Listener, inspect.isfunction)
    return {
        "names": {"replayer": sorted(named), "Listener": [f"{name}{_parameters(each)}" for name, each in listener]},
        "flags": flags(),
        "parameters": {name: _parameters(each) for name, each in named.items() if inspect.isfunction(each)},
        "results": {
            name: keys(msgspec.json.schema(each, schema_hook=lambda _: {"type": "object"}))
            for name, each in records.items()
        },
        "scenario": {"scenario": keys(json.loads(SCHEMA.read_text()))},
    }


if __name__ == "__main__":
    print(json.dumps(surface(), indent=0))
