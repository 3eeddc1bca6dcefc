"""Against a real Prometheus, whose counters are backfilled from rates that are known in closed form."""

import json
import math
import shutil
import subprocess
import time
from pathlib import Path

import httpx
import numpy as np
import pytest
from scipy.stats import lognorm

import replayer
from replayer.core.errors import InputError
from replayer.traffic.profile.synthesis import synthesised_scenario
from tests.helpers import command
from tests.inputs import load_history
from tests.support.prometheus import backfilled

pytestmark = pytest.mark.real

HOUR, DAY = 3600, 86400
START = (int(time.time()) // DAY - 3) * DAY
END = START + 2 * DAY
RESTART, HOLE, SHIFT = START + 5 * HOUR + 130, (START + 9 * HOUR + 100, START + 11 * HOUR + 200), START + 30 * HOUR
PROMPTS, ANSWERS = lognorm(0.8, scale=900), lognorm(0.5, scale=150)
ODD_NAME = 'b "x"\\: {y}'
RULES = Path(__file__).parents[2] / "docker" / "prometheus"


def wave(t):
    """Requests up to `t`, at 4 + 2 sin(2 pi t / day) a second."""
    return 4 * (t - START) + 2 * DAY / (2 * np.pi) * (1 - np.cos(2 * np.pi * (t - START) / DAY))


def series():
    def histogram(name, labels, t, count, lengths, edges):
        for edge in [*edges, math.inf]:
            le = str(float(edge)).replace("inf", "+Inf")
            yield f"{name}_bucket", labels | {"le": le}, t[::4], count[::4] * lengths.cdf(edge)

    t = np.arange(START + 7, END, 15)
    t = t[(t < HOLE[0]) | (t > HOLE[1])]
    since_restart = wave(t) - np.where(t > RESTART, wave(t[t <= RESTART][-1]), 0)
    for model, count, most in ("a", since_restart, 50_000), (ODD_NAME, 1.0 * (t - START), 10_000):
        labels = {"job": "vllm", "instance": str(most), "model_name": model}
        yield "vllm:request_success_total", labels | {"finished_reason": "stop"}, t, count * 0.75
        yield "vllm:request_success_total", labels | {"finished_reason": "length"}, t, count * 0.25
        yield "vllm:prompt_tokens_total", labels, t, count * PROMPTS.mean()
        yield "vllm:generation_tokens_total", labels, t, count * ANSWERS.mean()
        edges = [edge for edge in (50, 100, 200, 500, 1000, 2000, 5000, 10_000, 20_000, 50_000) if edge <= most]
        yield from histogram("vllm:request_prompt_tokens", labels, t, count, PROMPTS, edges)
        yield from histogram("vllm:request_generation_tokens", labels, t, count, ANSWERS, edges[:5])
    t = np.arange(START + 20, END, 60)
    count = 2.0 * (t - START) + (t - SHIFT).clip(0) + np.cumsum(np.random.default_rng(0).normal(0, 1, len(t)))
    labels = {"job": "tgi", "instance": "one"}
    yield "tgi_request_success", labels, t, count
    yield "tgi_request_count", labels, t, 2 * count
    yield "tgi_request_input_length_sum", labels, t, count * 300
    yield "tgi_request_generated_tokens_sum", labels, t, count * 50
    yield "gateway:requests:rate", {}, t, np.full(len(t), 7.0)
    for name, failing in ("x", t < 0), ("y", (t > START + HOUR) & (t < START + 2 * HOUR)):
        labels = {"job": "fleet", "instance": name}
        yield "up", labels, t, 1.0 * ~failing
        yield "sglang_num_requests_total", labels, t[~failing], 1.0 * (t - START)[~failing]
        yield "gateway_hits", labels, t, 5.0 * (t - START)


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    if not shutil.which("prometheus"):
        pytest.fail("install Debian's prometheus package, as .ci/run does")
    with backfilled(tmp_path_factory.mktemp("prometheus"), series()) as address:
        yield address


def moments(history):
    return history.start_unix_s + history.step_s * np.arange(len(history.rates["requests"]))


@pytest.mark.parametrize(("step", "window_s"), [(None, 60), ("15s", 60), ("5m", 300), ("1h", HOUR)])
def test_vllm_rates_are_the_true_ones_through_a_restart_and_around_a_gap(prometheus, step, window_s):
    history = load_history(prometheus=prometheus, dialect="vllm", step=step)
    t, requests = moments(history), history.rates["requests"]["all"].to_numpy()
    assert history.start_unix_s % history.step_s == 0
    assert START < t[0] <= START + window_s and END - history.step_s <= t[-1] <= END
    assert any("scrapes are 15 s apart" in note for note in history.notes)
    gap = np.isnan(requests)
    assert gap[(t > HOLE[0] + window_s) & (t < HOLE[1])].all()
    assert not gap[(t < HOLE[0]) | (t > HOLE[1] + window_s + 15)].any()
    true = (wave(t) - wave(t - window_s)) / window_s + 1
    slack = 0.05 if window_s == HOUR else 0.005  # a twentieth of a window may lack samples
    assert requests[~gap] == pytest.approx(true[~gap], rel=slack)
    assert history.rates["input_tokens"]["all"][~gap].to_numpy() == pytest.approx(requests[~gap] * PROMPTS.mean())
    assert history.rates["output_tokens"]["all"][~gap].to_numpy() == pytest.approx(requests[~gap] * ANSWERS.mean())


def test_pages_join_where_prometheus_itself_refuses(prometheus):
    whole = {"query": "vector(time())", "start": START, "end": END, "step": 5}
    assert "11,000" in httpx.get(f"{prometheus}/api/v1/query_range", params=whole, trust_env=False).text
    history = load_history(prometheus=prometheus, query="time()", start=str(START), end=str(END), step="5s")
    assert history.rates["requests"]["all"].tolist() == list(range(START + 5, END + 1, 5))


def test_a_split_by_label_and_histograms_with_different_edges(prometheus):
    history = load_history(prometheus=prometheus, selector="job=vllm", by="model_name")
    assert history.label == "model_name" and list(history.rates["input_tokens"]) == ["a", ODD_NAME]
    assert history.rates["requests"][ODD_NAME].dropna().to_numpy() == pytest.approx(1)
    edges, counts = history.lengths["input_tokens"]
    assert edges[-1] == math.inf and (counts >= 0).all()
    in_hole = wave(HOLE[1]) - wave(HOLE[0]) + HOLE[1] - HOLE[0]
    assert 0.99 * (5 * 2 * DAY - in_hole) < counts.sum() < 1.01 * 5 * 2 * DAY
    assert np.cumsum(counts) / counts.sum() == pytest.approx(PROMPTS.cdf(edges), abs=1e-3)


def test_tgi_is_counted_once_and_its_slow_scrapes_widen_the_window(prometheus):
    history = load_history(prometheus=prometheus, selector="{job='tgi'}", end=str(SHIFT))
    means = {name: frame["all"].mean() for name, frame in history.rates.items()}
    assert means == pytest.approx({"requests": 2, "input_tokens": 600, "output_tokens": 100}, rel=0.002)
    assert history.step_s == 300 and not history.lengths
    fine = load_history(prometheus=prometheus, dialect="tgi", step="30s")
    assert fine.rates["requests"].notna().all().all() and "mean over 4 min" in fine.notes[0]


def test_servers_are_added_and_a_silent_replica_is_pointed_out(prometheus):
    history = load_history(prometheus=prometheus, by="job", end=str(START + 4 * HOUR))
    assert history.rates["requests"].median()[["fleet", "tgi"]].tolist() == pytest.approx([2, 2], rel=0.01)
    assert any("could not be scraped" in note for note in history.notes)
    later = load_history(prometheus=prometheus, start=str(START + 3 * HOUR), end=str(START + 4 * HOUR))
    assert not any("could not be scraped" in note for note in later.notes)


@pytest.mark.parametrize(
    ("query", "rate", "said"),
    [
        ("gateway_hits", 10, "read as a counter"),
        ('gateway_hits{instance=~"x|}"}', 5, "read as a counter"),
        ("gateway:requests:rate", 7, "not a counter"),
        ("rate(gateway_hits[$__rate_interval])", 10, "2 series are added"),
        ("sum(rate(gateway_hits[2m])) / 2", 5, "shorter than"),
        ('sum(rate(vllm:request_success_total{instance="10000"}[5m]))', 1, "gaps, and not zeros"),
    ],
)
def test_any_query(prometheus, query, rate, said):
    history = load_history(prometheus=prometheus, query=query)
    assert history.rates["requests"]["all"].dropna().to_numpy() == pytest.approx(rate, rel=0.05)
    assert said in " ".join(history.notes) and list(history.rates) == ["requests"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"query": "sum(rate("}, "parse error"),
        ({"query": "no_such_metric"}, "gives no values"),
        ({"query": "0 / 0"}, "gives no values"),
        ({"by": "tenant"}, "No series has the label tenant"),
        ({"selector": "job=~("}, "--selector takes label matchers"),
        ({"start": "2020-01-01", "end": "2020-01-02"}, "has no samples of vllm:request_success_total"),
    ],
)
def test_mistakes_are_named(prometheus, options, said):
    with pytest.raises(InputError, match=said):
        load_history(prometheus=prometheus, **options)


def test_the_synthesised_scenario_has_the_peak_rate_and_the_lengths(prometheus, tmp_path):
    text = synthesised_scenario(load_history(prometheus=prometheus, dialect="vllm", by="model_name"))
    assert "Synthesised" in text
    (tmp_path / "s.yaml").write_text(text)
    replayer.compose(tmp_path / "s.yaml", out=tmp_path / "plan.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "plan.jsonl").read_text().splitlines()]
    assert len(rows) == pytest.approx(7 * HOUR, rel=0.03)
    assert sum(row["tenant"] == ODD_NAME for row in rows) == pytest.approx(HOUR, rel=0.06)
    for side, true in ("input_tokens", PROMPTS), ("output_tokens", ANSWERS):
        shares = [0.1, 0.5, 0.9, 0.99]
        assert np.quantile([row[side] for row in rows], shares) == pytest.approx(true.ppf(shares), rel=0.06)


def test_the_recording_rules_pass_promtool():
    for words in "check rules rules.yml", "test rules rules.test.yml":
        done = subprocess.run(["promtool", *words.split()], cwd=RULES, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_profile_reads_prometheus_and_its_scenario_runs(prometheus, tmp_path, charts):
    flags = "--prometheus", prometheus, "--dialect", "vllm", "--by", "model_name"
    done = command("profile", *flags, "--out", tmp_path / "profile", "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    seen_rps = (wave(END) - wave(HOLE[1]) + wave(HOLE[0])) / (2 * DAY - HOLE[1] + HOLE[0]) + 1
    assert result["rate_rps"] == pytest.approx(seen_rps, rel=0.003)  # zeros for the gap would take 4% off
    assert result["gap_cv"] is None and (tmp_path / "profile" / "report.html").exists()
    run = replayer.run(tmp_path / "profile" / "scenario.yaml", window="0..2m", virtual=True, out=tmp_path / "run")
    assert run.offered_rps == pytest.approx(7, rel=0.12)


def test_drift_finds_the_shift_in_prometheus(prometheus, tmp_path):
    done = command("drift", "--prometheus", prometheus, "--dialect", "tgi", "--step", "1h", "--json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (change,) = json.loads(done.stdout)["changes"]
    assert change["index"] == (SHIFT - START) // HOUR
    assert (change["before"], change["after"]) == pytest.approx((2, 3), rel=0.01)
