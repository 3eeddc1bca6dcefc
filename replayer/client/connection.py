"""One keep-alive HTTP/1.1 connection, carrying one exchange at a time."""

import asyncio
import socket
import ssl
from collections import deque
from typing import Protocol, cast

import httptools
import msgspec

from replayer.client import kernel
from replayer.client.tls import Tls
from replayer.client.token_chunks import chunk_template
from replayer.client.transport import DONE_GRACE_S, Exchange, clock
from replayer.core.outcome import Outcome

_MAX_FRAMING_BYTES = 1 << 20
_JOINED_BYTES = 1 << 15  # a larger body is not copied to join its head
_ENCRYPTED_BYTES = 1 << 18  # at a time, so that a large upload delays no other request


class Owner(Protocol):
    reader: kernel.StampedReader | None

    def finish(self, exchange: Exchange) -> None: ...

    def release(self, connection: "Connection") -> None: ...

    def forget(self, connection: "Connection", *, by_server: bool) -> None: ...

    def send(self, exchange: Exchange) -> None: ...


class Connection(asyncio.Protocol):
    def __init__(self, owner: Owner, sock: socket.socket, tls: Tls | None = None) -> None:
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
        self._tls, self._unsent = tls, deque[memoryview]()
        self._chunks, self._has_template = kernel.TokenChunks(), False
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
            reader.add(self._sock, None if self._tls else self._chunks, self)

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
        pieces = exchange.upload or [exchange.body]
        size = sum(map(len, pieces))
        pieces = [b"%b%d\r\n\r\n" % (head, size), *pieces]
        if size < _JOINED_BYTES:
            pieces = [b"".join(pieces)]
        exchange.sent_at = self._at = clock()
        if self._tls:
            self._unsent += map(memoryview, pieces)
            self.resume_writing()
        elif len(pieces) == 1:
            self.transport.write(pieces[0])
        else:
            self.transport.writelines(pieces)
        if self._owner.reader:
            self._owner.reader.hurry(self._fd, wanted=True)

    def resume_writing(self) -> None:
        unsent = self._unsent
        while self._tls and unsent and self.usable and not self.transport.get_write_buffer_size():
            if len(piece := unsent.popleft()) > _ENCRYPTED_BYTES:
                unsent.appendleft(piece[_ENCRYPTED_BYTES:])
            if piece:
                self.transport.write(self._tls.encrypt(piece[:_ENCRYPTED_BYTES]))

    def data_received(self, data: bytes) -> None:
        self.receive(data, clock())

    def receive(self, data: bytes, at: float) -> None:
        if tls := self._tls:
            try:
                data = tls.decrypt(data)
            except ssl.SSLError as error:
                self.connection_lost(error)
                return
            if not data and (answer := tls.answer()):
                self.transport.write(answer)
        if (taken := self._chunks.take(data, at)) < len(data):
            if at > self._at:
                self._at = at
            self._parse(data[taken:])
        if tls and tls.closed:
            self.connection_lost(None)

    def _parse(self, data: bytes) -> None:
        exchange = self.exchange
        if exchange is None:  # unasked, such as a 408 before closing
            self.close()
            return
        self._collect(exchange)
        self._lone_token = None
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
            room = 0 if reply.done else reply.most_chunks - len(reply.stamps)
            self._chunks.expect(*template, room, self._at, reply.kept_in is not None)
            self._has_template = True
        if self._owner.reader and reply.stamps:
            self._owner.reader.hurry(self._fd, wanted=False)
        if self._framing_bytes > _MAX_FRAMING_BYTES:
            exchange.abandon(Outcome.TOO_LARGE, f"headers passed the limit of {_MAX_FRAMING_BYTES >> 20} MiB")

    def _collect(self, exchange: Exchange) -> None:
        """Bring the reply up to date with the chunks that took the fast path."""
        if not self._has_template:
            return
        self._has_template, reply = False, exchange.reply
        stamps, text_bytes, texts = self._chunks.collect()
        reply.stamps.frombytes(stamps)
        reply.text_bytes += text_bytes
        self._at = max(self._at, reply.stamps[-1])
        if texts and reply.kept_in is not None:
            reply.kept_in += msgspec.json.decode((b'["%b"]' % b'","'.join(texts)).decode(errors="replace"))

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
        if self._parser.should_keep_alive() and not (self._unsent or self.transport.get_write_buffer_size()):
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
            self._collect(exchange)
            exchange.reply.end(clock(), broken=True)
            self._finish(exchange)
        # The parser refers back to us, and the collector is off during a run. It may be calling us right now.
        asyncio.get_running_loop().call_soon(delattr, self, "_parser")

    def _finish(self, exchange: Exchange) -> None:
        if self._grace:
            self._grace.cancel()
        self.exchange = self._grace = exchange.hang_up = None
        self._owner.finish(exchange)
