import json
from dataclasses import replace

import numpy as np
import pytest

import replayer
from replayer.analysis.summary import analyse
from replayer.core.slo import parse_slos
from replayer.results.store import load_run
from tests.queues import made_run
from tests.support.bottlenecks import bottlenecks, client, named, scenario


@pytest.fixture
def play(tmp_path):
    def play(command, keys, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.yaml"
        path.write_text(json.dumps(keys))
        return command(path, virtual=True, out=path.with_suffix(""), **options), path.with_suffix("")

    return play


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "keys"), bottlenecks(2), ids=lambda value: value if isinstance(value, str) else "")
@pytest.mark.full_samples
def test_a_built_bottleneck_is_named(limit, keys):
    assert named(keys)[0] == limit


def test_a_cache_that_starts_empty_is_named(play):
    keys = scenario("ttft:p99=500ms", client("a", 4000, 10, 14, hit_rate=0.9, prefix_groups=80)) | {"duration": "1m"}
    found = play(replayer.run, keys)[0].diagnosis
    assert found.limit == "cold_cache" and "at the start" in found.evidence[0]


def test_a_limit_on_seats_is_named_through_a_networks_jitter(tmp_path):
    replayer.run("quickstart", virtual=True, rate=250, out=tmp_path / "out")
    run = load_run(tmp_path / "out")
    late_s = np.random.default_rng(0).exponential(0.01, len(run.rows))
    rows = run.rows.assign(first_token_s=run.rows["first_token_s"] + late_s, end_s=run.rows["end_s"] + late_s)
    found = analyse(replace(run, rows=rows), parse_slos(["ttft:p99=250ms"])).summary.diagnosis
    assert found.limit == "admission" and "about 24 requests" in found.evidence[0]


def test_a_slow_start_is_not_called_a_queue():
    summary = analyse(made_run(np.where(np.arange(120) < 10, 2.05, 0.05)), parse_slos(["ttft:p99=500ms"])).summary
    assert summary.diagnosis.limit == "slow_start"


@pytest.mark.slow
def test_more_seats_are_advised_only_if_they_would_help_and_the_gain_is_true(play):
    def search(seats, *lengths):
        keys = scenario("ttft:p99=800ms", client("a", *lengths), max_num_seqs=seats, gpu="a100")
        return play(replayer.capacity, keys, effort="quick")[0]

    full, few, many = search(64, 1500, 100), search(16, 200, 100), search(2048, 200, 100)
    assert full.diagnosis.limit == "prefill" and "max-num-seqs" not in full.diagnosis.advice
    assert few.causes[0].limit == "admission"
    assert 1 + few.causes[0].gain == pytest.approx(many.capacity_rps / few.capacity_rps, rel=0.12)


def test_our_own_lag_is_not_blamed_on_the_server():
    summary = analyse(made_run(np.full(200, 1.0), lag_s=0.9), parse_slos(["ttft:p99=800ms"])).summary
    assert summary.diagnosis.limit == "generator"


def test_slow_requests_with_nothing_around_them_are_not_explained():
    ttft_s = np.random.default_rng(0).lognormal(-1, 0.5, 2000)
    run = made_run(ttft_s, gaps_s=np.full((2000, 200), 0.01))
    assert analyse(run, parse_slos(["ttft:p99=800ms"])).summary.diagnosis.limit == "unknown"


def test_one_seat_splits_as_queueing_theory_says(play):
    keys = scenario("e2e:p99=10s", {"name": "a", "rate": 8, "input_tokens": 100, "output_tokens": 10}, max_num_seqs=1)
    result = play(replayer.run, keys | {"duration": "1h", "latency_budget": {"queue": "100ms", "decode": "1s"}})[0]
    parts = {part.name: part.mean_ms for part in result.split}
    service_s = (parts["prefill"] + parts["decode"]) / 1000
    busy = result.offered_rps * service_s
    assert parts["queue"] / 1000 == pytest.approx(busy * service_s / (2 * (1 - busy)), rel=0.06)  # Pollaczek-Khinchine
    assert parts["network"] == pytest.approx(result.manifest.server.simulator["front_end_ms"], abs=0.01)
    assert sum(parts.values()) == pytest.approx(result.e2e_ms.mean, abs=0.01)
    assert result.occupancy.mean == pytest.approx(result.offered_rps * result.e2e_ms.mean / 1000, rel=1e-3)
    assert [(each.part, each.within) for each in result.latency_budget] == [("queue", False), ("decode", True)]
    assert result.slowest[0].ttft_ms == pytest.approx(result.ttft_ms.max)


def test_long_prompts_break_at_a_lower_load_than_short_ones(play):
    keys = scenario("ttft:p99=600ms", client("short", 100, 20), client("long", 7000, 20, 1))
    tiers = {tier.input_tokens: tier for tier in play(replayer.capacity, keys, effort="quick")[0].tiers}
    assert tiers["4K to 16K"].breaks_at_tokens_per_s < tiers["up to 256"].breaks_at_tokens_per_s
