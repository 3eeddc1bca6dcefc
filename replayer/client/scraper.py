"""Read the server's metrics from a child process, since parsing a page would stall the load for milliseconds."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import msgspec

from replayer.client import scrape_loop
from replayer.client.address import parse_address
from replayer.client.link import Link
from replayer.client.scrape_loop import MetricsSource, Sample, ScraperConfig, read_page, source_client
from replayer.core.child import start_child
from replayer.core.errors import InputError
from replayer.core.settings import Target

_SHORTEST_INTERVAL_S = 0.05
Scrape = Callable[[], list[Sample]]  # gives the samples since its last call, ending with a fresh one


def _configure(link: Link, target: Target) -> ScraperConfig:
    """For the sources that give metrics."""
    interval_s = target.metrics_interval_s
    if 0 < interval_s < _SHORTEST_INTERVAL_S:
        raise InputError("--metrics-interval must be 50ms or more, or 0 for no metrics.")

    def answers(source: MetricsSource) -> bool:
        with source_client(source, link.authorities) as client:
            return bool(read_page(client, source))

    def elsewhere(url: str, flag: str) -> MetricsSource:
        address = parse_address(url, flag)
        # The key is for the server's own address alone.
        route = "" if address.prefix.endswith("/metrics") else "/metrics"
        source = MetricsSource(
            str(address).removesuffix("/metrics"), address.url(route), {}, None, flag != "--dcgm-url"
        )
        if not answers(source):
            raise InputError(f"{flag}: {address}{route} gives no metric that replayer knows. Check the address.")
        return source

    if not interval_s:
        return ScraperConfig([], None, 0)
    servers = [elsewhere(url, "--metrics-url") for url in target.metrics_urls]
    own = [MetricsSource(str(each), each.url("/metrics"), link.headers, link.proxy, True) for each in link.addresses]
    if not servers and all(map(answers, own)):
        servers = own
    sources = servers + [elsewhere(url, "--dcgm-url") for url in target.dcgm_urls]
    # A page that is named twice would double every sum.
    return ScraperConfig(list({source.url: source for source in sources}.values()), link.authorities, interval_s)


@contextmanager
def scraper() -> Iterator[Callable[[Link, Target], Scrape]]:
    """The child starts at once, and so is ready by the time that the server is known and can be named to it."""

    def watch(link: Link, target: Target) -> Scrape:
        config = _configure(link, target)
        if not config.sources:
            child.kill()
            return list
        unsent = [msgspec.json.encode(config) + b"\n"]  # by pipe, as they may hold the key

        def collect() -> list[Sample]:
            assert child.stdin and child.stdout
            with suppress(OSError, msgspec.DecodeError):  # missing metrics only make the report shorter
                os.write(child.stdin.fileno(), (unsent.pop() if unsent else b"") + b"\n")
                return msgspec.json.decode(child.stdout.readline(), type=list[Sample])
            return []

        return collect

    with start_child(scrape_loop.__name__, quiet=True) as child:
        try:
            yield watch
        finally:
            child.kill()
