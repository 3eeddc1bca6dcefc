"""The fast path for the commonest read: one HTTP chunk that differs from the one before only in its token's text.

The full parser has read a chunk of this shape and found one token and nothing else. Any plain text in the same place
means the same, and leaves both the HTTP parser and the reply where they were, so neither needs to see it.
"""

import re
from typing import NamedTuple

PLAIN_TEXT = re.compile(rb'[^"\\\x00-\x1f]+').fullmatch
# By the length of a whole chunk, the line that must open it.
SIZE_LINES = {len(line := b"%x\r\n" % size) + size + 2: line for size in range(16, 4096)}
# The Responses API numbers its events, which says nothing of their tokens.
_NUMBER = re.compile(rb'"sequence_number":(?:0|[1-9][0-9]{0,9})(?=[,}])')


class ChunkTemplate(NamedTuple):
    """What stands around the text, after the size line."""

    before: bytes
    after: bytes
    is_numbered: bool  # if so, it matches a chunk only once that is `unnumbered`


def unnumbered(data: bytes) -> bytes:
    return _NUMBER.sub(b'"sequence_number":0', data)


def chunk_template(chunk: bytes, event: bytes, text: str) -> ChunkTemplate | None:
    """`chunk` had the body `event`, whose one token was `text`."""
    # In any API, a string that stands only once in an event with no escapes must be where the decoder found it.
    literal = b'"%b"' % text.encode()
    start = event.find(literal)
    if start < 0 or start != event.rfind(literal) or b"\\" in event or chunk != b"%x\r\n%b\r\n" % (len(event), event):
        return None
    before, after = event[: start + 1], event[start + len(literal) - 1 :] + b"\r\n"
    if b'"sequence_number"' in event:
        return ChunkTemplate(unnumbered(before), unnumbered(after), is_numbered=True)
    return ChunkTemplate(before, after, is_numbered=False)
