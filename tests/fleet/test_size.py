import json
import re
import shutil
from datetime import date, timedelta
from itertools import product
from pathlib import Path

import msgspec
import numpy as np
import pytest

import replayer
from replayer.core.settings import Timing
from replayer.fleet.charts import demand_chart
from replayer.fleet.cost import charges
from replayer.fleet.demand import Tenant
from replayer.fleet.inputs import load_replica
from replayer.report.document import Table, describe
from tests.helpers import command, write_trace

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def size(tmp_path):
    return lambda *result, **options: replayer.size(
        *result, out=tmp_path / f"plan-{len(list(tmp_path.iterdir()))}", **options
    )


def day(path, scale=1, inputs=100):
    """Ten minutes at 4 requests/s from the east, and in minutes 6 and 7 16 more from the west."""
    east = [(250 * i / scale, inputs, 10, {"tenant": "a", "region": "east"}) for i in range(2400 * scale + 1)]
    west = [(360_000 + 62.5 * i, inputs, 10, {"tenant": "=1+1", "region": "west"}) for i in range(1920)]
    return write_trace(path, east + west)


@pytest.mark.parametrize(
    ("peak", "capacity", "utilization", "spare", "replicas"),
    [(2097.22, 500, 0.5, 0, 9), (20, 3, 1, 1, 8), (2.1, 1, "70%", 0, 3), (0.3, 0.1, 1, 2, 5)],
)
def test_the_formula(size, peak, capacity, utilization, spare, replicas):
    assert size(peak_rps=peak, capacity_rps=capacity, utilization=utilization, spare=spare).replicas == replicas


def test_the_command_shows_its_arithmetic(tmp_path):
    flags = "--peak-rps 20 --capacity-rps 3 --utilization 1 --spare 1 --mean-e2e 30s"
    done = command("size", *flags.split(), "--out", tmp_path)
    text = " ".join(done.stdout.split())
    assert done.returncode == 0 and json.loads((tmp_path / "result.json").read_text())["replicas"] == 8
    assert "ceil(20 / (3 x 1)) + 1 = 8" in text and "600 in flight, about 86 on each of 7" in text


def test_the_check_that_binds_is_named(size):
    plain = {"peak_rps": 20, "capacity_rps": 3, "utilization": 1, "mean_e2e": "30s", "watts": 700}
    assert size(**plain, slots=100, power_kw=5.6).sizing.binding == "the request rate"
    assert "Little's law asks for 13" in size(**plain, slots=50).answer
    assert "power limit allows only 7" in size(**plain, power_kw=5.5).answer
    memory = size(**plain, model_config="llama-3.3-70b", kv_memory_gib=40, input_tokens=1900, output_tokens=296).sizing
    # 600 requests of 2,048 tokens at 320 KiB are 375 GiB, and 85% of 40 is 34.
    assert (memory.kv_bytes_per_token, memory.binding, memory.cross_checks[1].replicas) == (327_680, "KV memory", 12)


def test_growth_compounds_and_the_headroom_has_a_date(size):
    plan = size(peak_rps=100, capacity_rps=80, utilization=1, spare=0, growth="100%", lead_time="30d")
    assert [(case.rate_rps, case.replicas) for case in plan.sizing.cases] == [(100, 2), (200, 3)]
    today = date.fromisoformat(plan.manifest.created[:10])
    assert plan.sizing.headroom_ends == (today + timedelta(days=37)).isoformat()  # 30 log2(2.4)
    assert plan.sizing.one_more_at_rps[3] == 240


def test_costs_include_the_reserve_and_the_retries(size):
    plain = {
        "peak_rps": 20,
        "mean_rps": 10,
        "capacity_rps": 5,
        "utilization": 1,
        "price": 7.2,
        "revenue_per_million_tokens": 4,
    }
    once, retried = (size(**plain, input_tokens=900, output_tokens=100, attempts=n).cost for n in (1, 1.3))
    # Five replicas cost a cent a second, for ten requests; at capacity they would serve 25 and earn ten cents.
    assert (once.per_successful_request, once.per_million_tokens, once.utilization) == pytest.approx((0.001, 1, 0.4))
    assert (once.break_even_utilization, retried.per_million_tokens) == pytest.approx((0.1, 1.3))


@pytest.mark.parametrize(("reserved", "spot"), list(product([0.1, 0.6, 1.1], [None, 0.3, 2])))
def test_the_split_is_the_cheapest_of_all(size, tmp_path, reserved, spot):
    options = {"capacity_rps": 2, "utilization": 1, "spare": 0, "price": 1, "peak_window": "1m"}
    options["spot_share"] = spot and 0.5
    split = size(demand=day(tmp_path / "t.jsonl"), price_reserved=reserved, price_spot=spot, **options).cost.split

    def hourly(kept, needed):
        rest = max(needed - kept, 0)
        return min(kept * reserved + n * (spot or 1) + rest - n for n in range(min(rest, needed // 2) + 1))

    assert split.per_month == pytest.approx(730 * min(0.8 * hourly(n, 2) + 0.2 * hourly(n, 10) for n in range(11)))


def test_charges_sum_to_the_bill_exactly():
    random = np.random.default_rng(0)
    for _ in range(200):
        shares, cents = random.dirichlet(np.ones(random.integers(1, 30))), int(random.integers(10**10))
        found = charges([Tenant(name="t", request_share=0, token_share=share) for share in shares], cents)
        assert sum(round(100 * each.per_month) for each in found) == cents
        assert np.abs([round(100 * each.per_month) for each in found] - shares * cents).max() < 1.1


def test_a_trace_and_its_profile_give_one_plan_with_each_region(size, tmp_path, charts):
    replayer.profile(trace := day(tmp_path / "t.jsonl"), out=tmp_path / "profile")
    options = {"capacity_rps": 3, "utilization": 1, "price": 1, "peak_window": "1m"}
    for plan in size(demand=trace, **options), size(demand=tmp_path / "profile", **options):
        assert (plan.demand.peak_rps, plan.replicas) == (20, 8)
        assert {region.name: region.replicas for region in plan.sizing.regions} == {"east": 3, "west": 7}
        assert sum(round(100 * each.per_month) for each in plan.cost.chargeback) == 8 * 73_000
    assert "=1+1" in next(tmp_path.glob("plan-*/report.html")).read_text()


@pytest.mark.slow
def test_a_measured_capacity_sets_the_window_and_warns_of_another_mix(size, tmp_path):
    steady = write_trace(tmp_path / "steady.jsonl", [(100 * i, 100, 10) for i in range(600)])
    found = replayer.capacity(steady, virtual=True, simulator={"max_num_seqs": 1}, label="price=2", out=tmp_path / "c")
    plan = size(tmp_path / "c", demand=day(tmp_path / "t.jsonl"), amplify=5)
    assert plan.demand.window_s == pytest.approx(600 / found.capacity_rps, rel=0.01) and plan.simulated
    assert plan.replicas == np.ceil(plan.demand.peak_rps / found.watermark_rps) + 1 and not plan.warnings
    assert plan.demand.peak_rps == pytest.approx(100, rel=0.02) and plan.cost.per_hour == 2 * plan.replicas
    longer = size(tmp_path / "c", demand=day(tmp_path / "long.jsonl", inputs=300), amplify=5)
    assert "token mix" in longer.warnings[0] and longer.sizing.binding == "the token formula"


def test_a_plan_goes_stale_when_its_assumptions_fail(tmp_path):
    replayer.size(demand=day(tmp_path / "t.jsonl"), capacity_rps=3, utilization=1, peak_window="1m", out=tmp_path / "p")

    def broken(trace, **options):
        return [
            each.name for each in replayer.check_size(tmp_path / "p", trace, **options).checks if each.verdict == "fail"
        ]

    assert broken(tmp_path / "t.jsonl") == [] and broken(tmp_path / "t.jsonl", attempts=1.3) == ["attempts_per_success"]
    assert broken(day(tmp_path / "long.jsonl", inputs=200)) == ["input_tokens", "input_tokens_p95"]
    done = command("size", tmp_path / "p" / "result.json", "--check", day(tmp_path / "more.jsonl", scale=2), "--json")
    assert (done.returncode, json.loads(done.stdout)["replicas_needed"]) == (1, 9) and "stale" in done.stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"peak_rps": 0}, "--peak-rps"),
        ({"capacity_rps": -1}, "--capacity-rps"),
        ({"capacity_rps": float("nan")}, "finite"),
        ({"capacity_rps": None}, "--capacity-rps"),
        ({"peak_rps": None}, "--demand"),
        ({"utilization": 50}, "--utilization"),
        ({"spare": -1}, "--spare"),
        ({"price_spot": 1}, "needs --price"),
        ({"mean_rps": 30}, "between"),
        ({"capacity_rps": 1e-8}, "over 1,000,000"),
        ({"growth": "600%"}, "--growth"),
        ({"lead_time": "4000d"}, "--lead-time"),
        ({"currency": "euros"}, "--currency"),
        ({"price": 1, "revenue_per_million_tokens": 2}, "needs --input-tokens"),
        ({"verify": True}, "A replay needs requests"),
        ({"router": "all"}, "--router is for --verify"),
        ({"verify": True, "transfer_latency": "9ms"}, "--transfer-latency is for --disaggregate"),
        ({"verify": True, "transfer_gbps": 9, "disaggregate": False}, "--transfer-gbps is for --disaggregate"),
        ({"verify": True, "no_lost_replica": True, "replace_after": "1m"}, "--replace-after has no effect"),
        ({"simulator": {"gpu": "a100"}}, "--simulator is for"),
        ({"amplify": 2}, "--amplify is for a --demand"),
    ],
)
def test_a_bad_input_is_named(size, options, cause):
    with pytest.raises(replayer.InputError, match=cause):
        size(**{"peak_rps": 20, "capacity_rps": 3} | options)


@pytest.mark.slow
def test_a_spike_that_the_capacity_never_met_is_not_averaged_away(size, tmp_path):
    steady = write_trace(tmp_path / "steady.jsonl", [(100 * i, 100, 10) for i in range(9000)])
    replayer.capacity(steady, virtual=True, simulator={"max_num_seqs": 1}, out=tmp_path / "c")
    plan = size(tmp_path / "c", demand=steady, peak={"factor": 6, "hold": "1m"})
    assert (
        plan.demand.peak_rps == pytest.approx(60, rel=0.1) and size(tmp_path / "c", demand=steady).demand.window_s > 600
    )


@pytest.mark.slow
def test_a_traces_peaks_count_once_however_the_demand_is_given(size, tmp_path):
    # Half an hour, in which five minutes have four times the rate.
    times_ms = np.cumsum([25 if 6000 <= i < 18_000 else 100 for i in range(27_000)])
    trace = write_trace(tmp_path / "t.jsonl", [(int(ms), 100, 10) for ms in times_ms])
    found = replayer.capacity(trace, virtual=True, simulator={"max_num_seqs": 1}, out=tmp_path / "c")
    replayer.profile(trace, out=tmp_path / "profile")
    demands = (
        {"demand": trace},
        {"demand": tmp_path / "profile"},
        {"demand": trace, "peak_window": "1m"},
        {"peak_rps": 40},
    )
    for demand in demands:
        plan = size(tmp_path / "c", utilization=1, spare=0, **demand)
        assert plan.demand.peak_rps == pytest.approx(15, rel=0.03) and plan.replicas == np.ceil(
            1 / found.capacity_times
        )
    assert "a peak of 40 requests/s" in plan.answer


def tables(result):
    return {block.title: block for block in describe(result).shown("page") if isinstance(block, Table)}


def test_every_amount_has_the_currency(size, tmp_path):
    options = {"demand": day(tmp_path / "t.jsonl"), "capacity_rps": 3, "price": 1.5, "price_reserved": 1}
    assert size(**options).currency == "USD"
    plan = size(**options, currency="eur")
    assert json.loads((plan.folder / "result.json").read_text())["currency"] == "EUR"
    assert f"{plan.cost.per_month:,.0f} EUR a month" in plan.answer and describe(plan).figures[-1].value.endswith("EUR")
    shown = tables(plan)
    amounts = [row[1] for row in shown["Cost"].rows if row[0] != "Utilization"]
    amounts += [
        row[-1] for title in shown if title.startswith(("Chargeback", "The cheapest")) for row in shown[title].rows
    ]
    assert len(amounts) == 7 and all(amount.endswith(" EUR") for amount in amounts)


@pytest.mark.parametrize("window", ["1m", "3m", "10m"])
def test_the_chart_draws_the_figures_of_the_table(size, tmp_path, window):
    plan = size(demand=day(tmp_path / "t.jsonl"), capacity_rps=3, amplify=2, growth="10%", peak_window=window)
    spec = demand_chart(plan, 780)
    *_, means, peak, held = (
        max(row["rate"] for row in spec["datasets"][layer["data"]["name"]]) for layer in spec["vconcat"][0]["layer"]
    )
    assert means == pytest.approx(peak, rel=0.02) and peak == plan.sizing.planned.rate_rps
    assert peak <= held == plan.sizing.one_more_at_rps[plan.replicas]
    assert "oday" not in str(spec) + str(tables(plan)) and "amplified 2 times" in str(tables(plan))


@pytest.mark.parametrize(
    ("capacity_rps", "verdict"), [(1, "supports this plan, even if a replica is lost"), (20, "needs 4, which is more")]
)
def test_the_answer_has_one_number_of_replicas_unless_the_replay_refutes_it(size, tmp_path, capacity_rps, verdict):
    # Each takes 0.9 s and four arrive in a second, so it needs four slots.
    trace = write_trace(tmp_path / "t.jsonl", [(250 * i, 10, 90) for i in range(240)])
    timing = dict.fromkeys(Timing.__struct_fields__, 1e-6) | {"overhead_ms": 10}
    replay = {"verify": True, "slo": "ttft:p99=100ms", "simulator": {"timing": timing, "max_num_seqs": 1}}
    plan = size(demand=trace, capacity_rps=capacity_rps, growth="10%", **replay)
    assert re.findall(r"(\d+) replicas", plan.answer) == [str(plan.replicas)] and verdict in plan.answer
    assert plan.verification.replicas == 4 and describe(plan).figures[0].value == str(plan.replicas)


def test_results_in_memory_are_not_read_again(size, tmp_path):
    trace = write_trace(tmp_path / "t.jsonl", [(500 * i, 100, 10) for i in range(300)])
    search = replayer.report(shutil.copytree(STORED / "format-2" / "capacity", tmp_path / "c"))
    profile = replayer.profile(trace, out=tmp_path / "profile")
    from_files = size(tmp_path / "c", demand=tmp_path / "profile")
    for folder in "c", "profile":
        shutil.rmtree(tmp_path / folder)
    plan = size(search, demand=profile)
    assert (plan.sizing, plan.supply) == (from_files.sizing, from_files.supply)
    shutil.rmtree(plan.folder)
    assert replayer.check_size(plan, profile).verdict == "pass" and len(repr(plan)) < 1000


@pytest.mark.parametrize("is_old", [True, False])
def test_an_old_queue_limit_gains_the_running_requests(tmp_path, is_old):
    search = replayer.report(shutil.copytree(STORED / "format-1" / "capacity", tmp_path / "c"))
    manifest = msgspec.to_builtins(search.manifest)
    manifest["scenario"]["simulator"] |= {"max_num_queued_reqs": 5, "max_num_seqs": 3}
    manifest["server"]["simulator"] |= {"max_num_queued_reqs": 5, "max_num_seqs": 3}
    if is_old:
        del manifest["server"]["simulator"]["max_num_queued_reqs"]
    search = msgspec.structs.replace(search, manifest=msgspec.convert(manifest, type(search.manifest)))
    assert load_replica(search, {}, replayer.Listener())[0].max_num_queued_reqs == (8 if is_old else 5)
    assert load_replica(search, {"max_num_queued_reqs": 4}, replayer.Listener())[0].max_num_queued_reqs == 4
