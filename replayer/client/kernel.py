"""Reading sockets with Linux's receive timestamps.

The kernel notes when each packet arrives, so reading late does not make a token look late. That also lets a
millisecond's tokens be read in one pass, and wake-ups are most of what a token costs.
"""

import os
import select
import socket
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import Protocol

from replayer.client.token_chunks import EVENTS, SOCKETS_A_TURN, TIMESPEC
from replayer.client.transport import clock

try:
    from replayer.client._token_chunks import TokenChunks as TokenChunks, read_ready as read_ready
except ImportError:  # installed without a compiler
    from replayer.client.token_chunks import TokenChunks as TokenChunks, read_ready as read_ready

SUPPORTED = sys.platform == "linux" and hasattr(select, "epoll") and all(map(find_spec, ("fcntl", "termios")))
_SO_TIMESTAMPNS = 35
_IP_LOCAL_PORT_RANGE = 51
_HURRY_S = 0.001
_SELECT_LIMIT = 1024


class Receiver(Protocol):
    def receive(self, data: bytes, at: float) -> None: ...

    def connection_lost(self, exc: Exception | None) -> None: ...


def unacknowledged(sock: socket.socket) -> bool:
    """Whether the peer's kernel has yet to confirm bytes that we wrote."""
    import fcntl
    import termios

    return any(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)))


def use_every_port(sock: socket.socket) -> None:
    """Unless given a range, Linux goes through all even ports first, so a dial is slow once those 14,000 are taken."""
    if SUPPORTED:
        with suppress(OSError):  # before Linux 6.3
            sock.setsockopt(socket.IPPROTO_IP, _IP_LOCAL_PORT_RANGE, struct.pack("I", 0xFFFF << 16))


@cache
def stamps_packets() -> bool:
    """Some sandboxes and emulations of Linux give no stamps, or stamps from a clock other than ours."""
    if not SUPPORTED:
        return False
    with suppress(OSError, IndexError, struct.error), socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.settimeout(1)
        sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        sock.bind(("127.0.0.1", 0))
        before = time.time()
        sock.sendto(b"?", sock.getsockname())
        seconds, nanoseconds = TIMESPEC.unpack(sock.recvmsg(1, 32)[1][0][2])
        return bool(before - 1e-4 <= seconds + nanoseconds * 1e-9 <= time.time() + 1e-4)
    return False


class StampedReader:
    def __init__(self) -> None:
        self._poller, self._hurried, self._hurried_fds = select.epoll(), select.epoll(), set[int]()
        self._sockets: list[tuple[socket.socket, TokenChunks | None, Receiver] | None] = []  # by descriptor
        self._wall_offset_s = time.time() - clock()

    def add(self, sock: socket.socket, chunks: TokenChunks | None, receiver: Receiver) -> None:
        """The receiver gets what `chunks` does not take."""
        sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        self._poller.register(fd := sock.fileno(), EVENTS)
        self._sockets += [None] * (fd + 1 - len(self._sockets))
        self._sockets[fd] = sock, chunks, receiver
        self._hurried_fds.discard(fd)

    def remove(self, fd: int, receiver: Receiver) -> None:
        # The loop may have closed the descriptor already, and its number may be another socket's by now.
        if fd < len(self._sockets) and (entry := self._sockets[fd]) and entry[2] is receiver:
            self.hurry(fd, wanted=False)
            self._sockets[fd] = None
            with suppress(OSError):
                self._poller.unregister(fd)

    def hurry(self, fd: int, *, wanted: bool) -> None:
        """A first token that is still unread when the second comes takes that one's stamp, so it is read early."""
        if wanted == (fd in self._hurried_fds):
            return
        self._hurried_fds ^= {fd}
        with suppress(OSError):  # closed by the loop
            if wanted:
                self._hurried.register(fd, EVENTS)
            else:
                self._hurried.unregister(fd)

    def read(self, between: Callable[[], None]) -> None:
        # Packets are stamped by the wall clock, which can be stepped. A reading that was itself interrupted is skipped.
        before, wall, after = clock(), time.time(), clock()
        if after - before < 5e-6:
            self._wall_offset_s = wall - after
        hurry_at = after + _HURRY_S
        for _ in range(0, len(self._sockets), SOCKETS_A_TURN):  # one round at most, however fast bytes come
            if not self._drain(self._poller):
                return
            between()
            if clock() > hurry_at:
                for _ in range(0, len(self._hurried_fds), SOCKETS_A_TURN):
                    if not self._drain(self._hurried):
                        break
                hurry_at = clock() + _HURRY_S

    def _drain(self, poller: "select.epoll") -> bool:
        left, more = read_ready(poller, self._sockets, self._wall_offset_s)
        for fd, data, at, number in left:
            if not (entry := self._sockets[fd]):
                continue
            if data:
                entry[2].receive(data, at)
            else:
                entry[2].connection_lost(OSError(number, os.strerror(number)) if number else None)
        return more

    def wait(self, most_s: float, *, eager: bool) -> None:
        """Block for `most_s`; if `eager`, only until bytes arrive. Unlike epoll, select times to the microsecond."""
        if eager and self._poller.fileno() < _SELECT_LIMIT:
            select.select([self._poller], [], [], most_s)
        else:
            time.sleep(most_s)

    def close(self) -> None:
        self._poller.close()
        self._hurried.close()
