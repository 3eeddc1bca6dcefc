"""What `size --verify` is asked to try, as fleets whose pools have yet to be sized."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np

from replayer.core.errors import InputError, suggest
from replayer.core.settings import Router
from replayer.core.slo import Slo
from replayer.core.tables import Floats, Ints, Plan
from replayer.core.units import format_duration, format_number
from replayer.fleet.options import Pools, VerifySettings
from replayer.fleet.verify.replays import largest_groups
from replayer.runners.fleet.layout import Admission, Fleet, Transfer
from replayer.simulator.hardware import EngineConfig

MOST_TENANT_POOLS = 6
SHARED = "shared"
Kind = Literal["router", "pools", "disaggregated", "admission"]


@dataclass(frozen=True)
class Design:
    name: str
    kind: Kind
    fleet: Fleet
    work: dict[str, float]  # each pool's name, and a first guess at its share of the replicas
    spills: bool = False
    slos: tuple[Slo, ...] = ()  # that it must meet besides the user's


def designs(plan: Plan, config: EngineConfig, settings: VerifySettings) -> tuple[list[Design], list[str]]:
    """The shared fleet, then those to compare with it; and notes on them."""
    every: tuple[Router, ...] = ("least-loaded", *get_args(Router))
    routers = dict.fromkeys(each for name in settings.router for each in (every if name == "all" else (name,)))
    fleets = [Fleet((), router, timeout_s=settings.timeout_s) for router in routers or every[:1]]
    found, notes = [Design(fleet.router, "router", fleet, {SHARED: 1}) for fleet in fleets], []
    if "prefix-aware" in routers and plan.prefixes is None and "history" not in plan.rows:
        notes.append("The demand has no shared prefixes, so the prefix-aware router acts as the least-loaded one.")
    base, (prefill_s, decode_s) = fleets[0], _work_s(plan, config)
    for name in get_args(Pools) if "all" in settings.pools else dict.fromkeys(settings.pools):
        by, hybrid = name.removeprefix("hybrid-"), name.startswith("hybrid-")
        pool_of, names = (
            largest_groups(plan.rows["tenant"], MOST_TENANT_POOLS) if by == "tenant" else _by_length(plan, settings)
        )
        if len(np.unique(pool_of)) < 2:
            why = "the demand has one tenant" if by == "tenant" else "all prompts fall on one side of --long-prompt"
            notes.append(f"Pools by {by} are left out: {why}.")
            continue
        work = dict(zip(names, np.bincount(pool_of, prefill_s + decode_s).tolist(), strict=True))
        if hybrid:
            work["shared overflow"] = sum(work.values()) / 2
        title = f"{'hybrid' if hybrid else 'dedicated'} by {by}"
        found.append(Design(title, "pools", replace(base, pool_of=pool_of), work, hybrid))
    if settings.disaggregate:
        transfer = _transfer(config, settings)
        work = {"prefill": float(prefill_s.sum()), "decode": float(decode_s.sum())}
        found.append(Design("prefill and decode apart", "disaggregated", replace(base, transfer=transfer), work))
        mean_s = transfer.fixed_s + transfer.token_s * plan.rows["input_tokens"].mean()
        notes.append(f"Sending the mean prompt's KV cache to a decode replica takes {format_duration(mean_s)}.")
    for title, admission in _admissions(plan, settings):
        found.append(Design(title, "admission", replace(base, admission=admission), {SHARED: 1}))
    return found, list(dict.fromkeys(notes))


def _work_s(plan: Plan, config: EngineConfig) -> tuple[Floats, Floats]:
    """Roughly what each request's prefill and decode take of a busy replica."""
    roofline, inputs, outputs = config.roofline, plan.column("input_tokens"), plan.column("output_tokens")
    prefill_s = roofline.chunk_s + inputs * (roofline.token_s + roofline.expert_token_s + roofline.pair_s * inputs / 2)
    batch = min(config.max_num_seqs, 128)
    steps, tokens = outputs.astype(float), batch
    if drafting := config.drafting:
        steps, tokens = steps / drafting.tokens_per_step, round(batch * (1 + drafting.tokens * drafting.share))
    return prefill_s, steps * (roofline.batch_s(tokens, tokens) / batch + roofline.kv_read_s * (inputs + outputs / 2))


def _by_length(plan: Plan, settings: VerifySettings) -> tuple[Ints, list[str]]:
    inputs = plan.column("input_tokens")
    edge = settings.long_prompt or int(np.percentile(inputs, 90))
    if not settings.long_prompt and inputs.min() < edge == inputs.max():
        edge = int(inputs[inputs < edge].max())
    return (inputs > edge).astype(np.int64), [f"up to {edge:,} tokens", "longer"]


def _transfer(config: EngineConfig, settings: VerifySettings) -> Transfer:
    if not (token_bytes := settings.kv_token_bytes or config.kv_token_bytes):
        raise InputError(
            "--disaggregate needs the size of a token's keys and values, which a calibration does not give. "
            "Add --kv-token-bytes: 2 x layers x KV heads x head size x bytes, which is 131072 for Llama 3.1 8B."
        )
    return Transfer(settings.transfer_latency_s, token_bytes * 8 / (settings.transfer_gbps * 1e9))


def _admissions(plan: Plan, settings: VerifySettings) -> Iterator[tuple[str, Admission]]:
    """Each rule alone, and then all together."""
    quotas_rps, tenants = settings.quotas_rps, [str(each) for each in plan.rows["tenant"].unique()]
    for name in quotas_rps.keys() - set(tenants):
        raise InputError(f"--quota: the demand has no tenant {name!r}. {suggest(name, tenants)}")
    if settings.queue_limit:
        yield f"queue limit {settings.queue_limit:,}", Admission(queue_limit=settings.queue_limit)
    if quotas_rps:
        quotas = ", ".join(f"{name}={format_number(rps)}" for name, rps in quotas_rps.items())
        yield f"quota {quotas}", Admission(quotas_rps=quotas_rps)
    if settings.token_cap:
        yield f"token cap {settings.token_cap:,}", Admission(token_cap=settings.token_cap)
    if sum(map(bool, (settings.queue_limit, quotas_rps, settings.token_cap))) > 1:
        yield "all those limits", Admission(settings.queue_limit, quotas_rps, settings.token_cap)
