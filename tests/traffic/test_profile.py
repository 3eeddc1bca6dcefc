"""`profile`, on files."""

import json
import shlex
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import replayer
from replayer.core.history import History
from replayer.traffic.profile.result import Event
from replayer.traffic.profile.synthesis import synthesised_event
from tests.traces.graphs import as_published

# Rows, duration, rate, input and output percentiles, gap CV, the busiest minute's start and count, and hit tokens.
REFERENCE = {
    "azure-2023/*_code.csv": "8819 3435.948 2.5667 1469 7303.3 7436 13 90 251.46 13.1513 569.018 723",
    "azure-2023/*_conv.csv": "19366 3501.722 5.5304 1020 4083 4142 129 451 601 1.0942 1842.878 522",
    "mooncake/*": "12031 3536.999 3.4015 6909 39550.5 85400.4 350 698 1118.5 3.0337 2472.000 260 54098411 144793823",
    "qwen-bailian/*": "24 28.019 0.85656 749.5 6246.6 6888.73 271 891.5 916.47 0.9379 0.000 24 5040 35220",
    "burstgpt/burstgpt3_*": "57 14736.000 0.0038681 252 2483 5831.84 175 797 869.48 1.5926 8691.000 4",
    "burstgpt/burstgpt_*": "102 28824.000 0.0035387 544.5 1739 1906.33 268 576 646.8 2.8473 209.000 4",
    "weka*/*02.json": "33 2074.000 0.015911 43773 67250 69555 321 1551.8 2305.08 2.3849 145.000 6 1409280 1508817",
    "weka*/*12.json": "14 199.000 0.070352 52436 64354 65030 230 648.35 1179.27 0.6356 0.000 6 583744 649460",
    "weka*/*14.json": "121 17671.000 0.0068474 126214 148224 151434.6 275 1174 4358.2 7.2845 670 5 12009600 12603006",
    "weka*/*15.json": "48 1615.000 0.029721 46192 66988.95 68895.18 289.5 643.95 658.78 1.9814 163 5 2153280 2224116",
    "weka*/*28.json": "66 1415.000 0.046643 44112 66073.25 67239.05 246 453 706.45 1.1092 419.000 6 2873216 2972060",
}
TOKEN_SUMS = {"azure-2023/*_code.csv": (18_059_974, 245_896), "azure-2023/*_conv.csv": (22_361_870, 4_088_665)}


def percentiles(found):
    return [getattr(side, name) for side in (found.input_tokens, found.output_tokens) for name in ("p50", "p95", "p99")]


@pytest.mark.parametrize("pattern", REFERENCE)
def test_reference_figures(public_traces, tmp_path, pattern):
    (file,) = public_traces.glob(pattern)
    found = replayer.profile(as_published(file), out=tmp_path, window="busiest:60s")
    figures = [float(text) for text in REFERENCE[pattern].split()]
    assert (found.requests, found.busiest.requests) == (figures[0], figures[11])
    assert (found.duration_s, found.busiest.start_s) == approx((figures[1], figures[10]), abs=5e-4)
    assert found.rate_rps == approx(figures[2], rel=5e-5)
    assert percentiles(found) == approx(figures[3:9], abs=5e-3)
    assert found.gap_cv == approx(figures[9], abs=5e-5)
    assert found.prefix_hit_rate == (figures[12] / figures[13] if figures[12:] else None)
    assert sum(bucket.requests for bucket in found.token_buckets) == found.requests
    if pattern in TOKEN_SUMS:
        rates = np.array([found.input_tokens_per_s, found.output_tokens_per_s])
        assert rates * found.duration_s == approx(TOKEN_SUMS[pattern], abs=0.01)


def test_lengths_without_times(public_traces, tmp_path):
    found = replayer.profile(next(public_traces.glob("vidur/*.csv")), out=tmp_path)
    assert (found.requests, found.rate_rps, found.busiest) == (28_257, None, None)
    assert percentiles(found) == approx([2730, 3813, 3933.44, 167, 736.2, 3271.32], abs=5e-3)


def test_servegen_reference_figures(public_traces, tmp_path):
    found = replayer.profile(public_traces / "servegen/m-small", out=tmp_path)
    assert (found.rate_rps, found.busiest.rate_rps) == approx((1174.404, 3879.508), abs=5e-4)
    assert (found.busiest.start_s, sum(group.members for group in found.groups["tenant"])) == (1_023_600, 43)
    largest = {group.name: round(100 * group.request_share, 2) for group in found.groups["tenant"][:3]}
    assert largest == {"chunk-5": 29.88, "chunk-38": 21.90, "chunk-17": 10.72}
    hours = np.array(found.hour_of_day_rps)
    assert (hours.argmin(), hours.argmax(), hours.min(), hours.max()) == approx((5, 20, 775.2, 1709.4), abs=0.05)
    assert next(x.correlation for x in found.burstiness.autocorrelation if x.lag_s == 86400) == approx(0.530, abs=5e-4)


@pytest.fixture
def launch(tmp_path):
    """Twenty minutes at 2 requests/s, and 3,000 more between the tenth and the fifteenth."""
    times_ms = np.sort(np.append(np.arange(0, 1_200_000, 500), np.arange(600_050, 900_000, 100)))
    tenants = np.where(times_ms % 500, "<script>[bold]", "steady")
    rows = pd.DataFrame({"timestamp_ms": times_ms, "tenant": tenants, "input_tokens": 50, "output_tokens": 5})
    rows.to_csv(tmp_path / "my trace.csv", index=False)
    (tmp_path / "events.csv").write_text("Name;Start;End\n../<b>launch;10m;15m\n")
    return tmp_path / "my trace.csv"


@pytest.mark.parametrize(("parts", "piped"), [(1, False), (2, False), (1, True)])
def test_the_scenarios_that_it_names_replay_the_traffic(launch, tmp_path, monkeypatch, parts, piped):
    column = "time=when" if parts > 1 else None
    rows, files = pd.read_csv(launch), [tmp_path / f"part {i}.csv" for i in range(parts)]
    for i, file in enumerate(files):
        rows[i::parts].rename(columns={"timestamp_ms": "when"} if column else {}).to_csv(file, index=False)
    options = {"out": tmp_path / "out", "events": tmp_path / "events.csv", "time_unit": column and "ms"}
    with launch.open() as stream:
        monkeypatch.setattr(sys, "stdin", stream)
        found = replayer.profile("-" if piped else files, column=column, **options)
    (event,) = found.events
    assert (event.multiplier, event.causes[0].name) == (6, "<script>[bold]")
    assert len(replayer.compose(event.scenario).rows) == 3000 + 2 * 330
    _, _, file, *flags = shlex.split(found.next_command)
    window = flags[1] if flags[0] == "--window" else None
    assert len(replayer.compose(file, window=window).rows) == 3000 + 2 * 600


def test_an_event_in_a_history_is_synthesised_whole(tmp_path):
    rates = pd.DataFrame({"a": [1.0] * 30 + [4.0] * 30, "b": 0.5})
    rates.iloc[40] = np.nan
    event = Event("sale", 3000, 18_000, 300, 1.5, 4.5, 3, None, None, [], [])
    (tmp_path / "sale.yaml").write_text(synthesised_event(event, History("x", 0, 300, {"requests": rates}, "tenant")))
    counts = replayer.compose(tmp_path / "sale.yaml").rows["tenant"].value_counts()
    assert (counts["a"], counts["b"]) == approx((300 * (21 + 4 * 30), 300 * 51 * 0.5), rel=0.04)


@pytest.mark.parametrize(
    ("options", "events", "message"),
    [
        ({"time_zone": "Europe/Berln"}, None, "europe/berlin"),
        ({"time_zone": "../etc"}, None, "not a time zone"),
        ({"window": "1h..2h"}, None, "past the end"),
        ({"prometheus": "http://127.0.0.1:1"}, None, "either a file or"),
        ({"by": "model"}, None, "--by is for --prometheus"),
        ({}, "name,strat\na,5m", "Did you mean 'start'"),
        ({}, "name,start\na,2025-01-01", "has no dates"),
        ({}, "name,start\na,soon", "not a time"),
        ({}, "- {start: 2h}", "outside the traffic"),
        ({}, '[{"start": "5m", "end": "1m"}]', "must end"),
        ({}, "name,start\na,5m,more", "line 2: the header has 2 columns"),
    ],
)
def test_bad_input(launch, tmp_path, options, events, message):
    if events:
        (tmp_path / "bad").write_text(events)
    with pytest.raises(replayer.InputError, match=message):
        replayer.profile(launch, out=tmp_path / "out", events=events and tmp_path / "bad", **options)
    assert not (tmp_path / "out").exists()


def test_an_unknown_time_column_is_not_passed_over(tmp_path):
    (tmp_path / "odd.csv").write_text("zeitpunkt_x,input_tokens,output_tokens\n5,1,1\n")
    with pytest.raises(replayer.InputError, match="--column"):
        replayer.profile(tmp_path / "odd.csv", out=tmp_path)


def test_one_request_is_profiled_and_nothing_is_overwritten(tmp_path):
    (tmp_path / "one.csv").write_text("timestamp_ms,input_tokens,output_tokens\n5,0,0\n")
    found = replayer.profile(tmp_path / "one.csv", out=tmp_path)
    assert (found.requests, found.rate_rps, found.gap_cv, found.series) == (1, None, None, None)
    with pytest.raises(replayer.InputError, match="already holds"):
        replayer.profile(tmp_path / "one.csv", out=tmp_path)


def test_the_command_prints_tables_and_writes_a_safe_page(launch, tmp_path, charts):
    command = [sys.executable, "-m", "replayer", "profile", launch, "--events", tmp_path / "events.csv"]
    done = subprocess.run([*command, "--out", tmp_path / "out"], capture_output=True, text=True, check=True)
    assert "<script>[bold]" in done.stdout and "needs 24 h of traffic, and there is 20 min" in done.stdout
    saved = json.loads((tmp_path / "out/result.json").read_text())
    assert done.stderr.strip().endswith(saved["next_command"])
    assert (saved["kind"], saved["peak_rps"]["5m"], saved["peak_rps"]["1h"]) == ("profile", 12, None)
    page = (tmp_path / "out/report.html").read_text()
    assert (
        page.count("<figure") == 3
        and page.count("<svg") == 4
        and "&lt;script&gt;" in page
        and "<script" not in page
        and "<b>" not in page
    )
