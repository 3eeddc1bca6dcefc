"""Files as text."""

from pathlib import Path

from replayer.core.errors import InputError


def read_text(path: str | Path) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
