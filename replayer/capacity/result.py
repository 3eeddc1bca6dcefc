"""A conclusion and its steps, to the result and its answer."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from replayer.analysis.answers import describe_breakage
from replayer.analysis.conclude import as_observed, marked, step_warnings
from replayer.analysis.curve import limit_on, step_points, value_at
from replayer.analysis.diagnosis import named
from replayer.analysis.inside import against_budget
from replayer.analysis.judge import reason
from replayer.analysis.results import CapacityResult, Point, Step, Tokens, Zones
from replayer.analysis.samples import tidy
from replayer.analysis.trial import Trial
from replayer.analysis.validity import REMEDY
from replayer.capacity.answer_limit import AnswerLimit, answer_limit
from replayer.capacity.conclusion import POOR_FIT, Conclusion
from replayer.capacity.thrash import thrash_level
from replayer.core.kinds import AUDIO
from replayer.core.records import SEARCH_FORMAT
from replayer.core.slo import Slo, parse_slo
from replayer.core.units import format_duration, format_number, four_digits
from replayer.results.manifest import Axis, Manifest

_WHY_LEFT_OUT = {"generator": "the generator fell behind", "outage": "the server failed for a while"}


def capacity_result(
    manifest: Manifest, slos: Sequence[Slo], trials: Sequence[Trial], found: Conclusion, *, finished: bool
) -> CapacityResult:
    trials = [_as_judged(trial, found) for trial in trials]
    steps, axis = [trial.step for trial in trials], manifest.axis
    points = step_points(trials) if found.points is None else found.points
    confirmed = {str(slo) for slo in slos} == set(manifest.slo)
    if not confirmed or manifest.format < SEARCH_FORMAT:
        found, points = _rejudged(found, slos, trials, points, axis)
    if answers := answer_limit(steps):
        found = _with_sound_answers(found, answers)
        points = [replace(each, verdict="fail") if each.level >= answers.broken else each for each in points]
    line = found.curve or points

    def rps(level: float | None) -> float | None:
        return tidy(level if axis.is_rate or not level else value_at(line, level, lambda point: point.rate_rps))

    def tokens(rate_rps: float, level: float | None) -> Tokens:
        if found.holds.keys() & AUDIO:  # its tokens are only the twin's
            return Tokens(input=None, output=None)
        if not found.curve:
            means = min(steps, key=lambda step: abs(step.level - (level or 0))).lengths.mean
            return Tokens(input=tidy((means.input or 0) * rate_rps), output=tidy((means.output or 0) * rate_rps))
        at = level or found.curve[-1].level
        return Tokens(
            input=tidy(rate_rps * (value_at(found.curve, at, lambda point: point.input_tokens) or 0)),
            output=tidy(rate_rps * (value_at(found.curve, at, lambda point: point.output_tokens) or 0)),
        )

    zones, headroom = _zones(found), float(manifest.scenario["search"]["headroom"])
    levels = {
        "capacity": found.level,
        "knee": tidy(found.knee and found.knee[0]),
        "saturation": tidy(found.saturation_rps) if axis.is_rate else None,
        "watermark": tidy(zones.stable and zones.stable[1] / (1 + headroom)),
    }
    places = levels | {"risk": zones.risk and zones.risk[0], "unstable": zones.unstable and zones.unstable[0]}
    marks = {name: rps(level) for name, level in places.items()} | {"saturation": tidy(found.saturation_rps)}
    interval = found.interval
    if interval and found.hardware_factors:
        interval = (
            four_digits(interval[0] * found.hardware_factors[0]),
            four_digits(interval[1] * found.hardware_factors[1]),
        )
    worst = _worst_step(steps, found.level)
    tasks_per_s = marks["capacity"] / found.calls if marks["capacity"] and found.calls else None
    held = {name: float(f"{each * rate:.4g}") for name, each in found.holds.items() if (rate := marks["capacity"])}
    task_ms = found.level and value_at(found.curve, found.level, lambda point: point.task_mean_ms)
    result = CapacityResult(
        format=manifest.format,
        kind="capacity",
        simulated=manifest.simulated,
        answer="",
        finding=found.finding,
        partial=not finished,
        confirmed=confirmed and found.level is not None,
        slo=[str(slo) for slo in slos],
        meaning="whole_workload" if manifest.format >= SEARCH_FORMAT else "format_1",
        capacity_rps=marks["capacity"],
        capacity_interval_rps=interval and (rps(interval[0]) or 0, rps(interval[1]) or 0),
        capacity_times=tidy(found.level / found.given_level) if found.level and found.given_level else None,
        binding_slo=found.binding_slo and _as_typed(found.binding_slo, manifest),
        capacity_tasks_per_s=tasks_per_s and float(f"{tasks_per_s:.4g}"),
        capacity_agents=float(f"{tasks_per_s * task_ms / 1000:.4g}") if tasks_per_s and task_ms else None,
        capacity_items_per_s=held.get("items"),
        capacity_audio_s_per_s=held.get("transcriptions"),
        capacity_sessions=held.get("realtime"),
        cache_thrash_rps=rps(thrash_level(found.curve)),
        sustained_rps=found.sustained_rps and float(f"{found.sustained_rps:.4g}"),
        server_time_s=found.server_time_s,
        highest_pass_rps=rps(max((point.level for point in points if point.verdict == "pass"), default=None)),
        knee_rps=marks["knee"],
        knee_metric=found.knee and found.knee[1],
        saturation_rps=marks["saturation"],
        watermark_rps=marks["watermark"],
        headroom=headroom,
        axis=axis,
        levels=levels,
        capacity_interval=interval,
        simulation_interval=found.interval if found.hardware_factors else None,
        standard_errors=found.errors,
        zones=zones,
        tokens_per_s={name: tokens(rate, places[name]) for name, rate in marks.items() if rate},
        diagnosis=found.diagnosis or (worst.diagnosis if worst else None),
        causes=found.causes,
        idle_miss=found.idle_miss,
        diagnosed_step=worst.number if worst else None,
        latency_budget=against_budget(worst.split, manifest.scenario.get("latency_budget")) if worst else [],
        tiers=found.tiers,
        evidence=found.evidence,
        peak_ratios=found.peak_ratios,
        warm_up_s=tidy(sum(step.timeline.length_s for step in steps if step.role == "warm-up") or None),
        outage=found.outage,
        warnings=_warnings(steps, found, finished=finished),
        curve=points,
        estimated_curve=found.curve,
        steps=steps,
        manifest=as_observed(manifest, steps),
    )
    return replace(result, answer=marked(manifest.simulated, _answer(result)))


def _as_judged(trial: Trial, found: Conclusion) -> Trial:
    step = trial.step
    if cause := found.spoiled.get(step.number):
        step = replace(
            step, verdict="invalid", reasons=[f"It was left out because {_WHY_LEFT_OUT[cause]}."], diagnosis=None
        )
    return Trial(step, trial.samples)


def _with_sound_answers(found: Conclusion, answers: AnswerLimit) -> Conclusion:
    """A load at which answers break is no capacity, however fast they come."""
    if found.finding == "everything_failed":
        return found
    if found.level and found.interval and found.level <= answers.middle:
        return replace(found, interval=(found.interval[0], min(found.interval[1], answers.broken)))
    return replace(
        found,
        finding="found" if answers.sound else "everything_failed",
        level=answers.sound,
        interval=(answers.sound, answers.broken) if answers.sound else None,
        binding_slo=None,
        sustained_rps=answers.sound if found.sustained_rps else None,
        causes=[],
        diagnosis=named("answers", [describe_breakage(answers.breakage)]),
    )


def _rejudged(
    found: Conclusion, slos: Sequence[Slo], trials: Sequence[Trial], points: list[Point], axis: Axis
) -> tuple[Conclusion, list[Point]]:
    """Under other SLOs: read off the curve or, where that does not have them, the highest step that passed."""
    kept = replace(found, level=None, interval=None, binding_slo=None, sustained_rps=None, idle_miss=None, tiers=[])
    kept = replace(kept, diagnosis=None, causes=[])
    if read := limit_on(found.curve, slos):
        level, slo = min(read[0], (axis.is_rate and found.saturation_rps) or math.inf), read[1]
        points = [replace(p, verdict="pass" if p.level <= level else "fail", goodput_rps=None) for p in points]
        if level in (0, math.inf):
            return replace(kept, finding="nothing_failed" if level else "everything_failed"), points
        width = (
            0.03
            + 2 * math.hypot(*found.errors)
            + 0.1 * abs(math.log(level / (found.level or level))) * bool(found.evidence)
        )
        low, level, high = (float(f"{level * math.exp(share * width):.4g}") for share in (-1, -0.3, 1))
        return replace(kept, finding="found", level=level, interval=(low, high), binding_slo=str(slo)), points
    points = step_points(trials)
    failed = min((point.level for point in points if point.verdict == "fail"), default=None)
    passed = max((p.level for p in points if p.verdict == "pass" and p.level < (failed or math.inf)), default=None)
    if passed and failed:
        return replace(kept, finding="found", level=passed, interval=(passed, failed)), points
    return replace(
        kept, finding="nothing_failed" if passed else "everything_failed" if failed else "unfinished"
    ), points


def _as_typed(slo: str, manifest: Manifest) -> str:
    return next((str(text) for text in manifest.scenario.get("slo", ()) if str(parse_slo(text)) == slo), slo)


def _zones(found: Conclusion) -> Zones:
    if not (found.level and found.interval):
        return Zones(stable=None, risk=None, unstable=None)
    top, start = tidy(min(found.level, found.knee[0] if found.knee else math.inf)) or 0.0, found.interval[1]
    return Zones(stable=(0.0, top), risk=(top, start), unstable=(start, None))


def _worst_step(steps: Sequence[Step], capacity: float | None) -> Step | None:
    """Of the steps that missed near the capacity, the one with the most to show."""
    missed = [s for s in steps if s.diagnosis and s.level and s.level >= 0.9 * (capacity or 0)]
    missed = [step for step in missed if step.verdict != "invalid"] or missed
    near = [step for step in missed if step.level <= 1.2 * min(each.level for each in missed)]
    return max(near, key=lambda step: sum(check.misses for check in step.checks), default=None)


def _warnings(steps: Sequence[Step], found: Conclusion, *, finished: bool) -> list[str]:
    counted = [step for step in steps if step.role != "probe" and step.verdict != "invalid"]
    warnings = step_warnings(counted, "search", finished=True)
    if (answers := answer_limit(steps)) and not (found.diagnosis and found.diagnosis.limit == "answers"):
        warnings.insert(0, describe_breakage(answers.breakage))
    if found.outage:
        warnings.insert(0, "This search is partial: the server stopped answering. Once it is back, add --resume.")
    elif not finished:
        warnings[:0] = step_warnings(steps[-1:], "search", finished=False)[
            : 1 + (bool(steps) and steps[-1].ending == "worker_lost")
        ]
    for cause, why in _WHY_LEFT_OUT.items():
        if numbers := [str(number) for number, each in found.spoiled.items() if each == cause]:
            warnings.append(f"{'Steps' if numbers[1:] else 'Step'} {', '.join(numbers)} did not count, because {why}.")
    if (evidence := found.evidence) and evidence.drift:
        way = "rose" if evidence.drift > 0 else "fell"
        warnings.append(
            f"The server's capacity {way} by {abs(evidence.drift):.0%} during the search, which widens the interval."
        )
    if evidence and evidence.twin == "engine" and (evidence.e2e_error or 0) > POOR_FIT:
        warnings.append(
            "The twin fits this server badly, so the answer rests on the replays and its interval is wider."
        )
    return warnings


def describe_slo(text: str) -> str:
    slo = parse_slo(text)
    scope = f" for {slo.scope}" if slo.scope else ""
    if slo.metric == "errors":
        return f"The share of errors{scope} ({100 * slo.allowed:g}%)"
    names = {"queue": "queue time", "task": "task time", "final": "time to the final text", "lag": "lag"}
    metric = names.get(slo.metric, slo.metric.upper())
    return f"p{slo.percentile:g} {metric}{scope} ({format_duration(slo.bound_s)})"


def _answer(result: CapacityResult) -> str:
    axis, replicas = result.axis, result.manifest.server.replicas

    def shown(level: float | None) -> str:
        return f"{format_number(level)} {axis.unit}"

    highest = max((point.level for point in result.curve if point.verdict == "pass"), default=None)
    answers = answer_limit(result.steps) if result.diagnosis and result.diagnosis.limit == "answers" else None
    if answers and not result.levels["capacity"]:
        return f"No capacity was found, because answers broke at every load, down to {shown(answers.broken)}."
    if level := result.levels["capacity"]:
        answer = f"These {replicas} replicas take " if replicas > 1 else "One replica takes "
        amounts = {
            "live sessions at once": result.capacity_sessions,
            "seconds of audio a second": result.capacity_audio_s_per_s,
            "items/s": result.capacity_items_per_s,
        }
        if any(step.is_mixed for step in result.steps):
            answer, amounts = "These servers take ", {}
        for unit, amount in amounts.items():
            answer += f"{format_number(amount)} {unit}. That is " if amount and not result.capacity_tasks_per_s else ""
        if result.capacity_tasks_per_s:
            noun = "" if any(step.kinds for step in result.steps) else "agents "
            agents = f", or {format_number(result.capacity_agents)} {noun}at once" if result.capacity_agents else ""
            answer += f"{format_number(result.capacity_tasks_per_s)} tasks/s{agents}. That is "
        answer += shown(level)
        if not axis.is_rate:
            answer += f", at {format_number(result.capacity_rps)} requests/s in all"
        elif result.capacity_times:
            answer += f", {format_number(float(f'{result.capacity_times:.2g}'))} times this traffic"
        limit = f" {describe_slo(result.binding_slo)} is the limit." if result.binding_slo else ""
        limit = f" Its answers break at {shown(answers.broken)}, and that is the limit." if answers else limit
        return f"{answer}.{limit}{'' if result.confirmed else ' This is unconfirmed: the search was for other SLOs.'}"
    if result.finding == "nothing_failed":
        return f"Nothing failed up to {shown(highest)}, the highest load tried, so no capacity and no knee were found."
    if miss := result.idle_miss:
        prompts = f", or prompts of at most {miss.prompt_tokens:,} tokens" if miss.prompt_tokens else ""
        return (
            f"{describe_slo(miss.slo)} cannot be met even on an idle server, so there is no capacity. "
            f"It would take a bound above {format_duration(miss.idle_ms / 1000)}{prompts}."
        )
    if result.finding == "everything_failed":
        steps = [step for step in result.steps if step.level and step.verdict != "invalid"]
        lowest = min(steps, key=lambda step: step.level, default=None)
        why = [failure.message for failure in lowest.failures[:1]] if lowest else []
        cause = f" {lowest.reasons[0]}" if lowest and lowest.verdict == "fail" and lowest.reasons else ""
        if not cause and any(step.requests.unfinished for step in steps):
            cause = " Some streams stopped part-way and never ended."
        cause += f" The commonest failure: {why[0]}" if why and why[0] else ""
        down = f", down to {shown(lowest.level)}" if lowest else ""
        return f"No load met the SLO{down}, so there is no capacity and no knee.{cause}"
    so_far = f" The highest load that passed was {shown(highest)}." if highest else ""
    if result.finding == "generator_limit":
        return f"The generator could not keep up, so the server's capacity was not found.{so_far} {REMEDY}."
    checks = [check for step in result.steps if step.level and step.requests.ok for check in step.checks]
    if unjudged := [check for check in checks[-len(result.slo) :] if not check.samples]:
        return f"No capacity was found. {reason(unjudged[0])}"
    return f"The search ended before it had an estimate.{so_far}"
