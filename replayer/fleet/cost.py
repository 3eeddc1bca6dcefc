"""The bill: what a request costs, how to buy the replicas, and who pays."""

import math
from collections.abc import Sequence

import numpy as np

from replayer.analysis.samples import tidy
from replayer.capacity.supply import Supply
from replayer.core.errors import InputError
from replayer.core.records import Record
from replayer.fleet.demand import Demand, Tenant
from replayer.fleet.options import SizeSettings
from replayer.fleet.sizing import Sizing

MONTH_H = 730


class PurchaseMix(Record, frozen=True, kw_only=True):
    """The cheapest way to have, at each moment, only the replicas that its load needs and the spare."""

    reserved: int
    on_demand_mean: float
    spot_mean: float
    per_month: float
    all_on_demand_per_month: float


class Charge(Record, frozen=True, kw_only=True):
    tenant: str
    share: float
    per_month: float  # in whole cents, which add up to the bill


class Cost(Record, frozen=True, kw_only=True):
    per_hour: float
    per_month: float
    rate_rps: float  # the mean at which the figures are taken; the peak if no mean is known
    utilization: float  # of all the replicas' capacity, the spare's too
    attempts_per_success: float
    per_successful_request: float
    per_million_tokens: float | None
    break_even_utilization: float | None
    split: PurchaseMix | None
    chargeback: list[Charge]


def cost(demand: Demand, supply: Supply, settings: SizeSettings, sizing: Sizing) -> Cost | None:
    """At the demand after growth. Every request counts as one attempt."""
    if not supply.price:
        return None
    replicas, (inputs, outputs) = sizing.planned.replicas, demand.lengths(supply)
    if settings.revenue_per_million_tokens and not (inputs or settings.revenue_per_request):
        raise InputError("--revenue-per-million-tokens needs --input-tokens and --output-tokens.")
    per_hour, rate_rps = replicas * supply.price, sizing.growth_factor * (demand.mean_rps or demand.peak_rps)
    tokens = (inputs or 0) + (outputs or 0)
    per_request = per_hour / (3600 * rate_rps / supply.attempts_per_success)
    earned = settings.revenue_per_request or (settings.revenue_per_million_tokens or 0) * tokens / 1e6
    utilization, cents = rate_rps / (replicas * supply.capacity_rps), round(100 * per_hour * MONTH_H)
    return Cost(
        per_hour=round(per_hour, 9),
        per_month=cents / 100,
        rate_rps=rate_rps,
        utilization=round(utilization, 9),
        attempts_per_success=supply.attempts_per_success,
        per_successful_request=tidy(per_request) or 0,
        per_million_tokens=tidy(per_request / tokens * 1e6) if tokens else None,
        break_even_utilization=tidy(utilization * per_request / earned) if earned else None,
        split=_cheapest_mix(demand, supply, settings, sizing),
        chargeback=charges(demand.tenants, cents),
    )


def _cheapest_mix(demand: Demand, supply: Supply, settings: SizeSettings, sizing: Sizing) -> PurchaseMix | None:
    if not (supply.price and (settings.price_reserved or settings.price_spot)):
        return None
    rates = (
        np.array([rate for rate in demand.rates_rps if rate is not None] or [demand.peak_rps]) * sizing.growth_factor
    )
    working = np.ceil((rates / supply.watermark_rps).round(9)).clip(1, sizing.planned.working)
    needed = working + settings.spare
    spot_price = min(settings.price_spot or math.inf, supply.price)
    most_spot = np.floor(settings.spot_share * needed + 1e-9) * (spot_price < supply.price)
    # The bill is straight between the points at which some moment's on-demand or spot replicas run out.
    reserved = np.unique([0, *needed, *(needed - most_spot)]) if settings.price_reserved else np.zeros(1)
    rest = (needed - reserved[:, None]).clip(min=0)
    spot = np.minimum(rest, most_spot).mean(axis=1)
    on_demand = rest.mean(axis=1) - spot
    hourly = reserved * (settings.price_reserved or 0) + on_demand * supply.price + spot * spot_price
    best = int(hourly.round(9).argmin())
    return PurchaseMix(
        reserved=int(reserved[best]),
        on_demand_mean=round(float(on_demand[best]), 4),
        spot_mean=round(float(spot[best]), 4),
        per_month=round(float(hourly[best]) * MONTH_H, 2),
        all_on_demand_per_month=round(float(needed.mean()) * supply.price * MONTH_H, 2),
    )


def charges(tenants: Sequence[Tenant], cents: int) -> list[Charge]:
    """By tokens, or else by requests. The cents that rounding leaves go to the largest remainders."""
    by_tokens = all(tenant.token_share is not None for tenant in tenants)
    weights = [round(1e12 * ((tenant.token_share or 0) if by_tokens else tenant.request_share)) for tenant in tenants]
    if not (total := sum(weights)):
        return []
    parts = [divmod(cents * weight, total) for weight in weights]
    extra = sorted(range(len(parts)), key=lambda i: -parts[i][1])[: cents - sum(part[0] for part in parts)]
    return [
        Charge(tenant=tenant.name, share=round(weights[i] / total, 9), per_month=(parts[i][0] + (i in extra)) / 100)
        for i, tenant in enumerate(tenants)
    ]
