"""Agents through vllm-router, before replicas of vLLM with a timed device."""

import json
import os
import shutil

import pandas as pd
import pytest

from tests.helpers import command
from tests.real.test_timed_vllm import totals
from tests.support.agents import DEVICE, scenario
from tests.support.servers import TIMED_VLLM, timed_vllm_replicas, vllm_router

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    """The third is 30% slower. Their caches hold all that a test sends."""
    if not TIMED_VLLM.is_dir() and not os.environ.get("CI"):
        pytest.skip("set REPLAYER_TIMED_VLLM to the folder of the timed device")
    devices = [DEVICE | {"kv_tokens": 400_000, "slowdown": slowdown} for slowdown in (1, 1, 1.3)]
    with timed_vllm_replicas(tmp_path_factory.mktemp("replicas"), devices) as urls:
        yield urls


def through(policy, urls, folder, tasks_per_s, duration, *flags):
    """The result, and how far each replica's own counters rose."""
    workload = scenario(tasks_per_s, duration, slo=[])
    workload["clients"][0]["arrivals"] = "constant"
    (path := folder / "agents.yaml").write_text(json.dumps(workload))
    metrics = [word for url in urls for word in ("--metrics-url", url)]
    with vllm_router(folder, policy, urls) as url:
        before = [totals(each) for each in urls]
        done = command(
            "run", path, "--url", url, *metrics, "--check-answers", 0, "--out", folder / "out", "--json", *flags
        )
    assert done.stdout, done.stderr
    rises = [
        {name: value - old.get(name, 0) for name, value in totals(url).items()}
        for url, old in zip(urls, before, strict=True)
    ]
    return json.loads(done.stdout), rises


def faults(result):
    return {fault["kind"]: fault for fault in result["routing"]["faults"]}


def test_hashing_the_session_header_keeps_each_task_on_one_replica_and_its_prefixes_cached(replicas, tmp_path):
    result, _ = through("consistent_hash", replicas[:2], tmp_path, 0.7, "25s", "--replica-header", "x-replica")
    rows, metrics = (pd.read_parquet(tmp_path / f"out/{name}.parquet") for name in ("requests", "metrics"))
    assert (result["tasks"]["planned"], result["tasks"]["ok"]) == (18, 18)
    assert set(rows.groupby("task")["replica"].nunique()) == {1} and rows["replica"].nunique() == 2
    assert result["routing"]["sticky_share"] == 1 and not faults(result).keys() & {"affinity", "slow_replica"}
    rise = metrics.iloc[-1] - metrics.iloc[0]
    assert rise["cache_queries"] == rows["prompt_tokens"].sum()
    assert rise["cache_hits"] / rise["cache_queries"] == pytest.approx(result["prefix_hits"]["planned"], abs=0.02)
    by_header, by_metrics = (
        {each["name"].removeprefix("http://"): each["requests"] for each in result["routing"][key]}
        for key in ("replicas", "reported")
    )
    assert by_header == by_metrics


def test_round_robin_loses_the_affinity_and_the_slow_replica_is_named_from_its_metrics(replicas, tmp_path):
    result, rises = through("round_robin", replicas, tmp_path, 0.55, "55s")
    found, routing = faults(result), result["routing"]
    assert (routing["source"], routing["policy"], sorted(found)) == (
        "metrics",
        "round-robin",
        ["affinity", "slow_replica"],
    )
    assert found["slow_replica"]["replica"] == replicas[2]
    assert routing["replicas"][2]["slowdown"] == pytest.approx(1.3, abs=0.1)
    assert result["prefix_hits"]["observed"] < result["prefix_hits"]["planned"] - 0.1
    for each, rise in zip(routing["replicas"], rises, strict=True):  # which also count the trial requests
        assert each["requests"] == pytest.approx(result["requests"]["planned"] / 3, abs=1)
        assert each["requests"] <= rise["request_success_total"]
    stored = shutil.copytree(tmp_path / "out", tmp_path / "copy")
    (stored / "result.json").unlink()
    assert json.loads(command("report", stored, "--json").stdout)["routing"] == routing
