"""How many replicas, at what cost, scaled how?"""

from datetime import datetime
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from replayer.analysis.conclude import FORMAT_1, marked
from replayer.core.errors import InputError, flag_name, refuse_unused
from replayer.core.options import Given, options_of
from replayer.core.records import FORMAT, SEARCH_FORMAT, Origin
from replayer.core.units import DEFAULT_CURRENCY
from replayer.fleet.assumptions import assumptions, check_assumptions
from replayer.fleet.autoscale.policy import derive_policy
from replayer.fleet.autoscale.replay import replay_policy
from replayer.fleet.cost import cost
from replayer.fleet.inputs import load_demand, load_plan, load_replica, load_supply
from replayer.fleet.options import CHECK, PLAN, AutoscaleSettings, SizeSettings, VerifySettings
from replayer.fleet.result import SizeCheckResult, SizeResult, check_answer, plan_answer
from replayer.fleet.sizing import mismatches, need, size_fleet
from replayer.fleet.verify.search import verify_fleet
from replayer.replay.reread import saved_capacity
from replayer.report.files import save_result
from replayer.results.folder import ResultSource, choose_folder
from replayer.runners.listener import Listener
from replayer.runners.manifest import default_slos, slos_for
from replayer.runners.options import CURRENCY, SIMULATOR, SLO
from replayer.runners.settings import replica_keys
from replayer.traces.sources import Sources

# The options that have no effect without another.
_ONLY_WITH = {
    "verify": [each.name for each in options_of(VerifySettings)],
    "disaggregate": ["transfer_gbps", "transfer_latency", "kv_token_bytes"],
    "pools": ["long_prompt"],
    "price_spot": ["spot_share"],
}


@PLAN.declares
def size(
    result: ResultSource | None = None,
    *,
    demand: Sources | ResultSource | None = None,
    out: str | Path | None = None,
    listener: Listener | None = None,
    **options: Any,
) -> SizeResult:
    """How many replicas, at what cost? It needs a `result` or `capacity_rps`, and a `demand` or `peak_rps`."""
    given, listener = PLAN.given(options), listener or Listener()
    settings, verifying, scaling = given.read(SizeSettings), given.read(VerifySettings), given.read(AutoscaleSettings)
    currency, is_replayed = given.value(CURRENCY) or DEFAULT_CURRENCY, given.get("verify") or given.get("autoscale")
    _refuse_ignored(given)
    if (result is None) == (settings.capacity_rps is None):
        raise InputError("Give one replica's capacity as either a result of `replayer capacity` or --capacity-rps.")
    search = None if result is None else saved_capacity(result)
    supply = load_supply(search, result, settings, given.value(SLO) or ())
    traffic, requests = load_demand(demand, supply, settings, given)
    if is_replayed and not requests:
        raise InputError("A replay needs requests, so give --demand a trace or a scenario.")
    folder, origin = choose_folder(out, "size", Path(traffic.source).stem), Origin()

    sizing = size_fleet(traffic, supply, settings, datetime.fromisoformat(origin.created).date())
    bill = cost(traffic, supply, settings, sizing)
    notes = list(requests.plan.notes if requests else ())
    for note in notes:
        listener.note(note)
    policy = derive_policy(traffic, supply, sizing.planned.replicas, settings.spare, scaling)
    verification, policy_replay = None, None
    if is_replayed and requests:
        if "realtime" in requests.plan.column("kind") or requests.plan.by_endpoint()[0][1:]:
            raise InputError(
                "A replay simulates one kind of replica, and no live audio. Leave out --verify and --autoscale."
            )
        config, replica_notes = load_replica(search, replica_keys(given.value(SIMULATOR)), listener)
        plan = requests.within(config.context_tokens)
        notes, slos = [*plan.notes, *replica_notes], slos_for(supply.slo or default_slos(plan), plan.rows)
        if given.get("verify"):
            verification = verify_fleet(plan, config, slos, sizing.cases[0].working, verifying, listener.note)
        if given.get("autoscale"):
            policy_replay = replay_policy(policy, plan, config, slos, listener.note)

    found = SizeResult(
        format=SEARCH_FORMAT if supply.whole else FORMAT,
        simulated=supply.simulated,
        answer=marked(
            supply.simulated, plan_answer(traffic, supply, sizing, bill, currency, verification, policy_replay)
        ),
        replicas=sizing.planned.replicas,
        spare=settings.spare,
        sizing=sizing,
        currency=currency,
        cost=bill,
        verification=verification,
        policy=policy,
        policy_replay=policy_replay,
        assumptions=assumptions(traffic, supply, sizing.planned.working),
        warnings=[*([FORMAT_1] if search and not supply.whole else []), *mismatches(traffic, supply)],
        notes=notes,
        demand=traffic,
        supply=supply,
        manifest=origin,
    )
    save_result(found, folder, listener)
    return found


def _refuse_ignored(given: Given) -> None:
    used = [name for name, value in given.items() if value is not False]
    for needed, dependents in _ONLY_WITH.items():
        for name in used:
            if name in dependents and needed not in used:
                raise InputError(f"{flag_name(name)} is for {flag_name(needed)}. Add that, or leave it out.")
    if "no_lost_replica" in used:
        refuse_unused(given.keys() & {"lost_requests", "replace_after"}, "has no effect with --no-lost-replica")
    if given.get("simulator") and not {"verify", "autoscale"}.intersection(used):
        refuse_unused(["simulator"], "is for the replays of --verify and --autoscale")


@CHECK.declares
def check_size(plan: ResultSource, traffic: Sources | ResultSource, **options: Any) -> SizeCheckResult:
    """Do a plan's assumptions hold for a new trace or profile? Traffic does not show its `attempts`, so give those."""
    given, planned = CHECK.given(options), load_plan(plan)
    settings, supply = given.read(SizeSettings), planned.supply
    if planned.demand.window_s and planned.demand.counted_ratio == 1:
        supply = replace(supply, window_s=planned.demand.window_s)
    fresh, requests = load_demand(traffic, supply, settings, given)
    checks = check_assumptions(planned.assumptions, fresh, planned.demand, settings.attempts)
    needed = need("", fresh.peak_rps, planned.supply, planned.spare).replicas
    return SizeCheckResult(
        simulated=planned.simulated,
        answer=marked(planned.simulated, check_answer(checks, planned.replicas, needed)),
        verdict="fail" if any(each.verdict == "fail" for each in checks) else "pass",
        replicas=planned.replicas,
        replicas_needed=needed,
        checks=checks,
        notes=list(requests.plan.notes if requests else ()),
    )


def size_or_check(
    result: str | None, *, check: Sources | None = None, listener: Listener, **options: Any
) -> SizeResult | SizeCheckResult:
    """The command line's `size`."""
    if check is None:
        return size(result, listener=listener, **options)
    if result is None:
        raise InputError("--check needs a plan to test: replayer size PLAN --check TRACE")
    for name in sorted(options.keys() - {each.name for each in CHECK.options}):
        raise InputError(
            f"--check tests the plan as it was saved and writes nothing, so it takes no {flag_name(name)}."
        )
    return check_size(result, check, **options)
