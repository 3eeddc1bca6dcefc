"""The flags that several commands share, as keyword arguments, and the settings that they make."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

import msgspec

from replayer.core.errors import InputError, flag_name, refuse_unused, suggest
from replayer.core.labels import Labels, parse_labels
from replayer.core.settings import Search, Stress, Target
from replayer.core.units import parse_share
from replayer.traces.reading import column_pairs
from replayer.traces.sources import Sources
from replayer.workload.load import load_scenario, read_settings
from replayer.workload.scenario import Scenario
from replayer.workload.validate import convert

# Settings of the simulated replica: keys with values, a file that has a `simulator` section, or several of those.
Simulator = Mapping[str, Any] | str | Path | Sequence[Mapping[str, Any] | str | Path] | None


class ReadOptions(TypedDict, total=False):
    time_unit: str | None
    date_order: str | None
    column: Mapping[str, str] | Sequence[str] | str | None
    sheet: str | None
    skip_bad_rows: bool | None
    tokenizer: str | None


# The repeatable flags, and the settings that hold their values.
_LISTS = {"url": "urls", "header": "headers", "metrics_url": "metrics_urls", "dcgm_url": "dcgm_urls", "case": "cases"}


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


class StressOptions(StepOptions, total=False):
    case: Sequence[str] | str | None
    repeats: int | None
    low_factor: float | None
    peak_factor: float | None
    growth_factor: float | None
    spike_factor: float | None
    soak: str | None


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
    given = given_options(options, known)
    given |= {key: values for flag, key in _LISTS.items() if (values := several(given.pop(flag, None)))}

    def taken(kind: type[msgspec.Struct]) -> dict[str, Any]:
        return {name: given.pop(name) for name in kind.__struct_fields__ if name in given}

    target = _target(taken(Target), parse_labels(given.pop("label", None)))
    if "headroom" in given:
        given["headroom"] = parse_share(given["headroom"], "--headroom")
    if target.urls and given.get("simulator"):
        refuse_unused(["simulator"], "cannot change a server at a --url")
    simulator = replica_keys(given.pop("simulator", None))
    if target.model and not target.urls:  # the only server is the simulated one
        simulator, target = {"model": target.model} | simulator, msgspec.structs.replace(target, model=None)
    given |= {"tokenizer": target.tokenizer, "columns": column_pairs(given.pop("column", None)) or None}
    sections = {
        "search": taken(Search),
        "stress": taken(Stress),
        "simulator": simulator,
    }
    return load_scenario(workload, slo=several(given.pop("slo", None)), **sections, **given), target


def _target(given: dict[str, Any], labels: dict[str, str]) -> Target:
    # These go to the server exactly as they were written.
    exact = {key: given.pop(key) for key in ("urls", "headers", "model", "extra_body") if key in given}
    if not isinstance(exact.get("extra_body", {}), Mapping):
        raise InputError("""--extra-body takes keys with values, such as '{"temperature": 0}'.""")
    if "extra_body" in exact:
        exact["extra_body"] = dict(exact["extra_body"])
    return msgspec.structs.replace(convert(given, Target, flag_name), labels=labels, **exact)
