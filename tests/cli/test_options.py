"""One field gives the flag, the keyword argument and the scenario key."""

import inspect
from typing import Annotated

import pytest
import typer
from typer.testing import CliRunner

import replayer
from replayer.cli import COMMANDS
from replayer.cli.build import callback
from replayer.core.convert import convert
from replayer.core.options import Command, Given, Option, Settings, option, options_of
from replayer.core.units import parse_duration


class Example(Settings, frozen=True, kw_only=True):
    seats: Annotated[int, option("N", "How many.")] = 1
    pause_s: Annotated[float, option("DURATION", "How long.", name="pause", parse=parse_duration)] = 0.0
    names: Annotated[tuple[str, ...], option("NAME", "Who.", name="name", repeatable=True)] = ()
    loud: Annotated[bool, option(None, "A switch.")] = False
    inner: int = 7


EXAMPLE = Command("example", "Help.", (), options_of(Example), "core.options:example", has_result=False)


def test_a_flag_and_a_keyword_give_the_same_settings(monkeypatch):
    seen, app = [], typer.Typer()

    def example(**options):
        seen.append(EXAMPLE.given(options).read(Example))

    monkeypatch.setattr("replayer.core.options.example", example, raising=False)
    app.command()(callback(EXAMPLE))
    assert not CliRunner().invoke(app, "--seats 1,500 --pause 2m --name a --name b --loud").exception
    example(seats=1500, pause="2m", name=["a", "b"], loud=True)
    assert seen == [Example(seats=1500, pause_s=120, names=("a", "b"), loud=True)] * 2
    assert EXAMPLE.given({"name": "a", "seats": None}).read(Example) == convert({"Names": "a"}, Example)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seat": 1}, "no option 'seat'. Did you mean 'seats'"),
        ({"inner": 1}, "no option 'inner'"),
        ({"seats": "many"}, "--seats: 'many' is not a number"),
        ({"pause": 5}, "--pause: 5 is not a duration"),
    ],
)
def test_a_mistake_names_the_flag(options, message):
    with pytest.raises(replayer.InputError, match=message):
        EXAMPLE.given(options).read(Example)


def test_an_option_of_the_same_name_in_another_group_is_not_taken():
    assert Given([Option("N", "Something else.", "seats")], {"seats": 3}).read(Example).seats == 1


@pytest.mark.parametrize("command", COMMANDS, ids=lambda c: c.name)
def test_every_flag_is_a_keyword_of_its_function(command):
    function = getattr(replayer, "import_result" if command.name == "import" else command.name)
    names = [each.name for each in command.options]
    assert len(set(names)) == len(names) and set(names) - {"check"} <= set(inspect.signature(function).parameters)
