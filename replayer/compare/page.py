"""A ranking, as people read it."""

from collections.abc import Mapping, Sequence
from typing import Any

from replayer.compare.result import CompareResult, RankedCandidate
from replayer.core.labels import figure
from replayer.core.slo import parse_slos
from replayer.core.units import format_number as number
from replayer.report.document import INTERRUPTED, Bullets, Chart, Document, Figure, Only, Spec, Table, Text, compact
from replayer.report.wording import METRICS, labelled, latency, money, span

_PRESET_TIES = (
    " A simulated interval has the simulator's error on real GPUs in it. Two such candidates tie if one lies inside"
    " the other's interval, unless they are the same model on the same GPUs."
)
_BASES = {
    "price": "capacity for the price",
    "gpu": "capacity per GPU",
    "replica": "capacity",
}


def describe_ranking(result: CompareResult) -> Document:
    load_chart, cost_chart = _charts(result)
    exit_code = 0 if result.winner or result.too_close_to_call else 1 if result.all_failed else 3
    command = Text(result.command or "", f"To serve with {result.candidates[0].name}", "code")
    return Document(
        kind="Comparison",
        subject=result.workload,
        answer=result.answer,
        exit_code=INTERRUPTED if result.partial else exit_code,
        simulated=result.simulated,
        caveat="Figures here come from a model of a server. Use them for a shortlist, and measure real hardware "
        "before you buy.",
        lead=f"SLO: {', '.join(result.slo)}." if result.slo else "No SLO was set.",
        warnings=result.warnings,
        figures=[_figure(each, result) for each in result.candidates[:4] if each.source == "measured"],
        blocks=[
            Only("page", [command]),
            load_chart,
            _ranking(result),
            _costs(result),
            cost_chart,
            _tightening(result),
            differences_table(result.differences),
            Bullets("Assumptions", result.notes, "Assumed"),
            *(Bullets(f"{each.name}: the end of its log", each.log) for each in result.candidates),
            Only("text", [command]),
        ],
        footer="Candidates whose intervals overlap are too close to call."
        + (_PRESET_TIES if any(each.tie_interval for each in result.candidates) else ""),
    )


def _unit(result: CompareResult) -> str:
    return result.axis.unit if result.axis else "requests/s"


def _figure(candidate: RankedCandidate, result: CompareResult) -> Figure:
    if not candidate.rank:
        return Figure(candidate.name, "not ranked")
    cost = candidate.cost_per_million_tokens
    remark = f"{money(cost, result.currency)} per million tokens" if cost else ""
    if candidate.cost_per_audio_hour:
        remark = f"{money(candidate.cost_per_audio_hour, result.currency)} per hour of audio"
    return Figure(f"{candidate.rank}. {candidate.name}", number(candidate.capacity), _unit(result), remark)


def _p99(result: CompareResult) -> str:
    name = METRICS[result.metric]
    return f"p99 {name if name.isupper() else name.lower()}"


def _is_sweep(result: CompareResult) -> bool:
    return any(each.command for each in result.candidates)


def _source(candidate: RankedCandidate) -> str:
    if candidate.source == "predicted" and candidate.remark:
        return "predicted to miss the SLO"
    return "not measured" if candidate.source == "untried" else candidate.source


def _ranking(result: CompareResult) -> Table:
    mixed = not all(each.simulated for each in result.candidates)
    rows = [
        [
            str(each.rank or "-"),
            labelled(each.name, simulated=each.simulated and mixed),
            _source(each) if _is_sweep(result) else "-",
            number(each.capacity),
            span(*each.interval) if each.interval else "-",
            number(each.predicted_before),
            number(each.capacity_per_gpu_rps),
            *map(number, (each.total_tokens_per_s, each.items_per_s, each.audio_s_per_s)),
            latency(each.p99_ms),
        ]
        for each in result.candidates
    ]
    measure = "Capacity" if result.of == "capacity" else "Goodput"
    columns = [
        "",
        "",
        "Figures",
        measure,
        "Interval",
        "Predicted before",
        "Per GPU",
        "Tokens/s",
        "Items/s",
        "Audio seconds/s",
        _p99(result),
    ]
    note = f"{measure} is in {_unit(result)}, for one replica."
    if not any(each.items_per_s or each.audio_s_per_s for each in result.candidates):
        note += " Tokens count both input and output."
    if _is_sweep(result):
        note += " These are central estimates. To size a fleet, use a configuration's own result, which errs low."
    if any(each.source == "predicted" for each in result.candidates):
        note += " Predicted figures come from the twin of the nearest measured configuration, and have no rank."
    basis = f"{_p99(result)} at this load" if result.basis == "latency" else _BASES[result.basis]
    return compact(Table(f"Ranked by {basis}", columns, rows, (0, 1, 2), note), names=2)


def _costs(result: CompareResult) -> Table:
    rows = []
    for each in (each for each in result.candidates if each.source == "measured"):
        costs = [each.cost_per_million_tokens, each.cost_per_million_output_tokens, each.cost_per_audio_hour]
        costs.append(each.cost_per_thousand_good_requests)
        amounts = [money(amount, result.currency) for amount in (figure(each.labels, "price"), *costs)]
        energy = number(each.tokens_per_joule)
        rows.append([each.name, *amounts, f"{energy} (estimate)" if each.energy == "estimated" else energy])
    columns = ["", "One hour", "1M tokens", "1M output tokens", "An hour of audio", "1K good requests", "Tokens/joule"]
    load = "its capacity" if result.of == "capacity" else "this load"
    note = f"These assume that a replica runs at {load} all the time. A good request is one that meets the SLO."
    if any(each.energy == "estimated" for each in result.candidates):
        note += " Estimates of energy use the rated power; add --dcgm-url to measure it."
    return compact(Table("Cost and energy", columns, rows, note=note), names=1)


def _tightening(result: CompareResult) -> Table | None:
    if not (capacities := [each.levels or each.capacity_rps for each in result.tightening]):
        return None
    rows = [[name, *(number(each[name]) for each in capacities)] for name in capacities[0]]
    winners = [
        each.winners[0] if len(each.winners) == 1 else "too close" if each.winners else "none"
        for each in result.tightening
    ]
    note = (
        f"Capacity in {_unit(result)} if every latency bound were this share of the SLO's. Below 100% it is read off "
        "the curves, and no run confirmed it. A dash means that even the lowest load tried would miss."
    )
    columns = ["", *(f"{each.factor:.0%}" for each in result.tightening)]
    return Table("Capacity under a tighter SLO", columns, [*rows, ["Best", *winners]], note=note)


def differences_table(found: Mapping[str, Mapping[str, str]]) -> Table:
    rows = []
    for fact, values in found.items():
        holders = {value: [name for name, own in values.items() if own == value] for value in values.values()}
        rows.append([fact, "; ".join(f"{value} ({', '.join(names)})" for value, names in holders.items())])
    return Table("What else differed", ["Setting", "Values"], rows, (0, 1))


def latency_chart(
    title: str,
    x_title: str,
    curves: Mapping[str, Sequence[tuple[float, float]]],
    slo: Sequence[str],
    metric: str,
    **options: Any,
) -> Chart | None:
    """Several servers' curves, with the SLO's bound on that metric's p99."""
    bounds = (each for each in parse_slos(slo) if (each.metric, each.percentile, each.scope) == (metric, 99, None))
    bound_ms = min((1000 * each.bound_s for each in bounds), default=None)

    def draw(width_px: int) -> Spec:
        from replayer.report.charts.overlay import overlay_chart

        return overlay_chart(curves, title, x_title, width_px, bound_ms=bound_ms, **options)

    return Chart(title, draw) if any(curves.values()) else None


def _charts(result: CompareResult) -> tuple[Chart | None, Chart | None]:
    by_load, by_cost = {}, {}
    for each in result.candidates:
        points = ((point.level or point.rate_rps, point.p99_ms) for point in each.curve)
        by_load[each.name] = [point for point in points if point[0] <= 1.6 * (each.capacity or 1e12)]
        by_cost[each.name] = [(point.cost, point.p99_ms) for point in each.curve if point.cost]
    frontier = sorted((p.cost or 0, p.p99_ms) for each in result.candidates for p in each.curve if p.on_frontier)
    load_title, cost_title = (
        labelled(f"{_p99(result)} against {what}", simulated=result.simulated)
        for what in ("load", "cost; the grey band is the lowest latency at each cost")
    )
    cost_unit = {"price": result.currency, "gpu": "GPU-hours"}.get(result.basis, "Replica-hours")
    load_axis, cost_axis = f"{_unit(result).capitalize()} for one replica", f"{cost_unit} per million tokens"
    if _is_sweep(result):  # one GPU has one price, so cost would only mirror throughput
        edge = sorted(
            (p.level or p.rate_rps, p.p99_ms) for each in result.candidates for p in each.curve if p.on_frontier
        )
        title = f"{_p99(result)} against throughput; the grey band is the frontier, and dashed lines are predicted"
        dashed = [each.name for each in result.candidates if each.source == "predicted"]
        curves = {name: points for name, points in by_load.items() if points}
        title = labelled(title, simulated=result.simulated)
        return latency_chart(title, load_axis, curves, result.slo, result.metric, frontier=edge, dashed=dashed), None
    return (
        latency_chart(load_title, load_axis, by_load, result.slo, result.metric),
        latency_chart(cost_title, cost_axis, by_cost, result.slo, result.metric, frontier=frontier, log_x=True),
    )
