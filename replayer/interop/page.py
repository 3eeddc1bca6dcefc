"""Other tools' summaries, as people read them."""

import csv
import io
from functools import partial

from replayer.core.units import format_number
from replayer.interop.summaries import SummaryResult, load_text
from replayer.report.document import EXIT_CODES, WIDE_PX, Chart, Document, Only, Spec, Table, Text
from replayer.report.wording import METRICS, latency

LATENCIES = ("ttft", "tpot", "itl", "e2e")
_STATISTICS = ("mean", "p50", "p90", "p95", "p99", "max")
_TOTALS = (
    *("rate_rps", "concurrency", "duration_s", "succeeded", "failed", "throughput_rps", "output_tokens_per_s"),
    *("mean_input_tokens", "mean_output_tokens"),
)


def describe_summary(result: SummaryResult) -> Document:
    has_curve = sum(any(getattr(point, f"{metric}_ms") for metric in LATENCIES) for point in result.curve) > 1
    models = dict.fromkeys(point.model for point in result.curve if point.model)
    labels = (f"{key}: {value}" for key, value in result.manifest.labels.items())
    files = {}
    if len(result.curve) > 1:
        files["curve.csv"] = partial(_curve_csv, result)
    if has_curve:
        files["curve.png"] = partial(_curve_png, result)
    return Document(
        kind="Imported summary",
        subject=", ".join([result.manifest.name, *models, *labels]),
        answer=result.answer,
        outcome=result.verdict or "",
        exit_code=EXIT_CODES[result.verdict or "pass"],
        blocks=[
            Only("page", [Text(" ".join(result.notes))]),
            Chart("Latency against load", partial(_chart, result)) if has_curve else None,
            *_tables(result),
        ],
        files=files,
    )


def _tables(result: SummaryResult) -> list[Table]:
    models = len({point.model for point in result.curve}) > 1
    loads = [f"{point.model}: {load_text(point)}" if models else load_text(point) for point in result.curve]
    totals = [
        [
            load,
            f"{point.succeeded:,}",
            "-" if point.failed is None else f"{point.failed:,}",
            *map(format_number, (point.throughput_rps, point.output_tokens_per_s)),
            *map(format_number, (point.mean_input_tokens, point.mean_output_tokens)),
        ]
        for load, point in zip(loads, result.curve, strict=True)
    ]
    stated = [
        ([METRICS[metric], load], figures)
        for metric in LATENCIES
        for load, point in zip(loads, result.curve, strict=True)
        if (figures := getattr(point, f"{metric}_ms"))
    ]
    shown = [name for name in _STATISTICS if any(name in figures for _, figures in stated)]
    latencies = [[*names, *(latency(figures.get(name)) for name in shown)] for names, figures in stated]
    verdicts = [
        [load, point.verdict, " ".join(point.reasons) or "-"]
        for load, point in zip(loads, result.curve, strict=True)
        if point.verdict
    ]
    return [
        Table(
            "Totals",
            ["Load", "Succeeded", "Failed", "Requests/s", "Output tokens/s", "Mean input", "Mean output"],
            totals,
        ),
        Table(
            "Latency",
            ["", "Load", *shown],
            latencies,
            words=(0, 1),
            note="Latencies are those of the requests that succeeded.",
        ),
        Table("SLO", ["Load", "Verdict", "Why"], verdicts, words=(0, 1, 2)),
    ]


def _curve_csv(result: SummaryResult) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*_TOTALS, *(f"{metric}_{name}_ms" for metric in LATENCIES for name in _STATISTICS), "verdict"])
    for point in result.curve:
        latencies = (getattr(point, f"{metric}_ms").get(name) for metric in LATENCIES for name in _STATISTICS)
        writer.writerow([*(getattr(point, name) for name in _TOTALS), *latencies, point.verdict])
    return text.getvalue().encode()


def _chart(result: SummaryResult, width_px: int) -> Spec:
    from replayer.interop.chart import summary_chart

    return summary_chart(result, width_px)


def _curve_png(result: SummaryResult) -> bytes:
    from replayer.report.charts.render import png

    return png(_chart(result, WIDE_PX))
