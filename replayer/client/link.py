"""How to reach the server: addresses, credentials, trust and proxies. The only holder of secrets."""

import html
import json
import os
import re
import socket
import ssl
import urllib.request
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import httpx

from replayer.client.address import Address, parse_address
from replayer.client.fetching import trust
from replayer.core.errors import InputError
from replayer.core.settings import Target
from replayer.core.text import printable
from replayer.core.version import __version__
from replayer.protocols import APIS
from replayer.protocols.api import Api
from replayer.workload.sending import expanded

_AZURE_HOSTS = (".azure.com", ".azure.us", ".azure.cn", ".azure-api.net")
_FRAMING_HEADERS = ("content-length", "transfer-encoding", "connection", "accept-encoding")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_NO_LABELS = ("host", "content-type", "authorization", "cookie", "set-cookie")
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]*-----END CERTIFICATE-----")
_DER = b"\x30\x82"
_SHORTEST_SECRET = 4  # hiding anything shorter would shred ordinary messages
_PIECE = 12  # this much of a secret is hidden even without the rest


def parse_header(text: str) -> tuple[str, str]:
    name, colon, value = (part.strip() for part in text.partition(":"))
    if not colon or not _HEADER_NAME.fullmatch(name):
        raise InputError("A header must be written as 'Name: value'.")
    if not (value.isascii() and value.isprintable()):
        raise InputError(f"The value of header {name} must be printable ASCII on one line.")
    if name.lower() in _FRAMING_HEADERS:
        raise InputError(f"Header {name} is set by the client itself. Leave it out.")
    return name.lower(), value


def _header_name(name: str, flag: str) -> str:
    if not _HEADER_NAME.fullmatch(name):
        raise InputError(f"{flag} takes the name of a header alone, with no value and no spaces.")
    if name.lower() in (*_FRAMING_HEADERS, *_NO_LABELS):
        raise InputError(f"{flag} cannot be {name}, which has another use. Name another header.")
    return name.lower()


@dataclass(frozen=True)
class Link:
    addresses: tuple[Address, ...]
    timeout_s: float
    transport: str
    traceparent: bool
    websocket: bool
    keyed: bool  # whether the user's key and headers go to it
    session_header: str | None
    replica_header: bytes | None
    notes: tuple[str, ...]
    authorities: str | None = field(repr=False)  # the text of --ca-file, since a worker's machine may not have it
    headers: dict[str, str] = field(repr=False)
    client_headers: dict[str, dict[str, str]] = field(repr=False)  # what only some clients send
    secrets: tuple[str, ...] = field(repr=False)
    proxy: str | None = field(repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}  # a TLS context cannot travel

    @cached_property
    def tls(self) -> ssl.SSLContext:
        return trust(self.authorities, needed=any(address.secure for address in self.addresses))

    def check_reach(self) -> str:
        """Connect to each address, or raise OSError. Gives our own address, as the last one saw it."""
        own = socket.gethostname()
        for address in () if self.proxy else self.addresses:
            with socket.create_connection((address.host, address.port), timeout=2) as sock:
                own = sock.getsockname()[0]
        return own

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

    def replica_of(self, headers: Iterable[tuple[bytes, bytes]]) -> str | None:
        values = (value for name, value in headers if name.lower() == self.replica_header)
        return self.scrub(next(values, b"")[:100].decode(errors="replace").strip()) or None

    @cached_property
    def _secret_pieces(self) -> frozenset[str]:
        return frozenset(text[i : i + _PIECE] for text in self.secrets for i in range(len(text) - _PIECE + 1))

    def httpx_options(self) -> dict[str, Any]:
        # Redirects stay off, so that no key travels to another host.
        return {"headers": self.headers, "verify": self.tls, "proxy": self.proxy, "trust_env": False}

    def client(self, timeout_s: float) -> httpx.Client:
        return httpx.Client(timeout=timeout_s, **self.httpx_options())


def make_link(
    target: Target, client_headers: Mapping[str, Mapping[str, str]], *, embedded: bool = False, owner: str | None = None
) -> Link:
    """Our `embedded` simulator gets no key and no proxy.

    A server that only a scenario names gets the headers of its `owner`, which is a client, in place of the user's.
    """
    keyed = owner is None
    own = {
        client: dict(parse_header(f"{name}: {expanded(value)}") for name, value in headers.items())
        for client, headers in client_headers.items()
    }
    addresses = tuple(parse_address(url) for url in target.urls)
    given = dict(map(parse_header, target.headers)) if owner is None else dict(own.get(owner, {}))
    api = chosen_api(target, addresses)
    if keyed and not embedded and (key := _api_key(target.api_key_env, addresses)):
        given.setdefault("authorization", f"Bearer {key}")
        if api.key_header:
            given.setdefault(api.key_header, key)
        # Azure reads a key from a header of its own, and only a token of Entra ID, which is a JWT, as a bearer.
        if not key.startswith("eyJ") and all(a.deployment or a.host.endswith(_AZURE_HOSTS) for a in addresses):
            given.setdefault("api-key", key)
    proxy, notes = (None, ()) if embedded else _proxy(addresses, target.transport)
    values = [value for headers in (given, *own.values()) for value in headers.values()]
    hidden = {part for value in values for part in (value, value.rpartition(" ")[2])}
    hidden |= {pair.partition("=")[2] for address in addresses for pair in address.query.split("&")}
    hidden.add(httpx.URL(proxy or "").password)
    hidden = {form for text in hidden for form in _echoes(text)}
    session_header = _header_name(target.session_header or "none", "--session-header")
    replica_header = _header_name(target.replica_header, "--replica-header").encode() if target.replica_header else None
    usual = {"user-agent": f"replayer/{__version__}", "content-type": "application/json", "accept": "*/*"}
    return Link(
        addresses=addresses,
        timeout_s=target.timeout_s,
        transport=target.transport,
        traceparent=target.traceparent,
        websocket=api.name == "realtime",
        keyed=keyed,
        session_header=None if session_header in ("none", *given) else session_header,
        replica_header=replica_header,
        notes=notes,
        authorities=read_authorities(target.ca_file),
        client_headers=own,
        headers=usual | {"accept-encoding": "identity"} | dict(api.headers) | given,
        secrets=tuple(sorted((text for text in hidden if len(text) >= _SHORTEST_SECRET), key=len, reverse=True)),
        proxy=proxy,
    )


def chosen_api(target: Target, addresses: tuple[Address, ...]) -> type[Api]:
    """A URL that ends in an API's route replaces the default."""
    named = addresses[0].api if addresses and target.api == "chat" else None
    return APIS[named or target.api]


def _echoes(secret: str) -> set[str]:
    """The spellings that a secret may come back in."""
    escaped = json.dumps(secret)[1:-1]
    return {secret, unquote(secret), quote(secret, safe=""), html.escape(secret), escaped, escaped.replace("/", "\\/")}


def _is_openais(address: Address) -> bool:
    """Whether OpenAI's own clients would send OPENAI_API_KEY here. Many users have it set for other programs."""
    secure, host, port = address.origin
    if secure and port == 443 and f".{host}".endswith(".api.openai.com"):
        return True
    with suppress(InputError):
        return address.origin == parse_address(os.environ.get("OPENAI_BASE_URL", "")).origin
    return False


def _api_key(variable: str | None, addresses: tuple[Address, ...]) -> str | None:
    usual = ["REPLAYER_API_KEY", "OPENAI_API_KEY"] if all(map(_is_openais, addresses)) else ["REPLAYER_API_KEY"]
    for name in [variable] if variable else usual:
        if key := os.environ.get(name, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise InputError(f"The key in {name} must be printable ASCII on one line.")
            return key
    if variable:  # not repeated, since it may be the key itself, given by mistake
        raise InputError("--api-key-env takes the name of an environment variable, and that one is not set.")
    return None


def read_authorities(ca_file: str | None) -> str | None:
    if ca_file is None:
        return None
    try:
        data = Path(ca_file).read_bytes()
        text = data.decode("ascii", "ignore").replace("\0", "")  # which also reads UTF-16
        if "BEGIN TRUSTED CERTIFICATE" in text:  # read as plain ones, those that it rejects would be trusted
            raise InputError(f"{ca_file} has OpenSSL's trust settings. Give the authority's plain certificate.")
        # Only the certificates: the file may also hold a private key.
        text = "\n".join(_CERTIFICATE.findall(text))
        if not text and not data.startswith(_DER):
            raise InputError(f"{ca_file} holds no certificate, as PEM or DER.")
        text = text or ssl.DER_cert_to_PEM_cert(data)
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except OSError as error:
        raise InputError(f"Cannot read certificates from {ca_file}: {error}") from None
    return text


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
