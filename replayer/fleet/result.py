"""A fleet plan as it is stored, and its answer."""

from typing import Literal

from msgspec import field

from replayer.capacity.supply import Supply
from replayer.core.records import FORMAT, Origin, Result
from replayer.core.units import DEFAULT_CURRENCY, format_number
from replayer.fleet.assumptions import Assumption
from replayer.fleet.autoscale.policy import Policy
from replayer.fleet.autoscale.replay import PolicyReplay
from replayer.fleet.cost import Cost
from replayer.fleet.demand import Demand
from replayer.fleet.sizing import POWER, Sizing, replicas_text
from replayer.fleet.verify.search import Verification
from replayer.report.wording import money


class SizeResult(Result, frozen=True, kw_only=True):
    described_by = "fleet.page:describe_plan"

    format: int = FORMAT
    kind: Literal["size"] = "size"
    simulated: bool  # whether the capacity was
    answer: str
    replicas: int
    spare: int
    sizing: Sizing
    currency: str = DEFAULT_CURRENCY  # of every price and cost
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


class SizeCheckResult(Result, frozen=True, kw_only=True):
    described_by = "fleet.page:describe_check"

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


def plan_answer(
    demand: Demand,
    supply: Supply,
    sizing: Sizing,
    cost: Cost | None,
    currency: str,
    verification: Verification | None,
    replay: PolicyReplay | None,
) -> str:
    """It names a second number of replicas only to warn that the plan will not do."""
    planned = sizing.planned
    spare = planned.replicas - planned.working
    including = f", including {spare:,} spare," if spare else ""
    sentences = [
        f"Plan for {replicas_text(planned.replicas)}{including} to serve a peak of "
        f"{format_number(planned.rate_rps * demand.counted_ratio)} requests/s."
    ]
    if supply.calls and supply.task_s:
        tasks_per_s = planned.rate_rps * demand.counted_ratio / supply.calls
        agents = format_number(tasks_per_s * supply.task_s)
        sentences.append(f"That peak is {format_number(tasks_per_s)} tasks/s, or {agents} agents at once.")
    if cost:
        sentences.append(f"That costs {money(cost.per_month, currency)} a month.")
    for check in sizing.cross_checks:
        if check.name == sizing.binding == POWER:
            sentences.append(f"But the power limit allows only {check.replicas:,}.")
        elif check.name == sizing.binding:
            sentences.append(f"But a cross-check by {check.name} asks for {(check.replicas or 0) + spare:,}.")
    if verification:
        sentences.append(_replay_verdict(sizing, verification))
    elif replay:
        sentences.append(replay.answer)
    return " ".join(sentences)


def _replay_verdict(sizing: Sizing, verification: Verification) -> str:
    """The replay has no growth in it, so it tests the size that the formula gives before growth."""
    ungrown, lost = sizing.cases[0], verification.lost_replica
    replay = "simulated replay of the demand" + ("" if sizing.planned == ungrown else " before growth")
    if verification.replicas is None:
        return verification.answer
    if verification.replicas > ungrown.replicas:
        return f"But a {replay} needs {verification.replicas:,}, which is more than the formula gives."
    if lost is None:
        return f"A {replay} supports this plan."
    survives = lost.replicas is not None and lost.replicas <= ungrown.replicas
    return f"A {replay} supports this plan, {'even if' if survives else 'unless'} a replica is lost at the peak."


def check_answer(checks: list[Assumption], replicas: int, needed: int) -> str:
    broken = [
        f"{each.title} is {each.format(each.measured)}, where the plan assumed {each.format(each.value)}."
        for each in checks
        if each.verdict == "fail"
    ]
    if broken:
        sizes = f"The new peak rate alone needs {replicas_text(needed)}, and the plan has {replicas:,}."
        return " ".join(["The plan is stale.", *broken, sizes])
    passed = sum(each.verdict == "pass" for each in checks)
    unmeasured = f", and {len(checks) - passed} could not be measured" if passed < len(checks) else ""
    return f"The plan holds: the new traffic meets {passed} of its assumptions{unmeasured}."
