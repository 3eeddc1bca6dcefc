"""Text from users and servers, made safe to show."""


def printable(text: str, limit: int | None = None) -> str:
    """One line with no control characters, so that it cannot steer a terminal."""
    line = "".join(c if c.isprintable() else "?" for c in " ".join(text.split()))
    return line if limit is None or len(line) <= limit else line[: limit - 1] + "…"
