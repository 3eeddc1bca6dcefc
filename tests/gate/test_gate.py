import json
import shutil
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy.signal import lfilter

import replayer
from replayer.analysis.summary import analyse
from replayer.gate.shifts import Transform, unpaired
from replayer.gate.statistics import P99_MS, StepRows
from replayer.replay.reread import open_result
from tests.helpers import command
from tests.queues import made_run
from tests.scripted import Scripted, answer, delta, sse, usage

TENANT = "</script><b>x|@all"
TRAFFIC = {
    "duration": "90s",
    "slo": ["ttft:p99=800ms"],
    "search": {"effort": "quick", "step_requests": 400, "step_duration": "10s"},
    "simulator": {"max_num_seqs": 8},
    "clients": [
        {"name": "chat", "rate": 9, "input_tokens": 200, "output_tokens": 20, "hit_rate": 0.5},
        {"name": TENANT, "rate": 1.5, "input_tokens": 4000, "output_tokens": 10},
    ],
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gate")
    (folder / "s.yaml").write_text(json.dumps(TRAFFIC))

    def result(name, kind=replayer.run, **options):
        if not (folder / name).exists():
            kind(folder / "s.yaml", virtual=True, out=folder / name, **options)
        return folder / name

    return result


@pytest.fixture
def gate(tmp_path):
    def gate(*sides, **options):
        result = replayer.gate(*sides, out=tmp_path / str(len(list(tmp_path.iterdir()))), **options)
        return result, {v: {c.name for c in result.checks if c.verdict == v} for v in ("pass", "fail", "inconclusive")}

    return gate


@pytest.mark.parametrize(
    "kind",
    [replayer.run, pytest.param(replayer.capacity, marks=pytest.mark.slow), replayer.stress],
    ids=lambda kind: kind.__name__,
)
def test_the_same_server_passes_and_a_slower_one_fails(saved, gate, kind):
    options = {"repeats": 1, "case": ["normal", "peak"]} if kind is replayer.stress else {}
    baseline = saved(kind.__name__, kind, **options)
    same, verdicts = gate(baseline, baseline)
    assert (
        same.verdict == "pass"
        and {"ttft", "itl", "tpot", "e2e", "queue", "errors", "slo", "tokens"} <= verdicts["pass"]
    )
    slower, verdicts = gate(baseline, saved(f"{kind.__name__}-slow", kind, simulator={"gpu": "a100"}, **options))
    assert slower.verdict == "fail" and {"ttft", "tpot", "e2e"} <= verdicts["fail"]
    assert ("capacity" in verdicts["fail"]) == (kind is replayer.capacity)
    measured, (low, high) = replayer.report(baseline), next(c.offered_rps for c in same.checks if c.name == "slo")
    if kind is replayer.run:
        assert low == high == pytest.approx(measured.offered_rps, rel=0.02)
    elif kind is replayer.capacity:
        assert low <= high < measured.capacity_rps


def test_every_format_tells_of_a_failure(saved, tmp_path, charts):
    sides = saved("run"), saved("run-slow", simulator={"gpu": "a100"})
    done = command("gate", *sides, "--out", tmp_path, "--json")
    result, suite = json.loads(done.stdout), ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    ttft = next(check for check in result["checks"] if check["name"] == "ttft")
    p99s = [json.loads((side / "result.json").read_text())["ttft_ms"]["p99"] for side in sides]
    assert done.returncode == 1 and [ttft["baseline"], ttft["candidate"]] == pytest.approx(p99s, rel=1e-4)
    assert ttft["interval"][0] < ttft["ratio"] == pytest.approx(p99s[1] / p99s[0], rel=1e-3)
    failures = sum(check["verdict"] == "fail" for check in result["checks"])
    assert int(suite.get("failures")) == len(suite.findall("testcase/failure")) == failures
    markdown, html = (tmp_path / "gate.md").read_text(), (tmp_path / "report.html").read_text()
    assert "simulated" in markdown and "\\<b\\>x\\|@\u200ball" in markdown and "<b>x" not in html and "<svg" in html


def test_tolerances_can_be_set_and_a_missing_figure_never_passes(saved, gate):
    sides = saved("run"), saved("run-slow", simulator={"gpu": "a100"})
    assert gate(*sides, tolerance={"latency": "2000%"}, skip="squeeze,slo")[0].verdict == "pass"
    assert gate(*sides, require="cold-start")[1]["inconclusive"] >= {"cold_start"}
    for tolerance in "ttft=10", "tfft=10%", "10%":
        with pytest.raises(replayer.InputError, match="--tolerance"):
            gate(*sides, tolerance=tolerance)


def test_other_samples_need_more_requests(saved, tmp_path):
    sides = [saved(f"short-{seed}", duration="15s", seed=seed) for seed in (1, 2)]
    with pytest.raises(AssertionError, match=r"cannot tell.*times as much: [\d,]+ more requests"):
        replayer.assert_gate(*sides, out=tmp_path)


def test_a_warmer_cache_and_a_squeeze_are_seen(saved, gate):
    assert "cache" in gate(saved("cold", simulator={"enable_prefix_caching": False}), saved("run"))[1]["fail"]
    assert "squeeze" in gate(saved("run"), saved("run-slow", simulator={"gpu": "a100"}))[1]["fail"]


def test_a_queue_without_limit_fails_where_the_baseline_refused(saved, gate):
    sheds, queues = saved("sheds", rate=80, simulator={"max_num_queued_reqs": 12}), saved("queues", rate=80)
    assert "overload" in gate(sheds, queues)[1]["fail"] and "overload" in gate(queues, sheds)[1]["pass"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rate": 5}, "different loads"),
        ({"output_scale": 0.5}, "output_scale is none in one and 0.5 in the other"),
        ({"slo": "ttft:p99=1s"}, "SLOs differ"),
        ({"context_tokens": 2000}, "too long for the context"),
    ],
)
def test_unlike_results_are_refused(saved, gate, options, cause):
    with pytest.raises(replayer.InputError, match=cause):
        gate(saved("run"), saved(next(iter(options)), **options))


def test_measured_against_simulated_and_partial_results_are_refused(saved, gate, tmp_path_factory):
    copy = shutil.copytree(saved("run"), tmp_path_factory.mktemp("copy") / "run")
    manifest = copy / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"simulated": true', '"simulated": false'))
    with pytest.raises(replayer.InputError, match="one is simulated"):
        gate(saved("run"), copy)
    cut = shutil.copytree(Path(__file__).parents[1] / "stored/format-2/capacity", copy.with_name("cut"))
    (cut / "steps" / "finished").unlink()
    with pytest.raises(replayer.NoAnswerError, match="is partial"):
        gate(cut, cut)


def test_an_interval_allows_for_correlated_latencies():
    def played(seed):
        run = made_run(np.exp(lfilter([0.1], [1, -0.95], np.random.default_rng(seed).standard_normal(3000))))
        return StepRows(SimpleNamespace(level=1, ttft_ms=analyse(run, ()).summary.ttft_ms), run)

    runs = [played(seed) for seed in range(40)]
    shifts = [unpaired([a], [b], P99_MS["ttft"], Transform(0), None) for a, b in pairwise(runs)]
    assert np.mean([abs(shift.change) < shift.margin(0.95) for shift in shifts]) >= 0.8


def test_two_live_servers_get_the_same_plans_and_short_answers_are_caught(gate, tmp_path_factory):
    def terse(call):
        tokens = max(call.tokens // 2, 1)
        return call.stream(sse(*[delta(content="a")] * (tokens - 1), delta("stop", content="a"), usage(25, tokens)))

    scenario = tmp_path_factory.mktemp("live") / "s.yaml"
    lengths = {"input_tokens": 25, "output_tokens": {"distribution": "uniform", "min": 4, "max": 40}}
    scenario.write_text(json.dumps({"duration": "10s", "clients": [{"name": "a", "rate": 50, **lengths}]}))
    servers = Scripted(answer), Scripted(terse)
    options = {"rate": 60, "slo": "e2e:p90=20s", "step_duration": "500ms", "step_requests": 30, "warm_up": "0"}
    try:
        result, verdicts = gate(*(server.url for server in servers), workload=scenario, **options)
    finally:
        for server in servers:
            server.stop()
    assert result.verdict == "fail" and "tokens" in verdicts["fail"]
    assert result.baseline.requests == result.candidate.requests >= 60
    assert any(check.detail.startswith("From 2 pairs") for check in result.checks)


def test_a_case_that_the_baseline_failed_is_still_compared(saved, gate):
    options = {"repeats": 1, "case": ["low", "peak"], "peak_factor": 5}
    sides = [saved(f"seats-{n}", replayer.stress, simulator={"max_num_seqs": n}, **options) for n in (8, 5)]
    assert "p99 TTFT where the baseline failed" in [c.title for c in gate(*sides)[0].checks if c.verdict == "fail"]


@pytest.mark.slow
def test_searches_with_no_load_in_common_are_not_extrapolated(saved, gate):
    sides = [saved(f"grid-{rates[0]}", replayer.capacity, rates=rates) for rates in ([12, 16], [2, 4])]
    result, verdicts = gate(*sides)
    assert result.verdict == "inconclusive" and {"ttft", "itl"} <= verdicts["inconclusive"]


def test_results_in_memory_are_not_analysed_again(saved, gate, monkeypatch):
    paths = saved("run"), saved("run-slow", simulator={"gpu": "a100"})
    results, expected = list(map(open_result, paths)), gate(*paths)[0]
    monkeypatch.setattr("replayer.replay.reread.reread", None)
    result = gate(*results)[0]
    assert (result.checks, result.baseline.name) == (expected.checks, str(paths[0]))
    assert result.answer in repr(result) and (result.folder / "junit.xml").exists()


@pytest.mark.parametrize("option", [{"rate": 5}, {"candidate_model": "new"}])
def test_what_only_live_servers_use_is_refused(saved, gate, option):
    with pytest.raises(replayer.InputError, match="only for a gate with --workload"):
        gate(saved("run"), saved("run"), **option)
