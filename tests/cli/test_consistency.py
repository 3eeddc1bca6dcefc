"""What is the same on every command."""

import json

import pytest

import replayer
from tests.helpers import command, write_trace

PLAIN = {"peak_rps": 100, "capacity_rps": 12, "spare": 0}


@pytest.fixture
def trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_trace(tmp_path / "trace.jsonl", [(500 * i, 100 + i % 7, 10 + i % 5) for i in range(600)])


def test_every_result_says_what_it_is_and_what_made_it(trace):
    run = replayer.run(trace, virtual=True, out="run")
    replayer.size(demand=trace, capacity_rps=1, out="plan")
    results = [run, replayer.compose(trace), replayer.fit(trace), replayer.profile(trace), replayer.drift(trace)]
    results += [replayer.gate("run", "run"), replayer.compare("run", "run"), replayer.size(**PLAIN)]
    results += [replayer.check_size("plan", trace), replayer.report("run", definitions="vllm")]
    assert len({result.kind for result in results}) == len(results)
    for result in results:
        assert type(result) is getattr(replayer, type(result).__name__) and type(result).__name__.endswith("Result")
        assert (result.format, result.manifest.versions["replayer"]) == (1, replayer.__version__)
        assert result.answer and result.manifest.created and result.simulated in (True, False)
    printed = json.loads(command("compose", trace, "--amplify", "2x", "--out", "plan.csv", "--json").stdout)
    assert (printed["kind"], printed["requests"]) == ("compose", 1200) and "rows" not in printed


def test_one_headroom_gives_the_watermark_everywhere(trace):
    assert replayer.size(**PLAIN).replicas == 10  # 12 has a watermark of 10
    assert replayer.drift(trace, since="150s", capacity_rps=12).since.fleet_watermark_rps == 10


def test_a_side_shorter_than_the_peak_window_has_its_own_peak(trace):
    since = replayer.drift(trace, since="150s", capacity_rps=1.8).since
    assert since.after.peak_rps == pytest.approx(2, rel=0.02) and since.decision == "resize"


@pytest.mark.parametrize(
    "call",
    [
        lambda trace, share: replayer.capacity(trace, virtual=True, rates=[1], headroom=share).headroom,
        lambda trace, share: replayer.drift(trace, confidence=share).confidence,
    ],
)
def test_a_share_is_a_percentage_or_below_one(trace, call):
    assert call(trace, "75%") == call(trace, 0.75) == 0.75
    with pytest.raises(replayer.InputError, match="takes a share"):
        call(trace, 75)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda trace: replayer.drift(trace, query="up"), "--query is for --prometheus"),
        (lambda trace: replayer.drift(trace, shift="5%"), "--shift works only with --watch"),
        (lambda trace: replayer.drift(trace, replicas=3), "--replicas works only with --since"),
        (lambda trace: replayer.drift(trace, watch="w.json", seed=1), "--seed has no effect"),
        (lambda trace: replayer.run(trace, url="server.invalid", simulator={"gpu": "a100"}), "--simulator cannot"),
        (lambda trace: replayer.size(**PLAIN, price=2, spot_share="10%"), "--spot-share is for --price-spot"),
        (lambda trace: replayer.run(trace, virtual=True, api="chatt"), "--api: .* Did you mean 'chat'"),
        (lambda trace: replayer.capacity(trace, virtual=True, effort="x"), "--effort: unknown value"),
        (lambda trace: replayer.run(1.5, virtual=True), "not a float"),
        (lambda trace: replayer.compare(["a", "b"]), "not a list"),
        (lambda trace: replayer.size(replayer.size(**PLAIN), peak_rps=1), "holds a report, but no rows"),
        (lambda trace: replayer.size(**PLAIN, out=trace / "plan"), "Cannot start a result"),
        (lambda trace: replayer.drift(trace, out=trace / "drift"), "Cannot start a result"),
    ],
)
def test_what_would_be_ignored_or_lost_is_refused(trace, call, cause):
    with pytest.raises(replayer.InputError, match=cause):
        call(trace)


def test_with_no_url_the_model_is_the_one_to_simulate(trace):
    assert replayer.run(trace, virtual=True, model="qwen3-14b").manifest.server.model == "qwen3-14b"


def test_a_date_is_in_the_time_zone_given(tmp_path):
    start_ms = 1_772_323_200_000  # 2026-03-01T00:00Z
    trace = write_trace(tmp_path / "t.jsonl", [(start_ms + 20_000 * i, 100, 10) for i in range(1800)])
    since = replayer.drift(trace, since="2026-03-01T06:00", time_zone="Europe/Berlin", step="10m", out=tmp_path / "o")
    assert since.since.before.duration_s == 5 * 3600


def test_compare_exits_as_capacity_does(trace, serve):
    flags = "--vary", "context_tokens=4000,8000", "--rates", "1", "--rates", "2", "--step-requests", "100"
    assert command("compare", trace, *flags, "--slo", "ttft:p99=1us").returncode == 1
    assert command("compare", trace, *flags, "--url", serve(listen=False).url).returncode == 3
