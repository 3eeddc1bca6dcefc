"""One keep-alive HTTP/1.1 connection, carrying one exchange at a time."""

import asyncio
import socket
from array import array
from typing import Protocol, cast

import httptools

from replayer.client import kernel
from replayer.client.chunk_template import PLAIN_TEXT, SIZE_LINES, chunk_template, unnumbered
from replayer.client.transport import DONE_GRACE_S, Exchange, clock
from replayer.core.tables import Outcome

_MAX_FRAMING_BYTES = 1 << 20


class Owner(Protocol):
    reader: kernel.StampedReader | None

    def finish(self, exchange: Exchange) -> None: ...

    def release(self, connection: "Connection") -> None: ...

    def forget(self, connection: "Connection", *, by_server: bool) -> None: ...

    def send(self, exchange: Exchange) -> None: ...


class Connection(asyncio.Protocol):
    # With hundreds of streams, fetching each one's objects from memory is most of a token's cost. These lie together.
    __slots__ = ("__dict__", "_after", "_at", "_before", "_kept_in", "_numbered", "_room", "_stamps", "_text_bytes")

    def __init__(self, owner: Owner, sock: socket.socket) -> None:
        self.idle_since = clock()
        self.served = False
        self.exchange: Exchange | None = None
        self._owner = owner
        self._sock = sock
        self._fd = sock.fileno()
        self._parser = httptools.HttpResponseParser(self)
        self._open = True
        self._was_idle = False
        self._at = 0.0
        self._grace: asyncio.TimerHandle | None = None
        self._before = self._after = b""
        self._numbered = False
        self._room = 0  # how many more chunks may take the fast path
        self._stamps = array("d")
        self._kept_in: list[str] | None = None
        self._text_bytes = 0  # of the chunks that took it, which the reply has yet to count
        self._headers: list[tuple[bytes, bytes]] = []
        self._lone_token: tuple[bytes, str] | None = None
        self._framing_bytes = 0  # received since the last byte of a body

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        # Older uvloops hold a write below this mark until the loop's next turn, well after we have stamped it as sent.
        self.transport.set_write_buffer_limits(0)

    def take_over_reading(self, reader: kernel.StampedReader) -> None:
        if self._open:
            self.transport.pause_reading()
            reader.add(self._sock, self)

    @property
    def usable(self) -> bool:
        return self._open and not self.transport.is_closing()

    @property
    def hung_up(self) -> bool:
        """For an idle connection, whether a goodbye waits unread. The stamped reader can tell afterwards, for free."""
        if self._owner.reader:
            return False
        try:
            self._sock.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def send(self, exchange: Exchange, head: bytes, *, was_idle: bool) -> None:
        self.exchange, self._was_idle, self._framing_bytes = exchange, was_idle, 0
        exchange.hang_up = self.close
        if upload := exchange.upload:
            exchange.sent_at = self._at = clock()
            self.transport.writelines([b"%b%d\r\n\r\n" % (head, sum(map(len, upload))), *upload])
        else:
            request = b"%b%d\r\n\r\n%b" % (head, len(exchange.body), exchange.body)
            exchange.sent_at = self._at = clock()
            self.transport.write(request)
        if self._owner.reader:
            self._owner.reader.hurry(self._fd, wanted=True)

    def data_received(self, data: bytes) -> None:
        self.receive(data, clock())

    def receive(self, data: bytes, at: float) -> None:
        if at > self._at:
            self._at = at
        if self._room and (line := SIZE_LINES.get(len(data))):
            before, after, chunk = self._before, self._after, unnumbered(data) if self._numbered else data
            if (
                chunk.startswith(line)
                and chunk.startswith(before, len(line))
                and chunk.endswith(after)
                and PLAIN_TEXT(chunk, start := len(line) + len(before), end := len(chunk) - len(after))
            ):
                self._room -= 1
                self._text_bytes += end - start
                self._stamps.append(self._at)
                if self._kept_in is not None:
                    self._kept_in.append(chunk[start:end].decode(errors="replace"))
                return
        self._parse(data)

    def _parse(self, data: bytes) -> None:
        exchange = self.exchange
        if exchange is None:  # unasked, such as a 408 before closing
            self.close()
            return
        self._room, self._lone_token = 0, None
        self._framing_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError:
            raise
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            exchange.abandon(Outcome.MALFORMED, f"not valid HTTP: {error}")
            self.close()
        reply = exchange.reply
        if self._lone_token and self.exchange is exchange and (template := chunk_template(data, *self._lone_token)):
            self._before, self._after, self._numbered = template
            self._kept_in = reply.kept_in
            self._stamps, self._room = reply.stamps, reply.most_chunks - len(reply.stamps)
        if self._owner.reader and reply.stamps:
            self._owner.reader.hurry(self._fd, wanted=False)
        if self._framing_bytes > _MAX_FRAMING_BYTES:
            exchange.abandon(Outcome.TOO_LARGE, f"headers passed the limit of {_MAX_FRAMING_BYTES >> 20} MiB")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        headers, self._headers = self._headers, []
        if self.exchange and (status := self._parser.get_status_code()) >= 200:
            self.exchange.reply.begin(status, headers)
            self.exchange.body, self.exchange.upload = b"", None  # it can no longer need sending again

    def on_body(self, data: bytes) -> None:
        self._framing_bytes = 0
        if exchange := self.exchange:
            reply = exchange.reply
            if text := reply.feed_lone_token(data, self._at):
                self._lone_token = data, text
            if reply.outcome is not None:
                self.close()
            elif reply.done and self._grace is None:
                self._grace = asyncio.get_running_loop().call_later(DONE_GRACE_S, self.close)

    def on_message_complete(self) -> None:
        exchange = self.exchange
        if exchange is None or exchange.reply.status is None:
            return
        exchange.reply.end(self._at)
        if self._parser.should_keep_alive() and not self.transport.get_write_buffer_size():
            self._finish(exchange)
            self.idle_since, self.served = clock(), True
            self._owner.release(self)
        else:
            self.close()

    def eof_received(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._open:
            return
        exchange = self.exchange
        if exchange and exc is None and self._never_arrived(exchange):
            self.exchange = exchange.hang_up = None
            self.close(by_server=True)
            self._owner.send(exchange)
        else:
            self.close(by_server=exchange is None)

    def _never_arrived(self, exchange: Exchange) -> bool:
        """A FIN acknowledges all that came before it. One that leaves our request unacknowledged was sent first:
        the server closed an idle connection and never saw the request, so sending it again sends it once."""
        untouched = self._was_idle and exchange.reply.status is None and not self._framing_bytes
        return untouched and kernel.SUPPORTED and self._sock.fileno() >= 0 and kernel.unacknowledged(self._sock)

    def close(self, *, by_server: bool = False) -> None:
        if not self._open:
            return
        self._open = False
        if self._owner.reader:
            self._owner.reader.remove(self._fd, self)
        self.transport.abort()
        self._owner.forget(self, by_server=by_server)
        if exchange := self.exchange:
            exchange.reply.end(clock(), broken=True)
            self._finish(exchange)
        # The parser refers back to us, and the collector is off during a run. It may be calling us right now.
        asyncio.get_running_loop().call_soon(delattr, self, "_parser")

    def _finish(self, exchange: Exchange) -> None:
        if self._grace:
            self._grace.cancel()
        self.exchange = self._grace = exchange.hang_up = None
        exchange.reply.text_bytes += self._text_bytes
        self._room = self._text_bytes = 0
        self._owner.finish(exchange)
