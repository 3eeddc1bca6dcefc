"""How many replicas a demand needs, by the formula and by four other ways of counting."""

import math
from collections.abc import Iterator
from datetime import date, timedelta

from replayer.capacity.supply import Supply, counted_ratio
from replayer.core.errors import InputError
from replayer.core.records import Record
from replayer.core.settings import HEADROOM
from replayer.core.units import format_duration, parse_duration
from replayer.fleet.demand import BURST_S
from replayer.fleet.settings import SizeSettings
from replayer.fleet.terms import Demand

MOST_REPLICAS = 1_000_000
_MONTH_S = 30 * 86_400
_KV_CEILING = 0.85
_GIB = 2**30


class Need(Record, frozen=True, kw_only=True):
    name: str
    rate_rps: float
    working: int  # without a spare; N+1 and N+2 are one and two more
    replicas: int
    replicas_range: tuple[int, int] | None  # from the capacity's interval
    arithmetic: str


class CrossCheck(Record, frozen=True, kw_only=True):
    name: str
    replicas: int | None  # that it asks for, with no spare; for power, the most that it allows
    arithmetic: str


class Sizing(Record, frozen=True, kw_only=True):
    planned: Need  # the peak, or the peak after growth
    cases: list[Need]
    regions: list[Need]
    one_more_at_rps: dict[int, float]  # the peak beyond which that many replicas are too few
    headroom_ends: str | None
    in_flight: float | None
    in_flight_each: float | None
    kv_bytes_per_token: int | None
    cross_checks: list[CrossCheck]
    binding: str


def exact(value: float) -> str:
    """With digits enough to redo the arithmetic."""
    return f"{float(f'{value:.6g}'):,.10g}"


def whole(value: float) -> int:
    """Rounded up; but 0.3 / 0.1 is 3."""
    return max(1, math.ceil(round(value, 9)))


def need(name: str, rate_rps: float, supply: Supply, spare: int) -> Need:
    working = whole(rate_rps / supply.watermark_rps)
    if working > MOST_REPLICAS:
        raise InputError(
            f"That would take over {MOST_REPLICAS:,} replicas. Check the units of the peak and the capacity."
        )
    ends = [whole(rate_rps / (each * supply.utilization)) + spare for each in supply.capacity_interval_rps or ()]
    each = f"{exact(supply.capacity_rps)} x {exact(supply.utilization)}"
    return Need(
        name=name,
        rate_rps=rate_rps,
        working=working,
        replicas=working + spare,
        replicas_range=(ends[1], ends[0]) if ends else None,
        arithmetic=f"ceil({exact(rate_rps)} / ({each})) + {spare} = {working + spare}",
    )


def size(demand: Demand, supply: Supply, settings: SizeSettings, kv_bytes: int | None, today: date) -> Sizing:
    lead_s, spare = parse_duration(settings.lead_time, "--lead-time"), settings.spare
    if lead_s > 120 * _MONTH_S:
        raise InputError("--lead-time can be ten years at most.")
    grown = (1 + settings.growth) ** (lead_s / _MONTH_S)
    cases = [planned := need("Peak", demand.peak_rps, supply, spare)]
    if settings.growth:
        cases.append(
            planned := need(f"Peak after {format_duration(lead_s)} of growth", demand.peak_rps * grown, supply, spare)
        )
    if demand.burst_rps:
        burst_rps = max(demand.burst_rps / counted_ratio(supply, BURST_S), demand.peak_rps)
        cases.append(need("Burst", burst_rps * grown, supply, spare))
    ends, counted = None, demand.counted_ratio if supply.whole else 1
    if settings.growth:
        months = math.log(planned.working * supply.watermark_rps / demand.peak_rps) / math.log1p(settings.growth)
        ends = (today + timedelta(days=round(30 * months, 6))).isoformat() if months < 1200 else None
    in_flight = supply.latency_s and planned.rate_rps * supply.latency_s
    checks = list(_cross_checks(demand, supply, settings, planned, in_flight, kv_bytes))
    asked = {"the request rate": planned.working} | {
        c.name: c.replicas for c in checks if c.replicas and c.name != "power"
    }
    binding = max(asked, key=lambda name: asked[name])
    if any(c.name == "power" and c.replicas is not None and c.replicas < asked[binding] + spare for c in checks):
        binding = "power"
    steps = range(max(1, planned.working - 1), planned.working + 3)
    return Sizing(
        planned=planned,
        cases=cases,
        regions=[
            need(name, rate * grown / counted, supply, spare)
            for name, rate in (demand.region_peaks_rps or {}).items()
            if rate
        ],
        one_more_at_rps={count + spare: float(f"{count * supply.watermark_rps:.6g}") for count in steps},
        headroom_ends=ends,
        in_flight=in_flight,
        in_flight_each=in_flight and in_flight / planned.working,
        kv_bytes_per_token=kv_bytes,
        cross_checks=checks,
        binding=binding,
    )


def _cross_checks(
    demand: Demand, supply: Supply, settings: SizeSettings, planned: Need, in_flight: float | None, kv_bytes: int | None
) -> Iterator[CrossCheck]:
    def check(name: str, replicas: float | None, arithmetic: str) -> CrossCheck:
        return CrossCheck(name=name, replicas=None if replicas is None else whole(replicas), arithmetic=arithmetic)

    inputs, outputs = demand.input_tokens or supply.input_tokens, demand.output_tokens or supply.output_tokens
    if in_flight and supply.latency_s:
        told = (
            f"{exact(planned.rate_rps)} requests/s x {exact(supply.latency_s)} s = {in_flight:,.0f} in flight, about "
        )
        told += f"{in_flight / planned.working:,.0f} on each of {planned.working}"
        told += f", which has {supply.slots:,} slots." if supply.slots else ". --slots says how many one can hold."
        yield check("Little's law", in_flight / supply.slots if supply.slots else None, told)
    else:
        yield check("Little's law", None, "Needs --mean-e2e, the mean time that a request takes.")

    told = f"{kv_bytes:,} bytes a token. " if kv_bytes else ""
    pool = settings.kv_memory_gib * _GIB / kv_bytes if settings.kv_memory_gib and kv_bytes else supply.kv_tokens
    if in_flight and inputs and outputs:
        tokens = in_flight * (inputs + outputs / 2)
        told += f"{in_flight:,.0f} in flight x ({inputs:,.0f} + {outputs:,.0f} / 2) tokens = {tokens:,.0f}"
        told += f", or {tokens * kv_bytes / _GIB:,.1f} GiB" if kv_bytes else ""
        told += (
            f"; a replica holds {pool:,.0f}, of which 85% is used."
            if pool
            else ". Add --model-config and --kv-memory-gib."
        )
        yield check("KV memory", tokens / (_KV_CEILING * pool) if pool else None, told)
    else:
        yield check("KV memory", None, f"{told}Needs --mean-e2e, --input-tokens and --output-tokens.")

    if supply.input_tokens and supply.output_tokens and inputs and outputs:
        # The watermark keeps a fifth spare, and here the safety factor does that.
        stable_rps = min((1 + HEADROOM) * supply.watermark_rps, supply.capacity_rps)
        grown = planned.rate_rps / demand.peak_rps
        wanted = (
            grown * (demand.prefill_tokens_per_s or demand.peak_rps * inputs),
            grown * (demand.decode_tokens_per_s or demand.peak_rps * outputs),
        )
        stable = stable_rps * supply.input_tokens, stable_rps * supply.output_tokens
        had, has = supply.prefix_hit_rate or 0, demand.prefix_hit_rate or 0
        if had > has:  # tokens that came from the cache were not prefilled
            stable = stable[0] * max(1 - had, 0.01) / (1 - has), stable[1]
        replicas = max(above / below for above, below in zip(wanted, stable, strict=True)) * settings.safety
        told = f"max({wanted[0]:,.0f} / {stable[0]:,.0f} prefill, {wanted[1]:,.0f} / {stable[1]:,.0f} decode tokens/s)"
        yield check("the token formula", replicas, f"{told} x {settings.safety:g} = {replicas:,.2f}.")
    else:
        yield check("the token formula", None, "Needs a capacity result, for its stable tokens/s.")

    if supply.watts:
        told = f"{planned.replicas} x {exact(supply.watts)} W = {exact(planned.replicas * supply.watts / 1000)} kW"
        most = settings.power_kw and math.floor(round(1000 * settings.power_kw / supply.watts, 9))
        told += (
            f"; {exact(settings.power_kw)} kW allow {most} at most."
            if settings.power_kw
            else ". --power-kw sets a ceiling."
        )
        yield CrossCheck(name="power", replicas=None if most is None else int(most), arithmetic=told)
    else:
        yield check("power", None, "Needs --watts and --power-kw.")


def doubts(demand: Demand, supply: Supply) -> Iterator[str]:
    """Ways in which the capacity may not apply to this demand."""
    for side, name in ("input_tokens", "prompts"), ("output_tokens", "answers"):
        wanted, measured = getattr(demand, side), getattr(supply, side)
        if wanted and measured and not 1 / 1.15 < wanted / measured < 1.15:
            yield (
                f"The demand's token mix is not the one that was measured: its {name} average {wanted:,.0f} tokens, "
                f"against {measured:,.0f}. Measure the capacity on this traffic."
            )
    if (supply.prefix_hit_rate or 0) > (demand.prefix_hit_rate or 0) + 0.05 and demand.duration_s:
        seen = "shows none" if demand.prefix_hit_rate is None else f"has {demand.prefix_hit_rate:.0%}"
        shared = f"{supply.prefix_hit_rate:.0%} of prompt tokens shared"
        yield f"The capacity was measured with {shared}, and the demand {seen}."
    if demand.counted_ratio > 1 and demand.window_s:
        yield (
            f"The peak is the demand's busiest {format_duration(demand.window_s)} divided by "
            f"{demand.counted_ratio:.2f}, since the capacity was measured with such a burst in it."
        )
    if demand.window_s and supply.window_s and demand.window_s > 1.5 * supply.window_s:
        yield (
            f"The peak is a mean over {format_duration(demand.window_s)}, and the capacity over "
            f"{format_duration(supply.window_s)}. Bursts between those lengths are counted in neither."
        )
