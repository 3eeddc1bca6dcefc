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
