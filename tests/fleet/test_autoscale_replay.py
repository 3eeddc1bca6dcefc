"""Each replica here serves one request at a time, in a fixed time, so the right answers can be worked out by hand."""

import numpy as np
import pandas as pd
import pytest

from replayer.core.settings import Replica, Timing
from replayer.core.slo import parse_slos
from replayer.core.tables import Plan
from replayer.fleet.autoscale.page import policy_tables
from replayer.fleet.autoscale.replay import replay_policy
from replayer.fleet.charts import scaling_chart
from replayer.report.charts.render import svg
from replayer.simulator.hardware import configure
from tests.policies import history, office, policy_for


def replayed(rates_rps, service_s, **settings):
    """A rate for each minute, evenly spaced. A replica runs at half of what it can do."""
    costs = dict.fromkeys(Timing.__struct_fields__, 1e-6) | {"overhead_ms": 20 * service_s}
    config = configure(Replica(timing=Timing(**costs), max_num_seqs=1))
    counts = np.append(0, np.cumsum(rates_rps) * 60)
    due_s = np.interp(np.arange(round(counts[-1])) + 0.4, counts, 60 * np.arange(len(counts)))
    labels = pd.Categorical(["a"] * len(due_s))
    rows = pd.DataFrame({"due_s": due_s, "input_tokens": 8, "output_tokens": 50, "stream": True})
    plan = Plan(rows.assign(client=labels, tenant=labels), 60 * len(rates_rps))
    supply = {"capacity_rps": 1 / service_s, "utilization": 0.5, "latency_s": service_s, "gpus": 2}
    policy = policy_for(history(rates_rps), supply, replicas=8, spare=0, cool_down="10m", **settings)
    slos = parse_slos([f"e2e:p99={2 * service_s}s"])
    return replay_policy(policy, plan, config, slos, lambda _: None)


def test_steady_load_keeps_the_replicas_that_it_needs():
    found = replayed([2.0] * 60, 1)
    assert (found.autoscaled.replica_hours, found.autoscaled.gpu_hours, found.fixed.gpu_hours) == (4, 8, 16)
    assert (found.autoscaled.attainment, found.cold_starts) == (1, 0)
    assert "meets the SLO (100% of requests within it) on 8 GPU-hours, 50% fewer" in found.answer
    assert "A fixed fleet of 4 would hold" in found.notes[0]


def test_a_step_down_is_followed_after_the_cool_down():
    found = replayed([4.0] * 20 + [1.0] * 40, 1)
    # Eight replicas for 20 + 10 minutes and two for 30, give or take the minute that the signal is a mean over.
    assert found.autoscaled.replica_hours == pytest.approx(5, abs=0.1)
    assert sum(moment.replicas for moment in found.timeline) / len(found.timeline) == pytest.approx(5, abs=0.1)


@pytest.mark.slow
def test_a_step_up_misses_until_new_replicas_have_started(charts):
    step = [1.0] * 20 + [4.0] * 40
    found = replayed(step, 1, cold_start="5m", warm_pool=0)
    first_paid, first_serving = (
        next(m.time_s for m in found.timeline if getattr(m, name) > 2) for name in ("replicas", "serving")
    )
    assert (first_paid, first_serving - first_paid) == (1215, 300)
    # Two replicas get 4 requests/s for the 315 s until others serve, and all but the first few wait too long.
    assert (1 - found.autoscaled.attainment) * found.requests == pytest.approx(4 * 315, rel=0.03)
    assert (found.autoscaled.verdict, found.fixed.verdict, found.cold_starts) == ("fail", "pass", 6)
    assert "--warm-pool" in policy_tables(policy_for(), found)[-1].note
    assert all("Fixed fleet" in svg(scaling_chart(found, width_px)) for width_px in (780, 290))
    assert replayed(step, 1, cold_start="5m").autoscaled.attainment == 1  # with the derived warm pool


def test_prewarming_meets_a_daily_cycle_without_a_miss():
    found = replayed(office(3, busy_rps=4 / 60, quiet_rps=1 / 60), 60, cold_start="225s")
    # Each day, eight replicas from 08:55 to 17:10 and two otherwise.
    assert found.autoscaled.replica_hours == pytest.approx(3 * (8 * 8.25 + 2 * 15.75), rel=0.01)
    assert (found.autoscaled.attainment, found.fixed.replica_hours, found.cold_starts) == (1, 576, 18)
