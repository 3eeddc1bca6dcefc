"""How many replicas a demand needs, by the formula and by four other ways of counting."""

import math
from collections.abc import Iterator
from datetime import date, timedelta

from replayer.capacity.supply import Supply, counted_ratio
from replayer.core.errors import InputError
from replayer.core.records import Record
from replayer.core.settings import HEADROOM
from replayer.core.units import format_duration
from replayer.fleet.demand import BURST_S, Demand
from replayer.fleet.options import MONTH_S, MOST_REPLICAS, SizeSettings
from replayer.simulator.models import find_model

REQUEST_RATE, POWER = "the request rate", "power"  # two of the values of `binding`
KV_LIMIT = 0.85  # of a replica's cache: a margin below preemption
LENGTH_TOLERANCE = 1.15  # a capacity holds for mean lengths within this factor of those measured
_GIB = 2**30


class Need(Record, frozen=True, kw_only=True):
    name: str
    rate_rps: float
    working: int  # without a spare; N+1 and N+2 are one and two more
    replicas: int
    replicas_range: tuple[int, int] | None  # from the capacity's interval
    arithmetic: str


class CrossCheck(Record, frozen=True):
    name: str
    replicas: int | None  # that it asks for, with no spare; for power, the most that it allows
    arithmetic: str


class Sizing(Record, frozen=True, kw_only=True):
    planned: Need  # the peak, or the peak after growth
    cases: list[Need]  # the peak, then the peak after growth and the burst, where there are any
    regions: list[Need]
    one_more_at_rps: dict[int, float]  # the peak beyond which that many replicas are too few
    headroom_ends: str | None
    in_flight: float | None
    in_flight_each: float | None
    kv_bytes_per_token: int | None
    cross_checks: list[CrossCheck]
    binding: str

    @property
    def growth_factor(self) -> float:
        return self.planned.rate_rps / self.cases[0].rate_rps


def replicas_text(count: int) -> str:
    return "1 replica" if count == 1 else f"{count:,} replicas"


def round_up(value: float) -> int:
    """But 0.3 / 0.1 is 3."""
    return math.ceil(round(value, 9))


def _count(replicas: float) -> int:
    return max(1, round_up(replicas))


def _exact(value: float) -> str:
    """With digits enough to redo the arithmetic."""
    return f"{float(f'{value:.6g}'):,.10g}"


def need(name: str, rate_rps: float, supply: Supply, spare: int) -> Need:
    working = _count(rate_rps / supply.watermark_rps)
    if working > MOST_REPLICAS:
        raise InputError(
            f"That would take over {MOST_REPLICAS:,} replicas. Check the units of the peak and the capacity."
        )
    ends = [_count(rate_rps / (each * supply.utilization)) + spare for each in supply.capacity_interval_rps or ()]
    each = f"{_exact(supply.capacity_rps)} x {_exact(supply.utilization)}"
    return Need(
        name=name,
        rate_rps=rate_rps,
        working=working,
        replicas=working + spare,
        replicas_range=(ends[1], ends[0]) if ends else None,
        arithmetic=f"ceil({_exact(rate_rps)} / ({each})) + {spare} = {working + spare}",
    )


def size_fleet(demand: Demand, supply: Supply, settings: SizeSettings, today: date) -> Sizing:
    spare, growth_factor = settings.spare, (1 + settings.growth) ** (settings.lead_time_s / MONTH_S)
    planned = need("Peak", demand.peak_rps, supply, spare)
    cases, headroom_ends = [planned], None
    if settings.growth:
        name = f"Peak after {format_duration(settings.lead_time_s)} of growth"
        cases.append(planned := need(name, demand.peak_rps * growth_factor, supply, spare))
        months = math.log(planned.working * supply.watermark_rps / demand.peak_rps) / math.log1p(settings.growth)
        headroom_ends = (today + timedelta(days=round(30 * months, 6))).isoformat() if months < 1200 else None
    if demand.burst_rps:
        burst_rps = max(demand.burst_rps / counted_ratio(supply, BURST_S), demand.peak_rps)
        cases.append(need("Burst", burst_rps * growth_factor, supply, spare))

    kv_bytes = None
    if settings.model_config:
        model, (inputs, outputs) = find_model(settings.model_config)[1], demand.lengths(supply)
        tokens = (inputs or 0) + (outputs or 0) / 2 or model.context_tokens  # windows and states do not grow with it
        bytes_each = 1 if settings.kv_cache_dtype == "fp8" or model.fp8_cache else 2
        kv_bytes = round(model.request_bytes(tokens, bytes_each) / tokens)
    in_flight = supply.latency_s and planned.rate_rps * supply.latency_s
    checks = [
        _littles_law(supply, planned, in_flight),
        _kv_memory(demand, supply, in_flight, kv_bytes, settings.kv_memory_gib),
        _token_formula(demand, supply, growth_factor, settings.safety),
    ][: 1 if supply.kind else None]
    asked = {REQUEST_RATE: planned.working} | {check.name: check.replicas for check in checks if check.replicas}
    binding, power = max(asked, key=asked.__getitem__), _power(supply.watts, planned.replicas, settings.power_kw)
    if power.replicas is not None and power.replicas < asked[binding] + spare:
        binding = POWER

    region_factor = growth_factor / (demand.counted_ratio if supply.whole else 1)
    regions = (demand.region_peaks_rps or {}).items()
    nearby = range(max(1, planned.working - 1), planned.working + 3)
    return Sizing(
        planned=planned,
        cases=cases,
        regions=[need(name, rate_rps * region_factor, supply, spare) for name, rate_rps in regions if rate_rps],
        one_more_at_rps={count + spare: float(f"{count * supply.watermark_rps:.6g}") for count in nearby},
        headroom_ends=headroom_ends,
        in_flight=in_flight,
        in_flight_each=in_flight and in_flight / planned.working,
        kv_bytes_per_token=kv_bytes,
        cross_checks=[*checks, power],
        binding=binding,
    )


def _littles_law(supply: Supply, planned: Need, in_flight: float | None) -> CrossCheck:
    name = "Little's law"
    if not (in_flight and supply.latency_s):
        return CrossCheck(name, None, "This needs --mean-e2e, the mean time that a request takes.")
    text = (
        f"{_exact(planned.rate_rps)} requests/s x {_exact(supply.latency_s)} s = {in_flight:,.0f} in flight, "
        f"about {in_flight / planned.working:,.0f} on each of {replicas_text(planned.working)}."
    )
    if not supply.slots:
        return CrossCheck(name, None, f"{text} Add --slots to say how many a replica can hold.")
    return CrossCheck(name, _count(in_flight / supply.slots), f"{text} A replica can hold {supply.slots:,}.")


def _kv_memory(
    demand: Demand, supply: Supply, in_flight: float | None, kv_bytes: int | None, memory_gib: float | None
) -> CrossCheck:
    name, (inputs, outputs) = "KV memory", demand.lengths(supply)
    text = f"A token takes {kv_bytes:,} bytes. " if kv_bytes else ""
    if not (in_flight and inputs and outputs):
        return CrossCheck(name, None, f"{text}This needs --mean-e2e, --input-tokens and --output-tokens.")
    tokens = in_flight * (inputs + outputs / 2)
    text += f"{in_flight:,.0f} in flight x ({inputs:,.0f} + {outputs:,.0f} / 2) = {tokens:,.0f} tokens"
    if kv_bytes:
        text += f", or {tokens * kv_bytes / _GIB:,.1f} GiB"
    if not (held := memory_gib * _GIB / kv_bytes if memory_gib and kv_bytes else supply.kv_tokens):
        return CrossCheck(name, None, f"{text}. Add --model-config and --kv-memory-gib to say what a replica holds.")
    text += f". A replica may fill {KV_LIMIT:.0%} of its cache of {held:,.0f} tokens."
    return CrossCheck(name, _count(tokens / (KV_LIMIT * held)), text)


def _token_formula(demand: Demand, supply: Supply, growth_factor: float, safety: float) -> CrossCheck:
    name, (inputs, outputs) = "the token formula", demand.lengths(supply)
    if not (supply.input_tokens and supply.output_tokens and inputs and outputs):
        return CrossCheck(name, None, "This needs a capacity result, for the tokens/s that a replica sustains.")
    prefill = growth_factor * (demand.prefill_tokens_per_s or demand.peak_rps * inputs)
    decode = growth_factor * (demand.decode_tokens_per_s or demand.peak_rps * outputs)
    # The watermark keeps a fifth spare, and here the safety factor does that.
    stable_rps = min((1 + HEADROOM) * supply.watermark_rps, supply.capacity_rps)
    stable_prefill, stable_decode = stable_rps * supply.input_tokens, stable_rps * supply.output_tokens
    measured_hits, expected_hits = supply.prefix_hit_rate or 0, demand.prefix_hit_rate or 0
    if measured_hits > expected_hits:  # tokens that came from the cache were not prefilled
        stable_prefill *= max(1 - measured_hits, 0.01) / (1 - expected_hits)
    replicas = max(prefill / stable_prefill, decode / stable_decode) * safety
    ratios = f"{prefill:,.0f} / {stable_prefill:,.0f} prefill, {decode:,.0f} / {stable_decode:,.0f} decode tokens/s"
    return CrossCheck(name, _count(replicas), f"max({ratios}) x {safety:g} = {_exact(replicas)}.")


def _power(watts: float | None, replicas: int, limit_kw: float | None) -> CrossCheck:
    if not watts:
        return CrossCheck(POWER, None, "This needs --watts and --power-kw.")
    text = f"{replicas} x {_exact(watts)} W = {_exact(replicas * watts / 1000)} kW."
    if not limit_kw:
        return CrossCheck(POWER, None, f"{text} Add --power-kw to set a limit.")
    most = math.floor(round(1000 * limit_kw / watts, 9))
    return CrossCheck(POWER, most, f"{text} The limit of {_exact(limit_kw)} kW allows {replicas_text(most)} at most.")


def mismatches(demand: Demand, supply: Supply) -> Iterator[str]:
    """Ways in which the capacity may not apply to this demand."""
    if supply.is_mixed:
        yield (
            "A replica here is one of each of the workload's servers, and only one of them is the limit. To size "
            "each by itself, search it alone."
        )
    sides = {"input_tokens": ("prompts", "tokens"), "output_tokens": ("answers", "tokens"), "audio_s": ("clips", "s")}
    for side, (name, unit) in sides.items():
        expected, measured = getattr(demand, side), getattr(supply, side)
        if expected and measured and not 1 / LENGTH_TOLERANCE < expected / measured < LENGTH_TOLERANCE:
            yield (
                f"The demand's {'token ' * (unit == 'tokens')}mix is not the one that was measured: its {name} average "
                f"{expected:,.0f} {unit}, against {measured:,.0f}. Measure the capacity on this traffic."
            )
    if (supply.prefix_hit_rate or 0) > (demand.prefix_hit_rate or 0) + 0.05 and demand.duration_s:
        share = "shows none" if demand.prefix_hit_rate is None else f"has only {demand.prefix_hit_rate:.0%}"
        yield (
            f"The capacity was measured with {supply.prefix_hit_rate:.0%} of prompt tokens in shared prefixes, and "
            f"the demand {share}, so a replica may take less."
        )
    if demand.counted_ratio > 1 and demand.window_s:
        yield (
            f"The peak is the rate in the demand's busiest {format_duration(demand.window_s)} divided by "
            f"{demand.counted_ratio:.2f}, because the capacity already allows for a burst of that size."
        )
    if demand.window_s and supply.window_s and demand.window_s > 1.5 * supply.window_s:
        yield (
            f"The peak is a mean over {format_duration(demand.window_s)}, but the capacity was measured over "
            f"{format_duration(supply.window_s)}. The plan does not allow for bursts between those lengths."
        )
