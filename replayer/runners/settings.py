"""The flags that several commands share, as keyword arguments, and the settings that they make."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

import msgspec

from replayer.core.errors import InputError, refuse_unused, suggest
from replayer.core.labels import Labels
from replayer.core.options import Given
from replayer.core.settings import Search, Stress, Target
from replayer.runners.options import LOAD, SEARCH, SLO, TARGET
from replayer.traces.sources import Sources
from replayer.workload.load import load_scenario, read_settings
from replayer.workload.scenario import Client, Scenario

# Settings of the simulated replica: keys with values, a file that has a `simulator` section, or several of those.
Simulator = Mapping[str, Any] | str | Path | Sequence[Mapping[str, Any] | str | Path] | None


class ReadOptions(TypedDict, total=False):
    time_unit: str | None
    date_order: str | None
    column: Mapping[str, str] | Sequence[str] | str | None
    sheet: str | None
    skip_bad_rows: bool | None
    tokenizer: str | None


class LoadOptions(ReadOptions, total=False):
    rate: float | None
    time_scale: float | str | None
    amplify: float | str | None
    peak: float | str | Mapping[str, Any] | None
    input_scale: float | str | None
    output_scale: float | str | None
    hit_rate: float | str | None
    max_gap: str | None
    spread: str | None
    loop: str | None
    duration: str | None
    concurrency: int | None
    window: str | None
    seed: int | None
    too_long: str | None
    context_tokens: int | None


class RunOptions(LoadOptions, total=False):
    slo: Sequence[str] | str | None
    url: Sequence[str] | str | None
    virtual: bool | None
    model: str | None
    api: Literal["chat", "completions", "generate"] | None
    dialect: Literal["auto", "vllm", "tgi", "sglang", "llamacpp", "ollama", "openai"] | None
    transport: Literal["fast", "httpx"] | None
    timeout: str | None
    wait: str | None
    api_key_env: str | None
    header: Sequence[str] | str | None
    extra_body: Mapping[str, Any] | None
    ca_file: str | Path | None
    traceparent: bool | None
    metrics_interval: str | None
    metrics_url: Sequence[str] | str | None
    dcgm_url: Sequence[str] | str | None
    workers: int | Literal["auto"] | None
    ray: str | None
    serve_metrics: int | str | None
    simulator: Simulator
    label: Labels


class StepOptions(RunOptions, total=False):
    warm_up: str | None
    step_duration: str | None
    step_requests: int | None
    whole: bool | None


class CapacityOptions(StepOptions, total=False):
    scale_by: Literal["time", "amplify", "peak", "input", "output", "length", "concurrency"] | None
    effort: Literal["quick", "standard", "thorough"] | None
    budget: str | None
    rates: Sequence[float] | None
    max_rate: float | None
    headroom: float | str | None


def several(value: Sequence[str] | str | None) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value or ())


def replica_keys(simulator: Simulator) -> dict[str, Any]:
    parts = [simulator] if isinstance(simulator, Mapping | str | Path) else simulator or []
    sections = (part if isinstance(part, Mapping) else read_settings(part, "simulator") for part in parts)
    return {key: value for section in sections for key, value in section.items() if value is not None}


def given_options(options: Mapping[str, Any], known: type | Sequence[str]) -> dict[str, Any]:
    """`known` is a TypedDict, or the names."""
    names = list(known.__annotations__ if isinstance(known, type) else known)
    for name in options.keys() - set(names):
        raise InputError(f"Unknown option {name!r}. {suggest(name, names)}")
    return {name: value for name, value in options.items() if value is not None}


def settings(workload: Sources, options: Mapping[str, Any], known: type) -> tuple[Scenario, Target]:
    everything = (SLO, *LOAD, *TARGET, *SEARCH)
    return scenario_and_target(workload, Given(everything, given_options(options, known)))


def scenario_and_target(workload: Sources, given: Given) -> tuple[Scenario, Target]:
    """The workload with the options laid over it, and the server that they name."""
    keys = given.fields(Client) | given.fields(Scenario)
    target = msgspec.structs.replace(given.read(Target), tokenizer=keys.get("tokenizer"))
    if target.urls and "simulator" in keys:
        refuse_unused(["simulator"], "cannot change a server at a --url")
    keys["simulator"] = replica_keys(keys.get("simulator"))
    if target.model and not target.urls:  # the only server is the simulated one
        keys["simulator"] = {"model": target.model} | keys["simulator"]
        target = msgspec.structs.replace(target, model=None)
    return load_scenario(workload, search=given.fields(Search), stress=given.fields(Stress), **keys), target
