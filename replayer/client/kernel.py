"""Reading sockets with Linux's receive timestamps.

The kernel notes when each packet arrives, so reading late does not make a token look late. That also lets a
millisecond's tokens be read in one pass, and wake-ups are most of what a token costs.
"""

import select
import socket
import struct
import sys
import time
from collections.abc import Callable
from typing import Protocol

from replayer.client.transport import clock

SUPPORTED = sys.platform == "linux"
_SO_TIMESTAMPNS = 35
_TIMESPEC = struct.Struct("ll")
_READ_BYTES = 32 << 10
_SOCKETS_A_TURN = 16
_SELECT_LIMIT = 1024


class Receiver(Protocol):
    def receive(self, data: bytes, at: float) -> None: ...

    def connection_lost(self, exc: Exception | None) -> None: ...


def unacknowledged(sock: socket.socket) -> bool:
    """Whether the peer's kernel has yet to confirm bytes that we wrote."""
    import fcntl
    import termios

    return any(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)))


class StampedReader:
    def __init__(self) -> None:
        self._poller = select.epoll()
        self._sockets: dict[int, tuple[socket.socket, Receiver]] = {}
        self._wall_offset_s = time.time() - clock()

    def add(self, sock: socket.socket, receiver: Receiver) -> None:
        sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        self._poller.register(sock, select.EPOLLIN)
        self._sockets[sock.fileno()] = sock, receiver

    def remove(self, fd: int, receiver: Receiver) -> None:
        # The loop may have closed the descriptor already, and its number may be another socket's by now.
        if fd in self._sockets and self._sockets[fd][1] is receiver and self._sockets.pop(fd)[0].fileno() >= 0:
            self._poller.unregister(fd)

    def read(self, between: Callable[[], None]) -> None:
        ready = self._poller.poll(0, len(self._sockets) + 1)
        # Packets are stamped by the wall clock, which can be stepped. A reading that was itself interrupted is skipped.
        before, wall, after = clock(), time.time(), clock()
        if after - before < 5e-6:
            self._wall_offset_s = wall - after
        offset_s, sockets, unpack = self._wall_offset_s, self._sockets, _TIMESPEC.unpack
        for start in range(0, len(ready), _SOCKETS_A_TURN):
            for fd, _ in ready[start : start + _SOCKETS_A_TURN]:
                try:
                    sock, receiver = sockets[fd]
                    data, notes, _, _ = sock.recvmsg(_READ_BYTES, 32)
                except (KeyError, BlockingIOError):
                    continue
                except OSError as error:
                    receiver.connection_lost(error)
                    continue
                if not data:
                    receiver.connection_lost(None)
                elif notes:
                    seconds, nanoseconds = unpack(notes[0][2])
                    receiver.receive(data, seconds - offset_s + nanoseconds * 1e-9)
                else:
                    receiver.receive(data, clock())
            between()

    def wait(self, most_s: float, *, eager: bool) -> None:
        """Block for `most_s`; if `eager`, only until bytes arrive. Unlike epoll, select times to the microsecond."""
        if eager and self._poller.fileno() < _SELECT_LIMIT:
            select.select([self._poller], [], [], most_s)
        else:
            time.sleep(most_s)

    def close(self) -> None:
        self._poller.close()
