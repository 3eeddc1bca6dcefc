import json

import numpy as np
import pandas as pd
import pytest

import replayer
from replayer.core.history import Series
from replayer.traffic.drift.changes import find_changes
from tests.helpers import command
from tests.support.series import WEEK, traffic


def test_the_trade_deficit_changed_in_june_and_november(public_traces):
    done = command(
        "drift",
        public_traces / "changepoint/us_trade_deficit_1987_1988.csv",
        "--value",
        "deficit_billion_usd",
        "--json",
    )
    june, november = json.loads(done.stdout)["changes"]
    assert (june["index"], june["at"], june["interval"], november["index"]) == (5, "1987-06", [4, 6], 10)
    assert 0.905 < june["confidence"] < 0.93 and november["confidence"] > 0.99 and november["interval"] == [10, 10]
    assert (june["before"], june["after"], november["after"]) == pytest.approx((11.82, 14.32, 10.2))


@pytest.mark.parametrize("options", [{}, {"method": "taylor", "confidence": 0.95}, {"ranks": True}])
def test_the_nile_changed_in_1899(public_traces, options):
    (change,) = replayer.drift(public_traces / "changepoint/nile.csv", value="volume", **options).changes
    assert (change.index, change.at, change.before, change.after) == (28, "1899", 1097.75, pytest.approx(849.9722))


@pytest.mark.parametrize("dated", [True, False])
def test_cycles_and_wander_are_not_shifts_and_a_week_at_ten_percent_is(dated):
    calm = [find_changes(traffic(seed, dated=dated)) for seed in range(30)]
    assert {len(found.cycle.shape) for found in calm} == {WEEK} and sum(bool(found.changes) for found in calm) <= 6
    up, down = find_changes(traffic(99, shifted=range(700, 700 + WEEK), dated=dated), 0.95).changes
    assert (up.index, down.index) == pytest.approx((700, 868), abs=48)
    assert up.after / up.before == pytest.approx(1.1, abs=0.03)


def test_shuffling_alone_would_cry_wolf():
    assert find_changes(traffic(0, weeks=1), method="taylor").changes


def test_gaps_keep_their_rows_and_ranks_ignore_an_outlier():
    values = np.random.default_rng(0).normal(0, 1, 60) + 6 * (np.arange(60) >= 40)
    values[[3, 4]], values[10] = np.nan, 1e6
    assert [change.index for change in find_changes(Series("x", values), 0.99, ranks=True).changes] in ([39], [40])


@pytest.mark.parametrize("size", [20, 500])
def test_a_series_without_noise(size):
    assert not find_changes(Series("x", np.full(size, 0.1))).changes
    (change,) = find_changes(Series("x", np.where(np.arange(size) < size // 2, 0.1, 0.3))).changes
    assert (change.index, change.interval) == (size // 2, (size // 2, size // 2))


@pytest.mark.parametrize("method", ["online", "window"])
def test_a_watch_keeps_its_state_and_raises_an_alarm(tmp_path, method):
    series = traffic(1, weeks=10, shifted=range(9 * WEEK, 10 * WEEK))
    table = pd.DataFrame({"time": pd.to_datetime(series.unix_s, unit="s"), "rps": series.values})

    def call(start, end, state="state.json"):
        table[start:end].to_csv(tmp_path / "s.csv", index=False)
        return replayer.drift(
            tmp_path / "s.csv", value="rps", watch=tmp_path / state, method=method, false_alarm_every="365d"
        ).watch

    assert call(0, 8 * WEEK).began and call(0, 8 * WEEK, "at-once.json").began
    calm = [call(end - 100, end) for end in range(8 * WEEK + 24, 9 * WEEK + 1, 24)]
    assert [(each.new_points, each.alarms) for each in calm] == [(24, [])] * 7
    assert call(0, 9 * WEEK, "at-once.json").statistic == calm[-1].statistic
    assert call(0, 10 * WEEK, "at-once.json").alarms[0].direction == "up"
    assert command("drift", tmp_path / "s.csv", "--value", "rps", "--watch", tmp_path / "state.json").returncode == 1


@pytest.fixture(scope="module")
def onboarding(tmp_path_factory):
    """Four weeks at 0.05 requests/s, with a tenant of 0.025 more and thrice the tokens from the fourth on."""
    random, parts = np.random.default_rng(0), []
    for tenant, rate, first_day, tokens in ("old", 0.05, 0, 100), ("</script><b>x", 0.025, 21, 300):
        times_s = random.uniform(first_day * 86_400, 28 * 86_400, int(rate * (28 - first_day) * 86_400))
        rows = {"timestamp_ms": (1000 * (times_s + 1_772_323_200)).astype(int), "tenant": tenant}
        parts.append(pd.DataFrame(rows | {"input_tokens": tokens, "output_tokens": tokens}))
    path = tmp_path_factory.mktemp("drift") / "trace.parquet"
    pd.concat(parts).to_parquet(path)
    return path


@pytest.mark.parametrize(
    ("value", "before", "after"),
    [("rate", 0.05, 0.075), ("tokens", 10, 25), ("output-length", 100, 166.7), ("tenant-share", 0, 1 / 3)],
)
def test_each_figure_of_a_trace_shifts_when_a_tenant_arrives(onboarding, value, before, after):
    (change,) = replayer.drift(onboarding, value=value, tenant="</script><b>x", confidence=0.99).changes
    assert change.at == "2026-03-22 00:00" and (change.before, change.after) == pytest.approx((before, after), rel=0.01)


def test_the_page_for_a_new_tenant_says_resize_or_hold(onboarding, tmp_path, charts):
    options = {"since": "2026-03-22", "tenant": "</script><b>x", "peak_window": "6h", "capacity_rps": 0.036}
    since = replayer.drift(onboarding, replicas=2, out=tmp_path / "out", **options).since
    assert (since.decision, since.replicas_needed, since.before.tenant_request_share) == ("resize", 3, 0)
    assert (since.after.tenant_request_share, since.after.tenant_token_share) == pytest.approx((1 / 3, 0.6), abs=0.005)
    assert since.growth_interval[0] < 0.5 < since.growth_interval[1] and since.after.gap_cv == pytest.approx(
        1, abs=0.02
    )
    html = (tmp_path / "out" / "report.html").read_text()
    assert "Resize to 3" in html and "<svg" in html and "<b>x" not in html
    assert replayer.drift(onboarding, replicas=3, out=tmp_path / "more", **options).since.decision == "hold"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"confidence": 90}, "--confidence"),
        ({"tenant": "olde"}, "Did you mean 'old'"),
        ({"since": "2020-01-01"}, "five steps"),
        ({"since": "March"}, "not a date"),
        ({"step": "30d"}, "Choose another --step"),
        ({"capacity_rps": 3}, "only with --since"),
        ({"since": "2026-03-22", "capacity_rps": 0}, "--capacity-rps"),
        ({"since": "2026-03-22", "replicas": 0}, "--replicas"),
        ({"since": "2026-03-22", "peak_window": "0"}, "--peak-window must be above zero"),
        ({"since": "2026-03-22", "watch": "w.json"}, "only one"),
        ({"watch": "w.json", "method": "taylor"}, "cannot be used with --watch"),
        ({"watch": "w.json", "shift": 0}, "--shift must be above zero"),
        ({"watch": "no/folder/w.json"}, "no such folder"),
        ({"method": "online"}, "cannot be used without --watch"),
        ({"seed": -1}, "--seed"),
        ({"long_prompt": 0}, "--long-prompt"),
        ({"step": "0"}, "--step must be above zero"),
        ({"confidense": 0.9}, "Did you mean 'confidence'"),
    ],
)
def test_a_mistake_names_its_cause(onboarding, options, cause):
    with pytest.raises(replayer.InputError, match=cause):
        replayer.drift(onboarding, **options)


def test_two_days_are_enough_to_see_the_daily_cycle():
    hours = np.arange(0, 48, 0.25)
    values = 100 + 40 * np.sin(2 * np.pi * hours / 24) + np.random.default_rng(0).normal(0, 1, len(hours))
    found = find_changes(Series("x", values, 3600 * hours))
    assert (found.changes, len(found.cycle.shape)) == ([], 96)


def test_a_spike_is_no_shift():
    values = np.random.default_rng(0).normal(100, 5, 300)
    values[200] = 2000
    assert not find_changes(Series("x", values), 0.95).changes


def test_the_cycle_does_not_absorb_a_doubling_on_the_last_day():
    for seed in range(5):
        series = traffic(seed, weeks=4)
        series.values[-24:] *= 2
        assert find_changes(series).changes[-1].index == pytest.approx(4 * WEEK - 24, abs=2)


@pytest.mark.parametrize("multiplies", [True, False])
@pytest.mark.parametrize(("start", "after"), [(400, 200), (300, 150), (336, 70)])
def test_one_clean_step_under_a_cycle_is_one_shift(multiplies, start, after):
    hours = np.arange(4 * WEEK)
    level, swing = np.where(hours < start, 100, after), np.sin(2 * np.pi * hours / 24)
    values = level * (1 + 0.4 * swing) if multiplies else level + 40 * swing
    assert [change.index for change in find_changes(Series("x", values, 3600.0 * hours)).changes] == [start]


def test_quiet_weekends_are_no_growth(tmp_path):
    random = np.random.default_rng(0)
    times_s = random.uniform(0, 12 * 86_400, 100_000)
    times_s = times_s[(times_s // 86_400 % 7 < 5) | (random.random(len(times_s)) < 0.4)] + 1_772_409_600  # a Monday
    rows = {"timestamp_ms": (1000 * times_s).astype(int), "input_tokens": 9, "output_tokens": 9}
    pd.DataFrame(rows).to_parquet(tmp_path / "t.parquet")
    since = replayer.drift(tmp_path / "t.parquet", since="2026-03-09", out=tmp_path / "out").since
    assert since.growth == pytest.approx(0, abs=0.02) and since.projected_peak_rps <= 1.001 * max(
        since.before.peak_rps, since.after.peak_rps
    )


@pytest.mark.parametrize("levels", [[100, 200, 100, 200, 100], [100, 150, 200, 250, 300]])
def test_many_plain_steps_do_not_hide_each_other(levels):
    values = np.repeat(levels, 12) + np.random.default_rng(0).normal(0, 3, 60)
    assert [change.index for change in find_changes(Series("x", values), 0.95).changes] == [12, 24, 36, 48]
