"""Whether two results can be compared, and what else differs between them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from replayer.analysis.results import CapacityResult, Measurement, RunResult
from replayer.core.units import format_number
from replayer.results.manifest import NOT_TRAFFIC, OUTLINE, Manifest

SAME_SHARE = 0.002  # of the requests: fewer than this do not make another workload
_MEAN_RATIO, _TAIL_RATIO = 1.05, 1.1
_HIT_GAP = 0.25  # more than the luck of which periods a search played


def _flat(value: Any, path: str = "") -> dict[str, Any]:
    """By paths such as `clients[0].rate`."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        inner = {f"{path}[{i}]": item for i, item in enumerate(value)}
    elif isinstance(value, dict):
        inner = {f"{path}.{key}" if path else key: item for key, item in value.items()}
    else:
        return {path: value}
    return {place: leaf for name, item in inner.items() for place, leaf in _flat(item, name).items()}


def _differing(facts: Sequence[dict[str, Any]]) -> dict[str, list[str]]:
    flat = list(map(_flat, facts))
    keys = dict.fromkeys(key for each in flat for key in each)
    texts = {key: ["none" if each.get(key) is None else str(each[key]) for each in flat] for key in keys}
    return {key: values for key, values in texts.items() if len(set(values)) > 1}


def _either(values: Sequence[str]) -> str:
    return f"{values[0]} in one and {values[1]} in the other"


def mismatch(one: Measurement, other: Measurement, varied: Collection[str] = ()) -> str | None:
    """Why they cannot be compared, if they cannot. `varied` are the flags of the load that were meant to differ."""
    why = workload_mismatch(one, other, varied) or _text_mismatch(one, other, varied)
    if why or set(one.slo) == set(other.slo):
        return why
    slos = [", ".join(each.slo) or "none" for each in (one, other)]
    return f"their SLOs differ, with {_either(slos)}. To judge both by the same SLOs, add --slo"


def _texts(manifests: Iterable[Manifest]) -> list[str]:
    """The different texts that reached a real server. A simulated one only counts tokens."""
    return list(dict.fromkeys(each.client.text for each in manifests if each.client and not each.simulated))


def _text_mismatch(one: Measurement, other: Measurement, varied: Collection[str]) -> str | None:
    texts = _texts([one.manifest, other.manifest])
    runs = [run for each in (one, other) for run in ([each] if each.kind == "run" else each.steps)]
    if len(texts) < 2 or "text" in varied or not any(run.speculation.tokens_per_step for run in runs):
        return None
    advice = "the second again with --text random" if texts[0] == "random" else "both with one --text and --tokenizer"
    return (
        f"their prompts' text is {_either(texts)}, and the speed of speculative decoding depends on the text. "
        f"Make {advice}"
    )


def text_warnings(manifests: Iterable[Manifest]) -> list[str]:
    """Where no speculation was reported, different texts are only a doubt."""
    if len(texts := _texts(manifests)) < 2:
        return []
    return [
        f"The prompts were made of different text ({', '.join(texts)}), which can change the speed of "
        "speculative decoding or a mixture of experts. To rule that out, use one --text and --tokenizer for all."
    ]


def workload_mismatch(one: Measurement, other: Measurement, varied: Collection[str] = ()) -> str | None:
    """A search sets its own pace, and a seed only draws a sample, so those may differ."""
    manifests = one.manifest, other.manifest
    if one.kind != other.kind:
        return f"one is a result of {one.kind} and the other of {other.kind}"
    searches = [each for each in (one, other) if each.kind == "capacity"]
    if len({each.meaning for each in searches}) > 1:
        return (
            "one search is in format 1, which measured a typical stretch, and the other measured the whole workload. "
            "Search again with this version"
        )
    if one.kind == "run" and other.kind == "run" and any(each.server.mode == "imported" for each in manifests):
        return _load_mismatch(one, other)
    axis = manifests[0].axis
    if axis.name != manifests[1].axis.name:
        return f"one search raised {axis.name} and the other {manifests[1].axis.name}"
    if found := _traffic_differences(one, other, varied):
        return f"their workloads differ: {'; '.join(found[:3])}"
    durations_s = [each.workload.duration_s for each in manifests]
    rates_rps = [each.workload.rate_rps or 0 for each in manifests]  # the seed moves one of the two, and a load both
    sets_pace = searches and (axis.name, axis.is_rate) in (("time", True), ("concurrency", False))
    pace_matters = not (sets_pace or varied or manifests[0].scenario.get("concurrency"))
    if pace_matters and all(max(each) > _MEAN_RATIO * min(each) for each in (durations_s, rates_rps)):
        rates = [f"{format_number(each.workload.rate_rps)} requests/s" for each in manifests]
        return f"their workloads ran at different loads, {_either(rates)}"
    if len({_replayed_all(each) for each in searches if each.meaning == "format_1"}) > 1:
        return "one search replayed the whole workload (--whole) and the other only stretches of it"
    return None


def _traffic_differences(one: Measurement, other: Measurement, varied: Collection[str]) -> list[str]:
    manifests = one.manifest, other.manifest
    traits = _differing([each.workload.traits or {OUTLINE: each.workload.traffic} for each in manifests])
    have_traits, settings, contents = all(each.workload.traits for each in manifests), {}, []
    if traits.pop(OUTLINE, None):
        settings = _differing([{k: v for k, v in each.scenario.items() if k not in NOT_TRAFFIC} for each in manifests])
        settings = {key: values for key, values in settings.items() if not any(flag in key for flag in varied)}
        if not (varied or settings or (traits and have_traits)):
            contents.append("the contents of a trace have changed")
    if have_traits:
        contents += [f"the contents of a file have changed, in its {trait}" for trait in traits]
    elif not varied:
        contents += _differences_as_played(one, other)
    if not varied and min(map(_too_long_share, manifests)) > SAME_SHARE:
        settings |= _differing([{"too_long": each.scenario.get("too_long")} for each in manifests])
    if one.kind == "stress":
        stress = _differing([each.scenario.get("stress", {}) for each in manifests])
        settings |= {key: values for key, values in stress.items() if key.endswith("_factor")}
    return [*(f"{key} is {_either(values)}" for key, values in settings.items()), *contents]


def _too_long_share(manifest: Manifest) -> float:
    return adjusted_share(manifest) + manifest.workload.adjusted.get("sent_too_long", 0) / manifest.workload.requests


def _differences_as_played(one: Measurement, other: Measurement) -> list[str]:
    """An older result has no hash of its streaming or its sharing, so those are read from what it played."""
    played = [
        [each] if each.kind == "run" else [s for s in each.steps if s.level and s.requests.ok] for each in (one, other)
    ]
    if not all(runs and all(run.requests.ok for run in runs) for runs in played):
        return []
    found = []
    if len({any(run.ttft_ms.p50 is not None for run in runs) for runs in played}) > 1:
        found.append("only one of them streams")
    hits = [max(run.prefix_hits.planned if run.prefix_hits else 0 for run in runs) for runs in played]
    # What users' own prompts share was not counted then.
    counted = not any("prompts" in client for client in one.manifest.scenario["clients"])
    if counted and abs(hits[0] - hits[1]) > _HIT_GAP:
        found.append(f"shared prefixes make up {_either([f'{share:.0%}' for share in hits])}")
    return found


def _load_mismatch(one: RunResult, other: RunResult) -> str | None:
    """An imported run has no scenario, so it is known by the load that it held."""
    if one.concurrency != other.concurrency:
        loops = [f"a closed loop of {r.concurrency:,}" if r.concurrency else "an open loop" for r in (one, other)]
        return f"their loads differ: {_either(loops)}"
    figures = [] if one.concurrency else [("requests/s", one.offered_rps, other.offered_rps, _MEAN_RATIO)]
    for side in "input", "output":
        # As planned, since a server that writes less than it is asked for is the gate's to judge.
        means = [getattr(r.lengths.mean, side) / (getattr(r.lengths.ratio, side) or 1) for r in (one, other)]
        tails = [getattr(r.lengths.p95, side, None) for r in (one, other)]
        figures.append((f"mean {side} tokens", means[0], means[1], _MEAN_RATIO))
        figures.append((f"p95 {side} tokens", tails[0], tails[1], _TAIL_RATIO))
    found = [
        _either([f"{format_number(a)} {name}", format_number(b)])
        for name, a, b, ratio in figures
        if a and b and max(a, b) > ratio * min(a, b)
    ]
    advice = "To get the same load, give the imported result's trace.jsonl to `replayer run`"
    return f"their loads differ: {'; '.join(found)}. {advice}" if found else None


def _replayed_all(search: CapacityResult) -> bool:
    """Of a search in format 1, which played a short trace whole even without --whole. Its scouts were always short."""
    scenario, workload, axis = search.manifest.scenario, search.manifest.workload, search.axis.name
    if scenario["search"]["whole"] or axis == "peak":
        return True
    shares = (
        step.requests.planned / (step.level * workload.duration_s if axis == "amplify" else workload.requests)
        for step in search.steps
        if step.role not in ("warm-up", "scout")
    )
    recorded = any("trace" in client or "servegen" in client for client in scenario["clients"])
    return recorded and all(share > 0.8 for share in shares)  # a stretch was at most two thirds


def adjusted_share(manifest: Manifest) -> float:
    """Of the workload, what was skipped or cut to fit this server's context."""
    adjusted = manifest.workload.adjusted
    skipped = adjusted.get("skipped_too_long", 0)
    return (skipped + adjusted.get("clipped_too_long", 0)) / (manifest.workload.requests + skipped)


def differences(manifests: Mapping[str, Manifest]) -> dict[str, dict[str, str]]:
    """For each fact that is not the same in all, each result's value by its name."""
    found = _differing(list(map(_facts, manifests.values())))
    if any(each.server.mode == "imported" for each in manifests.values()):  # what its file omits may not differ
        known = {"simulated", "model", "measured by", *(key for each in manifests.values() for key in each.labels)}
        found = {key: values for key, values in found.items() if key in known or len({*values} - {"none"}) > 1}
    return {key: dict(zip(manifests, values, strict=True)) for key, values in found.items()}


def _facts(manifest: Manifest) -> dict[str, Any]:
    server, client = manifest.server, manifest.client
    # Searches that share a budget each get what is left of it.
    search = {key: value for key, value in manifest.scenario.get("search", {}).items() if key != "budget"}
    kept = ("api", "transport", "timeout_s", "tokenizer", "text", "pins_output_length") if client else ()
    return {
        "simulated": "yes" if manifest.simulated else "no",
        "model": server.model,
        "server": " ".join(filter(None, (server.dialect, server.version))) or None,
        "context tokens": server.context_tokens,
        "slots": server.slots,
        "replicas": server.replicas,
        "too long for the context": f"{adjusted_share(manifest):.2%}",
        "measured by": manifest.scenario.get("imported", {}).get("peer", "replayer"),
        "seed": manifest.seed,
        "replayer": manifest.versions.get("replayer"),
        **_flat({"simulator": server.simulator or {}, "search": search}),
        **{key: value for key, value in manifest.labels.items() if key not in ("name", "price", "varied")},
        **{key: getattr(client, key) for key in kept},
        "extra_body": client and str(client.extra_body),
    }
