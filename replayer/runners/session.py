"""Whatever a plan is played against: a real server, the embedded one, or the engine in virtual time."""

import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from msgspec.structs import replace

from replayer.client.link import Link, make_link
from replayer.client.live import LiveMetrics, serve_metrics
from replayer.client.scraper import scraping
from replayer.client.server import Server, connect
from replayer.client.tally import GiveUp, RunStats
from replayer.core.errors import InputError, flag_name
from replayer.core.options import options_of
from replayer.core.settings import Replica, Target
from replayer.core.tables import Plan, Run
from replayer.results.manifest import ClientFacts, ColdStart, ServerFacts
from replayer.results.store import save_run, with_metrics
from replayer.runners.listener import Listener
from replayer.runners.pool import WorkerPool, open_pool
from replayer.workload.scenario import Scenario

_ALSO_VIRTUAL = ("url", "virtual", "model", "context_tokens", "timeout", "label")
_FOR_SOCKETS = {each.field: flag_name(each.name) for each in options_of(Target) if each.name not in _ALSO_VIRTUAL}
_SECRET_NAME = re.compile(r"key$|secret|password|auth|credential|(^|_)token$", re.IGNORECASE)


@dataclass(frozen=True)
class Bench:
    server: ServerFacts
    client: ClientFacts | None
    simulated: bool
    notes: tuple[str, ...]
    play: Callable[[Plan, Path, GiveUp | None], Run]
    drain: Callable[[float], None] = lambda _: None  # waits at most that many seconds for the server to be idle
    answers: Callable[[float], bool] = lambda _: True  # whether it serves a request within that many seconds
    labels: Mapping[str, str] = field(default_factory=dict)


@contextmanager
def open_bench(
    target: Target, scenario: Scenario, plan: Plan, listener: Listener, patience_s: float | None = None
) -> Iterator[Bench]:
    """`plan` is like those that will be played. `patience_s` is for each trial request."""
    with open_benches([target], scenario, plan, listener, patience_s) as (bench,):
        del plan
        yield bench


@contextmanager
def open_benches(
    targets: Sequence[Target], scenario: Scenario, plan: Plan, listener: Listener, patience_s: float | None = None
) -> Iterator[list[Bench]]:
    """For servers that are played in turn, by the first target's workers."""
    first = targets[0]
    if first.virtual:
        if unused := [flag for key, flag in _FOR_SOCKETS.items() if getattr(first, key) != getattr(Target(), key)]:
            listener.note(f"Virtual time sends nothing, so it has no use for {', '.join(unused)}.")
        yield [_virtual_bench(target, scenario.simulator) for target in targets]
        return
    with ExitStack() as stack:
        live = None
        if first.serve_metrics is not None:
            live = LiveMetrics()
            listener.note(f"Live metrics: {stack.enter_context(serve_metrics(live, first.serve_metrics))}")
        pool = stack.enter_context(open_pool(first, listener.note))
        benches = [
            _socket_bench(stack, each, scenario.simulator, plan, pool, live, listener, patience_s) for each in targets
        ]
        del plan
        yield benches


def _socket_bench(
    stack: ExitStack,
    target: Target,
    replica: Replica,
    plan: Plan,
    pool: WorkerPool,
    live: LiveMetrics | None,
    listener: Listener,
    patience_s: float | None,
) -> Bench:
    simulator = None
    if not target.urls:
        from replayer.simulator.embedded import embedded
        from replayer.simulator.hardware import configure

        simulator = configure(replica).describe()
        target = replace(target, urls=(stack.enter_context(embedded(replica)),))
    server = connect(make_link(target, plan.headers, embedded=simulator is not None), target, plan, patience_s)
    identity, scraped = server.identity, stack.enter_context(scraping(server.link, target))
    pool.add_server(server)

    def play(plan: Plan, folder: Path, give_up: GiveUp | None) -> Run:
        def report(stats: RunStats) -> None:
            if live:
                live.report(stats)
            listener.progress(stats.progress(plan.duration_s))

        if live:
            live.begin(None if plan.concurrency else plan.rate_rps, simulated=identity.simulated)
        before = scraped()[-1:]
        run = pool.play(plan, server, folder, give_up, report)
        if live:
            live.end()
        if not (samples := before + scraped()):
            return run
        metrics = pd.DataFrame(samples)
        metrics.insert(0, "time_s", metrics.pop("unix_s") - (run.info.started_unix_s or 0))
        return with_metrics(folder, run, metrics)

    return Bench(
        server=ServerFacts(
            mode="embedded" if simulator else "remote",
            model=identity.model,
            context_tokens=identity.context_tokens,
            urls=[str(address) for address in server.link.addresses],
            dialect=identity.dialect,
            version=identity.version,
            simulator=simulator,
            slots=identity.slots,
            cold_start=None if simulator else _cold_start(server),
        ),
        client=_client_facts(server, target),
        simulated=identity.simulated,
        notes=server.notes,
        play=play,
        drain=lambda most_s: _drain(server, listener, most_s),
        answers=lambda most_s: (server.trial_latency_s(most_s) or most_s) < most_s,
        labels=(_preset_labels(replica) if simulator else {}) | target.labels,
    )


def _virtual_bench(target: Target, replica: Replica) -> Bench:
    from replayer.runners.virtual import play_virtual
    from replayer.simulator.hardware import configure

    if target.urls:
        raise InputError("--virtual plays against the simulator, so it cannot go with --url. Leave one out.")
    config, timeout_s = configure(replica), target.timeout_s
    context_tokens = target.context_tokens or config.context_tokens
    return Bench(
        server=ServerFacts(
            mode="virtual", model=config.name, context_tokens=context_tokens, simulator=config.describe()
        ),
        client=None,
        simulated=True,
        notes=(),
        play=lambda plan, folder, _: save_run(folder, play_virtual(plan, config, timeout_s)),
        labels=_preset_labels(replica) | target.labels,
    )


def _preset_labels(replica: Replica) -> dict[str, str]:
    from replayer.simulator.hardware import GPUS

    if replica.timing:
        return {}
    gpu = replica.gpu.lower()
    return {"hardware": gpu, "gpus": str(replica.gpus), "watts": str(replica.gpus * GPUS[gpu].watts)}


def _drain(server: Server, listener: Listener, most_s: float) -> None:
    """Not every server drops a request whose socket has closed. One that is idle answers as it did at first."""
    deadline = time.monotonic() + most_s
    while (server.trial_latency_s(max(deadline - time.monotonic(), 0.1)) or 0) > 2 * server.idle_latency_s + 0.02:
        if time.monotonic() > deadline:
            listener.note("The server is still slower than before the search. Is something else using it?")
            return


def _cold_start(server: Server) -> ColdStart | None:
    if not server.trial_latencies_s:
        return None
    return ColdStart(
        ready_s=server.identity.ready_s and round(server.identity.ready_s, 3),
        first_request_ms=round(1000 * server.trial_latencies_s[0], 3),
        warm_request_ms=round(1000 * server.idle_latency_s, 3),
    )


def _client_facts(server: Server, target: Target) -> ClientFacts:
    return ClientFacts(
        api=server.api.name,
        transport=target.transport,
        timeout_s=server.link.timeout_s,
        tokenizer=target.tokenizer,
        prompt_method=server.wording.method,
        template_tokens=round(server.wording.template_tokens, 2),
        pins_output_length=server.api.pins_length,
        trial_requests=server.trials,
        header_names=sorted(server.link.headers),
        extra_body=_without_secrets(target.extra_body, server.link),
    )


def _without_secrets(value: Any, link: Link) -> Any:
    if isinstance(value, dict):
        return {k: "***" if _SECRET_NAME.search(k) else _without_secrets(v, link) for k, v in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item, link) for item in value]
    return link.scrub(value) if isinstance(value, str) else value
