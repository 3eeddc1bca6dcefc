"""How to reach the server: addresses, credentials, trust and proxies. The only holder of secrets."""

import html
import json
import os
import re
import ssl
import time
import urllib.request
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import httpx

from replayer.core.errors import InputError
from replayer.core.settings import Target
from replayer.core.text import printable
from replayer.core.units import parse_duration
from replayer.core.version import __version__

PATIENCE_S = 10.0

_MOST_PAGE_BYTES = 8 * 2**20
_KEY_VARIABLES = ("REPLAYER_API_KEY", "OPENAI_API_KEY")
_FRAMING_HEADERS = ("content-length", "transfer-encoding", "connection", "accept-encoding")
_SHORTEST_SECRET = 4  # hiding anything shorter would shred ordinary messages
_PIECE = 12  # this much of a secret is hidden even without the rest


@dataclass(frozen=True)
class Address:
    secure: bool
    host: str
    port: int
    authority: str
    prefix: str  # the path before /v1
    query: str = field(repr=False)  # some gateways take their key here

    def __str__(self) -> str:
        return f"{'https' if self.secure else 'http'}://{self.authority}{self.prefix}"

    def path(self, route: str) -> str:
        return self.prefix + route + self.query

    def url(self, route: str) -> str:
        return f"{self}{route}{self.query}"


def parse_address(url: str, flag: str = "--url") -> Address:
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError:
        raise InputError(f"{flag} has a bad host or port. Write it as http://localhost:8000.") from None
    if parts.username is not None:
        raise InputError(f"{flag} holds a user name or password. Put the key in REPLAYER_API_KEY, or use --header.")
    if parts.scheme not in ("http", "https") or not re.fullmatch(r"[\w.:-]+", host) or port == 0:
        raise InputError(f"{flag} must be an http or https address, such as http://localhost:8000.")
    secure = parts.scheme == "https"
    authority = (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
    prefix = re.sub(r"/v1(/chat/completions|/completions|/models)?$", "", parts.path.rstrip("/"))
    query = f"?{quote(parts.query, safe='=&%+,:/')}" if parts.query else ""
    return Address(secure, host, port or (443 if secure else 80), authority, quote(prefix, safe="/%:@=+,"), query)


def parse_header(text: str) -> tuple[str, str]:
    name, colon, value = (part.strip() for part in text.partition(":"))
    if not colon or not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
        raise InputError("A header must be written as 'Name: value'.")
    if not (value.isascii() and value.isprintable()):
        raise InputError(f"The value of header {name} must be printable ASCII on one line.")
    if name.lower() in _FRAMING_HEADERS:
        raise InputError(f"Header {name} is set by the client itself. Leave it out.")
    return name.lower(), value


@dataclass(frozen=True)
class Link:
    addresses: tuple[Address, ...]
    timeout_s: float
    transport: str
    traceparent: bool
    tls: ssl.SSLContext
    notes: tuple[str, ...]
    headers: dict[str, str] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)
    proxy: str | None = field(repr=False)

    def scrub(self, message: str) -> str:
        """A server's words, fit to store and show: servers echo keys in their errors, whole, cut short or escaped."""
        for secret in self.secrets:
            message = message.replace(secret, "***")
        message = printable(message[:2000], 300 + _PIECE)
        if pieces := self._secret_pieces:
            kept, hidden_to = [], -1
            for i, character in enumerate(message):
                if message[i : i + _PIECE] in pieces:
                    kept.append("***" if i > hidden_to else "")
                    hidden_to = i + _PIECE
                elif i >= hidden_to:
                    kept.append(character)
            message = "".join(kept)
        return printable(message, 300)

    @cached_property
    def _secret_pieces(self) -> frozenset[str]:
        return frozenset(text[i : i + _PIECE] for text in self.secrets for i in range(len(text) - _PIECE + 1))

    def httpx_options(self) -> dict[str, Any]:
        # Redirects stay off, so that no key travels to another host.
        return {"headers": self.headers, "verify": self.tls, "proxy": self.proxy, "trust_env": False}

    def client(self, timeout_s: float) -> httpx.Client:
        return httpx.Client(timeout=timeout_s, **self.httpx_options())


def fetch(client: httpx.Client, url: str, body: object = None) -> tuple[int, bytes]:
    """GET, or POST `body`. Bounded in size and time, whatever the server does."""
    deadline = time.monotonic() + PATIENCE_S
    data = bytearray()
    with client.stream("GET" if body is None else "POST", url, json=body) as response:
        for piece in response.iter_bytes():
            data += piece
            if len(data) > _MOST_PAGE_BYTES or time.monotonic() > deadline:
                break
    return response.status_code, bytes(data)


def make_link(target: Target, more_values: Iterable[str] = (), *, embedded: bool = False) -> Link:
    """`embedded` is our own simulator, which gets neither the user's key nor a proxy.

    `more_values` are those of headers that only some requests have.
    """
    addresses = tuple(parse_address(url) for url in target.urls)
    timeout_s = parse_duration(target.timeout, "--timeout")
    if not timeout_s:
        raise InputError("--timeout must be above zero.")
    given = dict(parse_header(text) for text in target.headers)
    if not embedded and (key := _api_key(target.api_key_env)):
        given.setdefault("authorization", f"Bearer {key}")
    proxy, notes = (None, ()) if embedded else _proxy(addresses, target.transport)
    hidden = {part for value in (*given.values(), *more_values) for part in (value, value.rpartition(" ")[2])}
    hidden |= {pair.partition("=")[2] for address in addresses for pair in address.query.split("&")}
    hidden.add(httpx.URL(proxy or "").password)
    hidden = {form for text in hidden for form in _echoes(text)}
    usual = {"user-agent": f"replayer/{__version__}", "content-type": "application/json", "accept": "*/*"}
    return Link(
        addresses=addresses,
        timeout_s=timeout_s,
        transport=target.transport,
        traceparent=target.traceparent,
        tls=trust(target.ca_file, needed=any(address.secure for address in addresses)),
        notes=notes,
        headers=usual | {"accept-encoding": "identity"} | given,
        secrets=tuple(sorted((text for text in hidden if len(text) >= _SHORTEST_SECRET), key=len, reverse=True)),
        proxy=proxy,
    )


def _echoes(secret: str) -> set[str]:
    """The spellings that a secret may come back in."""
    escaped = json.dumps(secret)[1:-1]
    return {secret, unquote(secret), quote(secret, safe=""), html.escape(secret), escaped, escaped.replace("/", "\\/")}


def _api_key(variable: str | None) -> str | None:
    for name in (variable,) if variable else _KEY_VARIABLES:
        if key := os.environ.get(name, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise InputError(f"The key in {name} must be printable ASCII on one line.")
            return key
    if variable:  # not repeated, since it may be the key itself, given by mistake
        raise InputError("--api-key-env takes the name of an environment variable, and that one is not set.")
    return None


def trust(ca_file: str | None, *, needed: bool) -> ssl.SSLContext:
    if not needed and ca_file is None:
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading the system's certificates is slow
    try:
        return ssl.create_default_context(cafile=ca_file) if ca_file else httpx.create_ssl_context()
    except OSError as error:
        raise InputError(f"Cannot read certificates from {ca_file or 'SSL_CERT_FILE'}: {error}") from None


def _proxy(addresses: tuple[Address, ...], transport: str) -> tuple[str | None, tuple[str, ...]]:
    known = urllib.request.getproxies()
    chosen = {
        None
        if urllib.request.proxy_bypass(a.authority)
        else known.get("https" if a.secure else "http", known.get("all"))
        for a in addresses
    }
    if chosen <= {None}:
        return None, ()
    if transport != "httpx":
        return None, ("The environment names a proxy, which is not used. To go through it, add --transport httpx.",)
    if len(chosen) > 1:
        raise InputError("The environment gives these URLs different proxies. Test them one at a time.")
    proxy = str(chosen.pop())
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if not proxy.startswith(("http://", "https://")):
        raise InputError("The environment's proxy is not an http or https one. Unset it, or name the host in NO_PROXY.")
    try:
        httpx.URL(proxy)
    except httpx.InvalidURL:
        raise InputError("The environment's proxy is not a valid address. Correct it or unset it.") from None
    shown = printable(proxy.partition("://")[2].rpartition("@")[2])
    return proxy, (f"Requests go through the environment's proxy, {shown}. Its delay is part of every figure.",)
