"""Which results may be held against each other, and what a search's figure is a figure of."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import replayer
from tests.helpers import write_trace

STORED = Path(__file__).parents[1] / "stored" / "format-1"
PLAIN = {"stream": True, "priority": "low", "model": "a"}
CHANGES = {
    "prefix sharing": lambda i: {"hash_ids": [1, 2, 3]},
    "streaming": lambda i: {"stream": False},
    "sessions": lambda i: {"session": i // 3},
    "priorities": lambda i: {"priority": "high" if i % 2 else "low"},
    "models": lambda i: {"model": "ab"[i % 2]},
    "cancellations": lambda i: {"cancel_tokens": 2},
}


def ran(folder, change=lambda i: {}):
    rows = [(100 * i, 48, 4, PLAIN | {"hash_ids": [3 * i, 3 * i + 1, 3 * i + 2]} | change(i)) for i in range(60)]
    replayer.run(write_trace(folder.with_suffix(".jsonl"), rows), virtual=True, out=folder)
    return folder


def as_stored_before_traits(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["workload"]["traffic"] = manifest["workload"].pop("traits")["outline"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


@pytest.mark.parametrize("trait", CHANGES)
def test_a_column_that_changes_the_load_makes_another_workload(tmp_path, trait):
    pair = ran(tmp_path / "one"), ran(tmp_path / "other", CHANGES[trait])
    for held in replayer.gate, replayer.compare:
        with pytest.raises(replayer.InputError, match=f"workloads differ: .* {trait}"):
            held(*pair, out=tmp_path / "out")


def test_names_and_ids_that_reach_no_server_do_not(tmp_path):
    one = ran(tmp_path / "one", lambda i: {"session": i // 2, "hash_ids": [7, 8, 100 + i]})
    other = ran(
        tmp_path / "other", lambda i: {"session": f"s{99 - i // 2}", "hash_ids": [1, 5, 200 + i], "tenant": "t"}
    )
    assert replayer.compare(one, other, out=tmp_path / "out").candidates


def test_the_output_lengths_of_prompts_count(tmp_path):
    for name, tokens in ("one", 5), ("other", 50):
        (tmp_path / "p.jsonl").write_text(json.dumps({"text": "hello", "max_tokens": tokens}))
        (tmp_path / "s.yaml").write_text("{duration: 5s, clients: [{name: c, rate: 4, prompts: p.jsonl}]}")
        replayer.run(tmp_path / "s.yaml", virtual=True, out=tmp_path / name)
    with pytest.raises(replayer.InputError, match="lengths"):
        replayer.gate(tmp_path / "one", tmp_path / "other", out=tmp_path / "out")


def test_an_older_result_is_judged_by_what_it_played(tmp_path):
    old = as_stored_before_traits(ran(tmp_path / "old"))
    assert replayer.compare(old, ran(tmp_path / "same"), out=tmp_path / "out").candidates
    for trait, cause in ("streaming", "only one of them streams"), ("prefix sharing", "0% in one and 98% in the other"):
        with pytest.raises(replayer.InputError, match=cause):
            replayer.compare(old, ran(tmp_path / trait, CHANGES[trait]), out=tmp_path / "refused")


def test_a_stored_run_is_compared_with_a_new_one(tmp_path):
    old = shutil.copytree(STORED / "run", tmp_path / "old")
    stated = json.loads((old / "manifest.json").read_text())["scenario"]
    (tmp_path / "s.json").write_text(json.dumps(stated))
    replayer.run(tmp_path / "s.json", virtual=True, out=tmp_path / "new")
    assert len(replayer.compare(old, tmp_path / "new", out=tmp_path / "out").candidates) == 2


@pytest.fixture(scope="module")
def by_input(tmp_path_factory):
    folder = tmp_path_factory.mktemp("by_input")
    client = {"name": "c", "rate": 2, "arrivals": "constant", "input_tokens": 500, "output_tokens": 2}
    (folder / "s.yaml").write_text(yaml.safe_dump({"duration": "1m", "slo": ["ttft:p90=200ms"], "clients": [client]}))
    flags = {"virtual": True, "scale_by": "input", "effort": "quick"}
    jobs = {"l40s": {"simulator": {"gpu": "l40s"}, "label": {"price": 1}}, "h100": {"label": {"price": 9}}}
    jobs["faster"] = {"time_scale": 0.5}
    return folder, {
        name: replayer.capacity(folder / "s.yaml", out=folder / name, **flags, **jobs[name]) for name in jobs
    }


@pytest.mark.slow
def test_searches_of_prompt_length_are_ranked_by_it(by_input, tmp_path):
    folder, found = by_input
    ranking = replayer.compare(folder / "l40s", folder / "h100", out=tmp_path / "out")
    assert found["h100"].levels["capacity"] > 2 * found["l40s"].levels["capacity"]
    assert ranking.candidates[0].name == "h100"
    assert [each.level for each in ranking.candidates] == [found[name].levels["capacity"] for name in ("h100", "l40s")]
    assert "times the prompt length" in ranking.answer and "requests/s" not in ranking.answer
    with pytest.raises(replayer.InputError, match="different loads"):
        replayer.compare(folder / "h100", folder / "faster", out=tmp_path / "refused")


@pytest.mark.slow
def test_such_a_search_is_no_rate_to_size_by(by_input, tmp_path):
    search = by_input[0] / "h100"
    with pytest.raises(replayer.InputError, match="raised input and not the rate"):
        replayer.size(search, peak_rps=100, out=tmp_path / "out")
    replayer.export(search, out=tmp_path / "r.prom")
    text = (tmp_path / "r.prom").read_text()
    assert "capacity_requests_per_second" not in text and 'axis="input"' in text


def test_a_search_of_format_1_that_replayed_the_whole_workload_is_not_mixed_with_one_of_stretches(tmp_path):
    stretches, whole = (shutil.copytree(STORED / "capacity", tmp_path / name) for name in ("stretches", "whole"))
    manifest = json.loads((whole / "manifest.json").read_text())
    manifest["scenario"]["search"]["whole"] = True
    (whole / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(replayer.InputError, match="--whole"):
        replayer.compare(stretches, whole, out=tmp_path / "out")
