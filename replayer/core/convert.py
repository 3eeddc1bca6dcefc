"""Settings from what a user wrote, with errors that say where the mistake is and what would be right."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from replayer.core.errors import InputError, suggest
from replayer.core.text import printable, spelling
from replayer.core.units import DURATION

# What to call a path such as `clients[0].rate` in a message: the user may have written it as a flag.
Naming = Callable[[str], str]
FILE_KEYS = ("trace", "servegen", "lengths_from", "prompts")
T = TypeVar("T")

_LEAST, _MOST = 1e-12, 1e12  # no setting is beyond these, and no product of a few within them overflows
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?\.?(inf|infinity|nan)", re.IGNORECASE)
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


def convert(data: object, kind: type[T], naming: Naming = str) -> T:
    """Any settings, from what a user wrote."""
    try:
        return msgspec.convert(_interpret(data, inspect.type_info(kind), "", naming), kind)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$.")
        for jargon, words in _WORDS.items():
            problem = problem.replace(jargon, words)
        place = f"{naming(path.rstrip('`'))}: " if path else ""
        raise InputError(f"{place}{problem[0].lower()}{problem[1:]}.") from None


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
        if isinstance(kinds[0], inspect.DictType):
            return {key: _interpret(item, kinds[0].value_type, f"{path}.{key}", naming) for key, item in value.items()}
        structs = [each for each in kinds if isinstance(each, inspect.StructType)]
        return _interpret_keys(value, structs, path, naming) if structs else value
    if isinstance(value, list | tuple):
        kinds = [each for each in kinds if isinstance(each, inspect.VarTupleType)] or kinds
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
    data = _respelled(data, structs, path, naming)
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


def _respelled(
    data: dict[str, object], structs: Sequence[inspect.StructType], path: str, naming: Naming
) -> dict[str, object]:
    """`Input Tokens` is `input_tokens`, as in a trace."""
    names = [structs[0].tag_field or "", *(field.name for each in structs for field in each.fields)]
    known, result = {spelling(name): name for name in names if name}, dict[str, object]()
    for written, value in data.items():
        if (name := known.get(spelling(str(written)), written)) in result:
            raise InputError(f"{naming(f'{path}.{name}'.lstrip('.'))}: the key appears twice. Keep one.")
        result[name] = value
    return result


def _refuse_unknown(data: dict[str, object], known: Sequence[str], path: str, naming: Naming) -> None:
    for key in data:
        if key not in known:
            place = naming(f"{path}.{key}".lstrip("."))
            raise InputError(f"{place}: unknown key {key!r}. {suggest(str(key), known)}")


def _interpret_scalar(text: str, kinds: Sequence[inspect.Type], place: str) -> object:
    types, word = {type(kind) for kind in kinds}, text.strip().lower()
    name = re.sub(r"\[\d+\]$", "", place).rpartition(".")[2].lstrip("-").replace("-", "_")
    if inspect.StrType in types:
        if DURATION.fullmatch((pointed := re.sub(r"(?<=\d),(?=\d\d?(?!\d))", ".", text)).strip().lower()):
            return pointed
        # Labels must match a trace's, whose accents are normalised. A file's name must stay as it is.
        return text if name in (*FILE_KEYS, "folder") else unicodedata.normalize("NFC", text)
    literal = next((kind for kind in kinds if isinstance(kind, inspect.LiteralType)), None)
    if literal and (literal is kinds[0] or word in literal.values):
        choices = {str(value): value for value in literal.values}
        return choices[_choose(re.sub(r"^(\d+)\.0$", r"\1", text), list(choices), place)]
    if inspect.BoolType in types and word in _BOOLEANS:
        return _BOOLEANS[word]
    if not types & {inspect.IntType, inspect.FloatType}:
        return text
    word = _plain_number(word, inspect.FloatType not in types, name in ("median", "mean"), place)
    if inspect.FloatType in types and word.endswith(("%", "x")) and _NUMBER.fullmatch(word[:-1].strip()):
        word = str(float(word[:-1]) / (100 if word.endswith("%") else 1))
    if not _NUMBER.fullmatch(word):
        raise InputError(f"{place}: {text!r} is not a number. Write digits alone, such as 1500 or 0.5.")
    if word.endswith(("inf", "infinity", "nan")) or not math.isfinite(number := float(word)):
        raise InputError(f"{place}: {text} is not a finite number.")
    if number and name != "seed" and not _LEAST <= abs(number) <= _MOST:
        size = "large" if abs(number) > 1 else "small"
        raise InputError(f"{place}: {printable(text, 30)} is too {size}. Check its digits and its unit.")
    if inspect.IntType in types and number.is_integer():
        # A float would lose the last digits of a long seed.
        return int(word) if word.isdecimal() else int(number)
    return number


def _plain_number(word: str, is_whole: bool, is_length: bool, place: str) -> str:
    """Without thousands separators or a decimal comma."""
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", word):
        # A point is for decimals wherever they are allowed. A comma is for thousands only among tokens and counts.
        if is_whole if "." in word else not (is_whole or is_length):
            raise InputError(f"{place}: {word!r} is ambiguous. Write digits alone, such as 1500 or 1.5.")
        return word.replace(",", "")
    if grouped := re.fullmatch(
        r"([1-9]\d{0,2}([ ,.'\u00a0\u2009\u202f\u2019])\d{3}(?:\2\d{3})*)((?!\2)[.,]\d+)?", word
    ):
        return grouped[1].replace(grouped[2], "") + (grouped[3] or "").replace(",", ".")
    return word.replace(",", ".")


def _choose(text: str, choices: Sequence[str], place: str) -> str:
    if (word := text.strip().lower()) not in choices:
        raise InputError(f"{place}: unknown value {text!r}. {suggest(text, choices)}")
    return word
