"""Each estimator, on traffic whose answer is known."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from replayer.core.errors import InputError
from replayer.core.history import History
from replayer.core.tables import Trace
from replayer.traces.buckets import token_buckets
from replayer.traffic.profile.build import Scope, profile_history, profile_trace
from replayer.traffic.profile.flow import heaviest, rows_at, running_sum
from replayer.traffic.profile.mix import lengths
from replayer.workload.window import Span, busiest

DAY = 86400
MONDAY = datetime(2025, 6, 2, tzinfo=UTC).timestamp()


def arrivals(rate, duration_s, seed=0, step_s=10):
    random, starts = np.random.default_rng(seed), np.arange(0, duration_s, step_s)
    counts = random.poisson(rate(starts + step_s / 2) * step_s * np.ones(len(starts)))
    return np.sort(np.repeat(starts, counts) + random.uniform(0, step_s, counts.sum()))


def profiled(times, zone="UTC", start=None, window=None, events=(), **columns):
    """`times` may be a dict, by (label, value)."""
    if isinstance(times, dict):
        label = next(iter(times))[0]
        columns[label] = pd.Categorical(np.repeat([name for _, name in times], [len(t) for t in times.values()]))
        times = np.concatenate(list(times.values()))
    rows = pd.DataFrame({"arrival_s": times, "input_tokens": 100, "output_tokens": 10} | columns)
    rows = rows.sort_values("arrival_s", kind="stable", ignore_index=True)
    rows.loc[0, "arrival_s"] = 0.0
    return profile_trace(Trace(rows, "made up", "test", start_unix_s=start), Scope(ZoneInfo(zone), window, events))


def sampled(rates, step_s=300, zone="UTC", **more):
    frame = pd.DataFrame(rates if isinstance(rates, dict) else {"all": rates})
    history = History("made up", MONDAY + step_s, step_s, {"requests": frame}, **more)
    return profile_history(history, Scope(ZoneInfo(zone)))


def daily(t):
    return 1 + 0.5 * np.cos(2 * np.pi * (t / DAY - 14.5 / 24))


def test_poisson_has_no_burstiness():
    found = profiled(arrivals(lambda t: 9, 20_000))
    assert found.gap_cv == approx(1, abs=0.01)
    assert found.gap_ms.p95 == approx(-1000 * np.log(0.05) / 9, rel=0.02)
    assert found.burstiness.per_second_cv == approx(1 / 3, rel=0.02)
    for scale in found.burstiness.dispersion:
        assert scale.index == approx(1, abs=4 * (2 * scale.window_s / 20_000) ** 0.5)
    for lag in found.burstiness.autocorrelation:
        assert lag.correlation == approx(0, abs=4 * (lag.window_s / 20_000) ** 0.5)
    assert found.burstiness.hurst == approx(0.5, abs=0.05)
    assert (found.burstiness.doublings.count, found.baseline_rps) == (0, approx(9, rel=0.02))


def test_a_switched_poisson_process_has_its_closed_form_dispersion_and_correlation():
    random, on_rps, stay_s = np.random.default_rng(1), 4, 20
    lasts = random.exponential(stay_s, 12_000)
    starts, counts = (np.cumsum(lasts) - lasts)[::2], random.poisson(on_rps * lasts[::2])
    found = profiled(np.repeat(starts, counts) + random.random(counts.sum()) * np.repeat(lasts[::2], counts))
    mean, variance, decay = on_rps / 2, on_rps**2 / 4, 2 / stay_s

    def count_variance(w):
        return mean * w + 2 * variance / decay**2 * (decay * w - 1 + np.exp(-decay * w))

    for scale in found.burstiness.dispersion[:5]:
        assert scale.index == approx(count_variance(scale.window_s) / (mean * scale.window_s), rel=0.06)
    for lag in found.burstiness.autocorrelation[:3]:
        covariance = variance * ((1 - np.exp(-decay * lag.lag_s)) / decay) ** 2
        assert lag.correlation == approx(covariance / count_variance(lag.lag_s), abs=0.04)


def test_a_sparse_year_of_pairs_has_a_dispersion_of_two():
    found = profiled(np.repeat(np.random.default_rng(0).uniform(0, 365 * DAY, 3000), 2))
    assert [scale.index for scale in found.burstiness.dispersion[:3]] == approx([2, 2, 2], rel=0.02)


@pytest.mark.parametrize("hurst", [0.3, 0.6, 0.85])
def test_hurst_of_fractional_gaussian_noise(hurst):
    lags = np.arange(2**16 + 1.0)
    covariance = (abs(lags - 1) ** (2 * hurst) - 2 * lags ** (2 * hurst) + (lags + 1) ** (2 * hurst)) / 2
    spectrum = np.fft.fft(np.append(covariance, covariance[-2:0:-1])).real
    white = np.random.default_rng(2).normal(size=len(spectrum))
    noise = np.fft.ifft(np.sqrt(spectrum) * np.fft.fft(white)).real[: 2**16]
    assert sampled(100 + 10 * noise, step_s=1).burstiness.hurst == approx(hurst, abs=0.05)


def test_a_daily_cycle_has_its_multiplier_and_hours_and_is_not_long_memory():
    found = profiled(arrivals(lambda t: 3 * daily(t), 3 * DAY), "Asia/Kolkata", MONDAY)
    assert found.peak_multiplier == approx(1.5, rel=0.03)
    assert found.hour_of_week_rps[1][19] == approx(3 * daily(14 * 3600), rel=0.03)
    assert found.hour_of_week_rps[1][1] == approx(3 * daily(20 * 3600), rel=0.03)
    assert found.hour_of_week_rps[0][4] is None and found.hour_of_week_rps[5] == [None] * 24
    assert found.burstiness.hurst == approx(0.5, abs=0.05)
    (peak,) = found.seasons.peaks
    assert "15:30" < peak.from_time < "16:30" and peak.to_time[:2] in ("23", "00")  # 20:00, give or take four hours
    assert found.seasons.bursts == []


def test_a_part_of_a_day_does_not_tilt_the_multiplier():
    found, height = sampled(daily(300 * np.arange(396) + 150)), 0.5 * np.sinc(1 / 24)  # of an hour's mean
    assert (found.peak_multiplier, found.peak_over_valley) == approx((1 + height, (1 + height) / (1 - height)), 1e-4)
    assert sampled(daily(60 * np.arange(2000)), step_s=60).left_out["Hurst exponent"].startswith("the fit gives")


def test_a_nightly_job_is_predictable_and_a_single_surge_is_a_burst():
    week = 7 * DAY
    found = profiled(
        {
            ("tenant", "people"): arrivals(lambda t: 0.4 * daily(t), week, 1),
            ("tenant", "cron"): arrivals(lambda t: 1.0 * ((t + 600) % DAY < 1800), week, 2),
            ("tenant", "rogue"): arrivals(lambda t: 0.5 * (abs(t - 3.5 * DAY - 600) < 600), week, 3),
        },
        start=MONDAY,
    )
    nightly, afternoon = found.seasons.peaks
    assert (nightly.from_time, nightly.to_time, nightly.causes[0].name) == ("23:50", "00:20", "cron")
    assert afternoon.causes[0].name == "people"
    (burst,) = found.seasons.bursts
    assert (burst.start_s, burst.length_s, burst.causes[0].name) == (3.5 * DAY, 1200, "rogue")
    assert burst.extra_requests == approx(600, rel=0.2)


def test_noise_and_weekends_are_seldom_bursts_and_a_doubling_is_one():
    t, alarms, hits = 300 * np.arange(14 * 288), 0, 0
    for seed in range(20):
        random = np.random.default_rng(seed)
        rates = 20 * daily(t) * np.where(t // DAY % 7 < 5, 1, 0.4) * random.normal(1, 0.08, len(t))
        rates[(at := random.integers(len(t) - 2)) : at + 2] *= 2
        found = sampled(rates).seasons
        assert found.cycle == "weekdays and weekends"
        hits += (hit := any(abs(burst.start_s - t[at]) <= 300 for burst in found.bursts))
        alarms += found.burst_count - hit
    assert hits == 20 and alarms <= 3


def test_a_late_friday_night_is_no_burst():
    t = 300 * np.arange(14 * 288)
    rates = 20 * np.where((t - 7200) // DAY % 7 < 5, 1, 0.4) * np.random.default_rng(0).normal(1, 0.05, len(t))
    assert sampled(rates).seasons.bursts == []


def test_a_change_of_the_clocks_makes_no_burst():
    start = datetime(2025, 3, 24, tzinfo=UTC).timestamp()
    times = arrivals(lambda t: 0.05 + 0.5 * ((t // 3600 + np.where(t < 6 * DAY + 3600, 1, 2)) % 24 == 9), 10 * DAY)
    found = profiled(times, "Europe/Berlin", start)
    assert {(peak.from_time, peak.to_time) for peak in found.seasons.peaks} == {("09:00", "10:00")}
    assert found.seasons.bursts == []


def test_an_event_has_its_ramp_multiplier_and_spread():
    def launch(at_s, height):
        return lambda t: 20 + height * np.clip((t - at_s) / 600, 0, 1)

    regions = {"us": launch(4000, 80), "eu": launch(4600, 40), "asia": launch(0, 0)}
    times = {("region", name): arrivals(rate, 7200, len(name) + ord(name[0])) for name, rate in regions.items()}
    stated = [{"name": "launch", "start": "2025-06-02 03:00", "duration": "1h"}, {"start": "20m", "end": "40m"}]
    event, calm = profiled(times, "Europe/Berlin", MONDAY, events=stated).events
    assert (event.start_s, event.multiplier) == (3600, approx(3, rel=0.05))
    assert event.ramp_s == approx(5020 - 4090, rel=0.12)  # where 12 and 108 requests/s have been added
    assert event.ramp_rps_per_min == approx(96 / 930 * 60, rel=0.12)
    assert [(r.name, r.delay_s) for r in event.regions] == [("us", 0), ("eu", approx(600, abs=60)), ("asia", None)]
    assert event.regions[0].share == approx(80 * 2900 / (80 * 2900 + 40 * 2300), abs=0.02)
    assert calm.ramp_s is None


def test_groups_and_long_prompts():
    tenants = ["a"] * 60 + ["b"] * 31 + ["c"] * 5 + ["d"] * 3 + [None]
    inputs = [32_768] * 98 + [40_000] * 2
    found = profiled(np.arange(100.0), tenant=pd.Categorical(tenants), input_tokens=inputs, stream=[True, False] * 50)
    assert [(g.name, g.requests, g.members) for g in found.groups["tenant"]] == [
        ("a", 60, 1),
        ("b", 31, 1),
        ("long tail", 9, 3),
    ]
    assert (found.long_prompts.request_share, found.streaming_share) == (0.02, 0.5)
    assert found.long_prompts.input_token_share == approx(80_000 / sum(inputs))
    assert (found.busiest.start_s, found.busiest_by_tokens.start_s) == (0, 40)
    assert found.burstiness.hurst is None and "Hurst exponent" in found.left_out


def test_doublings_and_a_window():
    times = np.concatenate([300 * (i + np.arange(n) / n) for i, n in enumerate([10, 20, 39, 0, 5, 50, 1])])
    twice = profiled(times).burstiness.doublings
    assert (twice.count, twice.pairs, twice.largest_ratio) == (2, 5, approx(10))
    part = profiled(times, window=Span(300, 900))
    assert (part.requests, part.duration_s, part.busiest.start_s) == (59, 600, approx(600, abs=8))


def test_gaps_in_a_history_are_not_zeros():
    rates = np.full(4 * 288, 10.0)
    rates[300:400] = np.nan
    edges, counts = np.array([100, 200, np.inf]), np.array([25.0, 72, 3])
    found = sampled({"a": 0.8 * rates, "b": 0.2 * rates}, label="region", lengths={"input_tokens": (edges, counts)})
    assert (found.rate_rps, found.baseline_rps, found.peak_over_valley) == approx((10, 10, 1))
    assert found.series.rate_rps[299:401] == [10, *[None] * 100, 10]
    assert (found.seasons.bursts, found.burstiness.doublings.count, found.gap_cv) == ([], 0, None)
    assert [(g.rate_rps, g.peak_rps["1h"]) for g in found.groups["region"]] == [approx((8, 8)), approx((2, 2))]
    assert found.peak_rps["1m"] is None and found.output_tokens_per_s is None
    assert (found.input_tokens.p50, found.input_tokens.p99) == (
        approx(100 * 2 ** (0.6745 / (0.6745 + 1.8808)), rel=1e-4),
        None,
    )


def test_the_quick_searches_agree_with_plain_ones():
    random = np.random.default_rng(3)
    for _ in range(40):
        at_us = np.cumsum(np.rint(random.gamma(random.uniform(0.1, 5), 3, random.integers(1, 400))))
        tokens, length_us = random.integers(0, 10 ** random.integers(1, 10), len(at_us)), random.integers(1, 900)
        assert at_us[heaviest(at_us, length_us)[0]] == round(busiest(at_us / 1e6, length_us / 1e6).start_s * 1e6)
        most = max(tokens[(at_us >= at) & (at_us < at + length_us)].sum() for at in at_us)
        assert tokens[slice(*heaviest(at_us, length_us, running_sum(tokens)))].sum() == most
        spread = lengths(tokens)[0]
        assert [spread.p50, spread.p95, spread.p99] == approx(np.percentile(tokens, (50, 95, 99)))
        found = profiled(at_us, input_tokens=tokens, output_tokens=tokens[::-1] % 7)
        sizes = token_buckets(tokens, tokens[::-1] % 7).value_counts()
        assert {bucket.name: bucket.requests for bucket in found.token_buckets} == dict(sizes[sizes > 0])
    at_us, keys = (np.sort(random.integers(0, 9000, size)).astype(float) for size in (20_000, 7000))
    assert (rows_at(at_us, keys) == np.searchsorted(at_us, keys)).all()


def test_a_stray_timestamp_is_refused():
    with pytest.raises(InputError, match="stray timestamp"):
        profiled(np.array([0, 1.7e9, 1.7e9 + 1]))
