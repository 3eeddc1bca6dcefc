"""The child process that reads metrics. It imports no table library, so that it starts quickly and stays small."""

import os
import sys
import threading
import time
from contextlib import suppress

import httpx
import msgspec

from replayer.client.fetching import fetch, trust
from replayer.client.gauges import Gauges, MetricsPage, parse_page

_TIMEOUT_S = 3.0


class Sample(msgspec.Struct):
    unix_s: float
    whole: dict[str, float]
    replicas: dict[str, dict[str, float]]  # by name, if there are several


class MetricsSource(msgspec.Struct):
    name: str
    url: str
    headers: dict[str, str]
    proxy: str | None
    is_server: bool


class ScraperConfig(msgspec.Struct):
    sources: list[MetricsSource]
    authorities: str | None
    interval_s: float


def source_client(source: MetricsSource, authorities: str | None) -> httpx.Client:
    tls = trust(authorities, needed=source.url.startswith("https"))
    return httpx.Client(headers=source.headers, proxy=source.proxy, verify=tls, timeout=_TIMEOUT_S, trust_env=False)


def read_page(client: httpx.Client, source: MetricsSource) -> MetricsPage:
    with suppress(httpx.HTTPError):
        status, body = fetch(client, source.url)
        return parse_page(body.decode(errors="replace")) if status == 200 else {}
    return {}


def _serve() -> None:
    """Each line on stdin asks for the samples. It ends with stdin, and so with its parent."""
    config = msgspec.json.decode(sys.stdin.buffer.readline(), type=ScraperConfig)
    sources = [(source_client(source, config.authorities), source) for source in config.sources]
    gauges, samples, asked = Gauges(), list[Sample](), threading.Event()
    servers = {number: source.name for number, source in enumerate(config.sources) if source.is_server}
    own = {number: Gauges() for number in servers if len(servers) > 1}

    def listen() -> None:
        for _ in sys.stdin.buffer:
            asked.set()
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        hand_over, began = asked.wait(config.interval_s), time.time()
        pages = {number: read_page(*source) for number, source in enumerate(sources)}
        # A sum over only some of the replicas would look like a fall in load.
        silent = {source.is_server for source, page in zip(config.sources, pages.values(), strict=True) if not page}
        if complete := {
            number: page for number, page in pages.items() if config.sources[number].is_server not in silent
        }:
            each = {servers[number]: own[number].read({number: pages[number]}) for number in complete if number in own}
            samples.append(Sample((began + time.time()) / 2, gauges.read(complete), each))
        if hand_over:
            asked.clear()
            print(msgspec.json.encode(samples).decode(), flush=True)
            samples.clear()


if __name__ == "__main__":
    _serve()
