"""Read the server's metrics from a child process, since parsing a page would stall the load for milliseconds."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import httpx
import msgspec

from replayer.client.address import parse_address
from replayer.client.gauges import Gauges, MetricsPage, parse_page
from replayer.client.link import Link, fetch, trust
from replayer.core.child import start_child
from replayer.core.errors import InputError
from replayer.core.settings import Target

_TIMEOUT_S = 3.0
_SHORTEST_INTERVAL_S = 0.05


class Sample(msgspec.Struct):
    unix_s: float
    whole: dict[str, float]
    replicas: dict[str, dict[str, float]]  # by name, if there are several


class _MetricsSource(msgspec.Struct):
    name: str
    url: str
    headers: dict[str, str]
    proxy: str | None
    is_server: bool


class _ScraperConfig(msgspec.Struct):
    sources: list[_MetricsSource]
    authorities: str | None
    interval_s: float


def _client(source: _MetricsSource, authorities: str | None) -> httpx.Client:
    tls = trust(authorities, needed=source.url.startswith("https"))
    return httpx.Client(headers=source.headers, proxy=source.proxy, verify=tls, timeout=_TIMEOUT_S, trust_env=False)


def _page(client: httpx.Client, source: _MetricsSource) -> MetricsPage:
    with suppress(httpx.HTTPError):
        status, body = fetch(client, source.url)
        return parse_page(body.decode(errors="replace")) if status == 200 else {}
    return {}


def _configure(link: Link, target: Target) -> _ScraperConfig:
    """For the sources that give metrics."""
    interval_s = target.metrics_interval_s
    if 0 < interval_s < _SHORTEST_INTERVAL_S:
        raise InputError("--metrics-interval must be 50ms or more, or 0 for no metrics.")

    def answers(source: _MetricsSource) -> bool:
        with _client(source, link.authorities) as client:
            return bool(_page(client, source))

    def elsewhere(url: str, flag: str) -> _MetricsSource:
        address = parse_address(url, flag)
        # The key is for the server's own address alone.
        route = "" if address.prefix.endswith("/metrics") else "/metrics"
        source = _MetricsSource(
            str(address).removesuffix("/metrics"), address.url(route), {}, None, flag != "--dcgm-url"
        )
        if not answers(source):
            raise InputError(f"{flag}: {address}{route} gives no metric that replayer knows. Check the address.")
        return source

    if not interval_s:
        return _ScraperConfig([], None, 0)
    servers = [elsewhere(url, "--metrics-url") for url in target.metrics_urls]
    own = [_MetricsSource(str(each), each.url("/metrics"), link.headers, link.proxy, True) for each in link.addresses]
    if not servers and all(map(answers, own)):
        servers = own
    sources = servers + [elsewhere(url, "--dcgm-url") for url in target.dcgm_urls]
    # A page that is named twice would double every sum.
    return _ScraperConfig(list({source.url: source for source in sources}.values()), link.authorities, interval_s)


@contextmanager
def scraping(link: Link, target: Target) -> Iterator[Callable[[], list[Sample]]]:
    """Gives a function that returns the samples since its last call, ending with a fresh one."""
    config = _configure(link, target)
    if not config.sources:
        yield list
        return
    with start_child(__name__, quiet=True) as child:
        unsent = [msgspec.json.encode(config) + b"\n"]  # by pipe, as they may hold the key

        def collect() -> list[Sample]:
            assert child.stdin and child.stdout
            with suppress(OSError, msgspec.DecodeError):  # missing metrics only make the report shorter
                os.write(child.stdin.fileno(), (unsent.pop() if unsent else b"") + b"\n")
                return msgspec.json.decode(child.stdout.readline(), type=list[Sample])
            return []

        try:
            yield collect
        finally:
            child.kill()


def _serve() -> None:
    """Each line on stdin asks for the samples. It ends with stdin, and so with its parent."""
    config = msgspec.json.decode(sys.stdin.buffer.readline(), type=_ScraperConfig)
    sources = [(_client(source, config.authorities), source) for source in config.sources]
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
        pages = {number: _page(*source) for number, source in enumerate(sources)}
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
