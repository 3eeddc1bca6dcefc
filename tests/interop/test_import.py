import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from pytest import approx

import replayer
from replayer.compare.comparable import workload_mismatch
from replayer.replay.restate import flattened
from replayer.traces.peers.record import failure
from tests.helpers import command
from tests.support.metronome import metronome, seen

FILES = Path(__file__).with_name("files")
CASES = [
    ("vllm", "vllm.json", None, None),
    ("vllm", "vllm-closed.json", None, 4),
    ("guidellm", "guidellm.json", 1, None),
    ("guidellm", "guidellm.json", 2, None),
    ("guidellm", "guidellm-closed.json", 1, 2),
    ("aiperf", "aiperf/profile_export_aiperf.json", None, None),
    ("aiperf", "aiperf-closed/profile_export_aiperf.json", None, 3),
]


def written(name):
    return json.loads((FILES / name).read_text())


def changed(tmp_path, name, **keys):
    path = tmp_path / "changed.json"
    path.write_text(json.dumps({k: v for k, v in (written(name) | keys).items() if v is not None}))
    return path


@pytest.mark.parametrize(("peer", "name", "number", "concurrency"), CASES)
def test_an_import_restated_is_the_tools_own_summary(tmp_path, peer, name, number, concurrency):
    result = replayer.import_result(FILES / name, out=tmp_path, benchmark=number, from_sent=True)
    theirs = flattened(written(name)["benchmarks"][number - 1]["metrics"] if number else written(name))
    ours = flattened(replayer.report(tmp_path, definitions=peer).runs[0].figures)
    unwritten = {key for key in ours if key not in theirs}
    assert all(peer == "vllm" and key.startswith(("p95", "max")) for key in unwritten)
    for key in ours.keys() - unwritten:
        gaps = "itl" in key or "chunk" in key  # kept to the microsecond
        assert ours[key] == approx(theirs[key], rel=2e-5, abs=1e-3 * gaps), key

    versions = {"vllm": "(version not stated)", "guidellm": "0.8.1", "aiperf": "0.13.0"}
    assert list(result.manifest.versions.values()) == [replayer.__version__, versions[peer]]
    assert result.concurrency == concurrency
    assert result.requests.failed > 0
    # The metronome's own timings, and what a busy tool adds.
    assert 80 <= result.ttft_ms.p50 < 120
    assert result.tpot_ms.p50 == approx(10, abs=0.5)
    assert result.itl_ms.p50 == (None if peer == "guidellm" else approx(10, abs=0.2))
    assert result.send_lag_ms.p99 is None


def test_latencies_count_from_due_where_the_file_says_when_that_was(tmp_path):
    theirs = written("guidellm.json")["benchmarks"][0]["metrics"]
    result = replayer.import_result(FILES / "guidellm.json", out=tmp_path, benchmark=1)
    ttft_ms, lag_s = theirs["time_to_first_token_ms"]["successful"]["mean"], theirs["request_dispatch_delay"]
    assert result.ttft_from_sent_ms.mean == approx(ttft_ms, abs=1e-3)
    assert result.ttft_ms.mean == approx(ttft_ms + 1000 * lag_s["successful"]["mean"], abs=1e-3)
    assert result.send_lag_ms.max == approx(1000 * lag_s["total"]["max"], abs=1e-3)
    assert result.verdict == "invalid"  # it was over 100 ms late
    assert "trace.jsonl" in result.reasons[0] and (tmp_path / "trace.jsonl").exists()
    assert "--workers" not in (tmp_path / "result.json").read_text() + str(replayer.report(tmp_path).reasons)
    assert {(f.outcome, f.count) for f in result.failures} == {("http_error", 1), ("rejected", 1)}


def test_due_times_that_cannot_be_right_are_not_used(tmp_path):
    result = replayer.import_result(FILES / "guidellm.json", out=tmp_path, benchmark=2)
    assert result.send_lag_ms.p99 is None
    assert result.ttft_ms.max < 1000


def test_a_file_with_no_gaps_takes_no_slo_on_them(tmp_path):
    with pytest.raises(replayer.InputError, match="tpot"):
        replayer.import_result(FILES / "guidellm-closed.json", out=tmp_path, slo="itl:p80=50ms")
    replayer.import_result(FILES / "guidellm-closed.json", out=tmp_path)
    assert replayer.report(tmp_path, slo="itl:p80=50ms").verdict == "inconclusive"


@pytest.mark.parametrize("name", ["vllm.json", "vllm-closed.json"])
def test_a_failure_with_no_time_has_none(tmp_path, name):
    result = replayer.import_result(FILES / name, out=tmp_path, slo="ttft:p50=50ms")
    rows = pd.read_parquet(tmp_path / "requests.parquet")
    assert sorted(rows["outcome"][rows["end_s"].isna()]) == ["http_error", "http_error", "rejected"]
    assert min(result.occupancy.mean, result.occupancy.littles_law, result.timeline.length_s) > 1


def test_an_older_vllm_file_has_no_start_times(tmp_path):
    older = {"start_times": None, "latencies": None, "queue_times": None}
    result = replayer.import_result(changed(tmp_path, "vllm.json", **older), out=tmp_path / "open")
    assert result.e2e_ms.p99 == approx(written("vllm.json")["p99_e2el_ms"], abs=0.01)
    assert result.offered_rps == approx(10, rel=0.04)
    assert any("start times. They are estimated" in note for note in result.manifest.notes)
    closed = replayer.import_result(changed(tmp_path, "vllm-closed.json", **older), out=tmp_path / "closed")
    assert closed.throughput_rps == approx(written("vllm-closed.json")["request_throughput"], rel=0.1)


def test_appended_results_are_chosen_by_number(tmp_path):
    path = tmp_path / "both.json"
    path.write_text((FILES / "vllm.json").read_text() + (FILES / "vllm-closed.json").read_text())
    with pytest.raises(replayer.InputError, match=r"--benchmark: 1 \(rate 10.0\); 2 \(rate inf, concurrency 4\)"):
        replayer.import_result(path, out=tmp_path / "out")
    assert replayer.import_result(path, out=tmp_path / "out", benchmark=2).concurrency == 4


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ((FILES / "guidellm.json").read_text(), r"--benchmark: 1 \(poisson 10"),
        ((FILES / "vllm.json").read_text()[:-99], "cut short"),
        (json.dumps(written("vllm.json") | {"ttfts": [0.1]}), "one length"),
        (json.dumps(written("vllm.json") | {"ttfts": [float("nan")] * 30}), "damaged"),
        (json.dumps(written("vllm.json") | {"completed": 30}), "but lists 27"),
        (
            (FILES / "guidellm-closed.json")
            .read_text()
            .replace('"last_token_iteration":17', '"last_token_iteration":16'),
            "before",
        ),
        ('{"benchmarks": [{}]}', "damaged"),
        ('{"timestamp_ms": 0}', "not a result of a known tool"),
        ("a,b\n1,2\n", "not a JSON object"),
    ],
    ids=lambda value: value[:12],
)
def test_what_cannot_be_imported_is_refused_and_leaves_nothing(tmp_path, text, advice):
    (tmp_path / "file.json").write_text(text)
    with pytest.raises(replayer.InputError, match=advice):
        replayer.import_result(tmp_path / "file.json", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_error_keeps_no_address_and_no_traceback():
    text = (
        'Traceback (most recent call last):\n  File "/home/me/a.py"\nConnectError: http://me:key@example.com/v1 is down'
    )
    assert failure(text) == ("connect_error", None, "ConnectError: ... is down")


def test_a_load_is_alike_or_the_difference_is_named(tmp_path):
    baseline = replayer.import_result(FILES / "vllm.json", out=tmp_path / "baseline")

    def against(name, **options):
        ours = replayer.run(tmp_path / "baseline/trace.jsonl", virtual=True, out=tmp_path / name, **options)
        return workload_mismatch(baseline, ours)

    assert against("same") is None
    lengths = written("vllm.json")["input_lens"]
    skewed = changed(tmp_path, "vllm.json", input_lens=[20] * 27 + [(sum(lengths) - 540) // 3] * 3)
    why = workload_mismatch(baseline, replayer.import_result(skewed, out=tmp_path / "skewed"))
    assert "p95 input tokens" in why
    assert "mean" not in why
    assert "10.3 requests/s in one and 20.7 in the other" in against("faster", time_scale=0.5)
    assert "mean output tokens" in against("longer", output_scale=2)
    assert "an open loop in one and a closed loop of 4 in the other" in against("closed", concurrency=4)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.slow
def test_import_replay_and_gate(tmp_path):
    done = command(
        "import",
        FILES / "vllm-closed.json",
        "--out",
        tmp_path / "old",
        "--slo",
        "errors=20%",
        "--label",
        "price=2",
        "--json",
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["manifest"]["labels"] == {"price": "2"}
    assert "trace.jsonl --concurrency 4" in done.stderr
    with metronome(tmp_path, 300, 1) as url:
        replayer.run(tmp_path / "old/trace.jsonl", url=url, concurrency=4, slo="errors=20%", out=tmp_path / "new")
    asked = pd.read_json(tmp_path / "old/trace.jsonl", lines=True)["output_tokens"]
    assert sorted(seen(tmp_path)["max_tokens"]) == sorted(asked)
    gate = replayer.gate(tmp_path / "old", tmp_path / "new", out=tmp_path / "gate")
    ttft = next(check for check in gate.checks if check.name == "ttft")
    assert ttft.baseline == approx(written("vllm-closed.json")["p99_ttft_ms"], abs=0.01)
    assert ttft.candidate > 300
    assert gate.verdict != "pass"
