"""An option is a field of a Settings struct. Its flag, keyword argument, scenario key and schema all come from that.

Light to import, since `--help` needs it.
"""

import inspect
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

from msgspec import Meta, Struct

from replayer.core.convert import convert
from replayer.core.errors import InputError, flag_name, suggest

# From what the user gave and the flag's name, to the field's value. A repeatable option gets a list.
Parser = Callable[[Any, str], Any]


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a user wrote. Unknown keys are errors."""


S = TypeVar("S", bound=Settings)
F = TypeVar("F", bound=Callable[..., Any])


class Option(NamedTuple):
    metavar: str | None  # None for a switch
    help: str
    name: str = ""  # of the flag and the keyword argument, if it is not the field's
    repeatable: bool = False
    parse: Parser | None = None  # without one, the value is read as a scenario's would be
    field: str = ""


def option(
    metavar: str | None, help_text: str, *, name: str = "", repeatable: bool = False, parse: Parser | None = None
) -> Meta:
    """Makes a field an option: `budget: Annotated[str | None, option("DURATION", "End within this long.")] = None`."""
    return Meta(description=help_text, extra={"option": Option(metavar, help_text, name, repeatable, parse)})


@cache
def options_of(group: type[Settings]) -> tuple[Option, ...]:
    hints = get_type_hints(group, include_extras=True)
    return tuple(
        found._replace(name=found.name or field, field=field)
        for field in group.__struct_fields__
        if get_origin(hints[field]) is Annotated
        for meta in get_args(hints[field])[1:]
        if (found := (meta.extra or {}).get("option"))
    )


def pick(group: type[Settings], *names: str) -> tuple[Option, ...]:
    return tuple(each for each in options_of(group) if each.name in names)


def without(options: Iterable[Option], *names: str) -> tuple[Option, ...]:
    return tuple(each for each in options if each.name not in names)


class Given(Mapping[str, Any]):
    """Of a command's options, those that the user set: by name, and as they were written."""

    def __init__(self, options: Iterable[Option], values: Mapping[str, Any]) -> None:
        self._options = {each.name: each for each in options}
        for name in values.keys() - self._options.keys():
            raise InputError(f"There is no option {name!r}. {suggest(name, self._options)}")
        unused = (name for name, value in values.items() if isinstance(value, list | tuple) and not value)
        self._values = {name: values[name] for name in values.keys() - set(unused) if values[name] is not None}

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._options if name in self._values)

    def __len__(self) -> int:
        return len(self._values)

    def value(self, option: Option) -> Any:
        """Parsed, or None if it was not given."""
        if self._options.get(option.name) != option or (value := self.get(option.name)) is None:
            return None
        if option.repeatable:
            value = list(value) if isinstance(value, list | tuple) else [value]
        return option.parse(value, flag_name(option.name)) if option.parse else value

    def fields(self, group: type[Settings]) -> dict[str, Any]:
        """Those of one group, by field, to lay over what a scenario file says."""
        return {each.field: value for each in options_of(group) if (value := self.value(each)) is not None}

    def read(self, group: type[S]) -> S:
        """The group, checked, with its defaults for what was not given."""
        given, options = self.fields(group), {each.field: each for each in options_of(group)}
        parsed = {field: given.pop(field) for field in list(given) if options[field].parse}

        def naming(path: str) -> str:
            return flag_name(options[field].name if (field := path.partition("[")[0]) in options else path)

        checked = convert(given, group, naming)
        return group(**{field: getattr(checked, field) for field in given}, **parsed)


class Argument(NamedTuple):
    name: str
    help: str
    several: bool = False
    required: bool = True


@dataclass(frozen=True)
class Command:
    """What the command line and the Python function of one name share."""

    name: str
    help: str  # a question or a short sentence, then any more paragraphs, then an example
    arguments: tuple[Argument, ...]
    options: tuple[Option, ...]
    function: str  # as `package.module:name` within replayer, to be imported only when it is called
    has_result: bool = True

    def given(self, values: Mapping[str, Any]) -> Given:
        return Given(self.options, values)

    def declares(self, function: F) -> F:
        """Spells out the function's `**options`, for help() and for completion in a notebook."""
        signature, kind = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
        own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        more = [
            inspect.Parameter(o.name, kind, default=None) for o in self.options if o.name not in signature.parameters
        ]
        function.__signature__ = signature.replace(parameters=[*own, *more])  # type: ignore[attr-defined]
        return function


def verbatim(value: Any, _: str) -> Any:
    """For what goes to a server or names a file, which must stay exactly as it was written."""
    return tuple(map(str, value)) if isinstance(value, list) else str(value)


def pairs(values: list[Any], flag: str) -> dict[str, str]:
    """From texts of the form KEY=VALUE, or from mappings."""
    found: dict[str, str] = {}
    for each in values:
        key, _, value = map(str.strip, str(each).partition("="))
        if isinstance(each, Mapping):
            found |= each
        elif not key or not value:
            raise InputError(f"{flag} takes a name, an equals sign and a value, not {each!r}.")
        elif found.setdefault(key, value) != value:
            raise InputError(f"{flag} gives two values for {key!r}. Keep one.")
    return found


def setting(text: str, flag: str, example: str) -> tuple[str, Any]:
    """From KEY=VALUE, where the value may be JSON."""
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"{flag} takes KEY=VALUE, such as {example}, not {text!r}.")
    try:
        return key.replace("-", "_"), json.loads(value)
    except ValueError:
        return key.replace("-", "_"), value
