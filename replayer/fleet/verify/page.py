"""What the replays of `size --verify` showed."""

from collections.abc import Sequence

from replayer.core.units import format_duration
from replayer.fleet.verify.replays import Replay
from replayer.fleet.verify.search import Alternative, LostReplica, Verification
from replayer.report.document import Table, compact
from replayer.report.wording import labelled, latency, percent

_FIGURES = ("Within SLO", "At worst", "p99 TTFT", "p99 TPOT", "p99 E2E", "Failed")


def verification_tables(verification: Verification) -> list[Table]:
    tables = [_sizes(verification)]
    if verification.lost_replica:
        tables.append(_loss(verification.lost_replica))
    if alternatives := verification.alternatives:
        tables += [_alternatives(alternatives), _short(alternatives), _tenants(alternatives)]
    return [table for table in tables if table.rows]


def _table(title: str, columns: Sequence[str], rows: list[list[str]], note: str, words: tuple[int, ...]) -> Table:
    return compact(Table(labelled(title, simulated=True), columns, rows, words, note))


def _verdict(replay: Replay) -> str:
    return "fail (backlog)" if replay.backlog_growing else replay.verdict


def _figures(replay: Replay) -> list[str]:
    p99s_ms = replay.ttft_p99_ms, replay.tpot_p99_ms, replay.e2e_p99_ms
    return [percent(replay.attainment), percent(replay.worst_attainment), *map(latency, p99s_ms), f"{replay.failed:,}"]


def _sizes(found: Verification) -> Table:
    def name(replicas: int) -> str:
        marks = [mark for mark, n in (("fewest", found.replicas), ("formula", found.formula_replicas)) if n == replicas]
        return f"{replicas:,} ({', '.join(marks)})" if marks else f"{replicas:,}"

    start_s, end_s = found.peak_s
    note = (
        f"{found.answer} Each row replays all {found.requests:,} requests behind a {found.router} router, and is "
        f'judged by {", ".join(found.slo)}. "At worst" is the share within the SLO in the '
        f"{format_duration(end_s - start_s)} with the most misses. Latencies are of successful requests."
    )
    rows = [[name(each.replicas), _verdict(each), *_figures(each)] for each in found.tried]
    columns = ["Replicas", "Verdict", *_FIGURES]
    return _table("Test of the formula by replay", columns, rows, " ".join([note, *found.notes]), (0, 1))


def _loss(lost: LostReplica) -> Table:
    back = (
        "is not replaced"
        if lost.replaced_after_s is None
        else f"is back after {format_duration(lost.replaced_after_s)}"
    )
    fate = "resume on other replicas" if lost.retried else "fail, unless their clients retry"
    note = (
        f"The busiest replica stops {format_duration(lost.at_s)} in, as the peak begins, and {back}. Its open requests "
        f"({lost.tried[0].interrupted:,} in the first row) {fate}."
    )
    if lost.replicas is None and not lost.retried:
        note += " Try --lost-requests retry."
    rows = [[f"{each.replicas:,}, then {each.replicas - 1:,}", _verdict(each), *_figures(each)] for each in lost.tried]
    return _table("One replica lost at the peak", ["Replicas", "Verdict", *_FIGURES], rows, note, (0, 1))


def _alternatives(alternatives: list[Alternative]) -> Table:
    hits = any(each.replay.prefix_hit_rate is not None for each in alternatives)
    rows, notes = [], []
    for each in alternatives:
        seen = each.replay
        rows.append([each.name, f"{each.replicas:,}" if each.replicas else "none", *_figures(seen)])
        if hits:
            rows[-1].append(percent(seen.prefix_hit_rate))
        if len(seen.pools) > 1:
            pools = " + ".join(f"{count:,} ({name})" for name, count in zip(each.pool_names, seen.pools, strict=True))
            notes.append(f"{each.name.capitalize()}: {pools}.")
        if not each.replicas:
            notes.append(f"No size tried meets the SLO with {each.name}; its figures are for {seen.replicas:,}.")
    if any(len(each.pool_names) > 1 for each in alternatives):
        notes.append("Pools are sized one at a time, so another split may need fewer.")
    columns = ["Design", "Replicas", *_FIGURES, *(["Cache hits"] if hits else [])]
    return _table("Replicas that each design needs, with no spare and no growth", columns, rows, " ".join(notes), (0,))


def _short(alternatives: list[Alternative]) -> Table:
    rows = [[each.name, f"{each.short.replicas:,}", *_figures(each.short)] for each in alternatives if each.short]
    note = "A refused request counts as a miss, but a limit can keep the other requests fast."
    return _table("Admission control, with one replica too few", ["Design", "Replicas", *_FIGURES], rows, note, (0,))


def _tenants(alternatives: list[Alternative]) -> Table:
    rows = [
        [
            f"{each.name}, on {seen.replicas:,}" if i == 0 else "",
            t.name,
            f"{t.requests:,}",
            percent(t.attainment),
            f"{t.rejected:,}",
        ]
        for each in alternatives
        for seen in (each.replay, each.short)
        if seen and len(seen.tenants) > 1
        for i, t in enumerate(seen.tenants)
    ]
    note = "The SLO is judged over all tenants together. Add @NAME to an SLO to hold one tenant to it."
    return _table("Attainment by tenant", ["Design", "Tenant", "Requests", "Within SLO", "Refused"], rows, note, (0, 1))
