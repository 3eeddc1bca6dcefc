"""One workload, at each load of a matrix."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import get_args

import msgspec

from replayer.analysis.results import StressResult
from replayer.analysis.trial import Trial
from replayer.core.errors import InputError
from replayer.core.settings import Case, Search, Target
from replayer.core.slo import Slo
from replayer.core.tables import Plan
from replayer.core.units import format_duration, format_number, parse_duration
from replayer.replay.matrix import stress_result
from replayer.replay.stress_steps import StressSteps
from replayer.results.folder import claim, is_finished, mark_finished
from replayer.results.manifest import Manifest
from replayer.runners.listener import Listener
from replayer.runners.manifest import describe_plan, describe_server, make_manifest, slos_or_default
from replayer.runners.session import Session, open_session
from replayer.runners.steps import Probe, saved_trials
from replayer.workload.clients import read_files
from replayer.workload.columns import check_size
from replayer.workload.compose import compose
from replayer.workload.heavier import SPIKE_SHARE, busiest_part, long_tailed, spiked
from replayer.workload.policy import TokenLimits
from replayer.workload.scenario import Scenario
from replayer.workload.stretch import uncached

_BASELINE_REQUESTS = 20
_USUAL_PEAK = 2.0
_MOST_WARM_UPS = 5
_MOST_STEP_REQUESTS = 5_000_000


class _Matrix:
    def __init__(self, scenario: Scenario, steps: StressSteps, limits: TokenLimits) -> None:
        self._settings = settings = scenario.stress
        self._seed, self._steps, self._limits = scenario.seed, steps, limits
        self.mean_rps = mean_rps = steps.workload.rate_rps or 0.0
        self._length_s = max(steps.duration_s, steps.requests / mean_rps)
        self._mixed = busiest_part(steps.workload, math.inf if scenario.search.whole else 3 * self._length_s)
        measured = (busiest_part(steps.workload, self._length_s).rate_rps or 0) / mean_rps
        # Steady traffic has no peak of its own, but its owner will meet one.
        self.peak = settings.peak_factor or (round(measured, 2) if measured > 1.5 else _USUAL_PEAK)
        self._factors = {"low": settings.low_factor, "peak": self.peak, "growth": self.peak * settings.growth_factor}
        self._soak_s = parse_duration(settings.soak or "0")
        check_size(self._soak_s * mean_rps, "Shorten --soak.")
        # Refused now, and not once some cases have been played.
        warm_up_s = parse_duration(scenario.search.warm_up or "0")
        check_size(warm_up_s * mean_rps, "Shorten --warm-up.")
        spike = 1 + (settings.spike_factor - 1) * SPIKE_SHARE
        largest = max(steps.duration_s * mean_rps * max(1, *self._factors.values()), self._length_s * mean_rps * spike)
        if largest > _MOST_STEP_REQUESTS:
            raise InputError(
                f"A step would need {largest:,.0f} requests, and the limit is {_MOST_STEP_REQUESTS:,}. "
                "Lower --step-duration, the rate, the factors or the SLO's percentile."
            )
        self._cases: Sequence[str] = settings.cases or (() if settings.soak else get_args(Case))
        if not steps.workload.is_text.any():
            if "long-tail" in (settings.cases or ()):
                raise InputError("The case long-tail lengthens prompts of text, and this workload has none.")
            self._cases = [case for case in self._cases if case != "long-tail"]

    def probes(self) -> Iterator[Probe]:
        """Repeats go round the cases, so that a bad minute does not fall on one case alone."""
        rounds = [(case, n) for n in range(self._settings.repeats) for case in dict.fromkeys(self._cases)]
        for case, number in [*rounds, ("soak", 0)] if self._soak_s else rounds:
            yield Probe("case", float(f"{self.mean_rps * self._factors.get(case, 1):.4g}"), number, case=case)

    def play(self, probe: Probe, session: Session, slos: Sequence[Slo]) -> Trial:
        earlier = session.trials
        # The first step's slower answers show how long the server takes to fill.
        fill_s = (earlier[0].step.e2e_ms.p90 or 0) / 1000 if earlier and not earlier[0].step.backlog_growing else 0
        plan = self._plan(probe, fill_s)
        give_up = None if probe.case in ("mixed", "soak") else self._steps.give_up(plan)
        return session.play_step(probe, plan, slos, give_up)

    def _plan(self, probe: Probe, fill_s: float) -> Plan:
        def lasting(length_s: float) -> Plan:
            return self._steps.sample(probe.level, probe.sample, math.ceil(probe.level * length_s), fill_s)

        if probe.case == "mixed":
            return uncached(self._mixed)
        if probe.case == "soak":
            return lasting(self._soak_s)
        if probe.case == "spike":
            factor = self._settings.spike_factor
            return spiked(lasting(self._length_s * (1 + (factor - 1) * SPIKE_SHARE)), factor, self._length_s)
        plan = lasting(max(self._steps.duration_s, 3 * fill_s, self._steps.requests / probe.level))
        if probe.case == "baseline":
            rows = plan.rows[plan.measured].head(_BASELINE_REQUESTS).reset_index(drop=True)
            return replace(plan, rows=rows, measured_s=None, concurrency=1)
        return long_tailed(plan, self._limits, [self._seed, probe.sample]) if probe.case == "long-tail" else plan

    def describe(self) -> str:
        settings = self._settings
        return (
            f"Low is {format_number(settings.low_factor)} times the mean rate, peak {format_number(self.peak)}, growth "
            f"{format_number(self._factors['growth'])} and spike {format_number(settings.spike_factor)}."
            if self._cases
            else f"The soak lasts {format_duration(self._soak_s)}."
        )

    def forecast(self) -> str:
        lengths_s = {"mixed": self._mixed.duration_s, "soak": self._soak_s, "baseline": self._steps.duration_s}
        usual_s = (max(self._steps.duration_s, self._steps.requests / probe.level) for probe in self.probes())
        total_s = sum(lengths_s.get(p.case or "", 1.2 * s) for p, s in zip(self.probes(), usual_s, strict=True))
        return f"This will take about {format_duration(total_s)}. --repeats, --case and --step-duration shorten it."


def run_matrix(scenario: Scenario, target: Target, folder: Path, listener: Listener) -> StressResult:
    if scenario.concurrency:
        raise InputError(
            "stress varies the rate of arrivals, so it cannot go with a closed loop. Leave out concurrency."
        )
    given = scenario.search
    search = Search(step_duration=given.step_duration, step_requests=given.step_requests)
    # Every client has its part in every case.
    clients = tuple(msgspec.structs.replace(client, fixed=False) for client in scenario.clients)
    files = read_files(scenario)
    plan = compose(scenario, files)
    slos, stated = slos_or_default(scenario, plan)
    with open_session(target, scenario, plan, folder, listener) as session:
        plain = msgspec.structs.replace(scenario, search=search, clients=clients)
        steps = StressSteps(plain, files, session.limits, slos, virtual=target.virtual)
        matrix = _Matrix(scenario, steps, session.limits)
        manifest = make_manifest("stress", scenario, slos, files, steps.workload, session, [stated, matrix.describe()])
        claim(folder, manifest)
        forecast = [] if target.virtual else [matrix.forecast()]
        for note in (
            describe_server(session),
            f"Workload: {describe_plan(steps.workload)}.",
            *manifest.notes,
            *forecast,
        ):
            listener.note(note)
        with suppress(KeyboardInterrupt):
            warm = _warmed(steps, matrix.mean_rps, session, slos, given.warm_up)
            if warm and all(matrix.play(probe, session, slos).whole for probe in matrix.probes()):
                mark_finished(folder)
    return stress_result(manifest, slos, [trial.step for trial in session.trials], finished=is_finished(folder))


def _warmed(steps: StressSteps, rate_rps: float, session: Session, slos: Sequence[Slo], least: str | None) -> bool:
    """Short steps, for at least that long and while the server is still getting quicker. False if one ended early."""
    left_s, extra = parse_duration(least or "0"), 0
    if not left_s and (least or session.simulated):
        return True
    while extra < _MOST_WARM_UPS:
        trial = session.play_step(Probe("warm-up", float(f"{rate_rps:.4g}")), steps.warm_up(rate_rps), slos)
        if not trial.whole:
            return False
        timeline = trial.step.timeline
        waits_ms = [ms for ms in timeline.ttft_p99_ms if ms] or [ms for ms in timeline.e2e_p99_ms if ms] or [0.0]
        if (left_s := left_s - timeline.length_s) <= 0:
            if waits_ms[0] <= 2 * waits_ms[-1] + 50:
                break
            extra += 1
    return True


def reread_stress(folder: Path, manifest: Manifest, slos: Sequence[Slo]) -> StressResult:
    steps = [trial.step for trial in saved_trials(folder, slos)]
    return stress_result(manifest, slos, steps, finished=is_finished(folder))
