"""The tables of a run or a step."""

from collections.abc import Callable, Iterable
from dataclasses import replace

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
from replayer.core.answers import FAULTS
from replayer.core.units import format_duration, format_number
from replayer.report.document import Table, compact
from replayer.report.kinds import kinds, real_time_factor
from replayer.report.routing import replica_tables
from replayer.report.tasks import critical_path, tasks
from replayer.report.wording import METRICS, first_name, latency, percent

_LABELS = {"input": "prompt length", "audio": "length of audio", "items": "batch size"}


def latencies(summary: Summary) -> Table:
    named = {name: getattr(summary, f"{metric}_ms") for metric, name in METRICS.items()}
    if summary.only_kind == "realtime":
        named = {"First text": summary.ttft_ms, "Lag": summary.lag_ms, "Final text": summary.final_ms}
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
            percent(None if (exact := getattr(lengths.exact_share, side)) is None else getattr(lengths.ratio, side)),
            percent(exact),
        ]
        for side in Tokens.__struct_fields__
        if getattr(lengths.ratio, side) is not None
    ]
    columns = ["", "Tokens/s", "Total against plan", "Exactly as planned"]
    return compact(Table("Tokens, as the server counted them", columns, rows))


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
    of_run = latencies, requests, tasks, critical_path, failures, rates
    builders = *of_run, kinds, real_time_factor, tokens, checks, behaviour, workers
    return [*(table for build in builders if (table := build(result))), *replica_tables(result), *breakdowns(result)]


def level_name(result: CapacityResult | StressResult) -> str:
    return "Req/s" if result.manifest.axis.is_rate else result.manifest.axis.title


def breakdowns(summary: Summary, where: str = "") -> list[Table]:
    found = []
    for label, parts in summary.breakdown.items():
        rows = [
            [
                group.name,
                f"{group.requests:,}",
                percent(None if summary.audio_s_per_s else group.token_share),
                f"{group.failed:,}",
                percent(group.attainment),
                *map(latency, (group.ttft_p99_ms, group.tpot_p99_ms)),
                latency(group.e2e_p99_ms if "e2e" in summary.latencies else None),
                format_number(group.image_tokens if label == "images" else None),
            ]
            for group in parts.groups
        ]
        p99s = (f"p99 {name}" for name in (first_name([summary]), "TPOT", "E2E"))
        columns = ["", "Requests", "Tokens", "Failed", "Good", *p99s, "Tokens an image"]
        note = (
            ""
            if parts.fairness is None
            else f"Fairness is {parts.fairness:.3f}; it is 1 when every group has the same share of good requests."
        )
        found.append(compact(Table(f"By {_LABELS.get(label, label)}{where}", columns, rows, note=note)))
    return found


def behaviour(summary: Summary, where: str = "") -> Table:
    rows = []
    if hits := summary.prefix_hits:
        rows.append(["Prefix hit rate", f"{percent(hits.planned)} planned, {percent(hits.observed)} observed"])
    if summary.image_tokens:
        rows.append(["Tokens of an image", f"{format_number(summary.image_tokens)}, as the server counted"])
    if answers := summary.answers:
        for name, counts in ("Answers checked", answers.loaded), ("The same requests when idle", answers.idle):
            faults = ", ".join(f"{count:,} {FAULTS[fault]}" for fault, count in counts.faults.items())
            rows += [[name, f"{counts.checked:,}, of which {faults or 'none is broken'}"]] if counts.checked else []
    if (drafts := summary.speculation).tokens_per_step:
        kept = f", {percent(drafts.acceptance_rate)} of drafted tokens accepted"
        text = f"{drafts.tokens_per_step:.2f} tokens a step{'' if drafts.acceptance_rate is None else kept}"
        rows.append(["Speculative decoding", text])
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


def step_outcome(step: Step) -> str:
    """A period is not the whole workload, so it has no verdict; nor is a short step the server's fault."""
    if step.role in ("warm-up", "probe"):
        return "not counted" if step.role == "warm-up" else "fits the twin"
    if step.answers and step.answers.breakage:
        return "answers broke"
    if step.role in ("busy", "random") or (step.role == "curve" and step.timestamps != "virtual"):
        unfinished = f", {step.requests.unfinished:,} unfinished" if step.requests.unfinished else ""
        return "left out" if step.verdict == "invalid" else f"{percent(step.attainment)} within the bounds{unfinished}"
    short = step.role == "scout" or step.case == "baseline"
    verdict = "no miss yet" if short and step.verdict == "inconclusive" and step.attainment == 1 else step.verdict
    remarks = {"backlog grows": step.backlog_growing, "stopped early": step.partial}
    return ", ".join([verdict, *(remark for remark, applies in remarks.items() if applies)])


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
        f"p99 {first_name(result.steps)}",
        "p99 E2E",
        "p99 send lag",
        "Verdict",
    ]
    return compact(Table("Steps", columns, rows, words=(0, 1, 8), note="Latencies are of successes only."))


def by_step(steps: Iterable[Step], build: Callable[[Step], Table], title: str) -> Table:
    """Stack like tables, with each row's step and rate in front."""
    stacked = Table(title, [], [])
    for step in steps:
        table = build(step)
        stacked = replace(
            stacked,
            columns=["Step", "Load", *table.columns],
            rows=[*stacked.rows, *([str(step.number), format_number(step.level), *row] for row in table.rows)],
            words=(0, *(column + 2 for column in table.words)),
        )
    return stacked
