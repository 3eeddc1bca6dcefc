"""The demand, the replica and the saved plan that `size` is given."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from replayer.analysis.flow import peak_rps
from replayer.capacity.calibrate import calibrate
from replayer.capacity.supply import Supply, of_search
from replayer.core.convert import convert
from replayer.core.errors import InputError, flag_name, refuse_unused
from replayer.core.records import SEARCH_FORMAT
from replayer.core.settings import HEADROOM, Replica
from replayer.core.slo import parse_slos
from replayer.core.tables import Plan, Trace
from replayer.core.units import parse_duration
from replayer.fleet import demand as demands
from replayer.fleet.settings import SizeSettings
from replayer.fleet.terms import Demand
from replayer.replay.reread import saved_capacity
from replayer.results.folder import find_result
from replayer.results.store import check_format
from replayer.runners.listener import Listener
from replayer.runners.settings import LoadOptions, Simulator, replica_keys, settings
from replayer.simulator.hardware import EngineConfig, configure
from replayer.traces.sources import Sources, is_given, listed
from replayer.traffic.profile.result import ProfileResult
from replayer.workload.clients import read_files
from replayer.workload.compose import compose

T = TypeVar("T")

_PLAIN = "plain numbers"
_MOST_RESULT_BYTES = 50_000_000


class _Stamp(msgspec.Struct):
    format: int
    kind: str


def saved(path: Sources, kind: str, shape: type[T]) -> T | None:
    """The result of that kind in a folder or a result.json; None if it is something else altogether."""
    if not isinstance(path, str | Path):
        return saved(names[0], kind, shape) if len(names := listed(path)) == 1 else None
    file = Path(path, "result.json") if os.path.isdir(path) else Path(path)  # noqa: PTH112 (a name may be an address)
    if file.suffix != ".json" or not os.path.isfile(file) or file.stat().st_size > _MOST_RESULT_BYTES:  # noqa: PTH113
        return None
    try:
        stamp = msgspec.json.decode(text := file.read_bytes(), type=_Stamp)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    check_format(stamp.format, file)
    if stamp.kind != kind:
        raise InputError(f"{path} is a result of {stamp.kind}, and one of {kind} is needed here.")
    try:
        return msgspec.json.decode(text, type=shape)
    except msgspec.DecodeError as error:
        raise InputError(f"{file} is damaged: {error}") from None


def _positive(text: str | None, flag: str) -> float | None:
    if text is not None and not parse_duration(text, flag):
        raise InputError(f"{flag} must be above zero.")
    return None if text is None else parse_duration(text)


def load_supply(result: str | Path | None, given: SizeSettings, slo: Sequence[str]) -> Supply:
    if (result is None) == (given.capacity_rps is None):
        raise InputError("Give either a result of `replayer capacity` or --capacity-rps, what one replica can take.")
    if result is not None:
        supply = of_search(saved_capacity(result), str(result), given.utilization)
    else:
        supply = Supply(
            source=_PLAIN, capacity_rps=given.capacity_rps or 0, utilization=given.utilization or 1 / (1 + HEADROOM)
        )
    stated: dict[str, Any] = {
        "price": given.price,
        "watts": given.watts,
        "slots": given.slots,
        "attempts_per_success": given.attempts,
    }
    stated["slo"] = tuple(map(str, parse_slos(slo)))
    if slo and result is not None and set(stated["slo"]) != set(supply.slo):
        raise InputError(f"{result} has its capacity for {', '.join(supply.slo)}. For another --slo, search again.")
    if latency_s := _positive(given.mean_e2e, "--mean-e2e"):
        stated |= {"latency_s": latency_s, "in_flight": latency_s * supply.watermark_rps}
    supply = replace(supply, **{name: value for name, value in stated.items() if value})
    for name in "price_reserved", "price_spot", "revenue_per_million_tokens", "revenue_per_request":
        if getattr(given, name) and not supply.price:
            raise InputError(f"{flag_name(name)} needs --price, that of one replica for an hour on demand.")
    if given.power_kw and not supply.watts:
        raise InputError("--power-kw needs --watts, what one replica draws.")
    if given.kv_memory_gib and not given.model_config:
        raise InputError("--kv-memory-gib needs --model-config, for the bytes that a token takes.")
    return supply


def load_demand(
    source: Sources | None, supply: Supply, given: SizeSettings, load: Mapping[str, Any]
) -> tuple[Demand, Plan | None]:
    """Also gives the requests, where there are any to replay."""
    plan, window_s = None, _positive(given.peak_window, "--peak-window") or supply.window_s
    if given.peak_window and (window_s or 0) < 1:
        raise InputError("--peak-window must be 1s or more.")
    bursts = () if given.peak_window else supply.bursts
    if is_given(source) == (given.peak_rps is not None):
        raise InputError("Give the demand as either --demand (a trace, a scenario or a profile) or --peak-rps.")
    profile = saved(source, "profile", ProfileResult) if is_given(source) else None
    if profile or not is_given(source):
        refuse_unused(load, "is for a --demand that is a trace or a scenario")
    if profile:
        peaks_rps = {parse_duration(name): rate for name, rate in profile.peak_rps.items() if rate}
        demand = demands.burstier(demands.of_profile(profile, window_s), peaks_rps, bursts)
    elif is_given(source):
        scenario, target = settings(source, load, LoadOptions)
        if scenario.concurrency:
            raise InputError("A closed loop has no arrival times, so it is no demand. Leave out concurrency.")
        files = read_files(scenario)
        plan, file = compose(scenario, files, target.context_tokens), next(iter(files.values()), None)
        as_recorded = (
            isinstance(file, Trace) and len(scenario.clients) == 1 and not (scenario.peak or scenario.clients[0].only)
        )
        recorded = (
            file
            if isinstance(file, Trace)
            and as_recorded
            and plan.duration_s > 0.99 * file.duration_s
            and plan.speedup == 1
            else None
        )
        peaks_rps = {length_s: peak_rps(plan.column("due_s"), length_s) for length_s, _ in bursts}
        demand = demands.burstier(demands.of_plan(plan, scenario.name, window_s, recorded), peaks_rps, bursts)
    else:
        demand = Demand(source=_PLAIN, peak_rps=given.peak_rps or 0, window_s=window_s if given.peak_window else None)
    stated = {name: getattr(given, name) for name in ("mean_rps", "burst_rps", "input_tokens", "output_tokens")}
    demand = replace(demand, **{name: value for name, value in stated.items() if value})
    if (given.mean_rps or 0) > demand.peak_rps or (given.burst_rps or demand.peak_rps) < demand.peak_rps:
        raise InputError("The peak must lie between --mean-rps and --burst-rps.")
    return demands.less_counted(demand, supply), plan


def load_replica(result: str | Path | None, simulator: Simulator, listener: Listener) -> tuple[EngineConfig, list[str]]:
    """The simulated replica that stands in for the measured one, and what to say of it."""
    keys = replica_keys(simulator)
    if result is None and not keys:
        raise InputError("A replay needs a replica: give a capacity result, or --simulator such as gpu=h100.")
    if result is not None:
        folder, manifest = find_result(result)
        if manifest.server.simulator:
            stored, described = dict(manifest.scenario["simulator"]), manifest.server.simulator
            # A limit that the result does not describe is from when it left out the running requests.
            if stored.get("max_num_queued_reqs") is not None and "max_num_queued_reqs" not in described:
                stored["max_num_queued_reqs"] += described["max_num_seqs"]
            keys = stored | keys
        elif not keys.keys() & {"timing", "gpu"}:
            if (twin := folder / "replica.yaml").exists() and manifest.format >= SEARCH_FORMAT:
                return configure(convert(replica_keys(twin) | keys, Replica)), [
                    "The replays are simulated, on the search's twin."
                ]
            listener.note("Fitting the simulator to the measured replica.")
            found = calibrate(folder, manifest, keys)
            return configure(found.simulator), [f"The replays are simulated. {found.answer}"]
    return configure(convert(keys, Replica)), []


def requests_for(config: EngineConfig, plan: Plan | None, source: Sources | None, load: Mapping[str, Any]) -> Plan:
    """The demand's requests, with those that the replica cannot hold under the scenario's policy."""
    if plan is None or not is_given(source):
        raise InputError("A replay needs requests, so --demand must be a trace or a scenario.")
    if (plan.rows["input_tokens"] + plan.rows["output_tokens"]).max() <= config.context_tokens:
        return plan
    scenario = settings(source, load, LoadOptions)[0]
    return compose(scenario, read_files(scenario), config.context_tokens)
