"""Text from users and servers, made safe to show."""

import re
import unicodedata

# All but tabs and line ends, and with the marks that reorder text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str, limit: int | None = None) -> str:
    """One line with no control characters, so that it cannot steer a terminal."""
    line = "".join(c if c.isprintable() else "?" for c in " ".join(text.split()))
    return line if limit is None or len(line) <= limit else line[: limit - 1] + "…"


def escaped(text: str) -> str:
    """For a file that may be printed: what could steer a terminal is spelled out, so that labels stay distinct."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def spelling(name: str) -> str:
    """What two spellings of one name share: `Input Tokens` is `input_tokens`."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))
