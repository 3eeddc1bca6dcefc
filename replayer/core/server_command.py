"""The command of --start: its words, its placeholders and its secrets. No shell ever reads it."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from replayer.core.errors import InputError

PORT = "port"
SECRET_NAME = re.compile(r"key$|secret|password|auth|credential|(^|[_-])token$", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"(?<!\{)\{([A-Za-z_][\w-]*)\}")  # so that JSON and Jinja stay as they are
_SHELL_WORD = re.compile(r"[|&;]+|\d?(>>?|<)(&\d|/\S*)?")


def parse_command(text: Any, flag: str) -> tuple[str, ...]:
    example = f"as in {flag} 'vllm serve MODEL --port {{port}}'"
    if not isinstance(text, str):
        raise InputError(f"{flag} takes the whole command as one text, {example}.")
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError(f"{flag} cannot be split into arguments: {str(error).lower()}.") from None
    for word in filter(_SHELL_WORD.fullmatch, words):
        raise InputError(f"{flag} runs one program and no shell, so it cannot use {word!r}. Put that in a script.")
    if PORT not in placeholders(words):
        raise InputError(f"{flag} needs {{port}} where the server's port goes, {example}.")
    return ("env", *words) if re.match(r"\w+=", words[0]) else tuple(words)


def _name(found: re.Match[str]) -> str:
    return found[1].replace("-", "_")


def placeholders(words: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(_name(found) for word in words for found in _PLACEHOLDER.finditer(word)))


def filled(words: Sequence[str], values: Mapping[str, object]) -> tuple[str, ...]:
    """A value stays within its word. A word that only an empty value filled is left out, which turns a switch off."""
    texts = (_PLACEHOLDER.sub(lambda found: str(values.get(_name(found), found[0])), word) for word in words)
    return tuple(text for word, text in zip(words, texts, strict=True) if text or not word)


def refuse_unfilled(words: Sequence[str], names: Sequence[str] = ()) -> None:
    for name in (name for name in placeholders(words) if name not in (PORT, *names)):
        raise InputError(
            f"--start has {{{name}}}, which nothing fills. Write its value, or `compare` with --vary {name}=A,B."
        )


def _hidden(words: Sequence[str]) -> list[tuple[str, str]]:
    """Each word as the part that may be shown, and the secret that follows it."""
    parts, follows_flag = [], False
    for word in words:
        name, equals, value = word.partition("=")
        if follows_flag and not word.startswith("--"):  # vLLM takes several keys after one flag
            parts.append(("", word))
            continue
        is_secret = bool(re.fullmatch(r"[\w.-]+", name) and SECRET_NAME.search(name))
        parts.append((name + equals, value) if is_secret else (word, ""))
        follows_flag = is_secret and word.startswith("--") and not equals
    return parts


def secrets(words: Sequence[str]) -> list[str]:
    return [secret for _, secret in _hidden(words) if secret]


def shown(words: Sequence[str]) -> str:
    """As one would type it, without its secrets."""
    return shlex.join(plain + ("***" if secret else "") for plain, secret in _hidden(words))
