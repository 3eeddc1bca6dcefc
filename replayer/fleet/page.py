"""A fleet plan, and the check of one, as people read them."""

from collections.abc import Iterator, Sequence
from functools import partial

from replayer.core.units import format_duration, format_number, four_digits
from replayer.fleet.assumptions import Assumption
from replayer.fleet.autoscale.files import policy_files
from replayer.fleet.autoscale.page import policy_tables
from replayer.fleet.cost import MONTH_H, Cost
from replayer.fleet.result import SizeCheckResult, SizeResult
from replayer.fleet.sizing import REQUEST_RATE, replicas_text
from replayer.fleet.verify.page import verification_tables
from replayer.report.document import EXIT_CODES, Block, Bullets, Chart, Document, Figure, Only, Spec, Table
from replayer.report.wording import money, percent

_CAVEAT = "The capacity behind this plan comes from a model of a server. Measure real hardware before you buy."
_BURST = "A burst is the busiest 10 s, less any burst that the capacity already allows for. A queue may absorb it."


def describe_plan(plan: SizeResult) -> Document:
    def draw(name: str, width_px: int) -> Spec:
        from replayer.fleet import charts

        if name == "scaling" and plan.policy_replay:
            return charts.scaling_chart(plan.policy_replay, width_px)
        return charts.demand_chart(plan, width_px)

    policy: list[Block] = [*policy_tables(plan.policy, plan.policy_replay)]
    if plan.policy_replay:
        policy.append(Chart("Demand and replicas against time", partial(draw, "scaling")))
    else:  # it is long, so the terminal has it only when asked
        policy = [Only("page", policy)]
    return Document(
        kind="Fleet plan",
        subject=" on ".join(dict.fromkeys((plan.demand.source, plan.supply.source))),
        answer=plan.answer,
        exit_code=1 if plan.verification and plan.verification.replicas is None else 0,
        simulated=plan.simulated,
        caveat=_CAVEAT,
        lead=f"SLO: {', '.join(plan.supply.slo)}." if plan.supply.slo else "",
        warnings=plan.warnings,
        figures=_figures(plan),
        blocks=[
            Chart("Demand against time", partial(draw, "demand")) if len(plan.demand.rates_rps) > 2 else None,
            _derivation(plan),
            _sensitivity(plan),
            _regions(plan),
            _thresholds(plan),
            _cross_checks(plan),
            *(verification_tables(plan.verification) if plan.verification else ()),
            *(_cost_tables(plan, plan.cost) if plan.cost else ()),
            _assumptions(plan.assumptions, "To test these against new traffic: replayer size PLAN --check NEW_TRACE"),
            *policy,
            Only("page", [Bullets("Notes", plan.notes)]),
        ],
        footer=f"Planned at {plan.manifest.created}, with the prices that were given.",
        files={name: partial(bytes, text) for name, text in policy_files(plan.policy).items()},
    )


def describe_check(check: SizeCheckResult) -> Document:
    return Document(
        kind="Check of a fleet plan",
        subject=f"A plan for {replicas_text(check.replicas)}, against new traffic",
        answer=check.answer,
        outcome=check.verdict,
        exit_code=EXIT_CODES[check.verdict],
        simulated=check.simulated,
        caveat=_CAVEAT,
        blocks=[_assumptions(check.checks), Bullets("Notes", check.notes, label="Note")],
    )


def _figures(plan: SizeResult) -> list[Figure]:
    sizing, supply = plan.sizing, plan.supply
    remarks = ["After growth."] if sizing.growth_factor > 1 else []
    if plan.demand.counted_ratio > 1:
        remarks.append(f"It counts as {format_number(sizing.planned.rate_rps)}, as the capacity allows for bursts.")
    share = f"{percent(supply.utilization)} of its capacity of {format_number(supply.capacity_rps)}"
    monthly = money(plan.cost.per_month, plan.currency) if plan.cost else "no price"
    return [
        Figure(
            "Replicas", f"{plan.replicas:,}", remark=f"Including {plan.spare:,} spare" if plan.spare else "No spare"
        ),
        Figure(
            "Peak", format_number(sizing.planned.rate_rps * plan.demand.counted_ratio), "requests/s", " ".join(remarks)
        ),
        Figure("Target load per replica", format_number(supply.watermark_rps), "requests/s", share),
        Figure("Monthly cost", monthly, remark="" if plan.cost else "Add --price"),
    ]


def _rps(rate_rps: float) -> str:
    return f"{format_number(rate_rps)} requests/s"


def _derivation(plan: SizeResult) -> Table:
    demand, supply, planned = plan.demand, plan.supply, plan.sizing.planned
    peak = f"The mean over the busiest {format_duration(demand.window_s)}" if demand.window_s else "As given"
    if demand.amplify != 1:
        peak += f", with the traffic amplified {format_number(demand.amplify)} times"
    if demand.counted_ratio > 1:
        peak += f", divided by {demand.counted_ratio:.2f} for the bursts that the capacity allows for"
    rows = [["Peak", _rps(demand.peak_rps), peak]]
    if planned != plan.sizing.cases[0]:
        rows.append([planned.name, _rps(planned.rate_rps), f"{format_number(plan.sizing.growth_factor)} times that"])
    measured = f"Measured over {format_duration(supply.window_s)}" if supply.window_s else "As given"
    rows += [
        ["Capacity of a replica", _rps(supply.capacity_rps), measured],
        ["Target load per replica", _rps(supply.watermark_rps), f"{percent(supply.utilization)} of that capacity"],
        ["Replicas", f"{plan.replicas:,}", planned.arithmetic],
    ]
    note = "Replicas = ceil(peak / (capacity x utilization)) + spare."
    return Table("How the number of replicas is reached", ["", "", ""], rows, (0, 2), note)


def _sensitivity(plan: SizeResult) -> Table:
    """As differences, so that none of these is taken for the answer."""

    def change(*counts: int) -> str:
        changes = [f"{count - plan.replicas:+,}" if count != plan.replicas else "0" for count in counts]
        return " to ".join(dict.fromkeys(changes))

    sizing, supply, rows = plan.sizing, plan.supply, []
    if (peak := sizing.cases[0]) != sizing.planned:
        rows.append(["The demand does not grow", change(peak.replicas), peak.arithmetic])
    if plan.demand.burst_rps:
        burst = sizing.cases[-1]
        rows.append(["It is sized for a short burst", change(burst.replicas), burst.arithmetic])
    if (counts := sizing.planned.replicas_range) and (interval := supply.capacity_interval_rps):
        ends = f"The capacity may be {format_number(interval[0])} to {_rps(interval[1])}"
        rows.append(["The capacity is at an end of its interval", change(*counts), ends])
    for spare, name in enumerate(("There is no spare (N)", "There is 1 spare (N+1)", "There are 2 spares (N+2)")):
        if spare != plan.spare:
            rows.append([name, change(sizing.planned.working + spare), f"--spare {spare}"])
    note = _BURST if plan.demand.burst_rps and plan.demand.duration_s else ""
    return Table("What would change it", ["If", "Change in replicas", "From"], rows, (0, 2), note)


def _regions(plan: SizeResult) -> Table:
    regions, rows = plan.sizing.regions, []
    for each in regions:
        interval = " to ".join(f"{count:,}" for count in dict.fromkeys(each.replicas_range or ()))
        rows.append([each.name, f"{each.replicas:,}", interval or "-", each.arithmetic])
    total = replicas_text(sum(each.replicas for each in regions))
    note = (
        f"That takes {total} in all, against {plan.replicas:,} in one pool. The range is from the capacity's interval."
    )
    return Table("If each region serves its own peak", ["Region", "Replicas", "Range", "From"], rows, (0, 3), note)


def _thresholds(plan: SizeResult) -> Table:
    peaks_rps, ends = plan.sizing.one_more_at_rps, plan.sizing.headroom_ends
    return Table(
        "When one more replica is needed",
        ["Replicas, with the spare", *(f"{n:,} (the plan)" if n == plan.replicas else f"{n:,}" for n in peaks_rps)],
        [["Highest peak, requests/s", *(f"{four_digits(rate_rps):,.10g}" for rate_rps in peaks_rps.values())]],
        note=f"At this growth, the demand outgrows the plan on {ends}." if ends else "",
    )


def _cross_checks(plan: SizeResult) -> Table:
    sizing, rows = plan.sizing, []
    for check in sizing.cross_checks:
        rows.append([check.name[0].upper() + check.name[1:], format_number(check.replicas), check.arithmetic])
    note = (
        "Each row counts the replicas in another way, without the spare; power gives the most that are allowed. "
        f"The request rate needs {sizing.planned.working:,}"
    )
    note += ", and no check disagrees." if sizing.binding == REQUEST_RATE else f", but the limit is {sizing.binding}."
    return Table("Cross-checks", ["Method", "Replicas", "From"], rows, (0, 2), note)


def _cost_tables(plan: SizeResult, cost: Cost) -> Iterator[Table]:
    amount = partial(money, currency=plan.currency)
    load = "the mean" if plan.demand.mean_rps else "the peak, since no mean was given"
    attempts = f"Includes idle replicas, and retries: {format_number(cost.attempts_per_success)} sent for each success"
    rows = [
        ["An hour", amount(cost.per_hour), f"{replicas_text(plan.replicas)} x {amount(plan.supply.price)}"],
        ["A month", amount(cost.per_month), f"{MONTH_H} hours"],
        ["Utilization", percent(cost.utilization), f"Of the fleet's capacity, at {_rps(cost.rate_rps)} ({load})"],
        ["A successful request", amount(cost.per_successful_request), attempts],
    ]
    if cost.per_million_tokens:
        rows.append(["A million tokens", amount(cost.per_million_tokens), "Input and output, of successful requests"])
    if (break_even := cost.break_even_utilization) is not None:
        if break_even <= cost.utilization:
            outlook = "The fleet pays for itself"
        else:
            outlook = (
                "The fleet needs more load to pay for itself" if break_even <= 1 else "Even a full fleet loses money"
            )
        rows.append(["Break-even utilization", percent(break_even), outlook])
    yield Table("Cost", ["", "", ""], rows, (0, 2))
    if split := cost.split:
        yield Table(
            "The cheapest way to buy the replicas, if they follow the load",
            ["Reserved", "On demand, mean", "Spot, mean", "A month"],
            [[*map(format_number, (split.reserved, split.on_demand_mean, split.spot_mean)), amount(split.per_month)]],
            words=(),
            note=f"On-demand replicas alone would cost {amount(split.all_on_demand_per_month)} a month. "
            "Neither figure counts the time that a replica takes to start.",
        )
    if len(cost.chargeback) > 1:
        charges = [[each.tenant, percent(each.share), amount(each.per_month)] for each in cost.chargeback]
        yield Table("Chargeback for a month, by tokens", ["Tenant", "Share", "Amount"], charges)


def _assumptions(assumptions: Sequence[Assumption], note: str = "") -> Table:
    columns, rows = ["", "Assumed", "The plan is stale if it is"], []
    for each in assumptions:
        limits = [f"{word} {each.format(end)}" for word, end in (("under", each.least), ("over", each.most)) if end]
        rows.append([each.title, each.format(each.value), " or ".join(limits) or "-"])
        if each.verdict:
            rows[-1] += [each.format(each.measured), each.verdict]
    if any(each.verdict for each in assumptions):
        columns += ["Measured", "Verdict"]
    return Table("Assumptions", columns, rows, (0, 2, 4), note)
