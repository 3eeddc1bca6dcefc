"""A restated result, as people read it."""

from replayer.core.units import format_number
from replayer.replay.restate import DEFINITIONS, STATISTICS, RestatedResult, flattened
from replayer.report.document import Bullets, Document, Table
from replayer.traces.peers.record import PEERS


def describe_restated(result: RestatedResult) -> Document:
    return Document(
        kind="Restated",
        subject=f"In the terms of {PEERS[result.definitions]}",
        answer=result.answer,
        simulated=result.simulated,
        warnings=result.warnings,
        blocks=[
            *_tables(result),
            Bullets("How its terms differ", result.notes),
            Bullets("", result.inexact, "Not exact"),
        ],
    )


def _tables(result: RestatedResult) -> list[Table]:
    terms, runs = DEFINITIONS[result.definitions], [flattened(run.figures) for run in result.runs]

    def cell(value: float | None) -> str:
        return "-" if value is None else f"{value:,}" if isinstance(value, int) else format_number(value)

    if not runs:
        return []
    # A metric with statistics has a deviation, whose place gives away its name.
    before, after = terms.place("*", "std").split("*")
    metrics = [
        k.removeprefix(before).removesuffix(after) for k in runs[0] if k.startswith(before) and k.endswith(after)
    ]
    places = {metric: [terms.place(metric, statistic) for statistic in STATISTICS] for metric in metrics}
    totals = [key for key in runs[0] if not any(key in keys for keys in places.values())]
    names = [key.removesuffix(".avg").removesuffix(".successful.mean") for key in totals]
    if result.runs[0].step is None:
        rows = [[metric, *(cell(runs[0][key]) for key in keys)] for metric, keys in places.items()]
        sums = [[name, cell(runs[0][key])] for name, key in zip(names, totals, strict=True)]
        return [Table("Successes", ["", *STATISTICS], rows), Table("Totals", ["", ""], sums, note=terms.units)]

    def by_step(title: str, columns: list[str], keys: list[str], note: str = "") -> Table:
        rows = [
            [str(run.step), run.case or str(run.role), cell(run.level), *(cell(flat[key]) for key in keys)]
            for run, flat in zip(result.runs, runs, strict=True)
        ]
        return Table(title, ["Step", "", "Load", *columns], rows, words=(1,), note=note)

    rates = {name: key for name, key in zip(names, totals, strict=True) if "throughput" in key or "per_second" in key}
    return [
        by_step("p99 of successes", list(terms.latencies), [terms.place(name, "p99") for name in terms.latencies]),
        by_step("Throughput", list(rates), list(rates.values()), terms.units),
    ]
