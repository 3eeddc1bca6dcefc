"""A fleet plan, as tables and as a page."""

from collections.abc import Sequence

from markupsafe import Markup

from replayer.core.units import format_duration, format_number as number
from replayer.fleet.assumptions import Assumption
from replayer.fleet.cost import MONTH_H
from replayer.fleet.plan import SizeResult
from replayer.fleet.policy_page import policy_charts, policy_tables
from replayer.fleet.sizing import Need
from replayer.fleet.verify_page import verification_tables
from replayer.report.document import Figure, Table
from replayer.report.html import render
from replayer.report.wording import percent


def _needs(title: str, needs: Sequence[Need], note: str) -> Table:
    ranged = any(each.replicas_range for each in needs)
    rows = [
        [
            each.name,
            each.arithmetic,
            *(f"{each.working + spare:,}" for spare in (0, 1, 2)),
            *[" to ".join(dict.fromkeys(map(str, each.replicas_range or ())))] * ranged,
        ]
        for each in needs
    ]
    columns = ["", "ceil(peak / (capacity x utilisation)) + spare", "N", "N+1", "N+2", *["Range"] * ranged]
    return Table(title, columns, rows, (0, 1), note)


def sizing_tables(plan: SizeResult) -> list[Table]:
    sizing, demand, supply = plan.sizing, plan.demand, plan.supply
    note = f"The peak is from the busiest {format_duration(demand.window_s)}. " if demand.window_s else ""
    note += f"The capacity was measured over {format_duration(supply.window_s)}. " if supply.window_s else ""
    note += "The range follows from its interval. " * bool(supply.capacity_interval_rps)
    note += "A burst is the busiest 10 s, which a queue may absorb." * bool(demand.burst_rps and demand.window_s)
    total = sum(each.replicas for each in sizing.regions)
    steps = Table(
        "When one more is needed",
        ["Replicas", *map(str, sizing.one_more_at_rps)],
        [["Hold a peak of, requests/s", *map(number, sizing.one_more_at_rps.values())]],
        note=f"At that growth, the headroom of {plan.replicas} runs out on {sizing.headroom_ends}."
        * bool(sizing.headroom_ends),
    )
    checks = [
        [c.name[0].upper() + c.name[1:], "-" if c.replicas is None else f"{c.replicas:,}", c.arithmetic]
        for c in sizing.cross_checks
    ]
    binds = f"The request rate asks for {sizing.planned.working:,}, with no spare. What binds is {sizing.binding}."
    return [
        _needs("Replicas", sizing.cases, note.strip()),
        _needs(
            "Each region for its own peak", sizing.regions, f"{total:,} in all, against {plan.replicas:,} in one pool."
        ),
        steps,
        Table("Cross-checks", ["", "Replicas", ""], checks, (0, 2), binds),
    ]


def cost_tables(plan: SizeResult) -> list[Table]:
    if not (cost := plan.cost):
        return []
    assumed = "" if plan.demand.mean_rps else ", since no mean was given"
    rows = [
        ["An hour", f"{cost.per_hour:,.2f}", f"{plan.replicas:,} replicas x {plan.supply.price:g}"],
        ["A month", f"{cost.per_month:,.2f}", f"{MONTH_H} hours"],
        [
            "Utilisation",
            percent(cost.utilization),
            f"At {number(cost.rate_rps)} requests/s{assumed}; the rest is idle reserve",
        ],
        [
            "A successful request",
            number(cost.per_successful_request),
            f"With the reserve, and attempts for each: {number(cost.attempts_per_success)}",
        ],
    ]
    if cost.per_million_tokens:
        rows.append(["A million tokens", number(cost.per_million_tokens), "Input and output, of the successes"])
    if (even := cost.break_even_utilization) is not None:
        rows.append(
            [
                "Break-even utilisation",
                percent(even),
                "It pays now"
                if even <= cost.utilization
                else "More than it has now"
                if even <= 1
                else "It cannot pay at that revenue",
            ]
        )
    found = [Table("Cost", ["", "", ""], rows, (0, 2))]
    if split := cost.split:
        row = [f"{split.reserved:,}", number(split.on_demand_mean), number(split.spot_mean), f"{split.per_month:,.2f}"]
        note = f"Following the load with on-demand replicas alone costs {split.all_on_demand_per_month:,.2f} a month."
        note += " Neither counts the time to start one."
        found.append(
            Table("The cheapest split", ["Reserved", "On demand, mean", "Spot, mean", "A month"], [row], (), note)
        )
    charges = [[each.tenant, percent(each.share), f"{each.per_month:,.2f}"] for each in cost.chargeback]
    return [
        *found,
        Table("Chargeback for a month, by tokens", ["Tenant", "Share", "Amount"], charges if len(charges) > 1 else []),
    ]


def assumptions_table(assumptions: Sequence[Assumption]) -> Table:
    checked, rows = any(each.verdict for each in assumptions), []
    for each in assumptions:
        told = percent if each.name == "prefix_hit_rate" else number
        limits = [f"{word} {told(limit)}" for word, limit in (("under", each.least), ("over", each.most)) if limit]
        outcome = [told(each.measured), each.verdict or ""] * checked
        rows.append([each.title, told(each.value), " or ".join(limits) or "never", *outcome])
    columns = ["", "Assumed", "Invalid if measured", *["Measured", "Verdict"] * checked]
    note = "" if checked else "To test these against fresh traffic: replayer size PLAN --check NEW_TRACE"
    return Table("Assumptions", columns, rows, (0, 2, 4), note)


def size_tables(plan: SizeResult) -> list[Table]:
    verified = verification_tables(plan.verification) if plan.verification else []
    return [*sizing_tables(plan), *verified, *cost_tables(plan), assumptions_table(plan.assumptions)]


def size_page(plan: SizeResult) -> bytes:
    planned, supply = plan.sizing.planned, plan.supply
    figures = [
        Figure("Replicas", f"{plan.replicas:,}", remark=f"{planned.working:,} for the load, and {plan.spare} spare"),
        Figure("Peak", number(planned.rate_rps), "requests/s", "After growth" * (planned.name != "Peak")),
        Figure(
            "One replica",
            number(supply.watermark_rps),
            "requests/s",
            f"{percent(supply.utilization)} of its capacity of {number(supply.capacity_rps)}",
        ),
        Figure("A month", f"{plan.cost.per_month:,.0f}")
        if plan.cost
        else Figure("A month", "no price", remark="Add --price"),
    ]
    return render(
        "size.html",
        simulated=plan.simulated,
        result=plan,
        subject=" on ".join(dict.fromkeys((plan.demand.source, supply.source))),
        figures=figures,
        demand_chart=_demand_charts(plan),
        tables=size_tables(plan),
        policy_tables=policy_tables(plan.policy, plan.policy_replay),
        policy_chart=policy_charts(plan.policy_replay),
    ).encode()


def _demand_charts(plan: SizeResult) -> list[Markup]:
    if len(plan.demand.rates_rps) < 3:
        return []
    from replayer.fleet.demand_chart import demand_chart
    from replayer.report.charts.drawing import svg
    from replayer.report.charts.frame import NARROW_PX, WIDE_PX

    return [Markup(svg(demand_chart(plan, width_px))) for width_px in (WIDE_PX, NARROW_PX)]
