"""The demand, the replica and the saved plan that `size` is given."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from replayer.analysis.results import CapacityResult
from replayer.capacity.calibrate import calibrate
from replayer.capacity.supply import Supply, of_search
from replayer.core.convert import convert
from replayer.core.errors import InputError, flag_name, refuse_unused
from replayer.core.options import Given
from replayer.core.records import SEARCH_FORMAT
from replayer.core.settings import HEADROOM, Replica
from replayer.core.slo import parse_slos
from replayer.core.tables import Plan, Trace
from replayer.fleet.assumptions import Assumption
from replayer.fleet.demand import Demand, discount_bursts, of_plan, of_profile
from replayer.fleet.options import DEMAND_OPTIONS, SizeSettings
from replayer.fleet.result import SizeResult
from replayer.results.folder import ResultSource
from replayer.results.store import check_format
from replayer.runners.listener import Listener
from replayer.runners.settings import replica_keys, scenario_and_target
from replayer.simulator.hardware import EngineConfig, configure
from replayer.traces.sources import is_given
from replayer.traffic.profile.result import ProfileResult
from replayer.workload.clients import Files, read_files
from replayer.workload.compose import compose
from replayer.workload.scenario import Scenario

T = TypeVar("T")

_PLAIN = "plain numbers"
_MOST_RESULT_BYTES = 50_000_000


class _Header(msgspec.Struct):
    format: int
    kind: str


class SavedPlan(msgspec.Struct):
    """Only what a check needs, which plans of every format have."""

    simulated: bool
    replicas: int
    spare: int
    assumptions: list[Assumption]
    demand: Demand
    supply: Supply


class DemandRequests(NamedTuple):
    scenario: Scenario
    files: Files
    plan: Plan

    def within(self, context_tokens: int) -> Plan:
        """With the scenario's policy applied to the requests that a replica cannot hold."""
        if (self.plan.rows["input_tokens"] + self.plan.rows["output_tokens"]).max() <= context_tokens:
            return self.plan
        return compose(self.scenario, self.files, context_tokens)


def _saved(source: object, kind: str, shape: type[T]) -> T | None:
    """The result of that kind in a folder or a result.json; None if the source is no result at all."""
    if isinstance(source, list | tuple) and len(source) == 1:
        source = source[0]
    if isinstance(source, shape):
        return source
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source)
    file = path / "result.json" if os.path.isdir(path) else path  # noqa: PTH112 (a name may be an address)
    if file.suffix != ".json" or not os.path.isfile(file) or file.stat().st_size > _MOST_RESULT_BYTES:  # noqa: PTH113
        return None
    try:
        header = msgspec.json.decode(text := file.read_bytes(), type=_Header)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    check_format(header.format, file)
    if header.kind != kind:
        raise InputError(f"{path} is a result of {header.kind}. Name one of `replayer {kind}`.")
    try:
        return msgspec.json.decode(text, type=shape)
    except msgspec.DecodeError as error:
        raise InputError(f"{file} is damaged: {error}") from None


def load_plan(source: ResultSource) -> SizeResult | SavedPlan:
    if not (plan := source if isinstance(source, SizeResult) else _saved(source, "size", SavedPlan)):
        raise InputError(f"{source} is not a plan. Name a folder that `replayer size` wrote.")
    return plan


def load_supply(
    search: CapacityResult | None, source: ResultSource | None, settings: SizeSettings, slo: Sequence[str]
) -> Supply:
    """`source` is how the user named the search."""
    slos = tuple(map(str, parse_slos(slo)))
    if search:
        name = str(source if isinstance(source, str | Path) else search.folder)
        supply = of_search(search, name, settings.utilization)
        if slos and set(slos) != set(supply.slo):
            raise InputError(f"{name} has its capacity for {', '.join(supply.slo)}. For another --slo, search again.")
    else:
        utilization = settings.utilization or 1 / (1 + HEADROOM)
        supply = Supply(source=_PLAIN, capacity_rps=settings.capacity_rps or 0, utilization=utilization)
    stated = {
        "slo": slos,
        "price": settings.price,
        "watts": settings.watts,
        "slots": settings.slots,
        "attempts_per_success": settings.attempts,
        "latency_s": settings.mean_e2e_s,
        "in_flight": settings.mean_e2e_s and settings.mean_e2e_s * supply.watermark_rps,
    }
    supply = replace(supply, **{name: value for name, value in stated.items() if value})
    for name in "price_reserved", "price_spot", "revenue_per_million_tokens", "revenue_per_request":
        if getattr(settings, name) and not supply.price:
            raise InputError(f"{flag_name(name)} needs --price, the hourly price of one replica on demand.")
    if settings.power_kw and not supply.watts:
        raise InputError("--power-kw needs --watts, the power that one replica draws.")
    if settings.kv_memory_gib and not settings.model_config:
        raise InputError("--kv-memory-gib needs --model-config, to know how many bytes a token takes.")
    return supply


def load_demand(
    source: Any, supply: Supply, settings: SizeSettings, given: Given
) -> tuple[Demand, DemandRequests | None]:
    """Also gives the requests, where there are any to replay."""
    settings = _in_requests(settings, supply)
    if is_given(source) == (settings.peak_rps is not None):
        raise InputError("Give the demand as either --demand (a trace, a scenario or a profile) or --peak-rps.")
    load = Given(DEMAND_OPTIONS, {each.name: given.get(each.name) for each in DEMAND_OPTIONS})
    window_s, bursts = (settings.peak_window_s, ()) if settings.peak_window_s else (supply.window_s, supply.bursts)
    profile, requests = _saved(source, "profile", ProfileResult), None
    if profile or settings.peak_rps:
        refuse_unused(load, "is for a --demand that is a trace or a scenario")
    if profile:
        demand = of_profile(profile, window_s, bursts)
    elif settings.peak_rps:
        demand = Demand(source=_PLAIN, peak_rps=settings.peak_rps, window_s=settings.peak_window_s)
    else:
        scenario, target = scenario_and_target(source, load, supply.kind)
        if scenario.concurrency:
            raise InputError("A closed loop has no arrival times to size a fleet for. Leave out concurrency.")
        files = read_files(scenario)
        requests = DemandRequests(scenario, files, compose(scenario, files, target.context_tokens))
        demand = of_plan(requests.plan, scenario.name, window_s, bursts, _as_recorded(requests))
        demand = replace(demand, amplify=scenario.amplify)
    stated = {name: getattr(settings, name) for name in ("mean_rps", "burst_rps", "input_tokens", "output_tokens")}
    demand = replace(demand, **{name: value for name, value in stated.items() if value})
    if not (settings.mean_rps or 0) <= demand.peak_rps <= (settings.burst_rps or demand.peak_rps):
        raise InputError("The peak must lie between --mean-rps and --burst-rps.")
    return discount_bursts(demand, supply), requests


def _in_requests(settings: SizeSettings, supply: Supply) -> SizeSettings:
    """With any peak in requests. By Little's law, the agents at work are the tasks a second times a task's time."""
    stated = [
        name for name in ("peak_rps", "peak_tasks_per_s", "peak_agents", "peak_sessions") if getattr(settings, name)
    ]
    if stated[1:]:
        raise InputError(f"{' and '.join(map(flag_name, stated))} each give the peak. Keep one.")
    if stated in ([], ["peak_rps"]):
        return settings
    if settings.peak_sessions:
        if not supply.audio_s:
            raise InputError("--peak-sessions needs a result of `replayer capacity` on audio.")
        return replace(settings, peak_rps=settings.peak_sessions / supply.audio_s)
    if not (supply.calls and supply.task_s):
        raise InputError(f"{flag_name(stated[0])} needs a result of `replayer capacity` on a workload of tasks.")
    tasks_per_s = settings.peak_tasks_per_s or (settings.peak_agents or 0) / supply.task_s
    return replace(settings, peak_rps=tasks_per_s * supply.calls)


def _as_recorded(requests: DemandRequests) -> Trace | None:
    """The trace, if the requests are all of it and keep its clock."""
    scenario, files, plan = requests
    trace = next(iter(files.values()), None)
    if not isinstance(trace, Trace) or len(scenario.clients) > 1 or scenario.peak or scenario.clients[0].only:
        return None
    return trace if plan.duration_s > 0.99 * trace.duration_s and plan.speedup == 1 else None


def load_replica(
    search: CapacityResult | None, keys: Mapping[str, Any], listener: Listener
) -> tuple[EngineConfig, list[str]]:
    """The simulated replica that stands in for the measured one, with `keys` laid over it; and notes on it."""
    if search is None and not keys:
        raise InputError("A replay needs a replica: give a capacity result, or --simulator such as gpu=h100.")
    base: dict[str, Any] = {}
    notes = []
    if search and (described := search.manifest.server.simulator):
        base = dict(search.manifest.scenario["simulator"])
        # A limit that the result does not describe is from when it left out the running requests.
        if base.get("max_num_queued_reqs") is not None and "max_num_queued_reqs" not in described:
            base["max_num_queued_reqs"] += described["max_num_seqs"]
    elif search and not keys.keys() & {"timing", "gpu"}:
        twin = Path(search, "replica.yaml")
        if not twin.exists() or search.manifest.format < SEARCH_FORMAT:
            listener.note("Fitting the simulator to the measured replica.")
            fitted = calibrate(Path(search), search.manifest, keys)
            return configure(fitted.simulator), [f"The replays are simulated. {fitted.answer}"]
        base = replica_keys(twin)
        notes.append("The replays are simulated, on the model of the replica that the capacity search fitted.")
    return configure(convert(base | dict(keys), Replica)), notes
