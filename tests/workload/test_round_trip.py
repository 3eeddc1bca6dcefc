"""What `compose` writes is the same load when it is replayed."""

import json

import numpy as np
import pytest
import yaml

import replayer
from replayer.core.graph import earlier_turns
from replayer.workload.clients import read_files
from replayer.workload.compose import compose
from replayer.workload.load import load_scenario
from replayer.workload.stretch import joined_laps
from tests.helpers import command, common_start, write_trace

LENGTHS = {"input_tokens": {"distribution": "uniform", "min": 100, "max": 900}, "output_tokens": 20}
CLIENTS = {
    "hit rate": {"rate": 9, "hit_rate": 0.6, "prefix_groups": 3, **LENGTHS},
    "system prompt": {"rate": 9, "system_prompt_tokens": 333, "cancel": 0.3, "stream": 0.7, **LENGTHS},
    "sessions": {"rate": 3, "session": {"turns": 3, "think_time": "2s"}, "system_prompt_tokens": 50, **LENGTHS},
    "blocks": {"trace": "blocks.jsonl", "amplify": 2},
    "own prompts": {"rate": 9, "prompts": "prompts.jsonl", "output_tokens": 5},
}


def planned(path, **flags):
    scenario = load_scenario(path, **flags)
    return compose(scenario, read_files(scenario))


def scenario_file(folder, *clients):
    write_trace(folder / "blocks.jsonl", [(97 * i, 48, 5, {"hash_ids": [1, 2 + i % 4, 9 + i]}) for i in range(60)])
    texts = (f"{'rule ' * 80}{f'document{i // 2} ' * 30}secret{i}" for i in range(30))
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    named = [{"name": f"c{i}", **client} for i, client in enumerate(clients)]
    duration = {"duration": "10s"} if any("rate" in client for client in clients) else {}
    (path := folder / "scenario.yaml").write_text(yaml.safe_dump({"clients": named, **duration}))
    return path


@pytest.mark.parametrize("extension", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("names", [*([name] for name in CLIENTS), list(CLIENTS)], ids=" and ".join)
def test_the_replay_is_the_plan(tmp_path, names, extension):
    path, out = scenario_file(tmp_path, *map(CLIENTS.get, names)), tmp_path / f"plan.{extension}"
    replayer.compose(path, out=out)
    plan, again = planned(path), planned(out)
    assert plan.shared_tokens.sum() > 0
    assert again.shared_tokens.tolist() == plan.shared_tokens.tolist()
    assert earlier_turns(again.rows).tolist() == earlier_turns(plan.rows).tolist()
    for name in "input_tokens", "output_tokens", "stream", "think_s", "history", "cancel_tokens":
        np.testing.assert_allclose(again.column(name), plan.column(name), err_msg=name)
    laps = [joined_laps(lambda _, each=each: each, 3).shared_tokens.sum() for each in (plan, again)]
    assert laps[0] == laps[1]
    assert b"secret" not in out.read_bytes()


def test_the_server_sees_the_shared_prefix(tmp_path, serve):
    client = {"rate": 2, "arrivals": "constant", "input_tokens": 200, "output_tokens": 2, "system_prompt_tokens": 150}
    command("compose", scenario_file(tmp_path, client), "--out", plan := tmp_path / "plan.csv")
    server = serve()
    command("run", plan, "--rate", 100, "--url", server.url, "--out", tmp_path / "run")
    first, *others = (call.prompt.split() for call in server.load)
    assert len(others) == 19
    assert all(140 <= common_start(first, other) <= 151 for other in others)


def test_what_a_trace_cannot_hold_is_named(tmp_path):
    path = scenario_file(tmp_path, {"rate": 2, "retry": {"attempts": 2}, **LENGTHS})
    assert "concurrency, retry" in replayer.compose(path, concurrency=2, out=tmp_path / "plan.csv").notes[-1]


@pytest.mark.parametrize("stated", [{}, {"think_s": 3000}])
def test_max_gap_shortens_think_times(tmp_path, stated):
    turns = [(0, "a"), (1000, "b"), (2000, "b"), (3_600_000, "a"), (3_601_000, "a")]
    rows = [(ms, 10, 5, {"session": name} | (stated if ms == 3_600_000 else {})) for ms, name in turns]
    write_trace(tmp_path / "turns.jsonl", rows)
    plan = planned(scenario_file(tmp_path, {"trace": "turns.jsonl", "wait_for_answers": True}), max_gap="5s")
    np.testing.assert_allclose(plan.column("think_s"), [np.nan, np.nan, 1, 5, 1])
    assert plan.duration_s == (8 if stated else 6)


def test_a_profile_counts_the_sharing_of_a_written_plan(tmp_path):
    client = {"rate": 10, "arrivals": "constant", "input_tokens": 200, "output_tokens": 2, "system_prompt_tokens": 50}
    replayer.compose(scenario_file(tmp_path, client), out=tmp_path / "plan.csv")
    profile = replayer.profile(tmp_path / "plan.csv", out=tmp_path / "out")
    assert profile.prefix_hit_rate == pytest.approx(99 * 50 / (100 * 200), abs=1e-3)
