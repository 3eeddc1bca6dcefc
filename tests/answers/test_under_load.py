import json
import random

import pandas as pd
import pytest

import replayer
from replayer.gate.answers import answers_check
from replayer.replay.reread import steps_of
from tests.garbling import Garbling
from tests.helpers import command, write_trace

TOKENS = 20


@pytest.fixture
def burst(tmp_path):
    return write_trace(tmp_path / "burst.jsonl", [(4 * i, 30, TOKENS) for i in range(40)])


def stored_bytes(folder):
    tables = (pd.read_parquet(path).to_csv().encode() for path in folder.rglob("*.parquet"))
    return b"".join([*tables, *(path.read_bytes() for path in folder.rglob("*.json"))])


def test_sound_answers_cost_no_request_and_are_not_stored(serve, burst, tmp_path):
    server = serve(Garbling())
    result = replayer.run(burst, url=server.url, out=tmp_path / "out")
    assert (result.answers.loaded.checked, result.answers.loaded.faults, len(server.load)) == (40, {}, 40)
    assert b"river" not in stored_bytes(tmp_path / "out")


@pytest.mark.parametrize("workers", [1, 2])
def test_the_sample_is_bounded_and_its_text_is_kept_on_request(serve, burst, tmp_path, workers):
    url = serve(Garbling()).url
    replayer.run(burst, url=url, check_answers=10, keep_answers=True, workers=workers, out=tmp_path / "out")
    kept = pd.read_parquet(tmp_path / "out/answers.parquet")
    assert kept["request_id"].nunique() == 10
    assert kept["text"].str.split().str.len().tolist() == [TOKENS] * 10


def test_a_run_whose_answers_break_under_load_fails_and_says_at_what_load(serve, burst, tmp_path):
    server = serve(Garbling(lambda in_flight: in_flight >= 4))
    done = command("run", burst, "--url", server.url, "--out", tmp_path / "out")
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert (done.returncode, result["diagnosis"]["limit"]) == (1, "answers")
    assert f"Answers break under load: at {result['offered_rps']:.0f} requests/s" in " ".join(done.stdout.split())
    breakage = result["answers"]["breakage"]
    assert (breakage["fault"], breakage["idle_share"]) == ("repetition", 0) and breakage["in_flight"] >= 4
    assert len(server.load) == 40 + result["answers"]["idle"]["checked"]
    assert all(call.json in [each.json for each in server.load[:40]] for call in server.load[40:])
    assert replayer.report(tmp_path / "out").answers.breakage.share == breakage["share"]


@pytest.mark.parametrize("share", [0.4, 1])
def test_a_model_that_also_loops_when_idle_is_not_blamed_on_the_load(serve, burst, tmp_path, share):
    draw = random.Random(1)
    result = replayer.run(burst, url=serve(Garbling(lambda _: draw.random() < share)).url, out=tmp_path / "out")
    assert result.answers.breakage is None and result.answers.idle.faults["repetition"] >= 2
    assert any("even on the idle server" in warning for warning in result.warnings) == (share == 1)


def test_the_gate_fails_a_faster_candidate_that_answers_nonsense(serve, burst, tmp_path):
    servers = {"good": Garbling(), "same": Garbling(), "junk": Garbling(lambda _: True, gap_s=0.002)}
    runs = {name: replayer.run(burst, url=serve(each).url, out=tmp_path / name) for name, each in servers.items()}
    runs["unchecked"] = replayer.run(burst, url=serve(Garbling()).url, check_answers=0, out=tmp_path / "unchecked")

    def verdict(baseline, candidate):
        return answers_check(steps_of(runs[baseline]), steps_of(runs[candidate]), 0.05).verdict

    assert [verdict("good", "same"), verdict("good", "junk"), verdict("junk", "good")] == ["pass", "fail", "pass"]
    assert [verdict("unchecked", "good"), verdict("unchecked", "junk")] == ["skipped", "inconclusive"]


@pytest.mark.slow
def test_a_live_gate_fails_a_candidate_that_breaks_only_when_busy(serve, tmp_path):
    trace = write_trace(tmp_path / "t.jsonl", [(500 * (i // 8), 30, TOKENS) for i in range(80)])
    urls = serve(Garbling(gap_s=0.01)).url, serve(Garbling(lambda in_flight: in_flight > 5, gap_s=0.008)).url
    done = command(
        "gate", *urls, "--workload", trace, "--rate", 16, "--budget", "60s", "--json", "--out", tmp_path / "o"
    )
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert (done.returncode, checks["answers"]["verdict"], checks["answers"]["baseline"]) == (1, "fail", 0)


@pytest.mark.slow
def test_a_search_does_not_count_a_load_at_which_answers_break(serve, tmp_path):
    # Each answer takes 0.4 s and a little more, so the ninth request in flight comes at just under 20 a second.
    url = serve(Garbling(lambda in_flight: in_flight > 8, gap_s=0.02)).url
    client = {"name": "a", "rate": 10, "arrivals": "constant", "input_tokens": 30, "output_tokens": TOKENS}
    (tmp_path / "s.yaml").write_text(json.dumps({"duration": "60s", "clients": [client]}))
    options = {"slo": "ttft:p90=2s", "budget": "45s", "max_rate": 60, "out": tmp_path / "out"}
    result = replayer.capacity(tmp_path / "s.yaml", url=url, **options)
    assert 13 < result.capacity_rps < 21 and result.diagnosis.limit == "answers"
    assert "Its answers break at" in result.answer
    assert replayer.report(tmp_path / "out").capacity_rps == result.capacity_rps
