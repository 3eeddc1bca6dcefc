import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import replayer
from tests.helpers import command, write_trace

STORED_SEARCH = Path(__file__).parents[1] / "stored" / "format-2" / "capacity"
SEARCH = {"virtual": True, "slo": "ttft:p99=200ms"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Equal requests at equal gaps, so that each capacity is known to 2%."""
    folder = tmp_path_factory.mktemp("compare")
    trace = write_trace(folder / "t.jsonl", [(100 * i, 90, 10) for i in range(400)])
    for name, seats, labels in ("one", 1, ["price=1", "gpus=1/7"]), ("two", 2, ["price=3.6"]), ("twin", 1, []):
        simulator = {"max_num_seqs": seats}
        replayer.capacity(trace, simulator=simulator, label=labels, rate=5 + len(name), out=folder / name, **SEARCH)
    return folder


@pytest.mark.slow
def test_costs_follow_from_capacity_and_price(saved, tmp_path, charts):
    flags = "--currency", "eur", "--out", tmp_path / "o", "--json"
    result = json.loads(command("compare", saved / "two", saved / "one", *flags).stdout)
    assert result["currency"] == "EUR" and "EUR per million tokens" in result["answer"]
    one, two = result["candidates"]
    rate = json.loads((saved / "two" / "result.json").read_text())["capacity_rps"]
    assert (result["winner"], result["basis"], one["name"], two["capacity_rps"]) == ("one", "price", "one", rate)
    assert rate > 1.7 * one["capacity_rps"] and one["capacity_per_gpu_rps"] == pytest.approx(7 * one["capacity_rps"])
    # 3.6 an hour is a thousandth a second, and a request has 100 tokens.
    assert (two["cost_per_million_tokens"], two["cost_per_million_output_tokens"]) == pytest.approx(
        (10 / rate, 100 / rate)
    )
    assert two["cost_per_thousand_good_requests"] == pytest.approx(1 / rate, rel=0.011)
    assert (two["tokens_per_joule"], two["energy"]) == (pytest.approx(100 * rate / 700), "estimated")
    assert result["differences"]["simulator.max_num_seqs"] == {"two": "2", "one": "1"}
    assert (tmp_path / "o" / "report.html").read_text().count("<svg") == 4


@pytest.mark.slow
def test_labels_can_come_afterwards_and_equals_are_too_close_to_call(saved, tmp_path):
    unpriced = replayer.compare(saved / "two", saved / "twin", out=tmp_path / "a")
    assert (unpriced.basis, unpriced.winner) == ("gpu", "two") and "none for twin" in unpriced.warnings[0]
    replayer.report(saved / "twin", label=["price=1.001", "name==1+1"])
    result = replayer.compare(*(saved / name for name in ("one", "two", "twin")), out=tmp_path / "b")
    assert result.winner is None and set(result.too_close_to_call) == {"one", "=1+1"} and "too close" in result.answer


@pytest.mark.slow
def test_other_workloads_and_slos_are_refused(saved, tmp_path):
    replayer.capacity(saved / "t.jsonl", input_scale=2, out=tmp_path / "long", max_rate=12, **SEARCH)
    replayer.capacity(saved / "t.jsonl", virtual=True, slo="ttft:p99=1s", out=tmp_path / "loose", max_rate=12)
    for name, cause in ("long", "input_scale is none in one and 2.0 in the other"), ("loose", "SLOs differ"):
        with pytest.raises(replayer.InputError, match=cause):
            replayer.compare(saved / "one", tmp_path / name, out=tmp_path / "out")
    result = replayer.compare(saved / "one", tmp_path / "loose", slo="ttft:p99=200ms", out=tmp_path / "out")
    assert "loose is not ranked" in result.warnings[0]


@pytest.mark.parametrize("label", ["price=free", "price=-1", "watts=nan", "prices=2", "gpus"])
def test_a_bad_label_is_refused(tmp_path, label):
    with pytest.raises(replayer.InputError, match="label"):
        replayer.report(shutil.copytree(STORED_SEARCH, tmp_path / "search"), label=label)


@pytest.mark.slow
def test_the_cheap_candidate_loses_when_the_slo_tightens(tmp_path):
    write_trace(tmp_path / "t.jsonl", [(100 * i, 2000, 2) for i in range(300)])
    candidates = [
        {"name": "slow", "simulator": {"gpu": "a100"}, "labels": {"price": 1}},
        {"name": "fast", "simulator": {"gpu": "h100"}, "labels": {"price": 5}},
        {"name": "too small", "simulator": {"gpu": "l4", "model": "llama-3.3-70b"}, "labels": {"price": 1}},
    ]
    keys = {"clients": [{"name": "a", "trace": "t.jsonl"}], "slo": "ttft:p99=400ms", "candidates": candidates}
    (tmp_path / "s.yaml").write_text(json.dumps(keys))
    result = replayer.compare(tmp_path / "s.yaml", out=tmp_path / "out")
    assert [result.tightening[i].winners[0] for i in (0, 3)] == ["slow", "fast"] and "not fit" in result.warnings[0]
    best = {each.name: [spot for spot in each.curve if spot.on_frontier] for each in result.candidates}
    assert max(s.cost for s in best["slow"]) < min(s.cost for s in best["fast"])


@pytest.mark.slow
def test_hit_rates_compare_in_one_command(tmp_path):
    trace = write_trace(tmp_path / "t.jsonl", [(100 * i, 2000, 1) for i in range(600)])
    high, low = replayer.compare(trace, vary="hit_rate=30%,60%", slo="ttft:p99=200ms", out=tmp_path / "out").candidates
    assert high.name == "hit_rate=60%" and high.capacity_rps / low.capacity_rps == pytest.approx(0.7 / 0.4, rel=0.07)


def test_a_run_that_turned_work_away_is_not_the_quickest(tmp_path):
    trace = write_trace(tmp_path / "t.jsonl", [(10 * i, 100, 10) for i in range(300)])
    for name, simulator in ("all", {"gpu": "a100"}), ("few", {"max_num_seqs": 1, "max_num_queued_reqs": 1}):
        replayer.run(trace, virtual=True, simulator=simulator, out=tmp_path / name)
    assert replayer.compare(tmp_path / "few", tmp_path / "all", out=tmp_path / "out").winner == "all"


def test_results_in_memory_are_ranked_without_their_rows(tmp_path):
    found = [
        replayer.report(shutil.copytree(STORED_SEARCH, tmp_path / name), label={"price": price})
        for name, price in (("costly", 360), ("cheap", 3.6))
    ]
    for result in found:
        shutil.rmtree(result.folder / "steps")
    ranking = replayer.compare(*found, out=tmp_path / "out")
    best, tokens_per_s = ranking.candidates[0], found[1].tokens_per_s["capacity"]
    assert (ranking.winner, ranking.folder, best.capacity_rps) == ("cheap", tmp_path / "out", found[1].capacity_rps)
    assert best.cost_per_million_output_tokens == pytest.approx(1000 / tokens_per_s.output, rel=1e-3)
    assert "USD per million tokens" in ranking.answer


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"vary": "gpu=a100"}, "two values or more"),
        ({"vary": {"gpu": "a100"}}, "two values or more"),
        ({"vary": "gpuu=a100,h100"}, "Did you mean 'gpu"),
        ({"vary": "gpu=a100,h100", "url": "server.invalid"}, "cannot change a server at a URL"),
        ({"vary": "gpu=a100,h100", "currency": "euro"}, "--currency"),
        ({}, "nothing to compare"),
    ],
)
def test_a_mistake_is_refused_before_any_search(tmp_path, options, cause):
    trace = write_trace(tmp_path / "t.jsonl", [(100 * i, 90, 10) for i in range(10)])
    with pytest.raises(replayer.InputError, match=cause):
        replayer.compare(trace, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_data_frame_is_a_workload(tmp_path):
    frame = pd.DataFrame({"timestamp": np.arange(100) / 10, "input_tokens": 90, "output_tokens": 2})
    options = {"time_unit": "s", "rates": [5, 10], "step_requests": 100, "effort": "quick"}
    result = replayer.compare(frame, vary={"gpu": ["a100", "h100"]}, out=tmp_path / "out", **options, **SEARCH)
    assert {each.name for each in result.candidates} == {"gpu=a100", "gpu=h100"}
