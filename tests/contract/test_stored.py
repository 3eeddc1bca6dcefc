"""What a release stored must open whole in every later one."""

import json
import shutil
from pathlib import Path

import pytest

import replayer
from tests.helpers import command

STORED = Path(__file__).parents[1] / "stored"
SENTENCES = ("answer", "reasons", "warnings", "notes", "finding", "evidence", "advice", "detail", "title", "inexact")


def changed(new, old, path=""):
    """Where they differ. A later version may add keys, and word a sentence anew."""
    if isinstance(old, dict):
        return [each for key, value in old.items() for each in changed(new[key], value, f"{path}.{key}")]
    if isinstance(old, list) and path.endswith(".warnings") and len(new) >= len(old):
        return []
    if isinstance(old, list) and len(new) == len(old):
        return [each for pair in zip(new, old, strict=True) for each in changed(*pair, path)]
    if isinstance(old, str) and " " in old and path.rpartition(".")[2] in SENTENCES:
        return [] if new else [(path, new, old)]
    return [] if new == (pytest.approx(old) if isinstance(old, float) else old) else [(path, new, old)]


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(STORED / "format-1", tmp_path / "stored"))


def saved(folder):
    return json.loads((folder / "result.json").read_text())


def test_a_search_of_format_1_keeps_its_meaning_and_is_never_mixed_with_a_later_one(tmp_path):
    old, new = (shutil.copytree(STORED / f"format-{n}" / "capacity", tmp_path / str(n)) for n in (1, 2))
    assert (replayer.report(old).meaning, replayer.report(new).meaning) == ("format_1", "whole_workload")
    assert "in format 1" in command("report", old).stdout and "format 1" not in command("report", new).stdout
    assert "in format 1" in replayer.size(old, peak_rps=100, out=tmp_path / "size").warnings[0]
    assert "in format 1" in replayer.compare(old, old, out=tmp_path / "compare").warnings[0]
    assert replayer.gate(old, old, out=tmp_path / "gate").verdict != "fail"
    for both in replayer.gate, replayer.compare:
        with pytest.raises(replayer.InputError, match="one search is in format 1"):
            both(old, new, out=tmp_path / "both")
    other = replayer.report(old, slo="ttft:p90=400ms")
    assert not other.confirmed and other.capacity_rps >= saved(old)["capacity_rps"]


@pytest.mark.parametrize(
    "name", sorted(str(path.parent.relative_to(STORED)) for path in STORED.glob("*/*/manifest.json"))
)
def test_a_stored_result_gives_its_figures_again(name, tmp_path, charts):
    done = command("report", shutil.copytree(STORED / name, tmp_path / "stored"), "--out", tmp_path / "out", "--json")
    assert not changed(json.loads(done.stdout), saved(STORED / name)), done.stderr
    assert (tmp_path / "out" / "report.html").exists()


def test_a_stored_scenario_gives_the_requests_of_its_stored_trace(stored):
    composed, read = (replayer.compose(stored / name).rows for name in ("scenario.yaml", "trace.csv"))
    assert len(read) == 70 and composed["input_tokens"].tolist() == read["input_tokens"].tolist()


def test_a_stored_plan_and_profile_are_read(stored, tmp_path):
    assert replayer.check_size(stored / "plan", stored / "trace.csv").verdict == "pass"
    plan = replayer.size(stored / "capacity", demand=stored / "profile", out=tmp_path / "out")
    assert plan.replicas == saved(stored / "plan")["replicas"]


def test_a_stored_replica_plays_like_the_run_it_was_fitted_to(stored, tmp_path):
    run = replayer.run(stored / "trace.csv", virtual=True, simulator=stored / "replica.yaml", out=tmp_path / "out")
    assert run.e2e_ms.p50 == pytest.approx(saved(stored / "run")["e2e_ms"]["p50"], rel=0.1)


def test_a_stored_watch_goes_on(stored):
    with (stored / "series.csv").open("a") as series:
        series.write("130\n" * 5)
    watch = replayer.drift(stored / "series.csv", value="rps", watch=stored / "watch.json").watch
    assert (watch.new_points, watch.alarms[0].direction) == (5, "up")


def test_what_was_made_from_stored_results_comes_out_the_same(stored, monkeypatch):
    monkeypatch.chdir(stored)
    shutil.copytree("capacity", "other")
    replayer.gate("capacity", "other", out="new/gate")
    replayer.compare("capacity", "other", out="new/compare")
    replayer.drift("series.csv", value="rps", out="new/drift")
    replayer.report("run", definitions="vllm", out="new/restated")
    for name in "gate", "compare", "drift", "restated":
        new, old = saved(stored / "new" / name), saved(stored / name)
        if name == "gate":
            new["checks"] = [check for check in new["checks"] if check["name"] not in ("tpot", "answers")]  # new
        for candidate in old.get("candidates", ()):  # the release took its lengths from one step, not from the search
            stated = sum(saved(stored / "capacity")["tokens_per_s"]["capacity"].values())
            candidate["tokens_per_joule"] *= stated / candidate["total_tokens_per_s"]
            candidate["total_tokens_per_s"] = stated
        assert not changed(new, old | {"manifest": {}}), name
