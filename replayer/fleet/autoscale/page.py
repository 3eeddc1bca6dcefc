"""The autoscaling part of a plan: its tables."""

from datetime import UTC, datetime

from replayer.core.slo import parse_slo
from replayer.core.units import DAY_S, format_duration, format_number
from replayer.fleet.autoscale.files import policy_files
from replayer.fleet.autoscale.policy import BREACH_WINDOWS, WINDOW_S, Policy
from replayer.fleet.autoscale.queries import SIGNALS
from replayer.fleet.autoscale.replay import FleetOutcome, PolicyReplay
from replayer.report.document import Table
from replayer.report.wording import latency, percent


def policy_tables(policy: Policy, replayed: PolicyReplay | None) -> list[Table]:
    left_out = list(policy.left_out.items())
    return [
        _thresholds(policy),
        _prewarm(policy),
        _alerts(policy),
        Table("Left out of the scaling policy", ["What", "Why"], left_out, words=(0, 1)),
        *([_replayed(replayed)] if replayed else []),
    ]


def _thresholds(policy: Policy) -> Table:
    rows = [[f"{SIGNALS[t.signal]} per replica", format_number(t.value), t.arithmetic] for t in policy.thresholds]
    for field, name in (
        ("cold_start_s", "Cold start"),
        ("lead_s", "Scale-up lead time"),
        ("cool_down_s", "Cool-down"),
        ("warm_pool", "Warm pool"),
        ("min_replicas", "Minimum replicas"),
        ("max_replicas", "Maximum replicas"),
    ):
        if (value := getattr(policy, field)) is not None:
            shown = format_duration(value) if field.endswith("_s") else f"{value:,}"
            rows.append([name, shown, policy.arithmetic[field]])
    reserve = f" + {policy.reserve} spare and warm" if policy.reserve else ""
    rule = f"Replicas = ceil(the fleet's total / threshold){reserve}, for whichever signal asks for the most."
    note = " ".join([rule, *policy.notes, f"The plan's folder has this policy as {', '.join(policy_files(policy))}."])
    return Table("Scaling policy", ["", "Value", "From"], rows, words=(0, 2), note=note)


def _prewarm(policy: Policy) -> Table:
    rows = []
    for peak in policy.prewarm:
        form = "%H:%M" if peak.period_s == DAY_S else "%a %H:%M"
        times = (datetime.fromtimestamp(peak.start_s + after_s, UTC) for after_s in (0, peak.duration_s))
        when = " to ".join(time.strftime(form) for time in times)
        rows.append(
            [f"Daily {when}" if peak.period_s == DAY_S else when, format_number(peak.usual_rps), f"{peak.replicas:,}"]
        )
    note = (
        f"The fleet keeps at least ceil(usual peak / {format_number(policy.watermark_rps)}) + {policy.spare} spare, "
        "starting one lead time before the peak. The times do not follow daylight saving."
    )
    return Table("Pre-warming", ["When, in UTC", "Usual peak, requests/s", "Replicas"], rows, note=note)


def _alerts(policy: Policy) -> Table:
    rows = []
    for watch in policy.watches:
        allowed = percent(parse_slo(watch.slo).allowed)
        miss = "fail" if watch.edge_s is None else f"exceed {format_duration(watch.edge_s)}"
        windows = f"{BREACH_WINDOWS} windows of {WINDOW_S} s in a row"
        rows.append([watch.slo, f"Over {allowed} {miss}, for {windows}", "page"])
        for burn in watch.burns:
            spans = f"{format_duration(burn.long_s)} and the last {format_duration(burn.short_s)}"
            share = f"{burn.factor:g} x {allowed} = {percent(burn.miss_share)}"
            rows.append([watch.slo, f"Burn rate: over {share} {miss}, in both the last {spans}", burn.severity])
    note = "The server's histograms leave out the network, the gateway and requests that never reached it."
    return Table("SLO alerts", ["SLO", "Fires when", "Severity"], rows, words=(0, 1, 2), note=note)


def _replayed(replayed: PolicyReplay) -> Table:
    def row(name: str, fleet: FleetOutcome) -> list[str]:
        sizes = " to ".join(f"{size:,}" for size in sorted({fleet.fewest_replicas, fleet.most_replicas}))
        hours = map(format_number, (fleet.replica_hours, fleet.gpu_hours))
        seen = (
            percent(check.misses / check.samples if check.samples else None)
            if check.metric == "errors"
            else latency(check.observed_ms)
            for check in fleet.checks
        )
        return [name, fleet.verdict, percent(fleet.attainment), *seen, sizes, *hours]

    slos = (check.slo for check in replayed.fixed.checks)
    return Table(
        "The scaling policy in a replay (simulated)",
        ["", "Verdict", "SLO attainment", *slos, "Replicas", "Replica-hours", "GPU-hours"],
        [row("Autoscaled", replayed.autoscaled), row("Fixed", replayed.fixed)],
        words=(0, 1),
        note=" ".join([replayed.answer, *replayed.notes]),
    )
