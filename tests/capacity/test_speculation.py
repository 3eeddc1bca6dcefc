"""Searches of a simulated server that drafts."""

import json

import pandas as pd
import pytest
import yaml

import replayer
from tests.helpers import command, write_trace
from tests.support.searches import Case, engine, search, true_rps

DRAFTS = {"gpu": "a100", "num_speculative_tokens": 12, "synthetic_acceptance_length": 6, "draft_share": 0.2}
# One seat, and all three drafted tokens kept: the 40 tokens after the first take 10 steps.
ONE_SEAT = """
duration: 1m
clients: [{name: a, rate: 2, arrivals: constant, input_tokens: 100, output_tokens: 41}]
simulator: {max_num_seqs: 1, num_speculative_tokens: 3, synthetic_acceptance_length: 4}
"""


@pytest.mark.slow
def test_the_curve_has_speculation_in_every_medium(tmp_path, charts):
    (tmp_path / "s.yaml").write_text(ONE_SEAT)
    done = command("capacity", tmp_path / "s.yaml", "--virtual", "--effort", "quick", "--out", out := tmp_path / "out")
    result, expected = json.loads((out / "result.json").read_text()), {"acceptance_rate": 1, "tokens_per_step": 4}
    assert all(each["speculation"] == pytest.approx(expected, rel=0.01) for each in result["curve"])
    assert pd.read_csv(out / "curve.csv")[list(expected)].mean().to_dict() == pytest.approx(expected, rel=0.01)
    assert "Speculative decoding gave 4 tokens a step" in " ".join(done.stdout.split())
    assert "Tokens a step" in (out / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.full_samples
def test_a_search_finds_the_true_capacity():
    lengths = {"input_tokens": 100, "output_tokens": {"distribution": "lognormal", "median": 100, "sigma": 0.4}}
    case = Case(engine(**DRAFTS), "tpot:p99=15ms", lengths, 30_000)
    found, _ = search(case, "Poisson", 1, effort="quick")
    truth_rps = true_rps(case, "Poisson", found.level)
    assert found.interval[0] <= truth_rps <= found.interval[1] and found.level == pytest.approx(truth_rps, rel=0.06)
    assert found.evidence.twin == "engine" and found.evidence.e2e_error < 0.1


def test_a_calibrated_replica_has_the_servers_drafts(tmp_path):
    trace = write_trace(tmp_path / "t.jsonl", [(300 * i, 50 + i, 600) for i in range(80)])
    replayer.run(trace, virtual=True, simulator=DRAFTS, out=tmp_path / "run")
    replayer.calibrate(tmp_path / "run", out=tmp_path / "replica.yaml")
    fitted = yaml.safe_load((tmp_path / "replica.yaml").read_text())["simulator"]
    assert [fitted[name] for name in DRAFTS if name != "gpu"] == pytest.approx([12, 6, 0.2], rel=0.05)
