"""Small requests beside the load, such as for a list of models or a page of metrics."""

import ssl
import time

import httpx

from replayer.core.errors import InputError

FETCH_TIMEOUT_S = 10.0
_MOST_PAGE_BYTES = 8 * 2**20


def fetch(client: httpx.Client, url: str, body: object = None) -> tuple[int, bytes]:
    """GET, or POST `body`. Bounded in size and time, whatever the server does."""
    deadline = time.monotonic() + FETCH_TIMEOUT_S
    data = bytearray()
    with client.stream("GET" if body is None else "POST", url, json=body) as response:
        for piece in response.iter_bytes():
            data += piece
            if len(data) > _MOST_PAGE_BYTES or time.monotonic() > deadline:
                break
    return response.status_code, bytes(data)


def trust(authorities: str | None, *, needed: bool) -> ssl.SSLContext:
    if authorities:
        return ssl.create_default_context(cadata=authorities)
    if not needed:
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading the system's certificates is slow
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        raise InputError(f"Cannot read certificates from SSL_CERT_FILE: {error}") from None
