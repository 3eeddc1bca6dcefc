"""The tables of a search."""

from replayer.analysis.curve import value_at
from replayer.analysis.results import CapacityResult, Point, Step, Tokens
from replayer.capacity.causes import ROUTING
from replayer.capacity.thrash import FALL, thrash_level
from replayer.core.units import format_number
from replayer.report.document import Table, compact
from replayer.report.kinds import kinds
from replayer.report.routing import POLICIES, replica_tables
from replayer.report.tables import behaviour, breakdowns, level_name, workers
from replayer.report.tasks import critical_path, tasks
from replayer.report.wording import METRICS, NOT_FOUND, first_name, latency, percent, span
from replayer.report.zones import marks_rps, zone_of, zone_ranges

_UNKNOWN = Tokens(input=None, output=None)


def step_at_capacity(result: CapacityResult) -> Step | None:
    level = result.levels["capacity"] or 0
    steps = [step for step in result.steps if abs(step.level - level) < 0.1 * level and step.verdict != "invalid"]
    steps = [step for step in steps if step.level == level] or steps
    return max(steps, key=lambda step: step.requests.ok, default=None)


def at_capacity(result: CapacityResult) -> list[Table]:
    step = step_at_capacity(result)
    where = f" in step {step.number}, near capacity" if step and result.evidence else " at capacity"
    if not step:
        return []
    tables = (build(step, where) for build in (tasks, critical_path, kinds, behaviour, workers))
    return [*filter(None, tables), *replica_tables(step, where), *breakdowns(step, where)]


def curve_metrics(result: CapacityResult) -> list[str]:
    """TTFT and E2E, and any other latency that has an SLO."""
    judged = {slo.partition(":")[0] for slo in result.slo} - {"ttft", "e2e"}
    usual = ["ttft", "e2e"] if any(step.has_ttft for step in result.steps) or not result.steps else ["e2e"]
    if first_name(result.steps) != "TTFT":
        usual, judged = ["ttft"], judged | {"final"}
    return [*usual, *(metric for metric in METRICS if metric in judged)]


def metric_name(result: CapacityResult, metric: str) -> str:
    name = first_name(result.steps) if metric == "ttft" else METRICS[metric]
    return name if name.isupper() else name.lower()


def curve(result: CapacityResult) -> Table:
    metrics, speculates = curve_metrics(result), any(point.speculation.tokens_per_step for point in result.curve)
    rows = [
        [
            format_number(point.level),
            *(latency(getattr(point, f"{metric}_p99_ms"), at_least=point.at_least) for metric in metrics),
            format_number(point.throughput_rps),
            format_number(point.goodput_rps),
            percent(point.failed_share),
            *(_speculation(point) if speculates else ()),
            point.verdict,
            zone_of(result.zones, point.level) or "-",
        ]
        for point in result.curve
    ]
    columns = [
        level_name(result),
        *(f"p99 {metric_name(result, m)}" for m in metrics),
        "Done/s",
        "Good/s",
        "Failed",
        *(("Drafts accepted", "Tokens a step") if speculates else ()),
        "Verdict",
        "Zone",
    ]
    note = "Done/s is throughput and Good/s is goodput. Each p99 is of successes."
    if result.evidence:
        note += " It is the twin's figure for the whole workload, corrected by what was measured."
    if any(point.at_least for point in result.curve):
        note += " >= marks a lower bound, from a step that was stopped early."
    return Table("Measured points", columns, rows, words=(len(columns) - 2, len(columns) - 1), note=note)


def _speculation(point: Point) -> tuple[str, str]:
    return percent(point.speculation.acceptance_rate), format_number(point.speculation.tokens_per_step)


def speculation(result: CapacityResult) -> str:
    """At the measured load that is nearest the capacity."""
    points, level = [p for p in result.curve if p.speculation.tokens_per_step], result.levels["capacity"] or 0
    if not (point := min(points, key=lambda point: abs(point.level - level), default=None)):
        return ""
    accepted, tokens = _speculation(point)
    kept = "" if point.speculation.acceptance_rate is None else f", with {accepted} of drafted tokens accepted"
    said = f"Speculative decoding gave {tokens} tokens a step at {format_number(point.level)} {result.axis.unit}{kept}."
    low, high = (format_number(end(p.speculation.tokens_per_step or 0 for p in points)) for end in (min, max))
    return said if low == high else f"{said} Over all measured loads it gave {low} to {high}."


def cache(result: CapacityResult) -> str:
    line = [point for point in result.estimated_curve if point.cached_share]
    if not line or not (result.cache_thrash_rps or result.capacity_tasks_per_s):
        return ""
    by = "The twin predicts that the" if result.evidence else "The"
    if not (rate_rps := result.cache_thrash_rps) or not (level := thrash_level(line)):
        return f"{by} prefix cache holds up to {format_number(line[-1].rate_rps)} requests/s at least."
    load = f"{format_number(rate_rps)} requests/s"
    if result.capacity_tasks_per_s and result.capacity_rps:
        tasks_per_s = rate_rps * result.capacity_tasks_per_s / result.capacity_rps
        agents = tasks_per_s * (value_at(line, level, lambda point: point.task_mean_ms) or 0) / 1000
        load = f"{format_number(tasks_per_s)} tasks/s, or {format_number(agents)} agents ({load})"
    best = max(point.cached_share or 0 for point in line if point.level < level)
    return (
        f"{by} prefix cache starts to thrash at {load}: its hits have then fallen from {best:.0%} to {best - FALL:.0%}."
    )


def fleet(result: CapacityResult) -> str:
    if not (result.evidence and result.evidence.router):
        return ""
    said = f"The twin's router {POLICIES[result.evidence.router]}."
    faults = [each for each in result.causes if each.limit in ROUTING and each.gain >= 0.05]
    return " ".join([said, *(f"With {each.change}, it predicts {each.gain:.0%} more capacity." for each in faults)])


def findings(result: CapacityResult) -> Table:
    if not result.axis.is_rate:
        return _findings_by_level(result)

    def at(name: str, rate_rps: float | None) -> list[float | None]:
        tokens_per_s = result.tokens_per_s.get(name, _UNKNOWN)
        return [rate_rps, tokens_per_s.input, tokens_per_s.output or None]

    def between(name: str, edges_rps: tuple[float, float | None]) -> list[str]:
        # The mix is the same at every rate, so tokens/s are in proportion to any one mark's.
        known = {"capacity": result.capacity_rps, "unstable": result.zones.unstable and result.zones.unstable[0]}
        mark, rate_rps = next(((mark, rate) for mark, rate in known.items() if rate), ("", 1.0))
        low, high = edges_rps
        return [
            name,
            *(
                "-" if unit is None else span(low * (unit / rate_rps), high and high * (unit / rate_rps))
                for unit in at(mark, rate_rps)
            ),
        ]

    rows = []
    for name, rate_rps in marks_rps(result).items():
        figures = [NOT_FOUND, "-", "-"] if rate_rps is None else map(format_number, at(name, rate_rps))
        rows.append([name.capitalize(), *figures])
        if name == "capacity" and result.capacity_interval_rps:
            title = "Capacity on a real GPU" if result.simulation_interval else "Capacity interval"
            rows.append(between(title, result.capacity_interval_rps))
    if result.sustained_rps and result.sustained_rps > 1.02 * (result.capacity_rps or 0):
        times = result.sustained_rps / (result.capacity_rps or 1)
        rows.append(
            ["Without bursts", *(format_number(each and each * times) for each in at("capacity", result.capacity_rps))]
        )
    for name, edges_rps in zone_ranges(result.zones).items():
        title = f"{name.capitalize()} zone"
        rows.append(between(title, edges_rps) if edges_rps else [title, NOT_FOUND, "-", "-"])
    table = Table(
        "Findings", ["", "Requests/s", "Input tokens/s", "Output tokens/s"], rows, note=_findings_note(result)
    )
    return compact(table) if any(step.kinds for step in result.steps) else table


def _findings_by_level(result: CapacityResult) -> Table:
    rows = []
    for name, rate_rps in marks_rps(result).items():
        tokens_per_s = result.tokens_per_s.get(name, _UNKNOWN)
        figures = result.levels[name], rate_rps, tokens_per_s.input, tokens_per_s.output
        rows.append([name.capitalize(), *map(format_number, figures)])
    rows += [
        [f"{name.capitalize()} zone", span(*edges), "", "", ""]
        for name, edges in zone_ranges(result.zones).items()
        if edges
    ]
    columns = ["", result.axis.title, "Requests/s", "Input tokens/s", "Output tokens/s"]
    return Table("Findings", columns, rows, note=_findings_note(result))


def _findings_note(result: CapacityResult) -> str:
    parts = []
    if result.capacity_rps is not None:
        parts.append(
            "The interval holds the true limit about 9 times in 10."
            if result.confirmed
            else "Capacity is unconfirmed under this SLO."
        )
    if result.knee_metric:
        parts.append(f"The knee is in p99 {metric_name(result, result.knee_metric)}.")
    if result.watermark_rps is not None:
        parts.append(f"The watermark leaves {format_number(100 * result.headroom)}% headroom.")
    return " ".join(parts)


def tiers(result: CapacityResult) -> Table:
    rows = [
        [tier.input_tokens, format_number(tier.holds_to_tokens_per_s), format_number(tier.breaks_at_tokens_per_s)]
        for tier in result.tiers
    ]
    note = "Input and output tokens/s of the whole workload, at which requests of that length meet or miss the SLO."
    return Table("Where each length of prompt breaks", ["Prompt tokens", "Holds to", "Breaks at"], rows, note=note)


def causes(result: CapacityResult) -> Table:
    rows = [
        [f"With {cause.change}", f"{'at least ' if cause.at_least else ''}{cause.gain:+.0%}"] for cause in result.causes
    ]
    return Table("What would raise the capacity, as the twin predicts", ["Change", "Capacity"], rows)
