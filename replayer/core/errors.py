"""Errors meant for the user: each names the cause and the way out, and is shown without a traceback."""

import difflib
from collections.abc import Iterable


class ReplayerError(Exception):
    exit_code = 3


class InputError(ReplayerError):
    """A file, flag or setting is wrong."""

    exit_code = 2


class NoAnswerError(ReplayerError):
    """The input is fine, but no trustworthy answer can be had."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The sentence that follows "unknown X": the nearest valid choice, or else all of them."""
    choices = list(choices)
    if nearest := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices)}."


def flag_name(key: str) -> str:
    """The flag that sets a key such as `search.step_duration` or `router[1]`."""
    return "--" + key.rpartition(".")[2].partition("[")[0].replace("_", "-")


def refuse_unused(keys: Iterable[str], why: str) -> None:
    """A flag that is given and has no effect would mislead."""
    for key in keys:
        raise InputError(f"{flag_name(key)} {why}. Leave it out.")
