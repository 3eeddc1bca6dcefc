"""The fast path for the commonest read: an HTTP chunk that differs from the one before only in its token's text.

The full parser has read a chunk of this shape and found one token and nothing else. Any text in the same place
means the same, and leaves both the HTTP parser and the reply where they were, so neither needs to see it.
`_token_chunks.c` has TokenChunks and `read_ready` compiled, and is used if the installer had a compiler.
"""

import re
import select
import socket
import struct
import time
from array import array
from collections.abc import Sequence

Left = tuple[int, bytes, float, int]  # of a read: the descriptor, the bytes not taken, their arrival, and any errno
TIMESPEC = struct.Struct("ll")
SOCKETS_A_TURN = 16
# EPOLLIN, EPOLLRDHUP and EPOLLET, which only Linux names. The last saves polling a socket again after its read.
EVENTS = 0x1 | 0x2000 | 1 << 31
_READ_BYTES = 32 << 10
_TEXT = re.compile(rb'(?:[^"\\\x00-\x1f]+|\\["\\/bfnrt])++').fullmatch
_ESCAPE = re.compile(rb"\\.")
# By the length of a whole chunk, the line that must open it.
_SIZE_LINES = {len(line := b"%x\r\n" % size) + size + 2: line for size in range(16, 4096)}
# The Responses API numbers its events, which says nothing of their tokens. In a template, a zero byte is any number.
_NUMBER, _ANY_NUMBER = re.compile(rb'"sequence_number":(?:0|[1-9][0-9]{0,9})(?=[,}])'), b'"sequence_number":\0'


def chunk_template(chunk: bytes, event: bytes, text: str) -> tuple[bytes, bytes] | None:
    """What stands before and after the text in `chunk`, past its size line. Its body `event` had the one token."""
    # In any API, a string that stands only once in an event with no escapes must be where the decoder found it.
    literal = b'"%b"' % text.encode()
    start = event.find(literal)
    if start < 0 or start != event.rfind(literal) or b"\\" in event or b"\0" in event:
        return None
    if chunk != b"%x\r\n%b\r\n" % (len(event), event):
        return None
    before, after = event[: start + 1], event[start + len(literal) - 1 :] + b"\r\n"
    if b'"sequence_number"' in event:
        return _NUMBER.sub(_ANY_NUMBER, before), _NUMBER.sub(_ANY_NUMBER, after)
    return before, after


class TokenChunks:
    """Those of one connection, since the full parser last read."""

    # With hundreds of streams, fetching each one's objects from memory is most of a token's cost. These lie together.
    __slots__ = ("_after", "_at", "_before", "_is_numbered", "_room", "_stamps", "_text_bytes", "_texts")

    def __init__(self) -> None:
        self.expect(b"", b"", 0, 0.0, False)

    def expect(self, before: bytes, after: bytes, room: int, at: float, keep_text: bool, /) -> None:
        """Take up to `room` chunks of this template. None gets a stamp before `at`."""
        self._before, self._after, self._room, self._at = before, after, room, at
        self._is_numbered = b"\0" in before or b"\0" in after
        self._stamps, self._text_bytes = array("d"), 0
        self._texts: list[bytes] | None = [] if keep_text else None

    def take(self, data: bytes, at: float, /) -> int:
        """How many of these bytes, from the first on, were such chunks."""
        if self._room <= 0 or not (line := _SIZE_LINES.get(len(data))):
            return 0
        before, after, chunk = self._before, self._after, data
        if self._is_numbered:
            chunk = b"" if b"\0" in data else _NUMBER.sub(_ANY_NUMBER, data)
        if not (
            chunk.startswith(line)
            and chunk.startswith(before, len(line))
            and chunk.endswith(after)
            and _TEXT(text := chunk[len(line) + len(before) : -len(after)])
        ):
            return 0
        if at > self._at:
            self._at = at
        self._room -= 1
        self._text_bytes += len(_ESCAPE.sub(b"?", text) if 92 in text else text)
        self._stamps.append(self._at)
        if self._texts is not None:
            self._texts.append(text)
        return len(data)

    def collect(self) -> tuple[bytes, int, list[bytes]]:
        """Their stamps as doubles, the bytes of their text, and any kept texts as they were sent. It takes no more."""
        collected = self._stamps.tobytes(), self._text_bytes, self._texts or []
        self.expect(b"", b"", 0, 0.0, False)
        return collected


def read_ready(
    poller: "select.epoll",
    sockets: Sequence[tuple[socket.socket, TokenChunks | None, object] | None],
    wall_offset_s: float,
    /,
) -> tuple[list[Left], bool]:
    """One read of a few ready `sockets`, which are by descriptor, and whether more may be ready.

    No bytes left and no errno means that the peer has closed.
    """
    left: list[Left] = []
    for fd, events in (ready := poller.poll(0, SOCKETS_A_TURN)):
        entry = sockets[fd]
        assert entry
        try:
            data, notes, _, _ = entry[0].recvmsg(_READ_BYTES, 32)
        except BlockingIOError:
            continue
        except OSError as error:
            left.append((fd, b"", 0.0, error.errno or 0))
            continue
        if len(data) == _READ_BYTES or (data and events != select.EPOLLIN):
            poller.modify(fd, EVENTS)  # more bytes or a goodbye remain, of which no new event would tell
        seconds, nanoseconds = TIMESPEC.unpack(notes[0][2]) if notes else divmod(time.time_ns(), 10**9)
        at = seconds - wall_offset_s + nanoseconds * 1e-9
        if not ((chunks := entry[1]) and chunks.take(data, at)):
            left.append((fd, data, at, 0))
    return left, len(ready) == SOCKETS_A_TURN
