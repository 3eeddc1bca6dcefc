"""A fleet plan as it is stored, and its answer in a sentence."""

from typing import Literal

from msgspec import field

from replayer.capacity.supply import Supply
from replayer.core.records import FORMAT, Origin, Record
from replayer.core.units import format_number
from replayer.fleet.assumptions import Assumption
from replayer.fleet.autoscale import Policy
from replayer.fleet.autoscale_result import PolicyReplay
from replayer.fleet.cost import Cost
from replayer.fleet.sizing import Sizing
from replayer.fleet.terms import Demand
from replayer.fleet.verify import Verification


class SizeResult(Record, frozen=True, kw_only=True):
    format: int = FORMAT
    kind: Literal["size"] = "size"
    simulated: bool  # whether the capacity was
    answer: str
    replicas: int
    spare: int
    sizing: Sizing
    cost: Cost | None
    verification: Verification | None
    policy: Policy
    policy_replay: PolicyReplay | None
    assumptions: list[Assumption]
    warnings: list[str]
    notes: list[str]
    demand: Demand
    supply: Supply
    manifest: Origin = field(default_factory=Origin)


class SizeCheckResult(Record, frozen=True, kw_only=True):
    format: int = FORMAT
    kind: Literal["size_check"] = "size_check"
    simulated: bool
    answer: str
    verdict: Literal["pass", "fail"]
    replicas: int  # that the plan has
    replicas_needed: int  # by the fresh peak and the same capacity
    checks: list[Assumption]
    notes: list[str]
    manifest: Origin = field(default_factory=Origin)


def plan_answer(sizing: Sizing, spare: int, cost: Cost | None) -> str:
    planned = sizing.planned
    told = f"Plan for {planned.replicas:,} replica{'s' * (planned.replicas > 1)}"
    told += f" ({planned.working:,} and {spare} spare)" * bool(spare)
    told += f" for a peak of {format_number(planned.rate_rps)} requests/s"
    told += f", at {cost.per_month:,.0f} a month" if cost else ""
    for check in (check for check in sizing.cross_checks if check.name == sizing.binding):
        limit = (
            f"allows only {check.replicas}" if check.name == "power" else f"asks for {(check.replicas or 0) + spare}"
        )
        told += f"; but {check.name} {limit}"
    return f"{told}."


def check_answer(checks: list[Assumption], replicas: int, needed: int) -> str:
    def told(each: Assumption) -> str:
        return f"{each.title.lower()} is {format_number(each.measured)}, where {format_number(each.value)} was assumed"

    if broken := [told(each) for each in checks if each.verdict == "fail"]:
        return (
            f"The plan is stale: {'; '.join(broken)}. By the rate alone it needs {needed} replicas, and has {replicas}."
        )
    held = sum(each.verdict == "pass" for each in checks)
    return f"The plan holds: {held} of its assumptions were borne out, and {len(checks) - held} could not be measured."
