"""A run, as people read it."""

from replayer.analysis.results import RunResult
from replayer.core.units import format_number
from replayer.report import reasons, tables
from replayer.report.document import EXIT_CODES, Block, Bullets, Document, Figure, Only, Text
from replayer.report.kinds import kind_figures
from replayer.report.measurement import document, explanation, timeline_section
from replayer.report.routing import routing_faults
from replayer.report.wording import latency, percent


def describe_run(result: RunResult) -> Document:
    counts = result.requests
    good = f"{percent(result.attainment)} of requests were good" if result.attainment is not None else ""
    figures = [
        Figure("Verdict", result.verdict, remark=f"{counts.ok:,} of {counts.planned:,} succeeded"),
        Figure("p99 TTFT", latency(result.ttft_ms.p99), remark=f"median {latency(result.ttft_ms.p50)}"),
        Figure("p99 E2E", latency(result.e2e_ms.p99), remark=f"median {latency(result.e2e_ms.p50)}"),
        Figure("Goodput", format_number(result.goodput_rps), "requests/s", good),
    ]
    figures[1:3] = [*figures[2 - result.has_ttft : 3 - (result.only_kind == "realtime")], *kind_figures(result)]
    if tasks := result.tasks:
        figures.insert(
            1, Figure("p95 task", latency(result.task_ms.p95), remark=f"{tasks.ok:,} of {tasks.planned:,} succeeded")
        )
    why: list[Block | None] = [
        Bullets("Why it did not pass", result.reasons, "Reason"),
        explanation("Why", result.diagnosis),
        routing_faults(result),
    ]
    split = reasons.split(result, result.latency_budget)
    blocks: list[Block] = [
        Only("page", [*why, timeline_section("Timeline", {"": result}, simulated=result.simulated)]),
        Only("page", [split, reasons.server(result)]),
        *tables.run_tables(result),
        _on_real_gpu(result),
        Only("page", [reasons.slowest(result)]),
        Only("text", [split if result.diagnosis or result.latency_budget else None, *why]),
    ]
    return document(result, blocks, exit_code=EXIT_CODES[result.verdict], outcome=result.verdict, figures=figures)


def _on_real_gpu(result: RunResult) -> Text:
    if not (error := result.manifest.server.simulator_error):
        return Text("")
    means = {"TTFT": (result.ttft_ms.mean, error.ttft), "TPOT": (result.tpot_ms.mean, error.tpot)}
    parts = [f"a mean {name} of {latency(ms / by)} to {latency(ms * by)}" for name, (ms, by) in means.items() if ms]
    return Text(f"On a real GPU, expect {' and '.join(parts)}, or more near its capacity." if parts else "")
