"""TLS over bytes that we read ourselves, so that encrypted tokens too have the kernel's timestamps."""

import asyncio
import os
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

_RECORD_BYTES = 1 << 14
_HANDSHAKE_S = 60.0
# Keys and certificates take milliseconds. No request should wait for them, nor for a core that they have taken.
_HANDSHAKES = ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 4))


class Tls:
    def __init__(self, context: ssl.SSLContext, host: str) -> None:
        self.closed = False  # the server has said that no more will come
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ssl = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)

    async def shake_hands(self, sock: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(_HANDSHAKE_S):
            while True:
                done = await loop.run_in_executor(_HANDSHAKES, self._go_on)
                if self._outgoing.pending:
                    await loop.sock_sendall(sock, self._outgoing.read())
                if done:
                    return
                if not (data := await loop.sock_recv(sock, 4 * _RECORD_BYTES)):
                    raise ConnectionResetError("the server closed the connection during the TLS handshake")
                self._incoming.write(data)

    def _go_on(self) -> bool:
        try:
            self._ssl.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    def encrypt(self, data: bytes | memoryview) -> bytes:
        """With whatever the protocol itself has to say first."""
        self._ssl.write(data)
        return self._outgoing.read()

    def decrypt(self, data: bytes) -> bytes:
        """The whole records so far, or SSLError."""
        incoming, text = self._incoming, b""
        incoming.write(data)
        try:
            while incoming.pending and not self.closed:
                text += (record := self._ssl.read(_RECORD_BYTES))
                self.closed = not record
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self.closed = True
        return text

    def answer(self) -> bytes:
        """What the server waits for, if it has asked to renew the keys."""
        return self._outgoing.read()
