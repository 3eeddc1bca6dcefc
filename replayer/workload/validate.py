"""Plain data to a Scenario, with errors that say where the mistake is and what would be right."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec import inspect

from replayer.core.errors import InputError, suggest
from replayer.core.slo import parse_slos
from replayer.core.units import parse_duration
from replayer.workload.scenario import FORMAT, Client, LogNormal, Scenario, Uniform
from replayer.workload.window import parse_window

# What to call a path such as `clients[0].rate` in a message: the user may have written it as a flag.
Naming = Callable[[str], str]

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?\.?(inf|infinity|nan)", re.IGNORECASE)
_GENERATED_KEYS = ("rate", "arrivals", "cv", "input_tokens", "output_tokens", "stream")
_WORDS = {
    " | null`": "`",
    "`int | object`": "a whole number or a distribution",
    "`bool | float`": "true, false or a share from 0 to 1",
    "`float`": "a number",
    "`int`": "a whole number",
    "`str`": "text",
    "`bool`": "true or false",
    "`object`": "keys with values",
    "`array`": "a list",
    "`null`": "nothing",
    "Object missing required field": "missing the key",
}


def validate(data: object, naming: Naming = str) -> Scenario:
    if not isinstance(data, dict):
        raise InputError("a scenario is a set of keys with values, among them 'clients', the list of its clients.")
    # First, since a newer format's keys would otherwise be reported as mistakes.
    version = str(data.get("format"))
    if re.fullmatch(r"\d{1,9}", version) and int(version) > FORMAT:
        raise InputError(f"format {version} is newer than this replayer, which reads format {FORMAT}. Upgrade it.")
    try:
        scenario = msgspec.convert(_interpret(data, inspect.type_info(Scenario), "", naming), Scenario)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$.")
        for jargon, words in _WORDS.items():
            problem = problem.replace(jargon, words)
        place = f"{naming(path.rstrip('`'))}: " if path else ""
        raise InputError(f"{place}{problem[0].lower()}{problem[1:]}.") from None
    _check_scenario(scenario, naming)
    return scenario


def _alternatives(kind: inspect.Type) -> list[inspect.Type]:
    if isinstance(kind, inspect.Metadata):
        return _alternatives(kind.type)
    if isinstance(kind, inspect.UnionType):
        return [leaf for member in kind.types for leaf in _alternatives(member)]
    return [kind]


def _interpret(value: Any, kind: inspect.Type, path: str, naming: Naming) -> object:
    """`value` as the type that its key calls for. What cannot be read so is left for msgspec to refuse."""
    kinds = _alternatives(kind)
    if isinstance(value, dict):
        structs = [each for each in kinds if isinstance(each, inspect.StructType)]
        return _interpret_keys(value, structs, path, naming) if structs else value
    if isinstance(kinds[0], inspect.VarTupleType) and isinstance(value, str | list | tuple):
        items = [value] if isinstance(value, str) else value
        return [_interpret(item, kinds[0].item_type, f"{path}[{i}]", naming) for i, item in enumerate(items)]
    if value is None or isinstance(value, list | tuple):
        return value
    return _interpret_scalar(str(value), kinds, naming(path))


def _interpret_keys(
    data: dict[str, object], structs: Sequence[inspect.StructType], path: str, naming: Naming
) -> dict[str, object]:
    struct, result = structs[0], dict[str, object]()
    if tag_key := struct.tag_field:
        by_tag = {str(each.tag): each for each in structs}
        if tag_key not in data:
            known = {field.name for each in structs for field in each.fields}
            _refuse_unknown(data, [tag_key, *sorted(known)], path, naming)
            raise InputError(f"{naming(path)}: add the key {tag_key!r}. Choose from: {', '.join(by_tag)}.")
        result[tag_key] = tag = _choose(str(data[tag_key]), list(by_tag), naming(f"{path}.{tag_key}"))
        struct = by_tag[tag]
    fields = {field.name: field.type for field in struct.fields}
    _refuse_unknown(data, [*result, *fields], path, naming)
    for key, value in data.items():
        if key in fields and value is not None:
            result[key] = _interpret(value, fields[key], f"{path}.{key}".lstrip("."), naming)
    return result


def _refuse_unknown(data: dict[str, object], known: Sequence[str], path: str, naming: Naming) -> None:
    for key in data:
        if key not in known:
            place = naming(f"{path}.{key}".lstrip("."))
            raise InputError(f"{place}: unknown key {key!r}. {suggest(str(key), known)}")


def _interpret_scalar(text: str, kinds: Sequence[inspect.Type], place: str) -> object:
    types, word = {type(kind) for kind in kinds}, text.strip().lower()
    if inspect.StrType in types:
        return text
    if isinstance(kinds[0], inspect.LiteralType):
        choices = {str(value): value for value in kinds[0].values}
        return choices[_choose(text, list(choices), place)]
    if inspect.BoolType in types and word in _BOOLEANS:
        return _BOOLEANS[word]
    if not types & {inspect.IntType, inspect.FloatType}:
        return text
    if not _NUMBER.fullmatch(word):
        raise InputError(f"{place}: {text!r} is not a number. Write digits alone, such as 1500 or 0.5.")
    if word.endswith(("inf", "infinity", "nan")) or not math.isfinite(number := float(word)):
        raise InputError(f"{place}: {text} is not a finite number.")
    if inspect.IntType in types and number.is_integer():
        # A float would lose the last digits of a long seed.
        return int(word) if word.isdecimal() else int(number)
    return number


def _choose(text: str, choices: Sequence[str], place: str) -> str:
    if (word := text.strip().lower()) not in choices:
        raise InputError(f"{place}: unknown value {text!r}. {suggest(text, choices)}")
    return word


def _check_scenario(scenario: Scenario, naming: Naming) -> None:
    if scenario.rate is not None and scenario.time_scale is not None:
        raise InputError(f"{naming('rate')} and {naming('time_scale')} both set the speed. Keep one.")
    for path, text in ("duration", scenario.duration), ("search.step_duration", scenario.search.step_duration):
        if text is not None and not parse_duration(text, naming(path)):
            raise InputError(f"{naming(path)}: must be above zero.")
    if scenario.window is not None:
        parse_window(scenario.window, naming("window"))
    parse_slos(scenario.slo)
    for index, client in enumerate(scenario.clients):
        _check_client(client, f"clients[{index}]")
    name, count = Counter(client.name for client in scenario.clients).most_common(1)[0]
    if count > 1:
        raise InputError(f"clients: {count} clients are named {name!r}. Give each its own name.")
    recorded = [client.trace is not None for client in scenario.clients]
    if scenario.duration is None and not any(recorded):
        raise InputError("generated clients need a length of time. Add one, such as 'duration: 10m'.")
    if scenario.duration is not None and all(recorded):
        raise InputError(f"duration: only generated clients use it. Cut a trace with 'window: ..{scenario.duration}'.")


def _check_client(client: Client, path: str) -> None:
    if client.trace is not None:
        for key in _GENERATED_KEYS:
            if getattr(client, key) is not None:
                raise InputError(f"{path}.{key}: a client with a trace takes this from the trace. Remove one of them.")
        return
    if missing := [key for key in ("rate", "input_tokens", "output_tokens") if getattr(client, key) is None]:
        raise InputError(f"{path}: {client.name!r} needs either a trace, or {' and '.join(missing)} to be generated.")
    if client.time_unit is not None:
        raise InputError(f"{path}.time_unit: only a client with a trace has one. Remove it.")
    if (client.arrivals == "gamma") != (client.cv is not None):
        raise InputError(f"{path}: 'arrivals: gamma' and 'cv' go together. Write both, as with 'cv: 2', or neither.")
    for key, lengths in ("input_tokens", client.input_tokens), ("output_tokens", client.output_tokens):
        if isinstance(lengths, LogNormal | Uniform) and lengths.min > lengths.max:
            raise InputError(f"{path}.{key}: min {lengths.min} is above max {lengths.max}.")
        if isinstance(lengths, LogNormal) and not lengths.min <= lengths.median <= lengths.max:
            raise InputError(f"{path}.{key}: the median {lengths.median:g} must lie between min and max.")
