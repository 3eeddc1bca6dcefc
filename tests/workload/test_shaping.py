"""Clients by themselves, peaks, sessions and prefixes, through scenario files."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import replayer
from replayer.core.prefixes import from_blocks
from tests.helpers import command, write_trace
from tests.plans import composed
from tests.traces.graphs import as_published

SEEDS = range(4)
SMALL = {"rate": 50, "input_tokens": 100, "output_tokens": 10}


@pytest.fixture
def plan(tmp_path):
    def compose(*clients, **keys):
        named = [{"name": f"c{i}"} | client for i, client in enumerate(clients)]
        (tmp_path / "s.yaml").write_text(json.dumps({"clients": named} | keys, default=str))
        return composed(tmp_path / "s.yaml")

    return compose


@pytest.fixture
def recorded(tmp_path):
    """Tenant a sends each second and b each tenth second; a row's input length is its number from 1."""
    rows = [(1000 * i, i + 1, 7, {"tenant": "b" if i % 10 == 5 else "a", "session": f"s{i // 4}"}) for i in range(200)]
    return {"trace": write_trace(tmp_path / "t.jsonl", rows)}


def test_filtered_clients_keep_the_traces_clock(plan, recorded):
    rows = plan(recorded | {"only": {"tenant": "a"}}, recorded | {"only": {"tenant": ["b"]}, "model": "m"}).rows
    assert rows.due_s.tolist() == list(range(200))
    assert (rows.model == "m").tolist() == (rows.tenant == "b").tolist()
    with pytest.raises(replayer.InputError, match=r"no tenant 'bb'. Did you mean 'b'"):
        plan(recorded | {"only": {"tenant": "bb"}})


def test_window_scale_loop_and_offset_apply_in_that_order(plan, recorded):
    rows = plan(recorded | {"window": "10s..14s", "time_scale": 0.5, "loop": "5s", "offset": "1m"}).rows
    assert rows.due_s.tolist() == [60 + i / 2 for i in range(10)]
    assert rows.input_tokens.tolist() == [11, 12, 13, 14] * 2 + [11, 12]
    assert rows.session.nunique() == 5


def test_gaps_are_capped_and_lengths_drift(plan, recorded):
    rows = plan(recorded | {"only": {"tenant": "b"}}, max_gap="2s", input_scale=1.63, output_scale="1.46x").rows
    assert np.diff(rows.due_s).tolist() == [2] * 19
    assert rows.input_tokens.tolist() == [round(1.63 * n) for n in range(6, 200, 10)]
    assert set(rows.output_tokens) == {10}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("factor", [0.3, 2.5])
def test_sessions_are_thinned_and_copied_whole(plan, recorded, factor, seed):
    sessions = plan(recorded, amplify=factor, seed=seed).rows.groupby("session")
    assert sessions.ngroups == round(50 * factor)
    for _, turns in sessions:
        assert np.diff(turns.input_tokens).tolist() == [1, 1, 1]
        assert np.diff(turns.due_s) == pytest.approx([1, 1, 1])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("factor", [2, 40])
def test_a_peak_multiplies_its_clients_there_and_nothing_else(plan, factor, seed):
    varied = SMALL | {"input_tokens": {"distribution": "uniform", "min": 1, "max": 999}}
    peak = {"factor": factor, "start": "20s", "ramp": "10s", "hold": "10s", "decay": "20s", "clients": ["c0"]}
    before, after = (plan(varied, SMALL, duration="100s", seed=seed, peak=each) for each in (None, peak))
    assert after.peak_s == (20, 60)
    one, other = before.rows, after.rows

    def untouched(rows):
        return rows[(rows.client == "c1") | ~rows.due_s.between(19.5, 60.5)].reset_index(drop=True)

    assert untouched(one).equals(untouched(other))
    for start_s, end_s, times in (20, 30, (1 + factor) / 2), (30, 40, factor), (40, 60, (1 + factor) / 2):
        counts = [((r.client == "c0") & r.due_s.between(start_s, end_s)).sum() for r in (one, other)]
        assert counts[1] / counts[0] == pytest.approx(times, rel=0.08)
    assert stats.ks_2samp(*(r.input_tokens[r.client == "c0"] for r in (one, other))).statistic < 0.06


def test_a_peak_finds_the_busiest_stretch(plan):
    made = plan(SMALL | {"curve": {"shape": "steps", "times": [1, 1, 3, 1]}}, duration="40s", peak={"factor": 5})
    assert 20 <= made.peak_s[0] < made.peak_s[1] <= 30


@pytest.mark.parametrize(
    ("curve", "shares"),
    [
        ({"shape": "ramp"}, np.array([1, 3, 5, 7]) / 8),
        ({"shape": "steps", "times": [2, 0, 1, 0.5]}, [2, 0, 1, 0.5]),
        ({"shape": "daily", "peak": 2, "peak_at": "0", "period": "400s"}, 1 + 2 / np.pi * np.array([1, -1, -1, 1])),
    ],
)
def test_arrivals_follow_their_curve(plan, curve, shares):
    due_s = plan(SMALL | {"curve": curve, "arrivals": "constant"}, duration="400s").rows.due_s
    assert np.histogram(due_s, 4, (0, 400))[0] == pytest.approx(5000 * np.array(shares), abs=2)


def test_weibull_gaps(plan):
    gaps_s = np.diff(plan(SMALL | {"arrivals": "weibull", "cv": 5**0.5}, duration="2000s").rows.due_s)
    assert stats.kstest(gaps_s, stats.weibull_min(0.5, scale=0.01).cdf).statistic < 0.01


@pytest.mark.parametrize(
    ("spec", "cdf"),
    [
        ({"distribution": "normal", "mean": 900, "sigma": 100}, stats.norm(900, 100).cdf),
        ({"distribution": "zipf", "exponent": 1.2, "max": 500}, stats.zipfian(1.2, 500).cdf),
        (
            {
                "distribution": "pareto-lognormal",
                "median": 300,
                "sigma": 1,
                "tail_share": 0.2,
                "tail_from": 900,
                "alpha": 2,
            },
            lambda x: 0.8 * stats.lognorm(1, scale=300).cdf(x) + 0.2 * stats.pareto(2, scale=900).cdf(x),
        ),
    ],
)
def test_lengths_follow_their_distribution(plan, spec, cdf):
    tokens = plan(SMALL | {"input_tokens": spec}, duration="1000s").rows.input_tokens
    for x in 1, 5, 100, 850, 1000, 3000:
        assert (tokens <= x).mean() == pytest.approx(cdf(x), abs=0.01)


def test_lengths_come_in_pairs_from_a_file_with_no_times(plan, public_traces):
    (file,) = (public_traces / "vidur").glob("*.csv")
    rows = plan({"rate": 100, "lengths_from": file}, duration="100s").rows
    pairs = set(pd.read_csv(file)[["num_prefill_tokens", "num_decode_tokens"]].itertuples(index=False, name=None))
    assert set(zip(rows.input_tokens, rows.output_tokens, strict=True)) <= pairs
    assert rows.input_tokens.median() == pytest.approx(2730, rel=0.02)


@pytest.mark.parametrize(("stream", "share"), [(None, 1), (False, 0), ("30%", pytest.approx(0.3, abs=0.02))])
def test_streamed_share(plan, stream, share):
    assert plan(SMALL | {"stream": stream}, duration="200s").rows.stream.mean() == share


def test_a_turn_carries_all_that_came_before(plan):
    made = plan(SMALL | {"session": {"turns": 3, "think_time": "2s", "first_input_tokens": 500}}, duration="1s")
    for _, turns in made.rows.assign(shared=made.shared_tokens).groupby("session"):
        assert (turns.input_tokens.tolist(), turns.shared.tolist()) == ([500, 610, 720], [0, 510, 620])
        assert turns.think_s.fillna(-1).tolist() == [-1, 2, 2]


@pytest.mark.parametrize("seed", range(20))
def test_the_prefix_tree_hits_what_counting_block_by_block_does(seed):
    rng = np.random.default_rng(seed)
    rows = [[2**64 - 1 - int(n) for n in rng.integers(0, 2, rng.integers(0, 9))] for _ in range(60)]
    scopes, seen, expected = rng.integers(0, 2, 60), set(), []
    for scope, ids in zip(scopes, rows, strict=True):
        prefixes = {(scope, *ids[: n + 1]) for n in range(len(ids))}
        expected.append(16 * len(prefixes & seen))
        seen |= prefixes
    sizes = np.array(list(map(len, rows)))
    ids = np.array([each for row in rows for each in row], np.uint64)
    tree, nodes = from_blocks(ids, np.append(0, np.cumsum(sizes)), np.full(60, 16), scopes)
    assert tree.hits(nodes, 16 * sizes, np.zeros(60, int)).tolist() == expected


@pytest.mark.parametrize(
    ("file", "hit_tokens", "tokens"),
    [
        ("mooncake/conversation_trace.jsonl", 54_098_411, 144_793_823),
        ("qwen-bailian/qwen_traceA_blksz_16_light_stratified.head24.jsonl", 5040, 35_220),
        ("weka-agentic/trace_0002.json", 1_409_280, 1_508_817),
        ("weka-agentic/trace_0014.json", 12_009_600, 12_603_006),
    ],
)
def test_public_traces_share_what_is_published_and_copies_add_nothing(public_traces, file, hit_tokens, tokens):
    for copies in 1, 3:
        made = composed(as_published(public_traces / file), amplify=copies)
        assert made.rows.input_tokens.sum() == copies * tokens
        assert made.shared_tokens.sum() == pytest.approx(copies * hit_tokens, rel=1e-4 * (copies > 1))


def test_a_stated_hit_rate_replaces_the_traces(public_traces):
    made = composed(public_traces / "mooncake/conversation_trace.jsonl", hit_rate="60%", amplify=2)
    assert made.shared_tokens.sum() / made.rows.input_tokens.sum() == pytest.approx(0.6, abs=0.001)


def test_a_coarse_clock_is_pointed_out_and_can_be_spread(public_traces):
    file = public_traces / "mooncake/conversation_trace.jsonl"
    volleys, spread = composed(file), composed(file, spread="auto")
    assert "ticks every 3 s" in " ".join(volleys.notes)
    assert spread.rows.due_s.is_unique and (spread.rows.due_s - volleys.rows.due_s).between(-0.5, 3).all()
    assert spread.rows.input_tokens.equals(volleys.rows.input_tokens)
    assert "ticks" not in " ".join(composed(public_traces / "azure-2023/AzureLLMInferenceTrace_code.csv").notes)


def test_servegen_clients_have_their_recorded_rates(plan, public_traces):
    made = plan({"servegen": public_traces / "servegen/m-small", "window": "busiest:10m", "amplify": 0.05})
    assert "1,023,600 s" in made.notes[0] and made.rate_rps == pytest.approx(0.05 * 3879.508, rel=0.02)
    first = composed(public_traces / "servegen/m-small/chunk-2-trace.csv", window="busiest:1m")
    assert set(first.rows.tenant) == {"chunk-2"}
    with pytest.raises(replayer.InputError, match=r"would need 1,420,.* a window"):
        composed(public_traces / "servegen/m-small")


def test_fit_finds_the_distributions_that_made_a_trace(plan, tmp_path):
    lognormal = {"distribution": "lognormal", "median": 500, "sigma": 0.8}
    bursty = {"rate": 40, "arrivals": "weibull", "cv": 2, "input_tokens": lognormal, "output_tokens": 9}
    steady = {"rate": 20, "input_tokens": {"distribution": "uniform", "min": 10, "max": 900}, "output_tokens": 3}
    plan(bursty, steady, SMALL | {"rate": 1}, SMALL | {"rate": 1}, duration="10m")
    replayer.compose(tmp_path / "s.yaml", out=tmp_path / "t.csv")
    done = command("fit", tmp_path / "t.csv", "--out", tmp_path / "fit.yaml", "--json")
    one, two, tail = (client["keys"] for client in json.loads(done.stdout)["clients"])
    assert (one["arrivals"], one["output_tokens"], two["arrivals"], tail["name"]) == (
        "weibull",
        9,
        "poisson",
        "long tail",
    )
    assert [one["cv"], one["input_tokens"]["median"], one["input_tokens"]["sigma"]] == pytest.approx(
        [2, 500, 0.8], rel=0.05
    )
    assert two["input_tokens"] == steady["input_tokens"]
    assert composed(tmp_path / "fit.yaml").rate_rps == pytest.approx(62, rel=0.03)


def test_fit_takes_the_rate_and_the_lengths_of_its_window(tmp_path):
    # One request a second for 300 s; and from 100 s, ten a second with longer prompts for 40 s.
    rows = [(1000 * i, 20, 2) for i in range(301) if not 100 <= i < 140] + [
        (100_000 + 100 * i, 90, 2) for i in range(400)
    ]
    trace = write_trace(tmp_path / "t.jsonl", sorted(rows))
    for window, rate, tokens, seconds in ("busiest:40s", 10, 90, 40), ("200s..1h", 1.01, 20, 100):
        found = json.loads(
            command("fit", trace, "--window", window, "--out", tmp_path / f"{rate}.yaml", "--json").stdout
        )
        keys = found["clients"][0]["keys"]
        assert (keys["rate"], keys["input_tokens"]) == (rate, tokens) and f"duration: {seconds}.000s" in found[
            "scenario"
        ]
    with pytest.raises(replayer.InputError, match=r"That window of .* too short"):
        replayer.fit(trace, window="1h..")
