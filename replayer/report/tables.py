"""Tables of plain text, which the terminal and the pages both show."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from replayer.analysis.results import (
    CapacityResult,
    Check,
    Distribution,
    RunResult,
    Step,
    StressResult,
    Summary,
    Tokens,
)
from replayer.core.units import format_duration, format_number
from replayer.report.wording import METRICS, NOT_FOUND, latency, percent, span
from replayer.report.zones import marks_rps, zone_of, zone_ranges

Row = Sequence[str]
_UNKNOWN = Tokens(input=None, output=None)


@dataclass(frozen=True)
class Table:
    """One with no rows is not shown."""

    title: str
    columns: Row
    rows: Sequence[Row]
    words: tuple[int, ...] = (0,)  # the columns that hold words, which align left; the rest hold figures
    note: str = ""


def latencies(summary: Summary) -> Table:
    named = {name: getattr(summary, f"{metric}_ms") for metric, name in METRICS.items()}
    named |= {"Send lag": summary.send_lag_ms, "Loop lag": summary.loop_lag_ms}
    columns = Distribution.__struct_fields__
    rows = [
        [name, *(latency(getattr(figures, column)) for column in columns)]
        for name, figures in named.items()
        if figures != Distribution()
    ]
    counts = summary.requests
    left_out = counts.failed + counts.unfinished
    note = f"Latencies are of successes: {left_out:,} failed or unfinished requests are left out." if left_out else ""
    return Table("Latency", ["", *columns], rows, note=note)


def requests(summary: Summary) -> Table:
    counts = summary.requests
    named = {"Planned": counts.planned, "Succeeded": counts.ok, "Failed": counts.failed}
    named |= {
        name: count
        for name, count in (
            ("Cancelled", counts.cancelled),
            ("Unfinished", counts.unfinished),
            ("Not sent", counts.not_sent),
        )
        if count
    }
    return Table("Requests", list(named), [[f"{count:,}" for count in named.values()]], words=())


def failures(summary: Summary) -> Table:
    rows = [[failure.outcome, f"{failure.count:,}", failure.message or "-"] for failure in summary.failures]
    return Table("Failures", ["Kind", "Requests", "Commonest message"], rows, words=(0, 2))


def rates(summary: Summary) -> Table:
    row = [format_number(rate) for rate in (summary.offered_rps, summary.throughput_rps, summary.goodput_rps)]
    note = "The backlog was growing: requests came faster than they finished." if summary.backlog_growing else ""
    return Table("Requests/s", ["Offered", "Throughput", "Goodput"], [row], words=(), note=note)


def tokens(summary: Summary) -> Table:
    lengths = summary.lengths
    rows = [
        [
            side.capitalize(),
            format_number(getattr(summary.tokens_per_s, side)),
            percent(getattr(lengths.ratio, side)),
            percent(getattr(lengths.exact_share, side)),
        ]
        for side in Tokens.__struct_fields__
        if getattr(lengths.ratio, side) is not None
    ]
    return Table("Tokens, by the server's usage", ["", "Tokens/s", "Total against plan", "Exactly as planned"], rows)


def checks(summary: Summary) -> Table:
    rows = [
        [c.slo, c.verdict, _observed(c), f"{c.samples:,}", f"{c.misses:,}", f"{c.allowed_misses:,}"]
        for c in summary.checks
    ]
    return Table("SLO checks", ["SLO", "Verdict", "Observed", "Samples", "Misses", "Allowed"], rows, words=(0, 1))


def _observed(check: Check) -> str:
    if not check.samples:
        return "-"
    if check.metric == "errors":
        return percent(check.misses / check.samples)
    return "a failure" if check.observed_ms is None and check.misses else latency(check.observed_ms)


def workers(summary: Summary, where: str = "") -> Table:
    """A row a host. One process that sent everything by itself needs no table."""
    rows = []
    driven = [worker for worker in summary.workers if len(summary.workers) > 1 or worker.clock_error_ms is not None]
    for host in dict.fromkeys(worker.host for worker in driven):
        own = [worker for worker in driven if worker.host == host]
        busy = max((worker.busy for worker in own if worker.busy is not None), default=None)
        worst = max(own, key=lambda worker: worker.clock_error_ms or 0)
        offset = "-" if worst.clock_offset_ms is None else f"{worst.clock_offset_ms:+z,.1f} ms"
        counts = len(own), sum(bool(worker.lost) for worker in own), sum(worker.requests for worker in own)
        rows.append([host, *(f"{count:,}" for count in counts), percent(busy), offset, latency(worst.clock_error_ms)])
    columns = ["Host", "Workers", "Lost", "Requests", "Busiest core", "Clock offset", "Corrected to within"]
    return Table(f"Workers{where}", columns, rows)


def run_tables(result: RunResult) -> list[Table]:
    builders = latencies, requests, failures, rates, tokens, checks, behaviour, workers
    return [*(build(result) for build in builders), *breakdowns(result)]


def level_name(result: CapacityResult | StressResult) -> str:
    return "Req/s" if result.manifest.axis.is_rate else result.manifest.axis.title


def breakdowns(summary: Summary, where: str = "") -> list[Table]:
    found = []
    for label, parts in summary.breakdown.items():
        rows = [
            [
                group.name,
                f"{group.requests:,}",
                percent(group.token_share),
                f"{group.failed:,}",
                percent(group.attainment),
                *map(latency, (group.ttft_p99_ms, group.tpot_p99_ms, group.e2e_p99_ms)),
            ]
            for group in parts.groups
        ]
        columns = ["", "Requests", "Tokens", "Failed", "Good", "p99 TTFT", "p99 TPOT", "p99 E2E"]
        note = "" if parts.fairness is None else f"Fairness {parts.fairness:.3f}: 1 if all have the same share of good."
        found.append(Table(f"By {'prompt length' if label == 'input' else label}{where}", columns, rows, note=note))
    return found


def behaviour(summary: Summary, where: str = "") -> Table:
    rows = []
    if hits := summary.prefix_hits:
        rows.append(["Prefix hit rate", f"{percent(hits.planned)} planned, {percent(hits.observed)} observed"])
    if (summary.attempts_per_success or 1) > 1:
        rows.append(["Attempts for each success", format_number(summary.attempts_per_success)])
    if back := summary.recovery:
        took = (
            "not before the run ended"
            if back.recovery_s is None
            else f"{format_duration(back.recovery_s)} after its end"
        )
        name = METRICS[back.metric]
        rows.append(["Recovery from the peak", took])
        rows.append([f"{name} before it (p90), and at worst", f"{latency(back.normal_ms)}, {latency(back.worst_ms)}"])
    return Table(f"Behaviour{where}", ["", ""], rows, words=(0, 1))


def step_at_capacity(result: CapacityResult) -> Step | None:
    level = result.levels["capacity"] or 0
    steps = [step for step in result.steps if abs(step.level - level) < 0.1 * level and step.verdict != "invalid"]
    steps = [step for step in steps if step.level == level] or steps
    return max(steps, key=lambda step: step.requests.ok, default=None)


def at_capacity(result: CapacityResult) -> list[Table]:
    step = step_at_capacity(result)
    where = f" in step {step.number}, near capacity" if step and result.evidence else " at capacity"
    return [behaviour(step, where), workers(step, where), *breakdowns(step, where)] if step else []


def curve_metrics(result: CapacityResult) -> list[str]:
    """TTFT and E2E, and any other latency that has an SLO."""
    judged = {slo.partition(":")[0] for slo in result.slo} - {"ttft", "e2e"}
    return ["ttft", "e2e", *(metric for metric in METRICS if metric in judged)]


def curve(result: CapacityResult) -> Table:
    metrics = curve_metrics(result)
    rows = [
        [
            format_number(point.level),
            *(latency(getattr(point, f"{metric}_p99_ms"), at_least=point.at_least) for metric in metrics),
            format_number(point.throughput_rps),
            format_number(point.goodput_rps),
            percent(point.failed_share),
            point.verdict,
            zone_of(result.zones, point.level) or "-",
        ]
        for point in result.curve
    ]
    columns = [
        level_name(result),
        *(f"p99 {METRICS[m]}" for m in metrics),
        "Done/s",
        "Good/s",
        "Failed",
        "Verdict",
        "Zone",
    ]
    note = "Done/s is throughput and Good/s is goodput. Each p99 is of successes."
    if result.evidence:
        note += " Each is the twin's figure for the whole workload, times measured over predicted in its periods."
    if any(point.at_least for point in result.curve):
        note += " >= marks a lower bound, from a step that was stopped early."
    return Table("Measured points", columns, rows, words=(len(columns) - 2, len(columns) - 1), note=note)


def findings(result: CapacityResult) -> Table:
    if not result.axis.is_rate:
        return _findings_by_level(result)

    def at(name: str, rate_rps: float | None) -> list[float | None]:
        tokens_per_s = result.tokens_per_s.get(name, _UNKNOWN)
        return [rate_rps, tokens_per_s.input, tokens_per_s.output]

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
            rows.append(between("Capacity interval", result.capacity_interval_rps))
    if result.sustained_rps and result.sustained_rps > 1.02 * (result.capacity_rps or 0):
        times = result.sustained_rps / (result.capacity_rps or 1)
        rows.append(
            ["Without bursts", *(format_number(each and each * times) for each in at("capacity", result.capacity_rps))]
        )
    for name, edges_rps in zone_ranges(result.zones).items():
        title = f"{name.capitalize()} zone"
        rows.append(between(title, edges_rps) if edges_rps else [title, NOT_FOUND, "-", "-"])
    return Table("Findings", ["", "Requests/s", "Input tokens/s", "Output tokens/s"], rows, note=_findings_note(result))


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
        parts.append(f"The knee is in p99 {METRICS[result.knee_metric]}.")
    if result.watermark_rps is not None:
        parts.append(f"The watermark leaves {format_number(100 * result.headroom)}% headroom.")
    return " ".join(parts)


def step_outcome(step: Step) -> str:
    """A period is not the whole workload, so it has no verdict; nor is a short step the server's fault."""
    if step.role in ("warm-up", "probe"):
        return "not counted" if step.role == "warm-up" else "fits the twin"
    if step.role in ("busy", "random") or (step.role == "curve" and step.timestamps != "virtual"):
        unfinished = f", {step.requests.unfinished:,} unfinished" if step.requests.unfinished else ""
        return "left out" if step.verdict == "invalid" else f"{percent(step.attainment)} within the bounds{unfinished}"
    short = step.role == "scout" or step.case == "baseline"
    verdict = "no miss yet" if short and step.verdict == "inconclusive" and step.attainment == 1 else step.verdict
    return ", ".join([verdict, *["backlog grows"] * step.backlog_growing, *["stopped early"] * step.partial])


def steps(result: CapacityResult | StressResult) -> Table:
    rows = [
        [
            str(step.number),
            step.case or step.role,
            format_number(step.level or None),
            f"{step.requests.planned - step.requests.not_sent:,}",
            f"{step.requests.failed:,}",
            *(latency(figures.p99) for figures in (step.ttft_ms, step.e2e_ms, step.send_lag_ms)),
            step_outcome(step),
        ]
        for step in result.steps
    ]
    columns = [
        "Step",
        "Role",
        level_name(result),
        "Requests",
        "Failed",
        "p99 TTFT",
        "p99 E2E",
        "p99 send lag",
        "Verdict",
    ]
    return Table("Steps", columns, rows, words=(0, 1, 8), note="TTFT and E2E are of successes only.")


def by_step(tables: Iterable[tuple[Step, Table]], title: str) -> Table:
    """Stack like tables, with each row's step and rate in front."""
    stacked = Table(title, [], [])
    for step, table in tables:
        stacked = replace(
            stacked,
            columns=["Step", "Load", *table.columns],
            rows=[*stacked.rows, *([str(step.number), format_number(step.level), *row] for row in table.rows)],
            words=(0, *(column + 2 for column in table.words)),
        )
    return stacked
