"""How many replicas, at what cost, scaled how?"""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from replayer.analysis.conclude import FORMAT_1, marked
from replayer.capacity.supply import Supply
from replayer.core.convert import convert
from replayer.core.errors import InputError, flag_name, refuse_unused
from replayer.core.records import FORMAT, SEARCH_FORMAT, Origin
from replayer.core.units import parse_share
from replayer.fleet import sizing
from replayer.fleet.assumptions import Assumption, assumptions, tested
from replayer.fleet.autoscale import AutoscaleSettings, derive_policy
from replayer.fleet.autoscale_replay import replay_policy
from replayer.fleet.cost import cost
from replayer.fleet.designs import VerifySettings
from replayer.fleet.inputs import load_demand, load_replica, load_supply, requests_for, saved
from replayer.fleet.page import size_page
from replayer.fleet.plan import SizeCheckResult, SizeResult, check_answer, plan_answer
from replayer.fleet.policy_files import policy_files
from replayer.fleet.settings import SizeSettings
from replayer.fleet.terms import Demand
from replayer.fleet.verify import verify as replay_fleet
from replayer.report.files import result_json, save
from replayer.results.folder import choose_folder
from replayer.runners.listener import Listener
from replayer.runners.manifest import DEFAULT_SLOS, slos_for
from replayer.runners.settings import LoadOptions, Simulator, given_options, several
from replayer.simulator.models import find_model
from replayer.traces.sources import Sources, is_given


class _SavedPlan(msgspec.Struct):
    simulated: bool
    replicas: int
    spare: int
    assumptions: list[Assumption]
    demand: Demand
    supply: Supply


def _sorted_out(options: Mapping[str, Any], *kinds: type[msgspec.Struct]) -> list[dict[str, Any]]:
    """The given options of each kind, and last those of the load."""
    groups = [*(kind.__struct_fields__ for kind in kinds), tuple(LoadOptions.__annotations__)]
    given_options(options, [name for group in groups for name in group])
    return [{name: options[name] for name in group if options.get(name) not in (None, [], ())} for group in groups]


def size(
    result: str | Path | None = None,
    *,
    demand: Sources | None = None,
    verify: bool = False,
    autoscale: bool = False,
    simulator: Simulator = None,
    slo: Sequence[str] | str | None = None,
    out: str | Path | None = None,
    listener: Listener | None = None,
    **options: Any,
) -> SizeResult:
    """From a capacity `result` or `capacity_rps`, and a `demand` or `peak_rps`. The options are the command's flags."""
    listener = listener or Listener()
    own, replaying, scaling, load = _sorted_out(options, SizeSettings, VerifySettings, AutoscaleSettings)
    if "growth" in own:
        own["growth"] = parse_share(own["growth"], "--growth")
    if "price_spot" not in own:
        refuse_unused(own.keys() & {"spot_share"}, "is for --price-spot")
    settings, verifying = convert(own, SizeSettings, flag_name), convert(replaying, VerifySettings, flag_name)
    if replaying and not verify:
        raise InputError(f"{flag_name(next(iter(replaying)))} is for --verify. Add that.")
    if (verify or autoscale) and not is_given(demand):
        raise InputError("A replay needs requests, so give --demand a trace or a scenario.")
    if simulator and not (verify or autoscale):
        raise InputError("--simulator is for the replays of --verify and --autoscale.")
    supply = load_supply(result, settings, several(slo))
    wanted, plan = load_demand(demand, supply, settings, load)
    if settings.revenue_per_million_tokens and not (
        wanted.input_tokens or supply.input_tokens or settings.revenue_per_request
    ):
        raise InputError("--revenue-per-million-tokens needs --input-tokens and --output-tokens.")
    folder, kv_bytes = choose_folder(out, "size", Path(wanted.source).stem), None
    if settings.model_config:
        kv_bytes = find_model(settings.model_config)[1].kv_bytes_per_token(
            1, 1 if settings.kv_cache_dtype == "fp8" else 2
        )
    origin = Origin()
    sized = sizing.size(wanted, supply, settings, kv_bytes, datetime.fromisoformat(origin.created).date())
    bill = cost(wanted, supply, settings, sized.planned.replicas, sized.planned.rate_rps / wanted.peak_rps)
    notes = list(plan.notes if plan else ())
    for note in notes:
        listener.note(note)
    policy = derive_policy(
        wanted, supply, sized.planned.replicas, settings.spare, convert(scaling, AutoscaleSettings, flag_name)
    )
    answer, verified, replayed = plan_answer(sized, settings.spare, bill), None, None
    if verify or autoscale:
        config, said = load_replica(result, simulator, listener)
        plan = requests_for(config, plan, demand, load)
        notes = [*plan.notes, *said]
        slos = slos_for(supply.slo or DEFAULT_SLOS, plan.rows)
        if verify:
            verified = replay_fleet(plan, config, slos, sized.cases[0].working, verifying, listener.note)
            answer += f" {verified.answer}"
        if autoscale:
            replayed = replay_policy(policy, plan, config, slos, listener.note)
            answer += f" {replayed.answer}" * (not verify)
    found = SizeResult(
        format=SEARCH_FORMAT if supply.whole else FORMAT,
        simulated=supply.simulated,
        answer=marked(supply.simulated, answer),
        replicas=sized.planned.replicas,
        spare=settings.spare,
        sizing=sized,
        cost=bill,
        verification=verified,
        policy=policy,
        policy_replay=replayed,
        assumptions=assumptions(wanted, supply, sized.planned.working),
        warnings=[*([FORMAT_1] if result and not supply.whole else []), *sizing.doubts(wanted, supply)],
        notes=notes,
        demand=wanted,
        supply=supply,
        manifest=origin,
    )
    makers: dict[str, Callable[[], bytes]] = {
        "result.json": lambda: result_json(found),
        "report.html": lambda: size_page(found),
    }
    makers |= {name: partial(bytes, text) for name, text in policy_files(policy).items()}
    save(makers, folder, listener)
    return found


def check_size(plan: str | Path, traffic: Sources, *, attempts: float | None = None, **options: Any) -> SizeCheckResult:
    """Whether a saved plan's assumptions hold for a fresh trace or profile. Traffic does not show its `attempts`."""
    if not (kept := saved(plan, "size", _SavedPlan)):
        raise InputError(f"{plan} is not a plan. Name a folder that `replayer size` wrote.")
    settings, (load,) = convert({"attempts": attempts}, SizeSettings, flag_name), _sorted_out(options)
    supply = kept.supply
    if kept.demand.window_s and kept.demand.counted_ratio == 1:
        supply = msgspec.structs.replace(supply, window_s=kept.demand.window_s)
    fresh, requests = load_demand(traffic, supply, settings, load)
    checks = tested(kept.assumptions, fresh, kept.demand, settings.attempts)
    stale, needed = (
        any(each.verdict == "fail" for each in checks),
        sizing.need("", fresh.peak_rps, kept.supply, kept.spare),
    )
    return SizeCheckResult(
        simulated=kept.simulated,
        answer=marked(kept.simulated, check_answer(checks, kept.replicas, needed.replicas)),
        verdict="fail" if stale else "pass",
        replicas=kept.replicas,
        replicas_needed=needed.replicas,
        checks=checks,
        notes=list(requests.notes if requests else ()),
    )
