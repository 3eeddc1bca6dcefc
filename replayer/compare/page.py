"""A ranking, as tables and as a page."""

from collections.abc import Mapping, Sequence
from typing import Any

from markupsafe import Markup

from replayer.compare.ranking import CompareResult, Contestant
from replayer.core.slo import parse_slos
from replayer.core.units import format_number as number
from replayer.report.document import Figure, Table
from replayer.report.html import render
from replayer.report.wording import METRICS, labelled, latency, span

_BASES = {
    "price": "capacity for the price",
    "gpu": "capacity for each GPU",
    "replica": "capacity",
    "latency": "p99 E2E at this load",
}
_COSTS = {"price": "Cost of a million tokens", "gpu": "GPU-hours for a million tokens"}


def _filled(title: str, columns: list[str], rows: list[list[str]], note: str, kept: int = 1) -> Table:
    """Without the columns that say nothing."""
    used = [i for i in range(len(columns)) if i < kept or any(row[i] != "-" for row in rows)]
    shown = [[row[i] for i in used] for row in rows] if len(used) > kept else []
    return Table(title, [columns[i] for i in used], shown, tuple(range(kept)), note)


def _figure(candidate: Contestant) -> float | None:
    return candidate.level or candidate.capacity_rps


def _unit(result: CompareResult) -> str:
    return result.axis.unit if result.axis else "requests/s"


def ranking(result: CompareResult) -> Table:
    mixed = not all(each.simulated for each in result.candidates)
    rows = [
        [
            str(each.rank or "-"),
            each.name + " (simulated)" * (each.simulated and mixed),
            number(_figure(each)),
            span(*interval) if (interval := each.level_interval or each.capacity_interval_rps) else "-",
            number(each.capacity_per_gpu_rps),
            number(each.total_tokens_per_s),
            latency(each.p99_ms),
        ]
        for each in result.candidates
    ]
    figure = "Capacity" if result.of == "capacity" else "Goodput"
    columns = ["", "", figure, "Interval", "For a GPU", "Tokens/s", f"p99 {METRICS[result.metric]}"]
    note = f"{figure} is in {_unit(result)}, for one replica. Tokens are input and output."
    return _filled(f"Ranked by {_BASES[result.basis]}", columns, rows, note, kept=2)


def costs(result: CompareResult) -> Table:
    rows = [
        [
            each.name,
            each.labels.get("price", "-"),
            *map(number, (each.cost_per_million_tokens, each.cost_per_million_output_tokens)),
            number(each.cost_per_thousand_good_requests),
            number(each.tokens_per_joule) + " (estimate)" * (each.energy == "estimated"),
        ]
        for each in result.candidates
    ]
    columns = ["", "An hour", "1M tokens", "1M output", "1K good requests", "Tokens/joule"]
    note = "Prices are yours, and the replica is taken to run at that load all the time."
    if any(each.energy == "estimated" for each in result.candidates):
        note += " An estimate of energy is from rated power; --dcgm-url measures it."
    return _filled("Cost and energy", columns, rows, note)


def tightening(result: CompareResult) -> Table:
    figures = [each.levels or each.capacity_rps for each in result.tightening]
    rows = [[name, *(number(each[name]) for each in figures)] for name in (figures[0] if figures else ())]
    winners = [
        each.winners[0] if len(each.winners) == 1 else "too close" if each.winners else "none"
        for each in result.tightening
    ]
    note = (
        f"{_unit(result).capitalize()} with every latency bound multiplied so. Below 1 they are read off the curves, "
    )
    note += "and not confirmed; a dash means that the lowest load tried missed."
    columns = ["", *(f"x {each.factor:g}" for each in result.tightening)]
    return Table("As the SLO tightens", columns, [*rows, ["Best", *winners]] if rows else [], note=note)


def differences(found: Mapping[str, Mapping[str, str]]) -> Table:
    rows = []
    for fact, values in found.items():
        holders = {value: [name for name, own in values.items() if own == value] for value in values.values()}
        rows.append([fact, "; ".join(f"{value} ({', '.join(names)})" for value, names in holders.items())])
    return Table("What else differed", ["", ""], rows, (0, 1))


def compare_tables(result: CompareResult) -> list[Table]:
    return [ranking(result), costs(result), tightening(result), differences(result.differences)]


def both_widths(
    title: str, curves: Mapping[str, Sequence[tuple[float, float]]], x_title: str, **options: Any
) -> list[Markup]:
    from replayer.report.charts.drawing import svg
    from replayer.report.charts.frame import NARROW_PX, WIDE_PX
    from replayer.report.charts.overlay import overlay_chart

    widths = (WIDE_PX, NARROW_PX) if any(curves.values()) else ()
    return [Markup(svg(overlay_chart(curves, title, x_title, width_px, **options))) for width_px in widths]


def p99_bound_ms(slo: list[str], metric: str) -> float | None:
    bounds = (each for each in parse_slos(slo) if (each.metric, each.percentile, each.scope) == (metric, 99, None))
    return min((1000 * each.bound_s for each in bounds), default=None)


def compare_page(result: CompareResult) -> bytes:
    metric, bound_ms = f"p99 {METRICS[result.metric]}", p99_bound_ms(result.slo, result.metric)
    reach = {each.name: 1.6 * (_figure(each) or 1e12) for each in result.candidates}
    loads = {
        c.name: [(at, s.p99_ms) for s in c.curve if (at := s.level or s.rate_rps) <= reach[c.name]]
        for c in result.candidates
    }
    priced = {c.name: [(spot.cost, spot.p99_ms) for spot in c.curve if spot.cost] for c in result.candidates}
    frontier = sorted((s.cost or 0, s.p99_ms) for each in result.candidates for s in each.curve if s.on_frontier)
    titles = f"{metric} against load", f"{metric} against cost; the grey band is the best to be had"
    load_title, cost_title = (labelled(title, simulated=result.simulated) for title in titles)
    cost = _COSTS.get(result.basis, "Replica-hours for a million tokens")
    figures = []
    for each in result.candidates[:4]:
        remark = f"{number(each.cost_per_million_tokens)} for a million tokens" if each.cost_per_million_tokens else ""
        figures.append(Figure(f"{each.rank or '-'}. {each.name}", number(_figure(each)), _unit(result), remark))
    return render(
        "compare.html",
        simulated=result.simulated,
        result=result,
        subject=result.workload,
        figures=figures,
        tables=compare_tables(result),
        curves=both_widths(load_title, loads, f"{_unit(result).capitalize()} for one replica", bound_ms=bound_ms),
        frontier=both_widths(cost_title, priced, cost, bound_ms=bound_ms, frontier=frontier, log_x=True),
    ).encode()
