"""Speculative decoding in the engine, against closed forms and its own steps taken one by one."""

import math

import numpy as np
import pytest

from replayer.analysis.samples import Columns
from replayer.analysis.speculation import draft_counts
from replayer.core.errors import InputError
from replayer.core.settings import Replica
from replayer.runners.virtual import play_virtual
from replayer.simulator.engine import Request
from replayer.simulator.hardware import configure
from replayer.simulator.roofline import Efficiency
from replayer.simulator.speculative import new_engine
from tests.simulator.reference import plan_of


def drafting(k, a, **more):
    """Each of `k` drafted tokens is kept with the chance `a`, if those before it were."""
    length = k + 1 if a == 1 else (1 - a ** (k + 1)) / (1 - a)
    return configure(Replica(num_speculative_tokens=k, synthetic_acceptance_length=length, **more)), length


@pytest.mark.parametrize(("k", "a", "share"), [(1, 0.5, 1), (3, 0.7, 1), (5, 0, 1), (4, 1, 1), (24, 0.9, 0.1)])
def test_tokens_a_step_are_the_closed_form(k, a, share):
    config, length = drafting(k, a, draft_share=share)
    run = play_virtual(plan_of(np.arange(100.0), 50, 2001), config, math.inf)
    expected, reported = 1 + share * (length - 1), draft_counts(Columns(run, np.ones(100, bool)), 0, math.inf).figures
    assert 2000 / (run.rows.chunks.mean() - 1) == pytest.approx(expected, rel=0.01)
    assert reported.tokens_per_step == pytest.approx(expected, rel=0.01)
    assert reported.acceptance_rate == pytest.approx((length - 1) / k, rel=0.01)


def test_accepted_tokens_are_geometric():
    engine, kept = new_engine(drafting(3, 0.6)[0]), []
    engine.add(request := Request(0.0, 10, 20_000))
    while engine.next_step_s < math.inf:
        engine.step()
        kept.append(engine.last_draft(request)[1])
    assert np.bincount(kept) / len(kept) == pytest.approx([0.4, 0.6 * 0.4, 0.6**2 * 0.4, 0.6**3], abs=0.015)


def test_verifying_costs_arithmetic_so_it_gains_only_while_memory_is_the_limit():
    def tpot_s(config, users):
        rows = play_virtual(plan_of([0.0] * users, 1, 600), config, math.inf).rows
        return ((rows.end_s - rows.first_token_s) / 599).median()

    plain, (config, length) = configure(Replica(gpu="a100")), drafting(4, 0.5, gpu="a100")
    assert tpot_s(plain, 4) / tpot_s(config, 4) == pytest.approx(length, rel=0.04)
    # Llama-3.1-8B: five tokens for each of 256 requests go through the layers and the head, and each reads its context.
    of = Efficiency()
    token_s = 2 * 7.505e9 / (312e12 * of.compute) + 32 * of.activation_passes * 8192 / 2000e9
    step_s = plain.roofline.overhead_s + 5 * 256 * token_s + 256 * 300 * 131_072 / (2000e9 * of.kv_memory)
    assert tpot_s(config, 256) == pytest.approx(step_s / length, rel=0.02)
    assert tpot_s(config, 256) > tpot_s(plain, 256)


def crowded(seed, **more):
    rng = np.random.default_rng(seed)
    k, blocks, budget = (int(rng.choice(each)) for each in ([2, 5, 40], [24, 60, 1000], [8, 100, 2048]))
    config, _ = drafting(
        k, 0.95, draft_share=rng.choice([0.3, 1]), kv_blocks=blocks, max_num_batched_tokens=budget, **more
    )
    arrivals_s = np.cumsum(rng.exponential(rng.choice([0.005, 0.1]), 30)).tolist()
    requests = [Request(at_s, int(rng.integers(1, 128)), int(rng.integers(1, 250))) for at_s in arrivals_s]
    engine = new_engine(config)
    for request in requests:
        engine.add(request)
    return engine, requests


def test_many_steps_at_once_end_as_single_ones_do_and_every_token_has_its_block():
    preemptions = 0
    for seed in range(30):
        (slow, singly), (fast, at_once) = crowded(seed), crowded(seed)
        made = dict.fromkeys(singly, 0)
        while slow.next_step_s < math.inf:
            slow.step()
            for request in [*slow.decoding.values(), *slow.finished]:
                assert made[request] < request.output_tokens
                made[request] += 1 + slow.last_draft(request)[1]
            if not slow.prefilling:
                # Accepted tokens are stored a block at a time, in the step after their own.
                true = sum(math.ceil((r.prompt_tokens + made[r] - 1) / 16) for r in slow.decoding.values())
                late = sum(1 + math.ceil(slow.last_draft(r)[1] / 16) for r in slow.decoding.values())
                assert slow.free_blocks >= 0 and 0 <= true - (slow.config.kv_blocks - slow.free_blocks) <= late
        while fast.next_step_s < math.inf:
            assert fast.step(math.inf).steps
        assert all(made[request] >= request.generated == request.output_tokens for request in singly)
        assert [each.end_s for each in at_once] == pytest.approx([each.end_s for each in singly], abs=1e-9)
        assert fast.free_blocks == fast.config.kv_blocks
        preemptions += fast.preemptions
    assert preemptions > 30


def test_the_seed_alone_decides_the_draws():
    def chunks(seed):
        return list(play_virtual(plan_of([0.0] * 9, 9, 99), drafting(3, 0.7, draft_seed=seed)[0], 60).rows.chunks)

    assert chunks(1) == chunks(1) != chunks(2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_speculative_tokens": 3}, "needs both"),
        ({"draft_share": 0.5}, "needs both"),
        ({"num_speculative_tokens": 3, "synthetic_acceptance_length": 4.5}, "at most 4 tokens"),
    ],
)
def test_impossible_drafts_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        configure(Replica(**settings))
