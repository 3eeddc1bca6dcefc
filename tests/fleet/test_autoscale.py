import numpy as np
import pytest
import yaml
from msgspec.structs import replace

from replayer.core.errors import InputError
from replayer.fleet.autoscale.files import policy_files
from replayer.fleet.autoscale.hpa import Hpa
from replayer.fleet.autoscale.page import policy_tables
from tests.policies import MEASURED, MONDAY, history, office, policy_for


def crons(policy):
    triggers = yaml.safe_load(policy_files(policy)["keda.yaml"])["spec"]["triggers"]
    return {
        tuple(t["metadata"][k] for k in ("start", "end", "desiredReplicas")) for t in triggers if t["type"] == "cron"
    }


def test_thresholds_come_from_the_curve():
    assert policy_for(supply=MEASURED | {"waiting": 2.3}).targets == {"ongoing": 20, "waiting": 3, "kv_usage": 0.85}
    assert policy_for(supply={"latency_s": 30}).targets["ongoing"] == 300  # Little's law


def test_plain_numbers_scale_on_the_rate_and_say_what_is_missing():
    policy = policy_for(supply={})
    assert policy.targets["rate"] == 10
    assert (policy.warm_pool, policy.min_replicas, policy.max_replicas) == (None, 2, 6)
    assert {"Warm pool", "Pre-warming", "Latency and burn rate alerts"} < set(policy.left_out)
    assert set(policy_files(policy)) == {"hpa.yaml", "keda.yaml", "prometheus-rules.yaml"}
    assert "no history" in str(policy_tables(policy, None))


@pytest.mark.parametrize(("cold_start", "minutes"), [("0", 10), ("225s", 15), ("1h", 30)])
def test_the_cool_down_stays_within_10_to_30_minutes(cold_start, minutes):
    assert policy_for(cold_start=cold_start).cool_down_s == 60 * minutes


@pytest.mark.parametrize("step_s", [10, 60, 600])
def test_the_warm_pool_holds_a_ramps_rise_over_the_lead_time(step_s):
    # 0.09 requests/s more each second, for 300 s, is 27 requests/s: three replicas.
    ramp = history((0.09 * np.arange(0, 7200, step_s)).tolist(), step_s)
    policy = policy_for(ramp, replicas=66, cold_start="225s")
    assert (policy.lead_s, policy.warm_pool, policy.min_replicas) == (300, 3, 5)


def test_a_long_window_does_not_flatten_a_step():
    step = replace(history([10.0] * 60 + [40.0] * 60), window_s=1800)
    assert policy_for(step).warm_pool == 3


def test_a_gap_in_the_history_is_no_rise():
    assert policy_for(history([40.0] * 30 + [None] * 30 + [40.0] * 30)).warm_pool == 0
    assert policy_for(history([40.0])).warm_pool is None


def test_a_daily_peak_is_prewarmed_a_lead_time_early_and_needs_no_warm_pool():
    policy = policy_for(history(office(3)), cold_start="225s")
    assert crons(policy) == {("55 8 * * *", "0 17 * * *", "6")}
    assert policy.warm_pool == 0


def test_a_peak_across_midnight_is_one_peak():
    policy = policy_for(history(office(4), start_unix_s=MONDAY + 12 * 3600), cold_start="225s")
    assert crons(policy) == {("55 20 * * *", "0 5 * * *", "6")}


def test_three_weeks_show_that_weekends_are_quiet():
    policy = policy_for(history(office(21, weekends=False)), cold_start="225s")
    assert crons(policy) == {(f"55 8 * * {day}", f"0 17 * * {day}", "6") for day in range(1, 6)}


@pytest.mark.parametrize(
    ("demand", "why"),
    [
        (history(office(2)), "3 days"),
        (history(office(3), start_unix_s=None), "no dates"),
        (history(office(1) + office(3, busy_rps=10.0)), "No hour regularly"),
    ],
)
def test_what_is_not_predictable_is_not_prewarmed(demand, why):
    policy = policy_for(demand)
    assert not policy.prewarm
    assert why in policy.left_out["Pre-warming"]


def test_slos_are_watched_as_far_as_the_server_allows():
    slos = ("ttft:p99=800ms", "e2e:p90=10s", "errors=1%", "ttft:p99=1s@gold")
    policy = policy_for(supply=MEASURED | {"slo": slos})
    ttft, e2e = policy.watches
    assert (ttft.edge_s, [burn.miss_share for burn in ttft.burns]) == (0.75, [0.144, 0.06, 0.01])
    assert (e2e.edge_s, [burn.miss_share for burn in e2e.burns]) == (10, [0.6, 0.1])
    assert ["800ms" in note for note in policy.notes] == [True]
    assert {"Alerts on errors=1%", "Alerts on ttft:p99=1s@gold"} < set(policy.left_out)


@pytest.mark.parametrize(
    "settings",
    [
        {"cold_start": "5"},
        {"cold_start": "2d"},
        {"cool_down": "2h"},
        {"min_replicas": 9, "max_replicas": 3},
        {"deployment": "My LLM"},
        {"namespace": "a\n"},
        {"ray_app": "app"},
        {"selector": "job"},
        {"selector": "job=a,le=1"},
        {"selector": "__address__=a"},
        {"prometheus_address": "prometheus:9090"},
        {"prometheus_address": "http://me:secret@127.0.0.1:9090"},
    ],
)
def test_bad_settings_name_their_flag(settings):
    with pytest.raises(InputError, match=f"--{next(iter(settings)).replace('_', '-')}") as caught:
        policy_for(**settings)
    assert "secret" not in str(caught.value)


def sizes(policy, start, ongoing):
    hpa = Hpa(policy, start)
    return [hpa.sync(15 * (i + 1), {"ongoing": n, "waiting": 0, "kv_usage": 0}) for i, n in enumerate(ongoing)]


def test_hpa_follows_kubernetes_documented_rules():
    policy = policy_for(replicas=100, spare=0, cool_down="10m")
    assert sizes(policy, 10, [400]) == [20]  # twice the target doubles the replicas
    assert sizes(policy, 10, [218] * 5) == [10] * 5  # within the tolerance
    assert sizes(policy, 1, [1000] * 5) == [5, 10, 20, 40, 50]  # four pods or a doubling
    assert sizes(policy, 10, [100] * 41) == [10] * 39 + [5] * 2  # the stabilisation window
    assert sizes(policy_for(replicas=100, spare=1, warm_pool=2), 10, [400]) == [20]
    assert sizes(policy_for(replicas=100, spare=1, warm_pool=2), 15, [400]) == [23]
