"""The engine in virtual time, against a naive reference, closed forms and published measurements."""

import math
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from replayer.core.settings import Replica
from replayer.runners.virtual import play_virtual
from replayer.simulator import tokens
from replayer.simulator.engine import Engine, Request
from replayer.simulator.hardware import configure
from replayer.simulator.roofline import Efficiency
from tests.simulator.reference import plan_of, simulate


def gaps_by_request(run):
    return {
        int(request_id): batch.gaps_us[low:high]
        for batch in run.gaps()
        for request_id, (low, high) in zip(batch.request_id, pairwise(batch.offsets), strict=True)
    }


def random_case(seed):
    rng = np.random.default_rng(seed)
    config = configure(
        Replica(
            gpu=str(rng.choice(["h100", "l4"])),
            max_num_seqs=int(rng.choice([1, 3, 16, 256])),
            max_num_batched_tokens=int(rng.choice([5, 32, 100, 2048])),
            kv_blocks=int(rng.choice([16, 24, 50, 1000])),
            async_scheduling=seed >= 100,
        )
    )
    count = 40
    due_s = np.cumsum(rng.exponential(rng.choice([0.005, 0.1, 1.0]), count) * (rng.random(count) < 0.7))
    outputs = rng.integers(1, rng.choice([4, 60, 130]), count)
    plan = plan_of(due_s, rng.integers(1, 128, count), outputs)
    return plan, config, math.inf if config.async_scheduling else float(rng.choice([0.5, 3.0, math.inf, math.inf]))


@pytest.mark.parametrize("seed", range(150))
def test_every_token_comes_when_the_naive_scheduler_says(seed, monkeypatch):
    monkeypatch.setattr(tokens, "_BATCH_GAPS", 300)
    plan, config, timeout_s = random_case(seed)
    run = play_virtual(plan, config, timeout_s)
    gaps = gaps_by_request(run)
    for row, job in zip(run.rows.itertuples(), simulate(plan, config, timeout_s), strict=True):
        seen_s = [time_s for time_s in job.tokens_s if time_s <= job.deadline_s]
        assert row.chunks == len(seen_s)
        assert row.first_token_s == pytest.approx(seen_s[0] if seen_s else math.nan, abs=1e-9, nan_ok=True)
        if len(seen_s) < job.output:
            assert (row.outcome, row.end_s) == ("timeout", job.deadline_s)
            assert row.request_id not in gaps
            continue
        assert row.outcome == "ok"
        assert row.end_s == pytest.approx(seen_s[-1], abs=1e-9)
        assert row.queue_s == pytest.approx(job.scheduled_s - job.arrival_s, rel=1e-6, abs=1e-9)
        assert row.max_gap_s == pytest.approx(max(np.diff(seen_s), default=math.nan), rel=1e-6, nan_ok=True)
        assert np.abs(gaps[row.request_id] - np.diff(seen_s) * 1e6).max(initial=0) < 0.501


def test_the_random_cases_reach_preemption_and_aborts():
    jobs = [job for seed in range(50) for job in simulate(*random_case(seed))]
    assert sum(job.preemptions for job in jobs) > 50
    assert any(job.preemptions and 0 < len(job.tokens_s) < job.output for job in jobs)
    assert any(job.scheduled_s is None for job in jobs)


@pytest.mark.parametrize("seed", range(10))
def test_aborts_in_any_order_give_every_block_back(seed):
    rng = np.random.default_rng(seed)
    engine = Engine(configure(Replica(kv_blocks=30, max_num_batched_tokens=40)))
    requests = [Request(0.0, int(rng.integers(1, 150)), int(rng.integers(1, 150))) for _ in range(60)]
    for request in requests:
        engine.add(request)
    doomed = list(rng.permutation(60)[:40])
    while engine.next_step_s < math.inf:
        engine.step()
        assert 0 <= engine.free_blocks <= 30
        if doomed and rng.random() < 0.05:
            engine.abort(requests[doomed.pop()])
    assert engine.free_blocks == 30
    assert sum(request.generated == request.output_tokens for request in requests) >= 20


def test_one_request_alone_takes_the_roofline_time():
    # Llama-3.1-8B on an H100, from its parameter counts rather than from the presets.
    layers, head, kv_bytes, flops, bandwidth, of = 6.98e9, 0.525e9, 131_072, 989e12, 3350e9, Efficiency()
    step_s, token_s = of.step_ms / 1e3 + 32 * of.layer_us / 1e6, 32 * of.activation_passes * 8192 / bandwidth
    prefill_s = step_s + 4000 * token_s + (2 * layers * 4000 + 2 * head) / (flops * of.compute)
    prefill_s += 4 * 32 * 4096 * 4000 * 2000 / (flops * of.attention_compute)
    reads = (2 * (layers + head) / of.memory + kv_bytes * context / of.kv_memory for context in range(4001, 4100))
    decode_s = sum(step_s + token_s + each / bandwidth for each in reads)
    row = play_virtual(plan_of([2.0], 4000, 100), configure(Replica()), 60).rows.iloc[0]
    assert row.first_token_s - 2 - of.front_end_ms / 1e3 == pytest.approx(prefill_s, rel=1e-3)
    assert row.end_s - row.first_token_s == pytest.approx(decode_s, rel=1e-3)


@pytest.mark.slow
def test_one_seat_is_an_md1_queue():
    config = configure(Replica(max_num_seqs=1))
    service_s = play_virtual(plan_of([0.0], 100, 20), config, 60).rows.end_s[0] - config.front_end_s
    load = 0.6
    due_s = np.cumsum(np.random.default_rng(0).exponential(service_s / load, 60_000))
    queue_s = play_virtual(plan_of(due_s, 100, 20), config, math.inf).rows.queue_s
    assert queue_s.mean() == pytest.approx(load * service_s / (2 * (1 - load)), rel=0.05)  # Pollaczek-Khinchine
    assert (queue_s > 0).mean() == pytest.approx(load, abs=0.01)


@pytest.mark.parametrize(("concurrency", "published_ms"), [(1, 7.23), (4, 7.37), (8, 7.63)])
def test_token_gaps_are_near_those_published_for_qwen3_8b_on_an_h100(concurrency, published_ms):
    """GPUStack Performance Lab's median ITL, with vLLM 0.11.0."""
    run = play_virtual(plan_of([0.0] * concurrency, 233, 221), configure(Replica(model="qwen3-8b")), 60)
    assert np.median(gaps_by_request(run)[0]) / 1000 == pytest.approx(published_ms, rel=0.05)


def test_rows_hold_only_what_a_client_could_have_seen():
    plan = plan_of(
        [0.0, 1.0, 2.0, 3.0, 4.0, 5.0],
        [10, 10, 990, 10, 10, 10],
        [5, 5, 11, 990, 990, 0],
        [True, False, True, True, False, True],
        measured_s=(1.0, 3.0),
    )
    run = play_virtual(plan, configure(Replica(max_model_len=1000)), 0.5)
    rows = run.rows
    assert list(rows.outcome) == ["ok", "ok", "http_error", "timeout", "timeout", "http_error"]
    assert list(rows.status.fillna(0)) == [200, 200, 400, 200, 0, 400]
    assert list(rows.completion_tokens.fillna(-1)) == [5, 5, -1, -1, -1, -1]
    assert list(rows.first_token_s.notna()) == [True, False, False, True, False, False]
    assert list(rows.error.isna()) == [True, True, False, False, False, False]
    assert "1000 tokens" in rows.error[2]
    assert list(rows.sent_s) == list(rows.due_s)
    assert list(rows.measured) == [False, True, True, False, False, False]
    assert list(gaps_by_request(run)) == [0]
    assert (run.info.duration_s, run.info.measured_s) == (5.0, (1.0, 3.0))


@pytest.mark.parametrize(
    ("plan", "outcomes"),
    [(plan_of([], [], []), []), (plan_of([0.0], 10**7, 1), ["http_error"]), (plan_of([0.0], 1, 1), ["timeout"])],
)
def test_a_run_without_a_single_step(plan, outcomes):
    run = play_virtual(plan, configure(Replica()), 0.001)
    assert list(run.rows.outcome) == outcomes
    assert not list(run.gaps())


def test_an_hour_of_real_traffic_under_kv_pressure_loses_no_token(public_traces):
    trace = pd.read_csv(public_traces / "azure-2023" / "AzureLLMInferenceTrace_conv.csv", parse_dates=["TIMESTAMP"])
    due_s = (trace.TIMESTAMP - trace.TIMESTAMP[0]).dt.total_seconds() / 2
    plan = plan_of(due_s, trace.ContextTokens, trace.GeneratedTokens)
    run = play_virtual(plan, configure(Replica(kv_blocks=2000)), math.inf)
    batches = list(run.gaps())
    assert run.rows.completion_tokens.sum() == 4_088_665
    assert sum(len(batch.gaps_us) for batch in batches) == 4_088_665 - 19_366
    decode_s = (run.rows.end_s - run.rows.first_token_s).sum()
    assert sum(batch.gaps_us.sum() for batch in batches) / 1e6 == pytest.approx(decode_s, rel=1e-6)
