"""The short cut for the commonest read: one HTTP chunk that differs from the one before only in its token's text.

The full parser has read a chunk of this shape and found one token and nothing else. Any plain text in the same place
means the same, and leaves both the HTTP parser and the reply where they were, so neither needs to see it.
"""

import re
from collections.abc import Callable
from functools import cache

_PLAIN_TEXT = re.compile(rb'[^"\\\x00-\x1f]+').fullmatch
_TEXT_FIELD = re.compile(rb'"(?:content|text|reasoning|reasoning_content)": ?"([^"\\]+)"')

Mould = Callable[[bytes], object]


@cache
def _size_lines(width: int) -> dict[int, bytes]:
    """By the length of a whole chunk, the line of `width` bytes that must open it."""
    return {width + size + 2: line for size in range(1, 4096) if len(line := b"%x\r\n" % size) == width}


def mould_of(chunk: bytes, event: bytes, text: str) -> Mould | None:
    """A test for chunks like `chunk`, whose body was `event`, whose one token was `text`."""
    size_line = b"%x\r\n" % len(event)
    fields = list(_TEXT_FIELD.finditer(event))
    if len(fields) != 1 or fields[0][1] != text.encode() or b"\\" in event or chunk != size_line + event + b"\r\n":
        return None
    start, end = fields[0].span(1)
    before, after, width = event[:start], event[end:] + b"\r\n", len(size_line)
    start, tail, size_line_for = start + width, len(after), _size_lines(width).get

    def fits(data: bytes) -> object:
        size = len(data)
        return (
            data.endswith(after)
            and data.startswith(before, width)
            and data[:width] == size_line_for(size)
            and _PLAIN_TEXT(data, start, size - tail)
        )

    return fits
