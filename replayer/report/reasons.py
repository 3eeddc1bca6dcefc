"""Tables that say why: where the time went, and what the server said of itself."""

from collections.abc import Sequence

from replayer.analysis.results import Allowance, Measurement, Summary
from replayer.core.kinds import AUDIO
from replayer.core.units import format_duration, format_number
from replayer.report.document import Table, compact
from replayer.report.wording import first_name, latency, percent


def split(summary: Summary, budget: Sequence[Allowance], where: str = "") -> Table:
    total_ms, allowed = sum(part.mean_ms for part in summary.split) or 1, {each.part: each for each in budget}
    rows = {
        part.name: [percent(part.mean_ms / total_ms), *map(latency, (part.mean_ms, part.p99_ms, part.slowest_ms))]
        for part in summary.split
    }
    rows |= {name: ["-"] * 4 for name in allowed if name not in rows}
    for name, row in rows.items() if allowed else ():
        each = allowed.get(name)
        standing = each and {True: "within", False: "over", None: "not measured"}[each.within]
        row.append(f"{latency(each.budget_ms)}: {standing}" if each else "-")
    columns = ["", "Share", "Mean", "p99", "In the slowest 1%", *(["Budget for p99"] if allowed else [])]
    note = "Network is the rest of E2E: the wire, the server's front end and the generator's own lag."
    named = [[name.replace("+", " + ").capitalize(), *row] for name, row in rows.items()]
    return Table(f"Where the time went{where}", columns, named, note=note)


def server(summary: Summary, where: str = "") -> Table:
    named: dict[str, str | None] = {}
    if open_ := summary.occupancy:
        named["In flight"] = f"mean {format_number(open_.mean)}, at most {open_.peak:,}"
        named["By Little's law"] = f"{format_number(open_.littles_law)}: the rate times the mean E2E"
    if load := summary.server:
        for name, key in ("Running", "running"), ("Waiting", "waiting"), ("KV cache in use", "kv_usage"):
            mean, most = getattr(load, f"{key}_mean"), getattr(load, f"{key}_max")
            show = percent if key == "kv_usage" else format_number
            named[name] = None if mean is None else f"mean {show(mean)}, at most {show(most)}"
        named["Preemptions"] = None if load.preemptions is None else f"{load.preemptions:,}"
        named["Prefix cache hits"] = percent(load.cache_hit_rate) if load.cache_hit_rate else None
        named["GPU power"] = None if load.gpu_power_w is None else f"{format_number(load.gpu_power_w)} W"
        for name, share in (
            ("Tensor cores active", load.gpu_tensor_active),
            ("GPU memory active", load.gpu_memory_active),
        ):
            named[name] = None if share is None else percent(share)
    return Table(f"Concurrency{where}", ["", ""], [[name, text] for name, text in named.items() if text], words=(0, 1))


def slowest(summary: Summary, where: str = "") -> Table:
    rows = [
        [
            each.trace_id or str(each.request_id),
            each.tenant,
            "-" if summary.only_kind in AUDIO else f"{each.input_tokens:,}",
            f"{each.output_tokens:,}" if each.output_tokens else "-",
            *map(latency, (each.ttft_ms, each.e2e_ms)),
            each.outcome,
        ]
        for each in summary.slowest
    ]
    sent = any(each.trace_id for each in summary.slowest)
    note = "Each id was the request's x-request-id and, with --traceparent, its trace id." if sent else ""
    columns = ["Id", "Tenant", "In", "Out", first_name([summary]).replace("first", "First"), "E2E", "Outcome"]
    return compact(Table(f"Slowest requests{where}", columns, rows, (0, 1, 6), note))


def start(result: Measurement) -> Table:
    rows = []
    if cold := result.manifest.server.cold_start:
        rows += [["Ready after", format_duration(cold.ready_s)]] if cold.ready_s else []
        rows.append(["Smallest request, at first", latency(cold.first_request_ms)])
        rows.append(["Smallest request, warm and idle", latency(cold.warm_request_ms)])
    if result.kind == "capacity" and result.warm_up_s:
        rows.append(["Warm-up, which no figure includes", format_duration(result.warm_up_s)])
    return Table("Cold start", ["", ""], rows)
