"""Whether two results can be held against each other, and what else differs between them."""

from collections.abc import Collection, Sequence
from typing import Any

from replayer.analysis.results import Measurement, RunResult
from replayer.core.units import format_number
from replayer.results.manifest import NOT_TRAFFIC, OUTLINE, Manifest

_MEAN_RATIO, _TAIL_RATIO = 1.05, 1.1
_HIT_GAP = 0.25  # more than the luck of which periods a search played


def _flat(value: Any, path: str = "") -> dict[str, Any]:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = {f"[{i}]": item for i, item in enumerate(value)}
    if not isinstance(value, dict):
        return {path: value}
    joined = ((f"{path}{'.' * bool(path and key[:1] != '[')}{key}", item) for key, item in value.items())
    return {place: leaf for name, item in joined for place, leaf in _flat(item, name).items()}


def _differing(facts: Sequence[dict[str, Any]]) -> dict[str, list[str]]:
    keys = dict.fromkeys(key for each in facts for key in each)
    told = {key: ["none" if each.get(key) is None else str(each[key]) for each in facts] for key in keys}
    return {key: values for key, values in told.items() if len(set(values)) > 1}


def other_workload(one: Measurement, other: Measurement, varied: Collection[str] = ()) -> str | None:
    """How the second's traffic differs, if it does. A search sets its own pace, and a seed only draws a sample.

    `varied` are the flags of the load that were meant to differ.
    """
    manifests = one.manifest, other.manifest
    if one.kind != other.kind:
        return f"one is a result of {one.kind} and the other of {other.kind}"
    if one.kind == "capacity" and other.kind == "capacity" and one.meaning != other.meaning:
        return (
            "one search is in format 1, which measured a typical stretch, and the other measured the whole workload. "
            "Search again with this version"
        )
    if one.kind == "run" and other.kind == "run" and any(each.server.mode == "imported" for each in manifests):
        return _other_load(one, other)
    if manifests[0].axis.name != manifests[1].axis.name:
        return f"one search raised {manifests[0].axis.name} and the other {manifests[1].axis.name}"
    if found := _other_traffic(one, other, varied):
        return f"their workloads differ: {'; '.join(found[:3])}"
    durations_s = [each.workload.duration_s for each in manifests]
    rates_rps = [each.workload.rate_rps or 0 for each in manifests]  # the seed moves one of the two, and a load both
    axis, closed = manifests[0].axis, manifests[0].scenario.get("concurrency")
    own_pace = closed or (
        one.kind == "capacity" and (axis.name, axis.is_rate) in (("time", True), ("concurrency", False))
    )
    if not (own_pace or varied) and all(max(each) > 1.05 * min(each) for each in (durations_s, rates_rps)):
        rates = (format_number(each.workload.rate_rps) for each in manifests)
        return f"their workloads ran at different loads: {' against '.join(rates)} requests/s"
    if one.kind == "capacity" and other.kind == "capacity" and _whole(manifests[0]) != _whole(manifests[1]):
        return "one search replayed the whole workload and the other stretches of it (--whole)"
    return None


def _other_traffic(one: Measurement, other: Measurement, varied: Collection[str]) -> list[str]:
    manifests = one.manifest, other.manifest
    traits = [each.workload.traits or {OUTLINE: each.workload.traffic} for each in manifests]
    differing, found = list(_differing(traits)), list[str]()
    if OUTLINE in differing:
        differing.remove(OUTLINE)
        found = _told([{k: v for k, v in each.scenario.items() if k not in NOT_TRAFFIC} for each in manifests])
        if varied:
            found = [text for text in found if not any(flag in text.partition(" ")[0] for flag in varied)]
        elif not found and not (differing and all(each.workload.traits for each in manifests)):
            found = ["the contents of a trace have changed"]
    if all(each.workload.traits for each in manifests):
        found += [f"the contents of a file have changed, in its {trait}" for trait in differing]
    elif not varied:
        found += _other_as_played(one, other)
    if not varied and min(map(_too_long_share, manifests)) > 0.002:
        found += _told([{"too_long": each.scenario.get("too_long")} for each in manifests])
    if one.kind == "stress":
        settings = [each.scenario.get("stress", {}) for each in manifests]
        found += _told([{key: value for key, value in each.items() if key.endswith("_factor")} for each in settings])
    return found


def _told(settings: Sequence[dict[str, Any]]) -> list[str]:
    return [f"{key} is {' against '.join(values)}" for key, values in _differing(list(map(_flat, settings))).items()]


def _too_long_share(manifest: Manifest) -> float:
    return adjusted_share(manifest) + manifest.workload.adjusted.get("sent_too_long", 0) / manifest.workload.requests


def _other_as_played(one: Measurement, other: Measurement) -> list[str]:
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
        found.append(f"{hits[0]:.0%} against {hits[1]:.0%} of the prompt tokens are shared prefixes")
    return found


def _other_load(one: RunResult, other: RunResult) -> str | None:
    """An imported run has no scenario, so it is known by the load that it held."""
    if one.concurrency != other.concurrency:
        loops = (f"a closed loop of {r.concurrency:,}" if r.concurrency else "an open loop" for r in (one, other))
        return f"their loads differ: {' against '.join(loops)}"
    figures = [] if one.concurrency else [("requests/s", one.offered_rps, other.offered_rps, _MEAN_RATIO)]
    for side in "input", "output":
        # As planned, since a server that writes less than it is asked for is the gate's to judge.
        means = [getattr(r.lengths.mean, side) / (getattr(r.lengths.ratio, side) or 1) for r in (one, other)]
        tails = [getattr(r.lengths.p95, side, None) for r in (one, other)]
        figures.append((f"mean {side} tokens", means[0], means[1], _MEAN_RATIO))
        figures.append((f"p95 {side} tokens", tails[0], tails[1], _TAIL_RATIO))
    found = [
        f"{format_number(a)} against {format_number(b)} {name}"
        for name, a, b, ratio in figures
        if a and b and max(a, b) > ratio * min(a, b)
    ]
    advice = "For the same load, run the imported result's trace.jsonl"
    return f"their loads differ: {'; '.join(found)}. {advice}" if found else None


def _whole(manifest: Manifest) -> bool:
    return any(note.startswith("Each step replays all") for note in manifest.notes)


def other_slo(one: Measurement, other: Measurement) -> str | None:
    if set(one.slo) == set(other.slo):
        return None
    stated = (", ".join(each.slo) or "none" for each in (one, other))
    return f"their SLOs differ: {' against '.join(stated)}. To judge both by one, add --slo"


def adjusted_share(manifest: Manifest) -> float:
    """Of the workload, what was skipped or cut to fit this server's context."""
    adjusted = manifest.workload.adjusted
    skipped = adjusted.get("skipped_too_long", 0)
    return (skipped + adjusted.get("clipped_too_long", 0)) / (manifest.workload.requests + skipped)


def differences(manifests: Sequence[Manifest]) -> dict[str, list[str]]:
    """For each fact that is not the same in all, each result's value."""

    def facts(manifest: Manifest) -> dict[str, Any]:
        server, client = manifest.server, manifest.client
        # Searches that share a budget each get what is left of it.
        search = {key: value for key, value in manifest.scenario.get("search", {}).items() if key != "budget"}
        named = {
            "simulated": "yes" if manifest.simulated else "no",
            "model": server.model,
            "server": " ".join(filter(None, (server.dialect, server.version))) or None,
            "context tokens": server.context_tokens,
            "slots": server.slots,
            "replicas": len(server.urls) or 1,
            "too long for the context": f"{adjusted_share(manifest):.2%}",
            "measured by": manifest.scenario.get("imported", {}).get("peer", "replayer"),
            "seed": manifest.seed,
            "replayer": manifest.versions.get("replayer"),
            **_flat({"simulator": server.simulator or {}, "search": search}),
            **{key: value for key, value in manifest.labels.items() if key not in ("name", "price", "varied")},
        }
        kept = ("api", "transport", "timeout_s", "tokenizer", "pins_output_length", "extra_body") if client else ()
        return named | {key: getattr(client, key) for key in kept}

    found = _differing([facts(manifest) for manifest in manifests])
    if any(manifest.server.mode == "imported" for manifest in manifests):  # what its file does not say may not differ
        known = {"simulated", "model", "measured by", *(key for manifest in manifests for key in manifest.labels)}
        return {key: values for key, values in found.items() if key in known or len({*values} - {"none"}) > 1}
    return found
