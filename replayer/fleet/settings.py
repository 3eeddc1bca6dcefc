"""What a user can tell `size`."""

from typing import Annotated, Literal

from msgspec import Meta

from replayer.core.options import Settings

Amount = Annotated[float, Meta(ge=1e-9, le=1e12)]


class SizeSettings(Settings, frozen=True, kw_only=True):
    peak_rps: Amount | None = None
    mean_rps: Amount | None = None
    burst_rps: Amount | None = None
    peak_window: str | None = None
    input_tokens: Amount | None = None
    output_tokens: Amount | None = None
    capacity_rps: Amount | None = None
    utilization: Annotated[float, Meta(ge=0.001, le=1)] | None = None
    spare: Annotated[int, Meta(ge=0, le=100_000)] = 1
    growth: Annotated[float, Meta(ge=0, le=5)] = 0  # a month
    lead_time: str = "90d"
    mean_e2e: str | None = None
    slots: Annotated[int, Meta(gt=0)] | None = None
    model_config: str | None = None
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    kv_memory_gib: Amount | None = None
    safety: Annotated[float, Meta(ge=1, le=100)] = 1.2
    watts: Amount | None = None
    power_kw: Amount | None = None
    price: Amount | None = None
    price_reserved: Amount | None = None
    price_spot: Amount | None = None
    spot_share: Annotated[float, Meta(ge=0, le=1)] = 0.3
    attempts: Annotated[float, Meta(ge=1, le=100)] | None = None
    revenue_per_million_tokens: Amount | None = None
    revenue_per_request: Amount | None = None
