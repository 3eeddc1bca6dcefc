"""Searches of other kinds than text, and of agents, against queues whose limits are known."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

import replayer
from replayer.capacity.queue_twin import fit_queue
from replayer.capacity.recording import Recording
from replayer.core import graph
from replayer.core.settings import Replica
from replayer.core.tables import Run, planned_rows, run_info, run_rows
from replayer.report.document import describe
from replayer.report.markdown import to_markdown
from replayer.workload.compose import compose
from replayer.workload.validate import validate
from tests.support import agents
from tests.support.simulated import simulated_search

EMBED = {"name": "embed", "rate": 3, "api": "embeddings", "input_tokens": 20, "batch": 4}


def stated(slo, *clients, budget="4m"):
    return validate({"duration": "10m", "slo": [slo], "clients": list(clients), "search": {"budget": budget}})


def one_worker_each(rates_rps):
    """By client, with exponential service times. Each of a task's calls follows the one before."""
    random = np.random.default_rng(0)

    def play(plan, _):
        due_s, end_s, waits = plan.column("due_s").copy(), np.empty(len(plan.rows)), graph.edges(plan.rows)
        for client, rate_rps in rates_rps.items():
            own, free_s = np.flatnonzero(plan.rows["client"] == client), 0
            for i in own[np.argsort(due_s[own], kind="stable")]:
                end_s[i] = free_s = max(free_s, due_s[i]) + random.exponential(1 / rate_rps)
            ended = np.isin(waits.parents, own)
            due_s[waits.children[ended]] = end_s[waits.parents[ended]]
        seen = {"due_s": due_s, "sent_s": due_s, "end_s": end_s, "outcome": "ok", "connect_s": 0}
        return Run(run_rows(planned_rows(plan), seen), list, run_info(plan))

    return play


def test_embeddings_on_an_exponential_server():
    found, _ = simulated_search(stated("e2e:p90=500ms", EMBED), one_worker_each({"embed": 40}))
    # The time in an M/M/1 queue is exponential with the rate μ - λ.
    assert found.level == pytest.approx(40 - math.log(10) / 0.5, rel=0.06)
    assert (found.holds, found.diagnosis.limit) == ({"items": pytest.approx(4)}, "compute")


def test_requests_sent_together_may_be_served_in_any_order():
    plan = compose(stated("e2e:p90=1s", EMBED | {"rate": 400, "arrivals": "constant"}), {})
    plan = replace(plan, rows=plan.rows.head(40))
    seen = {
        "sent_s": plan.column("due_s"),
        "end_s": 3.0 + 3 * np.random.default_rng(0).permutation(40),
        "outcome": "ok",
    }
    run = Run(run_rows(planned_rows(plan), seen | {"connect_s": 0}), list, run_info(plan))
    twin = fit_queue([Recording(1, "probe", 0, run, plan)], Replica(), 600)
    assert twin.seats == 1 and twin.play(plan).rows["end_s"].max() == pytest.approx(120, rel=0.01)


@pytest.mark.slow
def test_the_slower_server_of_a_pipeline_is_named():
    rerank = {"name": "rank", "after": "embed", "api": "rerank", "url": "http://127.0.0.1:9", "input_tokens": 50}
    found, _ = simulated_search(stated("task:p90=500ms", EMBED, rerank), one_worker_each({"embed": 200, "rank": 40}))
    # By Burke's theorem each is an M/M/1 queue, and the sum of their times is over 500 ms a tenth of the time at 35.34.
    assert found.level / 2 == pytest.approx(35.34, rel=0.08)
    assert found.saturation_rps / 2 == pytest.approx(40, rel=0.08)
    assert "the server of 'rank' twice as fast" in found.diagnosis.evidence[0]


def listening(sessions):
    """One worker takes each tenth of a second of audio in the order that it came, and keeps up with that many."""

    def play(plan, _):
        due_s, audio_s = plan.column("due_s"), plan.column("audio_s")
        owners = np.repeat(np.arange(len(due_s)), frames := np.rint(audio_s * 10).astype(int))
        firsts = np.cumsum(frames) - frames
        came_s = due_s[owners] + (np.arange(len(owners)) - firsts[owners] + 1) / 10
        order, done_s = np.argsort(came_s, kind="stable"), np.empty(len(owners))
        work_s = np.arange(len(owners)) / 10 / sessions
        done_s[order] = np.maximum.accumulate(came_s[order] - work_s) + work_s + 0.1 / sessions
        seen = {"sent_s": due_s, "first_token_s": done_s[firsts], "end_s": done_s[firsts + frames - 1]}
        seen |= {"lag_s": np.add.reduceat(done_s - came_s, firsts) / frames, "outcome": "ok", "connect_s": 0}
        return Run(run_rows(planned_rows(plan), seen), list, run_info(plan))

    return play


def test_live_audio_is_answered_in_sessions_that_the_server_keeps_up_with():
    client = {"name": "calls", "rate": 1, "api": "realtime", "audio": {"seconds": 5}}
    found, _ = simulated_search(stated("final:p90=1s", client, budget="10m"), server := listening(20))

    def p90_s(rate):
        scenario = validate({"duration": "2h", "clients": [client | {"rate": rate}], "seed": 7})
        rows = server(compose(scenario, {}), 0).rows
        return (rows["end_s"] - rows["due_s"] - 5).quantile(0.9)

    assert found.holds == {"realtime": pytest.approx(5)} and 12 < 5 * found.level < 20
    assert p90_s(0.97 * found.level) < 1 < p90_s(1.1 * found.level)


def searched(folder, name, scenario, **options):
    (path := folder / "scenario.yaml").write_text(json.dumps(scenario))
    return replayer.capacity(path, virtual=True, effort="quick", out=folder / name, **options)


@pytest.mark.slow
def test_gate_compare_and_size_take_a_search_of_transcriptions(tmp_path):
    scenario = {
        "duration": "5m",
        "clients": [{"name": "a", "rate": 5, "api": "transcriptions", "audio": {"seconds": 30}}],
    }
    fast, slow = (
        searched(tmp_path, gpu, scenario, simulator={"gpu": gpu}, label=["price=3"]) for gpu in ("h100", "a100")
    )
    assert fast.capacity_audio_s_per_s == pytest.approx(30 * fast.capacity_rps, rel=1e-3)
    gate = replayer.gate(fast, slow, out=tmp_path / "gate")
    verdicts = {check.name: check.verdict for check in gate.checks}
    assert verdicts["capacity"] == verdicts["e2e"] == "fail" and not verdicts.keys() & {"ttft", "tpot", "tokens"}
    ranking = replayer.compare(fast, slow, out=tmp_path / "ranking")
    assert ranking.candidates[0].cost_per_audio_hour == pytest.approx(3 / fast.capacity_audio_s_per_s, rel=1e-3)
    assert "per hour of audio" in ranking.answer and ranking.candidates[0].cost_per_million_tokens is None
    plan = replayer.size(fast, peak_sessions=30_000, out=tmp_path / "plan")
    assert plan.demand.peak_rps == pytest.approx(1000, rel=1e-3)
    (tmp_path / "calls.csv").write_text("time,audio_s\n" + "".join(f"{i / 10},60\n" for i in range(1200)))
    longer = replayer.size(fast, demand=tmp_path / "calls.csv", out=tmp_path / "longer")
    assert "its clips average 60 s, against 30" in " ".join(longer.warnings)
    for result in fast, gate, ranking, plan:
        assert "TTFT" not in to_markdown(describe(result))


@pytest.mark.slow
def test_gate_and_size_take_a_search_of_agents(tmp_path):
    agent = {"steps": 4, "first_input_tokens": 6000, "tool_time": "2s"}
    client = {"name": "a", "rate": 1, "input_tokens": 200, "output_tokens": 30, "agent": agent}
    scenario = {"duration": "5m", "slo": ["task:p95=12s"], "clients": [client]}
    roomy, small = (
        searched(tmp_path, str(n), scenario, simulator={"kv_blocks": n, "max_model_len": 8192}) for n in (60_000, 6000)
    )
    assert roomy.capacity_tasks_per_s == pytest.approx(roomy.capacity_rps / 4, rel=0.01)
    # By Little's law, since a task takes more than its tools' 6 s, and less than its bound.
    assert 6 < roomy.capacity_agents / roomy.capacity_tasks_per_s < 12
    # The small cache holds 15 contexts, and an agent needs its own for 6 s and more.
    assert small.cache_thrash_rps / 4 < 15 / 6 * 2 and small.capacity_rps < 0.7 * roomy.capacity_rps
    verdicts = {check.name: check.verdict for check in replayer.gate(roomy, small, out=tmp_path / "gate").checks}
    assert verdicts["capacity"] == verdicts["task"] == "fail"
    plan = replayer.size(roomy, peak_tasks_per_s=50, out=tmp_path / "plan")
    by_agents = replayer.size(roomy, peak_agents=50 * plan.supply.task_s, out=tmp_path / "by-agents")
    assert plan.demand.peak_rps == pytest.approx(200, rel=0.01) == by_agents.demand.peak_rps


@pytest.mark.slow
def test_a_twin_learns_the_router_and_the_size_of_the_caches_from_the_replies():
    found = agents.search("Three, hashed by session", seed=1, budget="5m")
    assert found.evidence.router == "session-hash" and found.diagnosis.limit in ("kv_cache", "cold_cache")
    # Round-robin, which a twin assumes at first, takes 4.2 to 5.2 requests/s in nine workloads, and this 6.3 to 9.2.
    assert 5.3 < found.level < 9.2
