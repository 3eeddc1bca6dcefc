"""Other tools' summaries, as tables and as files."""

import csv
import io

from replayer.core.units import format_number
from replayer.interop.summaries import SummaryResult, load_text
from replayer.report.document import Table
from replayer.report.files import Makers, result_json
from replayer.report.wording import METRICS, latency

LATENCIES = ("ttft", "tpot", "itl", "e2e")
_STATISTICS = ("mean", "p50", "p90", "p95", "p99", "max")
_TOTALS = (
    *("rate_rps", "concurrency", "duration_s", "succeeded", "failed", "throughput_rps", "output_tokens_per_s"),
    *("mean_input_tokens", "mean_output_tokens"),
)


def summary_tables(result: SummaryResult) -> list[Table]:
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
        Table("Totals", ["Load", "Succeeded", "Failed", "Requests/s", "Tokens/s out", "Input", "Output"], totals),
        Table("Latency", ["", "Load", *shown], latencies, words=(0, 1), note="Latencies are of successes."),
        Table("SLO", ["Load", "Verdict", "Why"], verdicts, words=(0, 1, 2)),
    ]


def summary_reports(result: SummaryResult) -> Makers:
    makers = {"result.json": lambda: result_json(result)}
    if len(result.curve) > 1:
        makers["curve.csv"] = lambda: _curve_csv(result)
    if _has_curve(result):
        makers["curve.png"] = lambda: _curve_png(result)
    return makers | {"report.html": lambda: _page(result)}


def _has_curve(result: SummaryResult) -> bool:
    return sum(any(getattr(point, f"{metric}_ms") for metric in LATENCIES) for point in result.curve) > 1


def _curve_csv(result: SummaryResult) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*_TOTALS, *(f"{metric}_{name}_ms" for metric in LATENCIES for name in _STATISTICS), "verdict"])
    for point in result.curve:
        latencies = (getattr(point, f"{metric}_ms").get(name) for metric in LATENCIES for name in _STATISTICS)
        writer.writerow([*(getattr(point, name) for name in _TOTALS), *latencies, point.verdict])
    return text.getvalue().encode()


def _curve_png(result: SummaryResult) -> bytes:
    from replayer.interop.summaries_chart import summary_chart
    from replayer.report.charts.drawing import png
    from replayer.report.charts.frame import WIDE_PX

    return png(summary_chart(result, WIDE_PX))


def _page(result: SummaryResult) -> bytes:
    from markupsafe import Markup

    from replayer.interop.summaries_chart import summary_chart
    from replayer.report.charts.drawing import svg
    from replayer.report.charts.frame import NARROW_PX, WIDE_PX
    from replayer.report.html import render

    widths_px = (WIDE_PX, NARROW_PX) if _has_curve(result) else ()
    models = dict.fromkeys(point.model for point in result.curve if point.model)
    labels = (f"{key}: {value}" for key, value in result.manifest.labels.items())
    return render(
        "summary.html",
        simulated=False,
        result=result,
        subject=", ".join([result.manifest.name, *models, *labels]),
        figures=[],
        chart=[Markup(svg(summary_chart(result, width_px))) for width_px in widths_px],
        tables=summary_tables(result),
    ).encode()
