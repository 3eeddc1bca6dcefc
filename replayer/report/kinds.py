"""The tables and figures of requests that hold batches, images or audio."""

from replayer.analysis.results import Distribution, Summary
from replayer.core.units import format_number
from replayer.report.document import Figure, Table, compact
from replayer.report.wording import latency


def kinds(summary: Summary, where: str = "") -> Table:
    rows = [
        [
            kind.capitalize(),
            f"{each.requests:,}",
            *map(format_number, (each.throughput_rps, each.items_per_s, each.tokens_per_s, each.audio_s_per_s)),
            *(latency(None if kind == "realtime" else ms) for ms in (each.e2e_ms.p50, each.e2e_ms.p99)),
        ]
        for kind, each in summary.kinds.items()
    ]
    columns = ["", "Requests", "Done/s", "Items/s", "Tokens/s", "Audio seconds/s", "p50 latency", "p99 latency"]
    note = "Seconds of live audio a second are the sessions at once." if "realtime" in summary.kinds else ""
    return compact(Table(f"By kind{where}", columns, rows, note=note))


def real_time_factor(summary: Summary) -> Table:
    names, figures = Distribution.__struct_fields__, summary.real_time_factor
    rows = [[format_number(getattr(figures, name)) for name in names]] if figures != Distribution() else []
    return Table("Real-time factor", list(names), rows, words=(), note="Latency over the audio's duration.")


def kind_figures(summary: Summary) -> list[Figure]:
    figures = []
    if (final := summary.final_ms).p99 is not None:
        figures.append(Figure("p99 final text", latency(final.p99), remark=f"median {latency(final.p50)}"))
        figures.append(Figure("p99 lag", latency(summary.lag_ms.p99), remark=f"median {latency(summary.lag_ms.p50)}"))
    if summary.items_per_s:
        figures.append(Figure("Items", format_number(summary.items_per_s), "a second"))
    if factor := summary.real_time_factor.p50:
        remark = f"median real-time factor {format_number(factor)}"
        figures.append(Figure("Audio", format_number(summary.audio_s_per_s), "seconds/s", remark))
    return figures
