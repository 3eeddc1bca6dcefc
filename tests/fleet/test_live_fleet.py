"""The simulated fleet beside three served replicas, one of which is killed under load."""

import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import numpy as np
import pandas as pd
import pytest

import replayer
from replayer.core.settings import Replica
from replayer.runners.fleet.layout import Fleet, Loss
from replayer.runners.fleet.simulate import simulate
from replayer.simulator.hardware import configure
from tests.fleet.plans import plan_of


def serve(stack):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "replayer", "serve", "--port", str(port), "--gpu", "a100", "--max-num-seqs", "2"]
    child = stack.enter_context(subprocess.Popen(command))
    stack.callback(child.kill)
    return child, f"http://127.0.0.1:{port}"


def kill_under_load(child, url):
    deadline = time.monotonic() + 90
    while time.monotonic() < deadline and child.poll() is None:
        time.sleep(0.1)
        try:
            text = httpx.get(f"{url}/metrics", trust_env=False).text
        except httpx.TransportError:
            continue
        done, running = (
            sum(map(float, re.findall(rf"^vllm:{name}\S* (\S+)", text, re.MULTILINE)))
            for name in ("request_success_total", "num_requests_running")
        )
        if done >= 25 and running == 2:
            child.kill()


@pytest.mark.real
def test_three_live_replicas_with_one_stopped(tmp_path):
    rng, size = np.random.default_rng(0), 150
    due_s = np.append(0, rng.exponential(1 / 7, size - 1).cumsum()).round(3)
    plan = plan_of(due_s, rng.integers(100, 1000, size), rng.integers(20, 120, size))
    trace = plan.rows[["input_tokens", "output_tokens"]].assign(timestamp_ms=(due_s * 1000).round().astype(int))
    trace.to_csv(tmp_path / "trace.csv", index=False)
    with ThreadPoolExecutor() as threads, ExitStack() as stack:
        children, urls = zip(*(serve(stack) for _ in range(3)), strict=True)
        threads.submit(kill_under_load, children[0], urls[0])
        replayer.run(tmp_path / "trace.csv", url=list(urls), wait="60s", out=tmp_path / "out")
    live = pd.read_parquet(tmp_path / "out/requests.parquet").sort_values("request_id", ignore_index=True)
    lost_s = live.end_s[live.outcome != "ok"].min()
    assert 3 < lost_s < due_s[-1] - 3

    # The client takes its URLs in turn and checks no health, so the dead replica's share goes on failing.
    config = configure(Replica(gpu="a100", max_num_seqs=2))
    fleet = Fleet((1, 1, 1), pool_of=np.arange(size) % 3, loss=Loss(lost_s))
    rows = simulate(plan, config, fleet).run.rows
    ended = ~live.outcome.isin(["unfinished", "not_sent"])  # after some seconds of that, it ends the run
    differ = ended & ((live.outcome == "ok") != (rows.outcome == "ok"))
    assert (live.outcome == "cut").any() and (live.end_s[live.outcome == "ok"] > lost_s).sum() > 10
    assert (abs(rows.end_s - lost_s)[differ] < 0.1).all()
    both, before = (live.outcome == "ok") & ~differ, (live.outcome == "ok") & (live.end_s < lost_s)
    routed = simulate(plan, config, Fleet((3,), "round-robin", loss=Loss(lost_s))).run.rows
    assert rows.queue_s[both].max() > 0.3  # or else the routing would not matter
    for name in ("first_token_s", "end_s"):
        errors_s = abs(live[name] - rows[name])[both]
        print(name, "median and p95 error:", errors_s.quantile([0.5, 0.95]).tolist())
        assert errors_s.quantile(0.9) < 0.05
        assert abs(live[name] - routed[name])[before].quantile(0.9) < 0.05
    print(
        "failed live and simulated:",
        (live.outcome[ended] != "ok").sum(),
        (rows.outcome[ended] != "ok").sum(),
        "of",
        ended.sum(),
    )
