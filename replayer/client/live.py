"""Our own metrics for Prometheus, while an experiment lasts. They are for watching: results come from the rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.registry import Collector

from replayer.client.tally import BUCKETS_S, RunStats, combined
from replayer.core.errors import InputError
from replayer.core.outcome import Outcome

_HISTOGRAMS = {
    "ttft": "Time from a successful request's due time to its first token.",
    "tpot": "A successful request's mean time per token, after its first.",
    "e2e": "Time from a successful request's due time to its last token.",
    "send_lag": "How long after its due time a request was sent.",
}
_ENDS = [outcome.value for outcome in Outcome if outcome not in (Outcome.UNFINISHED, Outcome.NOT_SENT)]


class LiveMetrics(Collector):
    """Counters go on from run to run."""

    def __init__(self) -> None:
        self._simulated: bool | None = None
        self._rate_rps: float | None = None
        self._runs = RunStats(workers=0), RunStats(workers=0)  # the earlier ones, and this one

    def begin(self, rate_rps: float | None, *, simulated: bool) -> None:
        self._simulated, self._rate_rps = simulated, rate_rps

    def report(self, stats: RunStats) -> None:
        self._runs = self._runs[0], stats

    def end(self) -> None:
        self._runs = replace(combined(self._runs), workers=0, open=0), RunStats(workers=self._runs[1].workers)
        self._rate_rps = 0.0

    def collect(self) -> Iterator[Metric]:
        if self._simulated is None:
            return
        total, common = combined(self._runs), {"simulated": str(self._simulated).lower()}

        def family(name: str, kind: str, text: str, *samples: tuple[str, dict[str, str], float | None]) -> Metric:
            metric = Metric(f"replayer_{name}", text, kind)
            for suffix, labels, value in samples:
                if value is not None:
                    metric.add_sample(metric.name + suffix, common | labels, value)
            return metric

        ended = (("_total", {"outcome": outcome}, total.ended[outcome]) for outcome in _ENDS)
        yield family("requests_sent", "counter", "Requests sent, including retries.", ("_total", {}, total.sent))
        yield family("requests_ended", "counter", "Requests that have ended, by outcome.", *ended)
        yield family(
            "output_tokens", "counter", "Output tokens, as the server counts them.", ("_total", {}, total.output_tokens)
        )
        yield family("requests_open", "gauge", "Requests in flight.", ("", {}, total.open))
        yield family("planned_requests_per_second", "gauge", "The current run's mean rate.", ("", {}, self._rate_rps))
        yield family("workers", "gauge", "Processes that send the load.", ("", {}, total.workers))
        for name, text in _HISTOGRAMS.items():
            *counts, sum_s = total.histograms[name]
            bounds = zip((*map(str, BUCKETS_S), "+Inf"), accumulate(counts), strict=True)
            buckets = (("_bucket", {"le": bound}, count) for bound, count in bounds)
            name = f"request_{name}_seconds"
            yield family(name, "histogram", text, *buckets, ("_count", {}, sum(counts)), ("_sum", {}, sum_s))


@contextmanager
def serve_metrics(live: LiveMetrics, where: str | int) -> Iterator[str]:
    """Gives the page's URL."""
    host, _, port = str(where).rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= 65535):
        raise InputError(f"--serve-metrics takes PORT or HOST:PORT, such as 9400, not {where!r}.")
    registry, host = CollectorRegistry(), host or "127.0.0.1"
    registry.register(live)
    try:
        server, _ = start_http_server(int(port), host.strip("[]"), registry)
    except (OSError, UnicodeError) as error:
        raise InputError(f"--serve-metrics cannot listen on {host}:{port}: {error}. Choose another.") from None
    try:
        yield f"http://{host}:{server.server_port}/metrics"
    finally:
        server.shutdown()
        server.server_close()
