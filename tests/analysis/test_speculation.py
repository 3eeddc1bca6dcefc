"""Speculation as each kind of server tells of it, through real sockets."""

import itertools
import json

import pytest

import replayer
from tests.helpers import command, write_trace
from tests.scripted import DONE, answer, delta, usage

ROWS = [(20 * i, 20, 41) for i in range(20)]  # 40 tokens each after the first


@pytest.fixture
def run(tmp_path):
    numbers = itertools.count()

    def play(server, **options):
        trace, out = write_trace(tmp_path / "t.jsonl", ROWS), tmp_path / str(next(numbers))
        replayer.run(trace, url=server.url, out=out, check_answers=0, metrics_interval="50ms", **options)
        return out

    return play


def figures(folder):
    return tuple(json.loads((folder / "result.json").read_text())["speculation"].values())


def llama(call):
    """Every other answer has drafts: 32 tokens, of which 24 are kept."""
    if call.tokens == 1 or int(call.headers["x-request-id"], 16) % 2:
        return answer(call)
    counts = usage(20, 41) | {"timings": {"draft_n": 32, "draft_n_accepted": 24}}
    return call.stream(delta(content="a"), delta("length", content="b"), counts, DONE)


def test_llama_cpps_answers_without_a_draft_count_among_the_steps(serve, run):
    out = run(serve(llama))
    assert figures(out) == pytest.approx((24 / 32, 80 / (80 - 24)), rel=1e-3)
    assert "1.43 tokens a step, 75% of drafted tokens accepted" in " ".join(command("report", out).stdout.split())


@pytest.mark.parametrize("drafts", [10, 4])
def test_vllms_counters_count_from_the_start_of_the_run(serve, run, drafts):
    """An answer takes 10 steps. With n-gram drafts only some have one."""
    each = {
        "spec_decode_num_drafts_total": drafts,
        "spec_decode_num_draft_tokens_total": 50,
        "spec_decode_num_accepted_tokens_total": 30,
        "generation_tokens_total": 41,
        "time_to_first_token_seconds_count": 1,
    }

    def page(call):
        lines = (f'vllm:{name}{{engine="0"}} {7777 + count * len(server.load)}\n' for name, count in each.items())
        call.respond(200, "".join(lines).encode())

    server = serve(routes={"/metrics": page})
    assert figures(run(server)) == pytest.approx((30 / 50, 40 / 10))


@pytest.mark.parametrize(("gauges", "expected"), [((2.5, 0.5), (0.5, 2.5)), ((0, 0), (None, None))])
def test_sglangs_gauges_are_not_those_of_earlier_traffic_or_an_idle_rank(serve, run, gauges, expected):
    def page(call):
        now = gauges if len(server.load) > 5 or not any(gauges) else (3.9, 0.97)
        lines = (
            f'sglang:spec_accept_{name}{{dp_rank="0"}} {value}\nsglang:spec_accept_{name}{{dp_rank="1"}} 0\n'
            for name, value in zip(("length", "rate"), now, strict=True)
        )
        call.respond(200, "".join(lines).encode())

    server = serve(routes={"/metrics": page})
    assert figures(run(server)) == pytest.approx(expected)


def as_stored_before_text(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["client"]["text"], manifest["scenario"]["text"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


@pytest.mark.parametrize("held", [replayer.gate, replayer.compare])
def test_an_older_baseline_is_usable_but_only_with_its_text_under_speculation(serve, run, tmp_path, held):
    plain, drafting, places = serve(), serve(llama), (tmp_path / name for name in "abc")
    old = as_stored_before_text(run(plain, text="random"))
    assert "different text (random, prose" in " ".join(held(old, run(plain), out=next(places)).warnings)
    assert "text" not in " ".join(held(old, run(drafting, text="random"), out=next(places)).warnings)
    with pytest.raises(replayer.InputError, match="again with --text random"):
        held(old, run(drafting), out=next(places))
