"""A loopback HTTP server that does what a test's script says, and records what it got and when it wrote.

A script is a function of a `Call`. Each connection has a thread, so a script may simply wait.
Times are `time.time()`, which a run's `started_unix_s` ties to its rows.
"""

import json
import random
import select
import socket
import ssl
import string
import struct
import threading
import time
from contextlib import suppress

import h2.config
import h2.connection
import h2.events

DONE = b"data: [DONE]\n\n"
TEMPLATE_TOKENS = 5


def sse(*events):
    return b"".join(e if isinstance(e, bytes) else b"data: %b\n\n" % encode(e) for e in events)


def encode(value):
    return value if isinstance(value, bytes) else json.dumps(value, ensure_ascii=False).encode()


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def text(piece, finish=None):
    return {"choices": [{"index": 0, "text": piece, "finish_reason": finish}]}


def usage(prompt_tokens, completion_tokens, **more):
    return {"choices": [], "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, **more}}


def count_words(prompt):
    return len(prompt.split())


def answer(call, count=count_words, gap_s=0.0):
    """What a sound OpenAI server does."""
    chat = "messages" in call.json
    counts = usage(count(call.prompt) + TEMPLATE_TOKENS * chat, call.tokens)
    letters = random.Random(0).choices(string.ascii_lowercase, k=call.tokens)  # one repeated would be a broken answer
    if not call.json.get("stream"):
        said = {"message": {"content": "".join(letters)}} if chat else {"text": "".join(letters)}
        return call.respond(200, counts | {"choices": [said | {"finish_reason": "length"}]})
    finishes = [None] * (call.tokens - 1) + ["length"]
    tokens = [delta(end, content=a) if chat else text(a, end) for a, end in zip(letters, finishes, strict=True)]
    steps = [step for token in tokens for step in (gap_s, token)] if gap_s else [sse(*tokens)]
    return call.stream(*steps, *[counts] * ("stream_options" in call.json), DONE)


def by_tokens(scripts):
    """One script for each output length, so that a run can hold many cases. Other lengths get a sound answer."""
    return lambda call: scripts.get(call.tokens, answer)(call)


class Call:
    """One request, and the means to answer it."""

    def __init__(self, sock, connection, method, path, headers, body):
        self.at = time.time()
        self.sock, self.connection, self.method, self.path, self.headers = sock, connection, method, path, headers
        self.body, self.json = body, json.loads(body) if body and "form" not in headers.get("content-type", "") else {}
        self.writes = []  # the time just before each piece of the body was written
        self.hung_up_at = None
        self._chunked = True

    @property
    def tokens(self):
        fields = self.json.get("parameters", self.json)
        return fields.get("max_tokens") or fields.get("max_completion_tokens") or fields.get("max_new_tokens")

    @property
    def prompt(self):
        fields = self.json
        return fields["messages"][0]["content"] if "messages" in fields else fields.get("prompt", fields.get("inputs"))

    def start(self, status=200, headers=None):
        headers = {"transfer-encoding": "chunked"} if headers is None else headers
        self._chunked = "transfer-encoding" in headers
        lines = [f"HTTP/1.1 {status} Scripted", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        self.sock.sendall("\r\n".join(lines).encode())

    def write(self, *steps):
        """A step is a pause in seconds, bytes, or an event. Each is one write."""
        for step in steps:
            if isinstance(step, float):
                self.pause(step)
            else:
                self.writes.append(time.time())
                self._send(sse(step))

    def _send(self, data):
        self.sock.sendall(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)

    def end(self):
        if self._chunked:
            self.sock.sendall(b"0\r\n\r\n")

    def stream(self, *steps):
        self.start()
        self.write(*steps)
        self.end()

    def respond(self, status, body=b"", **headers):
        self.start(status, {"content-length": len(encode(body)), **headers})
        self.write(encode(body))
        self.end()

    def pause(self, seconds):
        """Wait, unless the client hangs up."""
        if _readable(self.sock, seconds):
            raise ConnectionResetError

    def close(self, reset=False):
        if reset:
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.sock.close()


class Http2Call(Call):
    def __init__(self, h2_connection, stream_id, *request):
        super().__init__(*request)
        self._h2, self._stream_id = h2_connection, stream_id

    def start(self, status=200, headers=None):
        self._h2.send_headers(self._stream_id, [(":status", str(status))])

    def _send(self, data, last=False):
        self._h2.send_data(self._stream_id, data, end_stream=last)
        self.sock.sendall(self._h2.data_to_send())

    def end(self):
        self._send(b"", last=True)

    def pause(self, seconds):
        until = time.time() + seconds
        while _readable(self.sock, max(0, until - time.time())):
            data = self.sock.recv(1 << 16)
            if not data or any(isinstance(e, h2.events.StreamReset) for e in self._h2.receive_data(data)):
                raise ConnectionResetError


def _readable(sock, seconds):
    poller = select.poll()
    poller.register(sock, select.POLLIN)
    return bool(poller.poll(seconds * 1000))


class Scripted:
    """`routes` maps the end of a path to a script or to a JSON reply. Any other completion request goes to `script`.

    With a trustme `authority` it speaks TLS. It listens at once unless `listen` is false, and holds its port until
    `stop`, so that a refused connection is always this server's refusal.
    """

    def __init__(
        self, script=answer, routes=None, *, authority=None, http2=False, idle_s=60.0, listen=True, host="127.0.0.1"
    ):
        self.host = host
        self.calls = []
        self.errors = []
        self._script, self._idle_s = script, idle_s
        self._routes = {"/v1/models": {"data": [{"id": "m"}]}} | (routes or {})
        self._sockets, self._threads = [], []
        self._tls = None
        if authority:
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._tls.set_alpn_protocols(["h2", "http/1.1"] if http2 else ["http/1.1"])
            authority.issue_cert("127.0.0.1").configure_cert(self._tls)
        self._listener = self._holder = socket.socket()
        self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._holder.bind((host, 0))
        self.port = self._holder.getsockname()[1]
        self.url = f"{'https' if authority else 'http'}://{host}:{self.port}"
        if listen:
            self.listen()

    @property
    def load(self):
        """The calls of a run: trial requests ask for one token."""
        return [call for call in self.calls if (call.tokens or 0) > 1]

    def listen(self):
        self._listener = socket.create_server((self.host, self.port), backlog=1024)
        self._spawn(self._accept)

    def hang_up(self):
        for sock in list(self._sockets):
            with suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)

    def die(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self.hang_up()

    def stop(self):
        self.die()
        for thread in self._threads:
            thread.join(5)
        self._holder.close()
        assert not self.errors

    def _spawn(self, target, *args):
        thread = threading.Thread(target=target, args=args, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _accept(self):
        with self._listener as listener, suppress(OSError):
            while True:
                sock = listener.accept()[0]
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if self._tls:
                    sock = self._tls.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
                self._sockets.append(sock)
                self._spawn(self._converse, sock, len(self._sockets))

    def _converse(self, sock, number):
        with sock, suppress(OSError):
            if self._tls:
                sock.do_handshake()
            http2 = self._tls and sock.selected_alpn_protocol() == "h2"
            for call in (self._http2_calls if http2 else self._http1_calls)(sock, number):
                self.calls.append(call)
                try:
                    self._route(call)
                except OSError:
                    call.hung_up_at = time.time()
                    raise
                except Exception as error:
                    self.errors.append(error)
                    return

    def _route(self, call):
        path = call.path.partition("?")[0]
        found = next((reply for end, reply in self._routes.items() if path.endswith(end)), None)
        if found is None and call.tokens:
            found = self._script
        if callable(found):
            found(call)
        else:
            call.respond(404 if found is None else 200, found or {"detail": "Not Found"})

    def _http1_calls(self, sock, number):
        data = b""

        def more():
            if not (piece := sock.recv(1 << 16)):
                raise ConnectionResetError
            return piece

        while sock.fileno() >= 0 and _readable(sock, self._idle_s):
            while b"\r\n\r\n" not in data:
                data += more()
            head, _, data = data.partition(b"\r\n\r\n")
            first, *lines = head.decode().split("\r\n")
            headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
            size = int(headers.get("content-length", 0))
            while len(data) < size:
                data += more()
            body, data = data[:size], data[size:]
            yield Call(sock, number, *first.split()[:2], headers, body)

    def _http2_calls(self, sock, number):
        """One stream at a time, which is all that the client opens on a connection."""
        connection = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False, header_encoding="utf-8"))
        connection.initiate_connection()
        while data := sock.recv(1 << 16):
            for event in connection.receive_data(data):
                if isinstance(event, h2.events.RequestReceived):
                    headers, body = dict(event.headers), b""
                elif isinstance(event, h2.events.DataReceived):
                    body += event.data
                    connection.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                elif isinstance(event, h2.events.StreamEnded):
                    request = sock, number, headers[":method"], headers[":path"], headers, body
                    yield Http2Call(connection, event.stream_id, *request)
            sock.sendall(connection.data_to_send())
