import numpy as np
import pytest

import replayer
from replayer.analysis.summary import analyse
from replayer.core.errors import InputError
from replayer.core.slo import parse_slo, parse_slos
from tests.queues import made_run


def summary(run, *slos):
    return analyse(run, parse_slos(slos)).summary


def with_slow(count, slow, value=2.0):
    ttft_s = np.full(count, 0.05)
    ttft_s[10 : 10 + slow] = value
    return ttft_s


def test_figures_follow_the_definitions():
    result = summary(made_run(np.arange(1, 102) / 1000, lag_s=0.0005))
    assert (result.ttft_ms.p50, result.ttft_ms.p99, result.ttft_ms.max) == pytest.approx((51, 100, 101))
    assert result.ttft_from_sent_ms.p50 == pytest.approx(50.5)
    assert (result.e2e_ms.p50, result.tpot_ms.p50, result.itl_ms.p50) == pytest.approx((91, 10, 10))
    assert (result.send_lag_ms.p99, result.offered_rps, result.goodput_rps) == pytest.approx((0.5, 10, 10))
    assert result.queue_ms.p50 is None


def test_one_stall_shows_in_itl_and_hardly_in_tpot():
    gaps_s = np.full((1, 500), 0.01)
    gaps_s[0, 7] = 2.01
    result = summary(made_run([0.05], gaps_s=gaps_s))
    assert (result.itl_ms.max, result.itl_ms.p50, result.tpot_ms.max) == pytest.approx((2010, 10, 14))


@pytest.mark.parametrize("seed", range(5))
def test_itl_percentiles_are_within_a_thousandth(seed):
    gaps_s = np.random.default_rng(seed).lognormal(-4, 1.5, (200, 50))
    result = summary(made_run(np.full(200, 0.05), gaps_s=gaps_s), "itl:p95=100ms")
    expected = np.percentile(gaps_s, [50, 99], method="inverted_cdf") * 1000
    assert (result.itl_ms.p50, result.itl_ms.p99) == pytest.approx(expected, rel=1.1e-3)
    assert result.checks[0].misses == (np.rint(gaps_s * 1e6) > 100_000).sum()


@pytest.mark.parametrize(
    ("count", "slow", "verdict", "more"),
    [
        (1000, 10, "pass", 0),
        (1000, 11, "fail", 0),
        (100, 0, "pass", 0),
        (60, 0, "inconclusive", 40),
        (60, 2, "fail", 0),
    ],
)
def test_a_percentile_allows_its_share_of_misses(count, slow, verdict, more):
    result = summary(made_run(with_slow(count, slow)), "ttft:p99=800ms")
    assert (result.verdict, result.checks[0].more_samples) == (verdict, more)
    assert result.goodput_rps == pytest.approx(10 * (count - slow) / count)


@pytest.mark.parametrize("slo", ["ttft:p99=1s", "e2e:p99=1s", "tpot:p99=1s", "itl:p99=1s", "errors=1%"])
def test_a_failure_is_a_miss_and_is_kept_out_of_the_percentiles(slo):
    outcome = np.where(np.arange(200) < 3, "rejected", "ok")
    result = summary(made_run(np.where(outcome == "ok", 0.05, 0.001), outcome=outcome), slo)
    assert (result.verdict, result.requests.failed, result.ttft_ms.mean) == ("fail", 3, pytest.approx(50))


def test_with_no_slo_any_failure_fails():
    assert summary(made_run([0.05] * 3)).verdict == "pass"
    assert summary(made_run([0.05] * 3, outcome=["ok", "cut", "ok"])).verdict == "fail"


@pytest.mark.parametrize(("slo", "options"), [("queue:p99=1s", {}), ("ttft:p99=1s", {"stream": False})])
def test_a_metric_that_was_not_measured_never_passes(slo, options):
    assert summary(made_run([0.05] * 500, **options), slo).verdict == "inconclusive"


def test_a_partial_run_never_passes():
    outcome = np.where(np.arange(500) < 300, "ok", "not_sent")
    missing = np.where(outcome == "ok", 0.05, np.nan)
    result = summary(made_run(missing, outcome=outcome, ending="interrupted"), "ttft:p99=1s")
    assert (result.verdict, result.partial, result.requests.not_sent) == ("inconclusive", True, 200)


class TestValidity:
    def stalled(self, server_s, stall_s=1.0, count=1000):
        """A stall of ours holds up the requests due during it."""
        lag_s = np.zeros(count)
        lag_s[100 : 100 + round(stall_s * 100)] = np.linspace(stall_s, 0.01, round(stall_s * 100))
        return made_run(server_s + lag_s, rate=100, lag_s=lag_s)

    @pytest.mark.parametrize(
        ("server_s", "slos", "verdict"),
        [
            (0.05, [], "invalid"),
            (20.0, [], "pass"),  # under a tenth of the TTFT
            (0.05, ["ttft:p99=200ms"], "invalid"),
            (0.05, ["ttft:p99=2s"], "pass"),
            (0.5, ["ttft:p99=200ms"], "fail"),
        ],
    )
    def test_lag_voids_only_what_it_could_have_changed(self, server_s, slos, verdict):
        assert summary(self.stalled(server_s), *slos).verdict == verdict

    def test_one_hiccup_does_not_void_a_run(self):
        assert summary(self.stalled(0.05, stall_s=0.1, count=4000)).verdict == "pass"
        assert summary(made_run([0.05] * 19 + [0.35], lag_s=np.array([0] * 19 + [0.3]))).verdict == "pass"

    def test_a_generator_that_is_always_behind_cannot_pass_a_server(self):
        lag_s = np.linspace(0, 5, 500)
        assert summary(made_run(0.05 + lag_s, lag_s=lag_s), "itl:p99=50ms").verdict == "invalid"

    def test_waiting_for_a_connection_is_not_our_lag(self):
        assert summary(made_run([1.05] * 200, lag_s=1.0, connect_s=1.0), "ttft:p99=200ms").verdict == "fail"

    @pytest.mark.parametrize(("stalls", "verdict"), [(1, "invalid"), (0, "fail")])
    def test_a_gap_that_our_stall_made_is_not_the_servers(self, stalls, verdict):
        gaps_s = np.tile([0.01, 0.21, 0, 0], (100, 1))
        run = made_run([0.05] * 100, gaps_s=gaps_s, stalls=stalls, stall_s=0.2 * stalls)
        assert summary(run, "itl:p99=50ms").verdict == verdict

    def test_running_out_of_descriptors_is_ours(self):
        assert summary(made_run([0.05] * 2, outcome=["ok", "client_limit"]), "errors=0%").verdict == "invalid"


def test_a_backlog_is_told_from_a_burst():
    seconds = np.arange(2000) / 10
    assert summary(made_run(0.05 + 0.1 * seconds)).backlog_growing
    for start_s in 20, 100, 170:
        burst_s = np.clip(10 - np.abs(seconds - start_s - 10), 0, None)
        assert not summary(made_run(0.05 + burst_s)).backlog_growing


@pytest.mark.parametrize(
    ("text", "canonical"),
    [("TTFT:p99 <= 0.8s", "ttft:p99=800ms"), ("e2e:p99.9=1m", "e2e:p99.9=60s"), ("errors<=0.5%", "errors=0.5%")],
)
def test_slos_read_back_from_their_own_text(text, canonical):
    assert str(parse_slo(text)) == canonical
    assert parse_slo(canonical) == parse_slo(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ttft:p99=800", "unit"),
        ("tfft:p99=1s", "'ttft'"),
        ("ttft=1s", "percentile"),
        ("ttft:p101=1s", "percentile"),
        ("errors=0.01", "percentage"),
        ("ttft:p99=0", "above zero"),
        ("ttft:p99=-1s", "duration"),
        ("", "not understood"),
    ],
)
def test_a_bad_slo_names_its_fault(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_slo(text)


@pytest.mark.parametrize("slo", ["ttft:p99=1s", "tpot:p99=1s"])
@pytest.mark.parametrize(("failures", "verdict"), [(10, "pass"), (20, "pass"), (21, "fail")])
def test_unstreamed_failures_are_weighed_against_all_requests_and_not_the_streamed_ones(slo, failures, verdict):
    stream, outcome = np.arange(2000) % 10 == 0, np.full(2000, "ok", object)
    outcome[np.flatnonzero(~stream)[:failures]] = "http_error"
    result = summary(made_run(np.full(2000, 0.05), stream=stream, outcome=outcome), slo)
    assert (result.verdict, result.checks[0].samples) == (verdict, 200 if verdict == "pass" else 2000)


@pytest.mark.parametrize(("lag_s", "verdict"), [(0, "fail"), (0.4, "invalid")])
@pytest.mark.parametrize("slo", ["errors=1%", "e2e:p99=5s"])
def test_a_timeout_that_the_generators_lag_shortened_is_not_the_servers(slo, lag_s, verdict):
    late = with_slow(200, 10, 1.0) == 1
    run = made_run(with_slow(200, 10, 1.0), lag_s=lag_s * late, outcome=np.where(late, "timeout", "ok"))
    assert summary(run, slo).verdict == verdict


def test_the_rates_of_sessions_are_those_that_were_sent(tmp_path):
    (tmp_path / "s.yaml").write_text(
        "{duration: 5s, clients: [{name: a, rate: 1, arrivals: constant, input_tokens: 4, output_tokens: 4,"
        " session: {turns: 60, think_time: 1s, think_cv: 0}}]}"
    )
    result = replayer.run(tmp_path / "s.yaml", virtual=True, slo="ttft:p99=1s", out=tmp_path / "out")
    # The last session starts at 4 s, and has 59 rounds of an answer and a second's thought before its last turn.
    assert result.offered_rps == pytest.approx(300 / (4 + 59 * (1 + result.e2e_ms.mean / 1000)), rel=0.02)
    assert 0.98 * result.throughput_rps < result.goodput_rps <= result.throughput_rps


@pytest.mark.parametrize(
    ("policy", "rate", "warned"), [("fcfs", 40, True), ("priority", 40, False), ("fcfs", 1, False)]
)
def test_a_server_that_ignores_priorities_is_reported(tmp_path, policy, rate, warned):
    clients = (
        f"{{name: {p}, priority: {p}, rate: {rate}, input_tokens: 99, output_tokens: 20}}" for p in ("high", "low")
    )
    (tmp_path / "s.yaml").write_text(f"{{duration: 20s, clients: [{', '.join(clients)}]}}")
    simulator = {"scheduling_policy": policy, "max_num_seqs": 10}
    result = replayer.run(tmp_path / "s.yaml", virtual=True, simulator=simulator, out=tmp_path / "out")
    assert ("ignored priorities" in " ".join(result.warnings)) == warned
