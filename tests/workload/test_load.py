import json
import math
import re
from pathlib import Path

import msgspec
import pytest

from replayer.core.errors import InputError
from replayer.core.settings import Replica
from replayer.workload.clients import read_files
from replayer.workload.compose import compose
from replayer.workload.load import builtin_scenarios, load_scenario
from replayer.workload.scenario import Client, json_schema

DOCS = Path(__file__).parents[2] / "docs"
GOOD = "duration: 1m\nclients:\n  - name: a\n    rate: 2\n    output_tokens: 5\n"
WHOLE = GOOD + "    input_tokens: 10\n"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))
RECORD = '{"timestamp_ms": 1730000000000, "input_tokens": 3, "output_tokens": 4, "client": "x"}\n'


@pytest.fixture
def load(tmp_path):
    def load(text, name="mix.yaml", **flags):
        (tmp_path / name).write_text(text, "utf-8")
        return load_scenario(tmp_path / name, **flags)

    return load


def test_the_published_schema_is_current():
    published = json.loads((DOCS / "scenario.schema.json").read_text())
    assert published == json.loads(json.dumps(json_schema())), "run `python -m replayer.workload.scenario` into it"


def test_the_manuals_example_loads(load):
    example = re.search(r"```yaml\n(.*?)```", (DOCS / "scenarios.md").read_text("utf-8"), re.DOTALL)[1]
    assert len(load(example).clients) == 2


@pytest.mark.parametrize("name", builtin_scenarios())
def test_builtins_compose(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).mkdir()
    scenario = load_scenario(name)
    plan = compose(scenario, read_files(scenario))
    assert plan.rows.client.nunique() == len(scenario.clients) and plan.speedup is None


def test_a_missing_workload_suggests_a_builtin(tmp_path):
    with pytest.raises(InputError, match=r"no such file.*Did you mean 'quickstart'"):
        load_scenario("quikstart")
    assert load_scenario(tmp_path).clients[0].trace == str(tmp_path)


@pytest.mark.parametrize("name", ["monday.jsonl", "monday.json"])
def test_a_trace_is_a_scenario_of_one_client(load, tmp_path, name):
    assert load(RECORD, name, time_unit="ms").clients == (
        Client(name="monday", trace=str(tmp_path / name), time_unit="ms"),
    )


def test_traces_lie_beside_the_scenario_and_are_read_once(load, tmp_path):
    (tmp_path / "t.jsonl").write_text(RECORD)
    traces = read_files(load("clients: [{name: a, trace: t.jsonl}, {name: b, trace: t.jsonl}]"))
    assert traces["a"] is traces["b"] and len(traces["a"].rows) == 1


def test_json_and_yaml_agree_whatever_the_files_name(load):
    scenario = load("name: n\n" + WHOLE)
    text = json.dumps(msgspec.to_builtins(scenario), indent="\t")
    assert load(text, "mix.json") == load(text, "mix") == load("name: n\n" + WHOLE, "mix.txt") == scenario
    with pytest.raises(InputError, match="Did you mean 'clients'"):
        load(text.replace("clients", "cleints"), "mix.json")
    with pytest.raises(InputError, match="'seed' appears twice"):
        load(text.replace("{", '{"seed": 1,', 1), "mix.json")
    with pytest.raises(InputError, match=r"line \d+, column \d+: not valid JSON"):
        load(text[:-1], "mix.json")


def test_a_keys_type_decides_what_a_scalar_means(load):
    scenario = load(
        "duration: 1m\nseed: 010\nwindow:\nslo: ttft:p99=1s\nclients:\n"
        "  - &base {name: no, rate: 1e2, arrivals: Poisson, input_tokens: 1_000, output_tokens: '5', stream: off}\n"
        "  - {name: 1.10, <<: *base, stream: 1}\n"
    )
    assert (scenario.name, scenario.seed, scenario.window, scenario.slo) == ("mix", 10, None, ("ttft:p99=1s",))
    shared = {"rate": 100, "arrivals": "poisson", "input_tokens": 1000, "output_tokens": 5}
    assert scenario.clients == (Client(name="no", stream=False, **shared), Client(name="1.10", stream=1.0, **shared))


def test_flags_override_the_file(load):
    text = WHOLE + "seed: 4\ntime_scale: 2\nslo: [errors=1%]\nsimulator: {gpu: a100, gpus: 2}\n"
    assert load(text, seed=None, slo=[], simulator={"gpu": None}, search=None) == load(text)
    scenario = load(text, seed=0, rate=7, slo=["e2e:p99=2s"], simulator={"gpus": 4}, search={"whole": True})
    assert (scenario.seed, scenario.rate, scenario.time_scale, scenario.slo) == (0, 7, None, ("e2e:p99=2s",))
    assert scenario.simulator == Replica(gpu="a100", gpus=4) and scenario.search.whole
    assert load(WHOLE + "rate: 3", time_scale=0.5).rate is None


@pytest.mark.parametrize("value", [0, -1, math.nan, math.inf])
@pytest.mark.parametrize("key", ["rate", "time_scale", "amplify"])
def test_factors_are_positive_and_finite(load, key, value):
    with pytest.raises(InputError, match=f"^--{key.replace('_', '-')}: "):
        load(WHOLE, **{key: value})
    with pytest.raises(InputError, match=f"mix.yaml: {key}: "):
        load(WHOLE + f"{key}: {value}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"rate": 1, "time_scale": 1}, "--rate and --time-scale both"),
        ({"seed": -1}, "--seed: "),
        ({"too_long": "clipp"}, "--too-long: unknown value 'clipp'. Did you mean 'clip'?"),
        ({"time_unit": "ms"}, "--time-unit is for traces"),
        ({"window": "5..15"}, "--window: '5' is not a duration"),
        ({"window": "10m"}, "--window: '10m' is not understood"),
        ({"window": "1m...5m"}, "--window: '1m...5m' is not understood"),
        ({"window": "5m..5m"}, "--window: '5m..5m' must end after"),
        ({"window": "busiest:0s"}, "--window: 'busiest:0s' has no length"),
        ({"slo": ["ttft=1s"]}, "SLO 'ttft=1s' needs a percentile"),
        ({"simulator": {"gpus": 0}}, "simulator.gpus: "),
        ({"search": {"headroom": math.inf}}, "--headroom: inf is not a finite"),
        ({"search": {"step_duration": "30"}}, "--step-duration: '30' is not a duration"),
        ({"amplfy": 2}, "unknown setting 'amplfy'. Did you mean 'amplify'?"),
    ],
)
def test_bad_flags(load, flags, message):
    with pytest.raises(InputError, match="^" + re.escape(message)):
        load(WHOLE, **flags)


BAD_FILES = {
    "a scenario is a set of keys": "",
    "format 2 is newer": WHOLE + "format: 2\nnovelty: 1",
    "windw: unknown key 'windw'. Did you mean 'window'?": WHOLE + "windw:",
    "simulator.gpuz: unknown key": WHOLE + "simulator: {gpuz: 1}",
    "clients[0].arivals: unknown key 'arivals'. Did you mean 'arrivals'?": WHOLE + "    arivals: poisson",
    "clients[0].input_tokens.sigm: unknown key": GOOD + "    input_tokens: {distribution: lognormal, sigm: 1}",
    "Did you mean 'distribution'?": GOOD + "    input_tokens: {distrib: uniform}",
    "Did you mean 'lognormal'?": GOOD + "    input_tokens: {distribution: log-normal}",
    "add the key 'distribution'": GOOD + "    input_tokens: {min: 1, max: 2}",
    "input_tokens: missing the key `max`": GOOD + "    input_tokens: {distribution: uniform, min: 1}",
    "min 3 is above max 2": GOOD + "    input_tokens: {distribution: uniform, min: 3, max: 2}",
    "median 9 must lie": GOOD + "    input_tokens: {distribution: lognormal, median: 9, sigma: 1, max: 5}",
    "expected a whole number or a distribution": GOOD + "    input_tokens: 1.5",
    "'1.500' is ambiguous": GOOD + "    input_tokens: 1.500",
    "needs either a trace, or input_tokens": GOOD,
    "clients[0].stream: expected a number <= 1": WHOLE + "    stream: 80",
    "'cv' go together": WHOLE + "    cv: 2",
    "clients[0].time_unit: this key is only": WHOLE + "    time_unit: s",
    "clients[0].input_tokens: a client with a trace": WHOLE + "    trace: t.csv",
    "line 7: the key 'rate' is already on line 4": WHOLE + "    rate: 3",
    "2 clients are named 'a'": WHOLE + "  - {name: a, trace: t.csv}",
    "rate and time_scale both": WHOLE + "rate: 1\ntime_scale: 1",
    "'800' is not a duration": WHOLE + "slo: [ttft:p99=800]",
    "duration: '60' is not a duration": WHOLE.replace("1m", "60"),
    "duration: must be above zero": WHOLE.replace("1m", "0s"),
    "need a duration": WHOLE.replace("1m", ""),
    "only generated clients use it": "duration: 1m\nclients: [{name: a, trace: t.csv}]",
    "missing the key `clients`": "seed: 1",
    "clients: expected a list of length >= 1": "clients: []",
    "Indent with spaces": "clients:\n\t- name: a",
    "no-break spaces": WHOLE.replace("duration: ", "duration:\xa0"),
    "is not supported": WHOLE + "name: !env NAME",
    "once its aliases are expanded": BOMB,
    "refers to itself": "clients: &loop [*loop]",
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_files(load, message):
    with pytest.raises(InputError, match=r"mix\.yaml: .*" + re.escape(message)):
        load(BAD_FILES[message])


def test_untidy_numbers_and_keys_give_the_clean_scenario(load):
    text = "Duration: {}\nCLIENTS:\n- name: a\n  Rate: {}\n  Input Tokens: {}\n  output_tokens: {}\n"
    clean = load(text.lower().replace("input t", "input_t").format("1.5s", 0.25, 12000, 1500))
    assert load(text.format("1,5s", "0,25", "12 000", "1,500")) == clean
    for rate, tokens in (("1,500", 1), (1, "1.000")):
        with pytest.raises(InputError, match="ambiguous"):
            load(text.format("1s", rate, tokens, 1))
