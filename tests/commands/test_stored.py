"""What a release stored must open whole in every later one."""

import json
import shutil
from pathlib import Path

import pytest

import replayer
from tests.helpers import command

STORED = Path(__file__).parents[1] / "stored"


def holds(new, old):
    """A later version may add keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == (pytest.approx(old) if isinstance(old, float) else old)


@pytest.fixture(params=sorted(STORED.glob("format-*")), ids=lambda path: path.name)
def stored(request, tmp_path):
    return Path(shutil.copytree(request.param, tmp_path / "stored"))


def saved(folder):
    return json.loads((folder / "result.json").read_text())


@pytest.mark.parametrize("kind", ["run", "capacity", "stress", "workers"])
def test_a_stored_result_gives_its_figures_again(stored, kind, tmp_path, charts):
    done = command("report", stored / kind, "--out", tmp_path / "out", "--json")
    assert holds(json.loads(done.stdout), saved(stored / kind)), done.stderr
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
