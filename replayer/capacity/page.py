"""A search and a calibration, as people read them."""

import csv
import io
from dataclasses import replace
from functools import partial

import msgspec

from replayer.analysis.conclude import FORMAT_1
from replayer.analysis.results import CapacityResult, Point, Speculation
from replayer.capacity.calibrate import CalibrateResult
from replayer.capacity.tables import at_capacity, cache, causes, curve, findings, fleet, speculation, tiers
from replayer.core.units import format_duration, format_number
from replayer.report import reasons, tables
from replayer.report.document import Block, Bullets, Chart, Document, Figure, Only, Spec, Table, Text
from replayer.report.measurement import document, explanation, timeline_section, timelines
from replayer.report.wording import NOT_FOUND, first_name, percent, span
from replayer.report.zones import marks_rps, zone_of

_EXIT_CODES = {"found": 0, "nothing_failed": 0, "everything_failed": 1, "generator_limit": 3, "unfinished": 3}
_LATER_COLUMNS = ("task_p99_ms", "final_p99_ms", "lag_p99_ms")  # last, so that the others keep their places
_TERMS = {
    "Capacity": "The mean rate of the whole workload, bursts included, at the highest load that meets every SLO "
    "with no growing backlog.",
    "Twin": "A simulated replica, fitted to the server. It chooses which periods to replay, and carries what they "
    "measured over to the rest.",
    "Knee": "The load at which p99 leaves the trend it had at low load. It does not depend on the SLO.",
    "Saturation": "The load past which more requests in no longer bring more answers out.",
    "Zones": "Stable ends at the knee or at capacity, whichever comes first. Unstable starts at the top of the "
    "search's interval. Risk lies between them.",
    "Watermark": "The load to plan for: it can grow by the headroom and still be stable.",
}


def describe_search(result: CapacityResult) -> Document:
    steps, found, table = result.steps, result.diagnosis, findings(result)
    # The terminal's summary fits one screen.
    marks = [row for row in table.rows if not row[0].endswith("zone")] if result.capacity_rps else []
    brief = explanation("Why", found and msgspec.structs.replace(found, evidence=found.evidence[:1]))
    deciding = [s for s in steps if s.level and (s.role == "confirm" or s.verdict in ("fail", "invalid"))] or steps
    latency_chart, throughput_chart = _charts(result)
    inside, slowest = _diagnosed_step(result)
    detail = [
        latency_chart,
        explanation("What limits the capacity", found),
        *inside,
        causes(result),
        table,
        throughput_chart,
        _cache_chart(result),
        tiers(result),
        *at_capacity(result),
        curve(result),
        tables.steps(result),
        tables.by_step(deciding, tables.checks, "SLO checks of the deciding steps"),
        tables.by_step(steps, tables.failures, "Failures"),
        slowest,
        Bullets("Invalid steps", [f"Step {s.number}: {s.reasons[0]}" for s in steps if s.verdict == "invalid"]),
    ]
    unit = "/s" if result.axis.is_rate else ""
    loads = {step.number: format_number(step.level) + unit if step.level else step.role for step in steps}
    named = {f"Step {step.number}: {loads[step.number]}, {tables.step_outcome(step)}": step for step in steps}
    return document(
        result,
        [
            Only("text", [replace(table, rows=marks, note="")]),
            Text(" ".join(filter(None, (evidence(result), speculation(result), fleet(result), cache(result))))),
            Only("text", [brief]),
            Only("page", detail),
        ],
        exit_code=_EXIT_CODES[result.finding],
        appendix=[timeline_section("Timeline of each step", named, simulated=result.simulated)],
        terms=_TERMS,
        outcome=result.finding,
        figures=_figures(result),
        files={"curve.csv": partial(curve_csv, result), "curve.png": partial(curve_png, result)},
    )


def _figures(result: CapacityResult) -> list[Figure]:
    whole = result.meaning == "whole_workload"
    remarks = {
        "capacity": "The most that meets the SLO, bursts included" if whole else "In format 1",
        "knee": "Where p99 starts to climb",
        "saturation": "The most that the server completes",
        "watermark": f"The load to plan for, with {format_number(100 * result.headroom)}% headroom",
    }
    if result.capacity_interval:
        remarks["capacity"] += (
            f": {'roughly' if result.confirmed else 'unconfirmed,'} {span(*result.capacity_interval)}"
        ) + (" on a real GPU" if result.simulation_interval else "")
    figures = []
    for name, rate_rps in marks_rps(result).items():
        value, unit = (rate_rps, "requests/s") if name == "saturation" else (result.levels[name], result.axis.unit)
        shown = (NOT_FOUND,) if rate_rps is None else (format_number(value), unit, remarks[name])
        figures.append(Figure(name.capitalize(), *shown))
    for name, amount, unit in (
        ("Live sessions", result.capacity_sessions, "at once"),
        ("Audio", result.capacity_audio_s_per_s, "seconds/s"),
        ("Items", result.capacity_items_per_s, "a second"),
    ):
        if amount and not result.capacity_tasks_per_s:
            figures.insert(1, Figure(name, format_number(amount), unit, "At the capacity"))
    if result.capacity_tasks_per_s:
        remark = f"At work at once at the capacity, which is {format_number(result.capacity_tasks_per_s)} tasks/s"
        name = "Tasks" if any(step.kinds for step in result.steps) else "Agents"
        figures.insert(1, Figure(name, format_number(result.capacity_agents), remark=remark))
    return figures


def _charts(result: CapacityResult) -> tuple[Block, Block | None]:
    def draw(width_px: int, *, latency: bool) -> Spec:
        from replayer.capacity.charts import latency_chart, throughput_chart

        return latency_chart(result, width_px) if latency else throughput_chart(result, width_px)

    if not (result.curve or result.estimated_curve):
        return Text("No step gave a sound measurement, so there is no curve."), None
    return (
        Chart("p99 latency against load", partial(draw, latency=True)),
        Chart("Throughput and goodput against load", partial(draw, latency=False)),
    )


def _cache_chart(result: CapacityResult) -> Chart | None:
    def draw(width_px: int) -> Spec:
        from replayer.capacity.charts import cache_chart

        return cache_chart(result, width_px)

    return Chart("Prefix cache hits against load", draw) if cache(result) else None


def _diagnosed_step(result: CapacityResult) -> tuple[list[Block], Table | None]:
    """What went on inside the server in the step that shows the limit, and that step's slowest requests."""
    step = next((step for step in result.steps if step.number == result.diagnosed_step), None)
    if step is None:
        return [], None
    where = f" at {format_number(step.level)} {result.axis.unit} (step {step.number})"
    charts = timelines({"": step}, simulated=result.simulated, panels=("p99 latency", "Requests"))
    caption = Text(f"This is how the SLO was missed{where}.", "Inside the server", "quiet")
    inside = [caption, *charts, reasons.split(step, result.latency_budget, where), reasons.server(step, where)]
    return inside, reasons.slowest(step, where)


def evidence(result: CapacityResult) -> str | None:
    if result.meaning == "format_1":
        return FORMAT_1
    if not (found := result.evidence):
        return None
    if not found.periods:
        return "Measured: only the probes, so this is the twin's prediction."
    periods = f"{found.periods} periods" if found.periods > 1 else "one period"
    text = (
        f"Measured: {found.requests:,} requests in {periods}, with "
        f"{found.slow_share:.0%} of the workload's slowest, in {format_duration(result.server_time_s or 0)}."
    )
    errors = [
        f"{name} within {percent(round(share, 3))}"
        for name, share in ((first_name(result.steps), found.ttft_error), ("E2E", found.e2e_error))
        if share is not None
    ]
    if errors:
        text += f" The twin predicted the median request's {' and '.join(errors)}."
    return text


def curve_csv(result: CapacityResult) -> bytes:
    def cell(value: object) -> object:
        if isinstance(value, list):
            return " ".join(map(str, value))
        return str(value).lower() if isinstance(value, bool) else value

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    names = [name for name in Point.__struct_fields__ if name not in ("speculation", *_LATER_COLUMNS)]
    writer.writerow([*names, "zone", "simulated", *Speculation.__struct_fields__, *_LATER_COLUMNS])
    for point in result.curve:
        values = *(getattr(point, name) for name in names), zone_of(result.zones, point.level), result.simulated
        later = (getattr(point, name) for name in _LATER_COLUMNS)
        writer.writerow(map(cell, (*values, *msgspec.structs.astuple(point.speculation), *later)))
    return text.getvalue().encode()


def curve_png(result: CapacityResult) -> bytes:
    from replayer.capacity.charts import latency_chart
    from replayer.report.charts.render import png

    return png(latency_chart(result, standalone=True))


def describe_calibration(result: CalibrateResult) -> Document:
    return Document(
        kind="Calibration",
        subject=result.simulator.model,
        answer=result.answer,
        exit_code=0 if result.trusted else 3,
        blocks=[_calibration_table(result)],
    )


def _calibration_table(calibration: CalibrateResult) -> Table:
    figures = ("ttft_p50", "ttft_p99", "e2e_p50", "e2e_p99")
    rows = [
        [
            step.name,
            "yes" if step.fitted else "no",
            format_number(step.rate_rps),
            *(f"{format_number(step.measured_ms[name])}/{format_number(step.simulated_ms[name])}" for name in figures),
        ]
        for step in calibration.steps
    ]
    columns = ["", "Fitted", "Req/s", "p50 TTFT", "p99 TTFT", "p50 E2E", "p99 E2E"]
    return Table("Measured and simulated latency, in ms", columns, rows, words=(0, 1))
