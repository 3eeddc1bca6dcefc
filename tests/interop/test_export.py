import csv
import json
import shutil
import subprocess
from pathlib import Path

import pytest
from hdrh.histogram import HdrHistogram
from hdrh.log import HistogramLogReader
from prometheus_client.parser import text_string_to_metric_families
from pytest import approx

import replayer
from tests.helpers import command, write_trace

VLLM = Path(__file__).with_name("files") / "vllm.json"
THEIRS = json.loads(VLLM.read_text())
AWKWARD = '=1+1;"a"\\b'


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    trace = write_trace(folder / "trace.jsonl", [(100 * i, 2000, 8, {"tenant": AWKWARD}) for i in range(60)])
    options = {"virtual": True, "slo": "ttft:p90=400ms"}
    return folder, {
        "imported": replayer.import_result(VLLM, out=folder / "imported", from_sent=True),
        "run": replayer.run(trace, out=folder / "run", **options),
        "capacity": replayer.capacity(trace, out=folder / "capacity", rates=[2, 5], step_requests=40, **options),
        "stress": replayer.stress(trace, out=folder / "stress", case=["low", "normal"], repeats=1, **options),
    }


def exported(saved, name, path):
    replayer.export(saved[0] / name, out=path)
    return path


def histograms(path):
    reader = HistogramLogReader(path, HdrHistogram(1, 3600 * 10**9, 3))
    found = {each.get_tag(): each for each in iter(reader.get_next_interval_histogram, None)}
    reader.close()
    return found


def test_csv_has_each_request_and_keeps_text_as_text(saved, tmp_path):
    rows = list(csv.DictReader(exported(saved, "imported", tmp_path / "a.csv").read_text().splitlines()))
    assert sorted(float(row["ttft_ms"] or 0) for row in rows) == approx(
        sorted(1000 * s for s in THEIRS["ttfts"]), abs=1e-3
    )
    assert [row["e2e_ms"] for row in rows if row["outcome"] != "ok"] == [""] * 3
    row = next(csv.DictReader(exported(saved, "run", tmp_path / "b.csv").read_text().splitlines()))
    assert (row["tenant"], row["simulated"]) == (f"'{AWKWARD}", "true")


def test_histograms_read_back_with_the_tools_percentiles(saved, tmp_path):
    found = histograms(exported(saved, "imported", tmp_path / "a.hlog"))
    assert found["itl"].get_total_count() == sum(map(len, THEIRS["itls"]))
    for tag, name in ("ttft", "ttft"), ("itl", "itl"), ("tpot", "tpot"), ("e2e", "e2el"):
        assert found[tag].get_value_at_percentile(50) / 1e6 == approx(THEIRS[f"median_{name}_ms"], rel=1e-3)
        assert found[tag].get_mean_value() / 1e6 == approx(THEIRS[f"mean_{name}_ms"], rel=1e-3)
    assert found["ttft"].get_value_at_percentile(99) / 1e9 == approx(max(THEIRS["ttfts"]), rel=1e-3)


@pytest.mark.parametrize("name", ["capacity", "stress"])
def test_each_step_is_exported_and_restated(saved, tmp_path, name):
    steps = [step for step in saved[1][name].steps if step.role != "warm-up"]
    rows = list(csv.DictReader(exported(saved, name, tmp_path / "a.csv").read_text().splitlines()))
    found = histograms(exported(saved, name, tmp_path / "a.hlog"))
    restated = replayer.report(saved[0] / name, definitions="aiperf")
    assert len(steps) > 1
    assert restated.answer.startswith("Simulated")
    for step, run in zip(steps, restated.runs, strict=True):
        assert (
            sum(row["step"] == str(step.number) and row["measured"] == "true" for row in rows) == step.requests.planned
        )
        assert found[f"step{step.number:02d}.e2e"].get_max_value() / 1e6 == approx(step.e2e_ms.max, rel=1e-3)
        assert run.figures["inter_token_latency"]["p99"] == approx(step.tpot_ms.p99, abs=1e-3)
    assert "inter_chunk_latency" in command("report", saved[0] / name, "--definitions", "aiperf").stdout


@pytest.mark.parametrize("name", ["imported", "run", "capacity", "stress"])
def test_prometheus_text_keeps_labels_and_passes_promtool(saved, tmp_path, name):
    replayer.report(saved[0] / name, label={"rack no.": f"{AWKWARD}\nx"})
    text = exported(saved, name, tmp_path / "a.prom").read_text()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    assert {(s.labels["simulated"], s.labels["label_rack_no_"]) for s in samples} == {
        (str(name != "imported").lower(), f"{AWKWARD}\nx")
    }
    assert len({(s.name, str(s.labels)) for s in samples}) == len(samples)
    if name == "imported":
        p99s = {s.name: s.value for s in samples if s.labels.get("statistic") == "p99"}
        assert p99s["replayer_tpot_seconds"] == approx(THEIRS["p99_tpot_ms"] / 1000, rel=1e-4)
        assert "replayer_queue_seconds" not in p99s
    if not shutil.which("promtool"):
        pytest.skip("needs promtool")
    done = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_bad_requests_are_refused(saved, tmp_path):
    run, taken = saved[0] / "run", exported(saved, "run", tmp_path / "a.csv")
    for options, advice in ({"out": taken}, "not overwritten"), ({}, "--format"), ({"format": "cvs"}, "'csv'"):
        with pytest.raises(replayer.InputError, match=advice):
            replayer.export(run, **options)
    with pytest.raises(replayer.InputError, match="'aiperf'"):
        replayer.report(run, definitions="aipref")
