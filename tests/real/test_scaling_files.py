"""Each file of a scaling policy, against its own tool or schema. Each checker must also refuse a spoilt file."""

import json
import subprocess

import pytest
import yaml

from replayer.fleet.autoscale.files import policy_files
from tests.policies import MEASURED, history, office, policy_for
from tests.real.checkers import EACH
from tests.support.environments import environment

pytestmark = pytest.mark.real

SLOS = ("ttft:p99=1s", "itl:p99.9=55ms", "tpot:p95=50ms", "e2e:p90=10s", "queue:p100=1s", "errors=1%")
ODD = 'a "b" \\ {{ c }}: #é😀\''
POLICIES = [
    policy_for(supply={}),
    policy_for(history(office(3)), deployment="y", namespace="1e3", selector=f"model_name=`{ODD}`,job!=x"),
    policy_for(history(office(21, weekends=False))),
    *(policy_for(supply=MEASURED | {"slo": SLOS, "dialect": name}) for name in ("vllm", "sglang", "tgi", "llamacpp")),
]
CHECKERS = {
    "hpa.yaml": "from kubernetes_validate import validate\ndef check(file): validate(file, '1.37', strict=True)",
    # The models are generated from KEDA's CRD, and drop what they do not know.
    "keda.yaml": "from cloudcoil.models.keda.v1alpha1 import ScaledObject\n"
    "def check(file): assert ScaledObject.model_validate(file).model_dump(by_alias=True, exclude_unset=True) == file",
    "ray-serve.yaml": """from ray.serve.config import AutoscalingConfig
from ray.serve.schema import ServeDeploySchema
def check(file):
    (deployment,) = ServeDeploySchema.model_validate(file).applications[0].deployments
    given = file["applications"][0]["deployments"][0]
    assert set(given) <= set(type(deployment).model_fields)
    assert set(given["autoscaling_config"]) <= set(AutoscalingConfig.model_fields)
    AutoscalingConfig(**given["autoscaling_config"])""",
}


@pytest.mark.parametrize(
    ("name", "key"), [("hpa.yaml", "minReplicas"), ("keda.yaml", "minReplicaCount"), ("ray-serve.yaml", "min_replicas")]
)
def test_a_file_fits_its_schema(name, key):
    packages = "ray[serve]==2.60.0", "kubernetes-validate==1.37.0", "cloudcoil-models-keda==2.16.1.0"
    python = environment("autoscalers", *packages) / "python"
    texts = [files[name].decode() for files in map(policy_files, POLICIES) if name in files]
    spoilt = [texts[0].replace(f"{key}: ", f"{key}: x"), texts[0].replace(f"{key}:", f"{key}z:")]
    given = json.dumps([yaml.safe_load(text) for text in texts + spoilt])
    done = subprocess.run([python, "-c", CHECKERS[name] + EACH], input=given, capture_output=True, text=True)
    lines = [line for line in done.stdout.splitlines() if line.startswith("checked:")]
    assert [line == "checked: ok" for line in lines] == [True] * len(texts) + [False] * 2, (lines, done.stderr)


def promtool(folder, policy, *words):
    (folder / "rules.yaml").write_bytes(policy_files(policy)["prometheus-rules.yaml"])
    done = subprocess.run(["promtool", *words], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("policy", POLICIES)
def test_promtool_accepts_the_rules(tmp_path, policy):
    promtool(tmp_path, policy, "check", "rules", "--lint-fatal", "rules.yaml")


def expect(folder, policy, series, expected):
    """`expected` has a time, a query and the values that it gives, by their labels. Samples are 15 s apart."""
    cases = [
        {"eval_time": at, "expr": query, "exp_samples": [{"labels": k, "value": v} for k, v in samples.items()]}
        for at, query, samples in expected
    ]
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    test = {"interval": "15s", "input_series": inputs, "promql_expr_test": cases}
    unit = {"rule_files": ["rules.yaml"], "evaluation_interval": "15s", "tests": [test]}
    (folder / "test.yaml").write_text(yaml.safe_dump(unit, allow_unicode=True))
    promtool(folder, policy, "test", "rules", "test.yaml")


def firing(at, *alerts):
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    return at, query, {f'{{alertname="Llm{name}"}}': alerts.count(name) for name in alerts}


def replica(pod, running=5, waiting=0, kv=0.3, namespace="default"):
    labels = f'{{namespace="{namespace}",pod="{pod}"}}'
    gauges = {"num_requests_running": running, "num_requests_waiting": waiting, "kv_cache_usage_perc": kv}
    return {f"vllm:{name}{labels}": f"{value}+0x400" for name, value in gauges.items()}


def ttfts(within, edge="1.0"):
    """A hundred requests in each 15 s, of which `within` lists how many were fast enough."""
    name, labels = "vllm:time_to_first_token_seconds", 'namespace="default",pod="llm-5d8-aaaaa"'
    counts = " ".join(str(sum(within[:i])) for i in range(len(within) + 1))
    every = dict.fromkeys((f'{name}_bucket{{{labels},le="+Inf"}}', f"{name}_count{{{labels}}}"), f"0+100x{len(within)}")
    return replica("llm-5d8-aaaaa") | every | {f'{name}_bucket{{{labels},le="{edge}"}}': counts}


def test_signals_are_the_fleets_total_and_its_reserve(tmp_path):
    others = replica("llm-big-5d8-aaaaa", 900, 900) | replica("llm-5d8-ccccc", 900, 900, namespace="other")
    series = replica("llm-5d8-aaaaa", 10, 1, 0.25) | replica("llm-5d8-bbbbb", 14, 0, 0.5) | others
    wanted = [("5m", f"sum(replayer_{s})", {"{}": n}) for s, n in (("ongoing", 45), ("waiting", 2), ("kv_usage", 1.6))]
    expect(tmp_path, policy_for(), series, [*wanted, firing("20m")])


def test_load_alerts_fire_after_their_wait(tmp_path):
    expected = [firing("2m"), firing("4m", "KvUsageHigh"), firing("8m", "KvUsageHigh", "OngoingHigh", "WaitingHigh")]
    expect(tmp_path, policy_for(), replica("llm-5d8-aaaaa", 30, 3, 0.86), expected)


@pytest.mark.parametrize("edge", ["1", "1.0"])
def test_the_slo_alert_needs_three_windows(tmp_path, edge):
    # 3% are slow for one minute, and again from the 30th minute on.
    series = ttfts([100] * 80 + [97] * 4 + [100] * 36 + [97] * 20, edge)
    quiet = [firing(f"{minute}m") for minute in (19, 21, 22, 23, 24, 25, 33)]
    expect(tmp_path, policy_for(), series, [*quiet, firing("34m", "SloMissed")])


def test_a_fast_burn_pages_and_stops_when_it_ends(tmp_path):
    # Half are slow from the 60th minute to the 80th. An hour's share passes 14.4% after 17.3 minutes of that.
    query = 'count(ALERTS{alertname="LlmSloBurn",alertstate="firing",window="1h"})'
    expected = [("77m", query, {}), ("78m", query, {"{}": 1}), ("83m", query, {"{}": 1}), ("84m", query, {})]
    expect(tmp_path, policy_for(), ttfts([100] * 240 + [50] * 80 + [100] * 20), expected)


def test_blind_rules_say_so(tmp_path):
    expect(tmp_path, policy_for(), replica("other-5d8-aaaaa"), [firing("6m", "MetricsAbsent")])
    expect(tmp_path, policy_for(), ttfts([100] * 40, edge="2.0"), [firing("7m", "BucketAbsent")])


def test_an_odd_label_matches_itself(tmp_path):
    quoted = ODD.replace("\\", "\\\\").replace('"', '\\"')
    series = {f'vllm:num_requests_waiting{{model_name="{name}"}}': "7+0x20" for name in (quoted, "other")}
    expect(tmp_path, POLICIES[1], series, [("2m", "sum(replayer_waiting)", {"{}": 8})])


def test_the_prewarming_rule_keeps_the_time_of_day(tmp_path):
    # A test's clock starts at midnight, so the office's hours are moved to 01:00.
    policy = policy_for(history(office(4)[8 * 60 :]), cold_start="225s")
    expected = [(at, "sum(replayer_prewarm)", {"{}": n}) for at, n in (("54m", 0), ("55m", 6), ("70m", 6))]
    expect(tmp_path, policy, replica("llm-5d8-aaaaa"), expected)


def test_sglangs_ranks_count_once_and_tgis_failures_count(tmp_path):
    pod = 'namespace="default",pod="llm-5d8-aaaaa"'
    ranks = {f'sglang:num_queue_reqs{{{pod},tp_rank="{rank}"}}': "7+0x20" for rank in range(4)}
    expect(tmp_path, POLICIES[4], ranks, [("2m", "sum(replayer_waiting)", {"{}": 8})])
    policy = policy_for(supply=MEASURED | {"slo": ("errors=1%",), "dialect": "tgi"})
    counts = {"batch_current_size": "1+0x40", "request_success": "0+98x40", "request_failure": "0+2x40"}
    series = {f"tgi_{name}{{{pod}}}": values for name, values in counts.items()}
    expect(tmp_path, policy, series, [firing("5m", "SloMissed", "SloBurn")])


def test_sglangs_priorities_count_once_and_its_tpot_and_queue_are_watched(tmp_path):
    pod, series = 'namespace="default",pod="llm-5d8-aaaaa"', {}
    for priority, count in ("", 5), ("0", 3), ("7", 2):
        for name in "queue", "running":
            series[f'sglang:num_{name}_reqs{{{pod},priority="{priority}"}}'] = f"{count}+0x40"
    policy = policy_for(supply=MEASURED | {"slo": ("tpot:p99=40ms", "queue:p99=500ms"), "dialect": "sglang"})
    for name, edge in ("request_time_per_output_token_seconds", "0.04"), ("queue_time_seconds", "0.5"):
        series |= {f'sglang:{name}_bucket{{{pod},le="{le}"}}': f"0+{n}x40" for le, n in ((edge, 95), ("+Inf", 100))}
    totals = [("2m", f"sum(replayer_{signal})", {"{}": n}) for signal, n in (("waiting", 5 + 1), ("ongoing", 10 + 20))]
    missed = "5m", 'count(ALERTS{alertname="LlmSloMissed",alertstate="firing"})', {"{}": 2}
    expect(tmp_path, policy, series, [*totals, missed])
