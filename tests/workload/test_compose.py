from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from replayer.core.errors import InputError
from replayer.core.tables import LABELS, Trace
from replayer.workload.clients import read_files
from replayer.workload.compose import compose, is_random
from replayer.workload.fingerprint import fingerprint
from replayer.workload.load import load_scenario
from replayer.workload.scenario import Client, Scenario

SEEDS = range(8)
RECORDED = Client(name="log", trace="log.csv")
GENERATED = Client(name="new", rate=3, input_tokens=10, output_tokens=5)


def trace(arrival_s, input_tokens=None, output_tokens=7, **columns):
    """Unless given, a row's input length is its number from 1, so that it can be followed through a transform."""
    input_tokens = np.arange(1, len(arrival_s) + 1) if input_tokens is None else input_tokens
    rows = {"arrival_s": np.array(arrival_s, float), "input_tokens": input_tokens, "output_tokens": output_tokens}
    return Trace(pd.DataFrame(rows | columns), "log.csv", "footprint")


def bursty(seed):
    """Whole milliseconds, so with many ties."""
    random = np.random.default_rng(seed)
    arrival_s = np.cumsum(random.gamma(0.2, 2, random.integers(200, 500))).round(3)
    return trace((arrival_s - arrival_s[0]).round(3), output_tokens=random.integers(1, 99, len(arrival_s)))


def plan_of(recorded, context_tokens=None, lap=0, clients=(RECORDED,), **settings):
    return compose(Scenario(clients=clients, **settings), {"log": recorded}, context_tokens, lap)


def lengths(plan):
    return plan.rows[["input_tokens", "output_tokens"]].to_numpy().tolist()


def test_a_whole_trace_is_sent_as_recorded():
    plan = plan_of(replace(trace([0, 1, 1, 4]), notes=("Sorted.",)))
    assert plan.rows.due_s.tolist() == [0, 1, 1, 4]
    assert plan.rows.input_tokens.tolist() == [1, 2, 3, 4]
    assert (plan.duration_s, plan.rate_rps, plan.speedup, plan.adjusted, plan.notes) == (4, 1, 1, {}, ("Sorted.",))
    assert plan.rows.stream.all() and plan.rows.model.isna().all()
    assert all(plan.rows[label].dtype == "category" for label in ("client", *LABELS))


def test_labels_follow_their_rows_and_the_client_is_the_fallback_tenant():
    labels = {"tenant": pd.Categorical(["b", None, "new"]), "model": pd.Categorical([None, "m", "n"])}
    steady = Client(name="new", rate=0.5, arrivals="constant", input_tokens=9, output_tokens=9)
    rows = plan_of(trace([0, 1, 3], stream=[True, False, True], **labels), clients=(RECORDED, steady)).rows
    assert rows.client.tolist() == ["log", "new", "log", "new", "log"]
    assert rows.tenant.tolist() == ["b", "new", "log", "new", "new"]
    assert rows.model.dropna().to_dict() == {2: "m", 4: "n"}
    assert rows.stream.tolist() == [True, True, False, True, True]


@pytest.mark.parametrize("seed", SEEDS)
def test_speed_scales_every_interval_and_nothing_else(seed):
    recorded, factor = bursty(seed), np.random.default_rng(seed).uniform(0.01, 20)
    scaled, paced = plan_of(recorded, time_scale=factor), plan_of(recorded, rate=factor)
    assert scaled.speedup == 1 / factor
    assert paced.rate_rps == pytest.approx(factor, rel=1e-15)
    assert plan_of(recorded, rate=factor, amplify=2.3, window="5s..60s").rate_rps == pytest.approx(factor, rel=1e-15)
    for plan in scaled, paced:
        np.testing.assert_allclose(plan.rows.due_s * plan.speedup, recorded.rows.arrival_s)
        assert plan.duration_s * plan.speedup == pytest.approx(recorded.duration_s)
        assert plan.rows.due_s.max() <= plan.duration_s
        assert lengths(plan) == lengths(recorded)


@pytest.mark.parametrize("arrival_s", [[0], [0, 0, 0]])
def test_a_trace_of_one_instant_has_no_rate(arrival_s):
    plan = plan_of(trace(arrival_s), time_scale=2, amplify=2)
    assert (len(plan.rows), plan.duration_s, plan.rate_rps) == (2 * len(arrival_s), 0, None)
    with pytest.raises(InputError, match="Leave out --rate"):
        plan_of(trace(arrival_s), rate=5)
    with pytest.raises(InputError, match="duration: 10m"):
        plan_of(trace(arrival_s), clients=(RECORDED, GENERATED))


@pytest.mark.parametrize(
    ("window", "due_s", "duration_s"),
    [
        ("1s..3s", [0, 1], 2),
        ("..2s", [0, 1], 2),
        ("2.5s..", [0.5, 1.5], 1.5),
        ("3s..1h", [0, 1], 1),
        ("..4s", [0, 1, 2, 3], 4),
        ("busiest:1h", [0, 1, 2, 3, 4], 4),
    ],
)
def test_a_window_is_half_open_and_cut_to_the_end(window, due_s, duration_s):
    plan = plan_of(trace([0, 1, 2, 3, 4]), window=window)
    assert (plan.rows.due_s.tolist(), plan.duration_s) == (due_s, duration_s)


@pytest.mark.parametrize("window", ["5s..6s", "1h.."])
def test_an_empty_window_gives_the_length(window):
    with pytest.raises(InputError, match="the workload lasts 90 s"):
        plan_of(trace([0, 90]), window=window)


@pytest.mark.parametrize("seed", SEEDS)
def test_windows_agree_with_counting_one_by_one(seed):
    recorded = bursty(seed)
    ms = np.rint(recorded.rows.arrival_s.to_numpy() * 1000).astype(int)
    middle = ms[len(ms) // 2]
    halves = lengths(plan_of(recorded, window=f"..{middle}ms")) + lengths(plan_of(recorded, window=f"{middle}ms.."))
    assert halves == lengths(recorded)
    best = max((np.flatnonzero((ms >= start) & (ms < start + 2300)) for start in ms), key=len)
    assert plan_of(recorded, window="busiest:2.3s").rows.input_tokens.tolist() == (best + 1).tolist()


def test_rounding_lets_nothing_across_the_edge_of_a_window():
    assert "from 0.000 s" in plan_of(trace([0, 0.1, 0.3, 0.3 + 0.2]), window="busiest:200ms").notes[0]
    assert len(plan_of(trace([0, 0.1 + 0.7, 2]), window="..800ms").rows) == 1


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("factor", [0.1, 0.75, 1.4, 2, 7.5])
def test_amplify_keeps_rows_whole_and_in_place(seed, factor):
    recorded = bursty(seed)
    plan = plan_of(recorded, amplify=factor, seed=seed)
    rows, source = plan.rows, recorded.rows.iloc[plan.rows.input_tokens - 1]
    assert (len(rows), plan.duration_s) == (round(factor * len(recorded.rows)), recorded.duration_s)
    assert rows.due_s.is_monotonic_increasing and rows.due_s.between(0, plan.duration_s).all()
    assert rows.output_tokens.tolist() == source.output_tokens.tolist()
    assert set(np.bincount(rows.input_tokens)[1:]) <= {np.floor(factor), np.ceil(factor)}
    moved_s = np.abs(rows.due_s.to_numpy() - source.arrival_s.to_numpy())
    assert moved_s.max() <= 1 and (moved_s == 0).sum() == min(len(rows), len(recorded.rows))
    assert rows.due_s[moved_s > 0].is_unique


def test_amplify_keeps_the_length_of_a_burst():
    due_s = plan_of(trace([0, *np.linspace(100, 102, 101), 200]), amplify=20).rows.due_s
    assert due_s.between(99.97, 102.03).sum() == 20 * 101


def test_copies_of_sparse_steady_traffic_do_not_come_in_volleys():
    assert np.diff(plan_of(trace(np.arange(200) * 60), amplify=20).rows.due_s).std() < 1.1 * 60 / 20


@pytest.mark.parametrize("seed", SEEDS)
def test_adding_a_client_changes_no_other(seed):
    other = Client(name="other", rate=9, input_tokens=1, output_tokens=1)
    before = plan_of(bursty(seed), clients=(RECORDED, GENERATED), amplify=2.5, seed=seed).rows
    after = plan_of(bursty(seed), clients=(other, GENERATED, RECORDED), amplify=2.5, seed=seed).rows
    assert before.astype(str).equals(after[after.client != "other"].reset_index(drop=True).astype(str))


@pytest.mark.parametrize(
    ("too_long", "expected", "key"),
    [
        ("skip", [[1, 5], [60, 40]], "skipped_too_long"),
        ("clip", [[1, 5], [60, 40], [90, 10], [10, 90], [50, 50]], "clipped_too_long"),
        ("send", [[1, 5], [60, 40], [200, 10], [10, 200], [200, 200]], "sent_too_long"),
    ],
)
def test_row_policy(too_long, expected, key):
    recorded = trace(range(7), [0, 500, 0, 60, 200, 10, 200], [0, 0, 5, 40, 10, 200, 200])
    plan = plan_of(recorded, 100, too_long=too_long)
    assert lengths(plan) == expected
    assert plan.adjusted == {"skipped_no_output": 2, "padded_no_input": 1, key: 3}
    assert len(plan.notes) == 3 and "3 of 7" in plan.notes[2] and "--too-long" in plan.notes[2]
    assert (plan.rows.due_s[0], plan.duration_s) == (0, len(expected) - 1)
    assert recorded.rows.input_tokens.tolist() == [0, 500, 0, 60, 200, 10, 200]


def test_the_policy_counts_only_the_window_and_does_not_move_it():
    recorded = trace([0, 1, 2, 3, 4], [500, 1, 2, 3, 4], [1, 1, 0, 1, 1])
    plan = plan_of(recorded, 100, too_long="error", window="1s..4s")
    assert (plan.rows.due_s.tolist(), plan.adjusted) == ([0, 2], {"skipped_no_output": 1})
    with pytest.raises(InputError, match=r"1 of 5 requests exceed the context of 100 .* --too-long"):
        plan_of(recorded, 100, too_long="error")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"context_tokens": 5}, "no request to send. Skipped 2 of 2 .* --too-long"),
        ({"amplify": 0.1}, "leaves none of the 2"),
        ({"amplify": 1e9}, "2,000,000,000 requests, and the limit is 50,000,000"),
        ({"amplify": 1e308}, "the limit is"),
        ({"clients": (GENERATED,), "duration": "1000d"}, "259,200,000 requests"),
        ({"clients": (GENERATED,), "duration": "1us"}, "None arrived"),
        ({"rate": 1e-320}, "would last"),
        ({"time_scale": 1e-320}, "would last"),
    ],
)
def test_plans_that_cannot_be_made(settings, message):
    with pytest.raises(InputError, match=message):
        plan_of(trace([0, 1]), **settings)


@pytest.mark.parametrize(
    ("settings", "random"),
    [
        ({}, False),
        ({"amplify": 0.5}, True),
        ({"amplify": 2}, True),
        ({"clients": (GENERATED,)}, True),
        ({"clients": (Client(name="c", rate=1, arrivals="constant", input_tokens=1, output_tokens=1),)}, False),
        (
            {"clients": (Client(name="c", rate=1, arrivals="constant", input_tokens=1, output_tokens=1, stream=0.5),)},
            True,
        ),
    ],
)
def test_laps_and_seeds_differ_exactly_when_something_is_random(settings, random):
    settings = {"clients": (RECORDED,), "duration": "1m"} | settings
    prints = [fingerprint(plan_of(bursty(0), **settings, **draw)) for draw in ({}, {}, {"lap": 1}, {"seed": 1})]
    assert is_random(Scenario(**settings)) == random
    assert prints[0] == prints[1] and len(set(prints)) == (3 if random else 1)


def test_the_fingerprint_covers_what_is_sent():
    plan = plan_of(trace([0, 1], model=pd.Categorical(["a", "b"])))
    assert fingerprint(plan) == "c6a7cb4c4546f4b2"  # saved results hold fingerprints, so the hash may not change
    same = plan.rows.assign(tenant="x", model=pd.Categorical(["a", "b"], ["z", "b", "a"]))
    assert fingerprint(replace(plan, rows=same)) == fingerprint(plan)
    for column in "due_s", "input_tokens", "output_tokens", "stream", "model", "priority":
        assert fingerprint(replace(plan, rows=plan.rows.assign(**{column: 0}))) != fingerprint(plan)


@pytest.mark.parametrize(
    ("file", "rows", "duration_s", "rate_rps", "start_s", "busiest"),
    [
        ("azure-2023/AzureLLMInferenceTrace_code.csv", 8819, 3435.948, 2.5667, "569.018", 723),
        ("azure-2023/AzureLLMInferenceTrace_conv.csv", 19366, 3501.722, 5.5304, "1842.878", 522),
        ("mooncake/conversation_trace.jsonl", 12031, 3536.999, 3.4015, "2472.000", 260),
    ],
)
def test_public_traces(public_traces, file, rows, duration_s, rate_rps, start_s, busiest):
    scenario = load_scenario(public_traces / file)
    traces = read_files(scenario)
    whole = compose(scenario, traces)
    assert (len(whole.rows), round(whole.duration_s, 3), round(whole.rate_rps, 4)) == (rows, duration_s, rate_rps)
    peak = compose(load_scenario(public_traces / file, window="busiest:60s"), traces)
    assert (len(peak.rows), peak.duration_s, peak.rows.due_s[0]) == (busiest, 60, 0)
    assert f"from {start_s} s" in peak.notes[-1]
    amplified = compose(load_scenario(public_traces / file, window="busiest:60s", amplify=3), traces)
    assert amplified.rows.output_tokens.sum() == 3 * peak.rows.output_tokens.sum()
