"""A target, its workers and a result folder, open for one command."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from pathlib import Path
from typing import Any, Self

import pandas as pd
from msgspec.structs import replace

from replayer.analysis.trial import Trial
from replayer.client.answers import Answer
from replayer.client.contents import prepare_media
from replayer.client.endpoints import connect_all, needs_simulator
from replayer.client.link import Link
from replayer.client.live import LiveMetrics, serve_metrics
from replayer.client.own_bodies import added_fields
from replayer.client.scraper import Scrape, scraper
from replayer.client.server import Server
from replayer.client.tally import GiveUp, RunStats
from replayer.core.answers import Sampling
from replayer.core.errors import InputError, flag_name
from replayer.core.options import options_of
from replayer.core.records import FORMAT
from replayer.core.server_command import SECRET_NAME
from replayer.core.settings import Replica, Target
from replayer.core.slo import Slo
from replayer.core.tables import PLANNED_ENDINGS, Plan, Run
from replayer.results.folder import StepFacts, begin_step, next_step_number
from replayer.results.manifest import ClientFacts, ColdStart, ServerFacts, SimulatorError
from replayer.results.store import save_run, with_table
from replayer.runners.idle_answers import IdleAnswers, answers_table
from replayer.runners.listener import Listener
from replayer.runners.pool import WorkerPool, open_pool
from replayer.runners.start import SERVER_LOG, StartedServer, start_server
from replayer.runners.steps import Probe, as_trial
from replayer.runners.virtual import play_virtual
from replayer.simulator.embedded import embedded
from replayer.simulator.gpus import GPUS
from replayer.simulator.hardware import configure
from replayer.simulator.roofline import TPOT_FACTOR, TTFT_FACTOR
from replayer.workload.policy import TokenLimits
from replayer.workload.scenario import Scenario

_ALSO_VIRTUAL = ("url", "virtual", "model", "context_tokens", "timeout", "label")
_STILL_SLOW = "The server is still slower than it was at the start. Is something else using it?"
_FOR_SOCKETS = {each.field: flag_name(each.name) for each in options_of(Target) if each.name not in _ALSO_VIRTUAL}
_DRAIN_S = 120.0
IDLE_CHECK_S = 60.0


class Session(ABC):
    """The target is a real server, the embedded one, or the engine in virtual time."""

    server: ServerFacts
    simulated: bool
    labels: Mapping[str, str]
    client: ClientFacts | None = None
    notes: tuple[str, ...] = ()
    started: StartedServer | None = None

    def __init__(self, folder: Path, listener: Listener) -> None:
        self.folder, self.listener = folder, listener
        self.trials: list[Trial] = []  # the folder's steps so far

    @property
    def limits(self) -> TokenLimits:
        return TokenLimits(self.server.context_tokens, self.server.max_input_tokens)

    def play(self, plan: Plan, give_up: GiveUp | None = None) -> Run:
        """As the folder's one run."""
        run = self._play(plan, self.folder, give_up)
        with suppress(KeyboardInterrupt):  # the run itself is whole
            run = self._settle_answers(run, self.folder, min(max(plan.duration_s, 20), IDLE_CHECK_S))
        return run

    def play_step(
        self,
        probe: Probe,
        plan: Plan,
        slos: Sequence[Slo],
        give_up: GiveUp | None = None,
        *,
        is_rate: bool = True,
        drain: bool = True,
        idle_check_s: Callable[[], float] = lambda: IDLE_CHECK_S,
    ) -> Trial:
        """As the folder's next step. `idle_check_s` gives the time that may then go to explaining broken answers."""
        facts = StepFacts(FORMAT, next_step_number(self.folder), probe.role, probe.level, probe.case)
        self.listener.step_begins(facts.number, probe.case or probe.role, probe.level)
        if self.trials and drain:
            self.drain(_DRAIN_S)
        run = self._play(plan, place := begin_step(self.folder, facts), give_up)
        if probe.role not in ("warm-up", "probe"):
            run = self._settle_answers(run, place, idle_check_s())
        trial = as_trial(run, facts, slos, is_rate=is_rate)
        self.trials.append(trial)
        self.listener.step_ends(trial.step)
        return trial

    def subfolder(self, name: str, listener: Listener | None = None) -> Self:
        """The same target and workers, for a result that lies inside this one."""
        inner = copy(self)
        inner.folder, inner.listener, inner.trials = self.folder / name, listener or self.listener, []
        return inner

    @abstractmethod
    def drain(self, most_s: float) -> None:
        """Wait for the server to be idle."""

    @abstractmethod
    def responds(self, within_s: float) -> bool:
        """Whether the server answers a request in that time."""

    @abstractmethod
    def _play(self, plan: Plan, folder: Path, give_up: GiveUp | None) -> Run: ...

    def _settle_answers(self, run: Run, folder: Path, most_s: float) -> Run:
        """Of the run that was last played."""
        return run


@contextmanager
def open_session(
    target: Target,
    scenario: Scenario,
    plan: Plan,
    folder: Path,
    listener: Listener,
    trial_timeout_s: float | None = None,
) -> Iterator[Session]:
    """`plan` is like those that will be played. Nothing but a server's log is written to `folder` until one is."""
    with open_sessions([target], scenario, plan, folder, listener, trial_timeout_s) as (session,):
        del plan
        yield session


@contextmanager
def open_sessions(
    targets: Sequence[Target],
    scenario: Scenario,
    plan: Plan,
    folder: Path,
    listener: Listener,
    trial_timeout_s: float | None = None,
    subfolders: Sequence[str] = ("",),
) -> Iterator[list[Session]]:
    """For servers that are played in turn, by the first target's workers, each into one of the `subfolders`."""
    first = targets[0]
    if first.virtual:
        if unused := [flag for key, flag in _FOR_SOCKETS.items() if getattr(first, key) != getattr(Target(), key)]:
            listener.note(f"--virtual sends no real requests, so it ignores {', '.join(unused)}.")
        if "realtime" in plan.column("kind") or plan.by_endpoint()[0][1:]:
            raise InputError("--virtual simulates one server, and no live audio. Send this workload to real servers.")
        yield [_VirtualSession(target, scenario.simulator, folder, listener) for target in targets]
        return
    with ExitStack() as stack:
        live = LiveMetrics()
        if first.serve_metrics is not None:
            listener.note(f"Live metrics: {stack.enter_context(serve_metrics(live, first.serve_metrics))}")
        pool = stack.enter_context(open_pool(first, listener.note))
        sessions: list[Session] = []
        for target, name in zip(targets, subfolders, strict=True):
            started = None
            if target.start:
                prepare_media(plan, scenario.seed, target.timeout_s)  # a bad file must not cost a server's start
                started = stack.enter_context(start_server(target, folder / name / SERVER_LOG, listener.note))
                target = replace(target, urls=(started.url,))
            replica = scenario.simulator if not target.urls and needs_simulator(plan) else None
            if replica:
                target = replace(target, urls=(stack.enter_context(embedded(replica)),))
            watch = stack.enter_context(scraper())
            server = connect_all(target, plan, trial_timeout_s, scenario.seed, embedded=replica is not None)
            scrape = watch(server.link, target)
            pool.add_server(server)
            sessions.append(_HttpSession(target, replica, folder, listener, server, plan, pool, scrape, live, started))
        del plan
        yield sessions


class _HttpSession(Session):
    def __init__(
        self,
        target: Target,
        replica: Replica | None,
        folder: Path,
        listener: Listener,
        server: Server,
        plan: Plan,
        pool: WorkerPool,
        scrape: Scrape,
        live: LiveMetrics,
        started: StartedServer | None,
    ) -> None:
        """`replica` is given if the server is the embedded one."""
        super().__init__(folder, listener)
        self._server, self._pool, self._scrape, self._live = server, pool, scrape, live
        self._sampling = Sampling(target.check_answers, target.keep_answers)
        self._idle_answers, self._answers = IdleAnswers(server, listener.note), list[Answer]()
        identity, self.started = server.identity, started
        self.server = ServerFacts(
            mode="embedded" if replica else "remote",
            model=identity.model,
            context_tokens=identity.context_tokens,
            max_input_tokens=identity.max_input_tokens,
            urls=[str(address) for address in server.link.addresses],
            dialect=identity.dialect,
            version=identity.version,
            simulator=configure(replica).describe() if replica else None,
            simulator_error=_preset_error(replica),
            slots=identity.slots,
            replicas_seen=len(set(target.metrics_urls)) if target.metrics_urls[1:] else None,
            cold_start=None if replica else _cold_start(server, started),
            command=started.command if started else None,
        )
        self.client, self.notes = _client_facts(server, target, plan), server.notes
        self.simulated = any(each.identity.simulated for each in server.every)
        if added := self.client.added_fields:
            self.notes += (f"Your requests are sent as they are, except for these fields: {', '.join(added)}.",)
        self.labels = (_preset_labels(replica) if replica else {}) | target.labels

    def drain(self, most_s: float) -> None:
        """Not every server drops a request whose socket has closed. One that is idle answers as it did at first."""
        deadline = time.monotonic() + most_s
        for server in self._server.every:
            idle_s = 2 * server.idle_latency_s + 0.02
            while (server.trial_latency_s(max(deadline - time.monotonic(), 0.1)) or 0) > idle_s:
                if time.monotonic() > deadline:
                    self.listener.note(_STILL_SLOW)
                    return

    def responds(self, within_s: float) -> bool:
        return all((each.trial_latency_s(within_s) or within_s) < within_s for each in self._server.every)

    def _play(self, plan: Plan, folder: Path, give_up: GiveUp | None) -> Run:
        def report(stats: RunStats) -> None:
            self._live.report(stats)
            self.listener.progress(stats.progress(plan.duration_s))

        self._live.begin(None if plan.concurrency else plan.rate_rps, simulated=self.simulated)
        before = self._scrape()[-1:]
        run, self._answers = self._pool.play(plan, self._server, folder, give_up, self._sampling, report)
        self._live.end()
        run = with_table(folder, run, "answers", answers_table(self._answers))
        if not (samples := before + self._scrape()):
            return run
        times = [{"time_s": sample.unix_s - (run.info.started_unix_s or 0)} for sample in samples]
        whole = [when | sample.whole for when, sample in zip(times, samples, strict=True)]
        each = [
            {**when, "replica": name, **own}
            for when, sample in zip(times, samples, strict=True)
            for name, own in sample.replicas.items()
        ]
        return with_table(
            folder, with_table(folder, run, "metrics", pd.DataFrame(whole)), "replica_metrics", pd.DataFrame(each)
        )

    def _settle_answers(self, run: Run, folder: Path, most_s: float) -> Run:
        if run.info.ending not in PLANNED_ENDINGS:
            return run
        settled = self._idle_answers.settle(run, self._answers, most_s, self.drain)
        return run if settled is run else with_table(folder, run, "answers", settled.answers)


class _VirtualSession(Session):
    simulated = True

    def __init__(self, target: Target, replica: Replica, folder: Path, listener: Listener) -> None:
        super().__init__(folder, listener)
        if target.urls:
            raise InputError("--virtual plays against the simulator, so it cannot go with --url. Leave one out.")
        self._config, self._timeout_s = configure(replica), target.timeout_s
        self.server = ServerFacts(
            mode="virtual",
            model=self._config.name,
            context_tokens=target.context_tokens or self._config.context_tokens,
            simulator=self._config.describe(),
            simulator_error=_preset_error(replica),
        )
        self.labels = _preset_labels(replica) | target.labels

    def drain(self, most_s: float) -> None:
        """Each run has a new engine."""

    def responds(self, within_s: float) -> bool:
        return True

    def _play(self, plan: Plan, folder: Path, give_up: GiveUp | None) -> Run:
        return save_run(folder, play_virtual(plan, self._config, self._timeout_s))


def _preset_error(replica: Replica | None) -> SimulatorError | None:
    return SimulatorError(ttft=TTFT_FACTOR, tpot=TPOT_FACTOR) if replica and not replica.timing else None


def _preset_labels(replica: Replica) -> dict[str, str]:
    if replica.timing:
        return {}
    gpu = replica.gpu.lower()
    return {"hardware": gpu, "gpus": str(replica.gpus), "watts": str(replica.gpus * GPUS[gpu].watts)}


def _cold_start(server: Server, started: StartedServer | None) -> ColdStart | None:
    if not server.trial_latencies_s:
        return None
    ready_s = started.ready_s if started else server.identity.ready_s
    return ColdStart(
        ready_s=ready_s and round(ready_s, 3),
        first_request_ms=round(1000 * server.trial_latencies_s[0], 3),
        warm_request_ms=round(1000 * server.idle_latency_s, 3),
    )


def _client_facts(server: Server, target: Target, plan: Plan) -> ClientFacts:
    return ClientFacts(
        api=server.api.name,
        transport=target.transport,
        timeout_s=server.link.timeout_s,
        tokenizer=target.tokenizer,
        text=server.counting.text,
        prompt_method=server.counting.method,
        template_tokens=round(server.counting.template_tokens, 2),
        pins_output_length=server.api.pins_length and not plan.column("natural_end").any(),
        added_fields=added_fields(plan, server.api) if server.api.generates_text else [],
        trial_requests=server.trials,
        header_names=sorted(server.link.headers),
        extra_body=_without_secrets(target.extra_body, server.link),
    )


def _without_secrets(value: Any, link: Link) -> Any:
    if isinstance(value, dict):
        return {k: "***" if SECRET_NAME.search(k) else _without_secrets(v, link) for k, v in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item, link) for item in value]
    return link.scrub(value) if isinstance(value, str) else value
