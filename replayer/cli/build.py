"""A command of the command line, from its declaration: parse, call, print, exit."""

import gc
import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Annotated, Any

import typer

from replayer.core.options import Argument, Command, Option

_JSON = Option(None, "Print the result object, and nothing else, on stdout.", "json")


def callback(command: Command) -> Callable[..., None]:
    """Flags are passed on as text, so that they are read just as keyword arguments and scenario keys are."""

    def call(**values: Any) -> None:
        gc.disable()  # imports make many objects and next to no garbage
        from replayer.cli.display import Display

        module, _, name = command.function.partition(":")
        function, display = getattr(import_module(f"replayer.{module}"), name), Display()
        gc.freeze()
        gc.enable()
        as_json, arguments = values.pop("json", None), [values.pop(each.name) for each in command.arguments]
        parameters = inspect.signature(function).parameters
        if any(each.kind is each.VAR_POSITIONAL for each in parameters.values()):
            (arguments,) = arguments
        options = dict(command.given(values)) | ({"listener": display} if "listener" in parameters else {})
        result = function(*arguments, **options)
        if command.has_result:
            sends = any(each.name == "url" for each in command.options)
            raise typer.Exit(display.show(result, as_json=bool(as_json), is_new=sends))

    options = (*command.options, _JSON) if command.has_result else command.options
    parameters = [*map(_argument, command.arguments), *map(_flag, options)]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {each.name: each.annotation for each in parameters}
    return call


def _argument(argument: Argument) -> inspect.Parameter:
    kind: Any = list[str] if argument.several else str
    return inspect.Parameter(
        argument.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if argument.required else None,
        annotation=Annotated[kind if argument.required else kind | None, typer.Argument(help=argument.help)],
    )


def _flag(option: Option) -> inspect.Parameter:
    kind: Any = bool if option.metavar is None else list[str] if option.repeatable else str
    text = f"{option.help} Repeatable." if option.repeatable else option.help
    flag = typer.Option(f"--{option.name.replace('_', '-')}", metavar=option.metavar, help=text, show_default=False)
    return inspect.Parameter(
        option.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, flag]
    )
