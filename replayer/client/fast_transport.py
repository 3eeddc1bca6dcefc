"""The default transport: a pool of raw connections for each address, as many as the load needs."""

import asyncio
import socket
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from typing import Any, Literal

from replayer.client import kernel
from replayer.client.address import Address
from replayer.client.connection import Connection
from replayer.client.link import Link
from replayer.client.tls import Tls
from replayer.client.transport import IDLE_S, Exchange, clock, loop_pause

_BATCH_S = 0.001
_EAGER_STREAMS = 32  # below this, waking for every packet is cheap, and keeps apart tokens under 1 ms apart
_SETTLE_S = 0.02  # llama.cpp hangs up just after a stream, without warning, and would drop a request sent meanwhile
_DIALS_A_CALL = 16
_RETRY_AHEAD_S = 1.0
# A balancer may choose a replica for each connection, so requests that share a few would starve the other replicas.
# Each gets a new one, as separate users would, up to a rate at which dialling costs next to nothing.
_RENEWALS_PER_S, _TLS_RENEWALS_PER_S = 25, 5


class ConnectionPool:
    def __init__(
        self, link: Link, address: Address, reader: kernel.StampedReader | None, finished: list[Exchange]
    ) -> None:
        self.reader = reader
        self.finish = finished.append
        self.connections: set[Connection] = set()
        self._unused: OrderedDict[Connection, None] = OrderedDict()  # idle, and oldest first
        self._used: OrderedDict[Connection, None] = OrderedDict()  # likewise
        self.dials: set[asyncio.Task[None]] = set()
        self._link = link
        self._address = address
        self._waiting: deque[tuple[Exchange, float]] = deque()
        self._headers = {"host": address.authority} | link.headers
        self._resolved: list[Any] = []
        self._idle_s = IDLE_S
        self._dial_ahead_at = 0.0
        self._renew_at = 0.0
        self._closes_after_answers = False

    @property
    def idle(self) -> int:
        return len(self._unused) + len(self._used)

    def send(self, exchange: Exchange) -> None:
        now = clock()
        while idle := self._unused or self._used:
            connection = next(iter(idle))
            if connection.served and now - connection.idle_since < _SETTLE_S:
                break
            del idle[connection]
            if connection.usable and now - connection.idle_since < self._idle_s and not connection.hung_up:
                connection.send(exchange, self._head(exchange), was_idle=True)
                return
            connection.close()
        entry = exchange, now
        self._waiting.append(entry)

        def withdraw() -> None:
            self._waiting.remove(entry)
            exchange.hang_up = None
            self.finish(exchange)

        exchange.hang_up = withdraw
        if len(self.dials) < len(self._waiting):
            self._start_dial()

    def release(self, connection: Connection) -> None:
        if connection.served and self._closes_after_answers:
            connection.close()
        elif self._waiting and not connection.served:
            exchange, since = self._waiting.popleft()
            exchange.connect_s += clock() - since
            connection.send(exchange, self._head(exchange), was_idle=False)
        else:
            (self._used if connection.served else self._unused)[connection] = None

    def forget(self, connection: Connection, *, by_server: bool) -> None:
        self.connections.discard(connection)
        (self._used if connection.served else self._unused).pop(connection, None)
        if by_server and connection.served and clock() - connection.idle_since < 5 * _SETTLE_S:
            self._closes_after_answers = True
        elif by_server:  # this server's keep-alive is shorter than most: stay well inside it
            self._idle_s = max(0.05, min(self._idle_s, (clock() - connection.idle_since) / 2))

    def expect(self, requests: int) -> bool:
        now = clock()
        for idle in self._unused, self._used:
            while idle and now - (oldest := next(iter(idle))).idle_since > self._idle_s * 0.9:
                oldest.close()
        if now < self._dial_ahead_at:
            return True
        for _ in range(min(_DIALS_A_CALL, requests + len(self._waiting) - self.idle - len(self.dials))):
            self._start_dial()
        if self._used and now >= self._renew_at and len(self._unused) + len(self.dials) < requests:
            rate = _TLS_RENEWALS_PER_S if self._address.secure else _RENEWALS_PER_S
            self._renew_at = max(self._renew_at, now - 1) + 1 / rate
            self._start_dial(renews=True)
        return self.idle >= requests

    def _head(self, exchange: Exchange) -> bytes:
        lines = "".join([f"{name}: {value}\r\n" for name, value in (self._headers | exchange.headers).items()])
        return f"POST {self._address.path(exchange.route)} HTTP/1.1\r\n{lines}content-length: ".encode()

    def _start_dial(self, *, renews: bool = False) -> None:
        self.dials.add(asyncio.create_task(self._dial(renews)))

    async def _dial(self, renews: bool) -> None:
        try:
            connection = await self._connect()
        except Exception as error:  # of any kind, or its request would wait for the timeout
            self._dial_ahead_at = clock() + _RETRY_AHEAD_S
            if len(self._waiting) >= len(self.dials):
                exchange, since = self._waiting.popleft()
                exchange.connect_s += clock() - since
                exchange.hang_up = None
                exchange.fail_to_connect(error)
                self.finish(exchange)
        else:
            self.connections.add(connection)
            self.release(connection)
            if renews and self._used:  # only now, so that no request has to wait for the dial
                next(iter(self._used)).close()
        finally:
            self.dials.discard(asyncio.current_task())

    async def _connect(self) -> Connection:
        loop, address = asyncio.get_running_loop(), self._address
        if not self._resolved:
            self._resolved = list(await loop.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM))
        sock = await self._open_socket()
        try:
            if tls := Tls(self._link.tls, address.host) if address.secure else None:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await tls.shake_hands(sock)
        except BaseException:
            sock.close()
            raise
        _, connection = await loop.create_connection(lambda: Connection(self, sock, tls), sock=sock)
        if self.reader:
            connection.take_over_reading(self.reader)
        if not connection.usable:
            raise ConnectionResetError("the server closed the connection at once")
        return connection

    async def _open_socket(self) -> socket.socket:
        candidates = list(self._resolved)
        while True:
            family, kind, protocol, _, where = candidate = candidates.pop(0)
            sock = None
            try:
                sock = socket.socket(family, kind, protocol)
                sock.setblocking(False)
                kernel.use_every_port(sock)
                await asyncio.get_running_loop().sock_connect(sock, where)
            except BaseException as error:
                if sock:
                    sock.close()
                if not candidates or not isinstance(error, OSError):
                    raise
            else:
                self._resolved = [candidate]  # `localhost` has two addresses, and servers often listen on one
                return sock


class FastTransport:
    def __init__(self, links: Sequence[Link]) -> None:
        """A link for each endpoint."""
        self.finished: list[Exchange] = []
        stamped = kernel.stamps_packets()
        self._reader = kernel.StampedReader() if stamped else None
        self.timestamps: Literal["kernel", "user"] = "kernel" if stamped else "user"
        self._of = [
            [ConnectionPool(link, each, self._reader, self.finished) for each in link.addresses] for link in links
        ]
        self._pools = [pool for pools in self._of for pool in pools]
        self._posted_to = [pools for link, pools in zip(links, self._of, strict=True) if not link.websocket]
        for link in links:
            link.tls.set_alpn_protocols(["http/1.1"])

    def send(self, exchange: Exchange) -> None:
        self._of[exchange.endpoint][exchange.url_index].send(exchange)

    def expect(self, requests: int) -> bool:
        ready = [pool.expect(-(-requests // len(pools))) for pools in self._posted_to for pool in pools]
        return all(ready)

    def read(self, between: Callable[[], None]) -> None:
        if self._reader:
            self._reader.read(between)

    async def pause(self, most_s: float) -> float:
        streams = dials = 0
        for pool in self._pools:
            streams += len(pool.connections) - pool.idle
            dials += len(pool.dials)
        if self._reader is None or not streams:
            return await loop_pause(most_s)
        # Blocking the loop is the point: the kernel stamps what arrives meanwhile. Only a dial needs the loop sooner.
        meant_s = max(0.0, min(most_s, _BATCH_S / 4 if dials else _BATCH_S))
        if meant_s:
            self._reader.wait(meant_s, eager=streams < _EAGER_STREAMS)
        await asyncio.sleep(0)
        return meant_s

    async def close(self) -> None:
        dials = [dial for pool in self._pools for dial in pool.dials]
        for dial in dials:
            dial.cancel()
        await asyncio.gather(*dials, return_exceptions=True)
        for pool in self._pools:
            for connection in list(pool.connections):
                connection.close()
        await asyncio.sleep(0)
        if self._reader:
            self._reader.close()
