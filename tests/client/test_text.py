"""What generated prompts are made of, as a server with a tokenizer of its own receives them."""

import gzip
import inspect
import json
import re
import sys
import sysconfig
import textwrap
import threading
import zlib
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pandas as pd
import pytest

import replayer
from replayer import InputError
from replayer.workload import corpus
from replayer.workload.words import WORDS
from tests.helpers import command, common_start, write_trace
from tests.scripted import DONE, TEMPLATE_TOKENS, answer, by_tokens, delta

ROWS = [(i, 6 + 3 * i * i, 2 + i) for i in range(20)]
COMMON = frozenset(WORDS)
STORY = "Zbigniew's café charged €5 for “tea”.\n\nKowalczyk paid\tit, and left at 9:30.\n"


def pieces(text):
    """Like a byte-level BPE: a space joins what follows it, and a rare word costs several tokens."""
    found = re.findall(r" ?[^\W\d]+| ?\d| ?[^\w\s]+\n*|\s+(?!\S)|\s", text)
    return [part for word in found for part in ([word] if word.strip() in COMMON else re.findall("(?s).{1,4}", word))]


def counted(call):
    return answer(call, lambda prompt: len(pieces(prompt)))


def routes(split=pieces):
    def tokenize(call):
        call.respond(200, {"tokens": [zlib.crc32(piece.encode()) % 10**6 for piece in split(call.json["content"])]})

    return {"/v1/models": {"data": [{"id": "m", "owned_by": "llamacpp"}]}, "/tokenize": tokenize}


@pytest.fixture
def play(play):
    """The answers check would send some prompts twice."""
    return partial(play, check_answers=0)


def prompts(server):
    """In the order of their output lengths."""
    calls, server.calls = server.load, []
    return [call.prompt for call in sorted(calls, key=lambda call: call.tokens)]


@cache
def pythons_own():
    sources = (path.read_text("utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")))
    return " ".join(" ".join([*topics.values(), *sources]).split())


def share_from(source, prompt):
    words = prompt.split()
    return np.mean([" ".join(words[i : i + 4]) in source for i in range(0, len(words) - 4, 10)])


@pytest.mark.parametrize("has_route", [True, False])
@pytest.mark.parametrize("text", [None, "code", "random"])
def test_prompts_are_of_that_text_and_exact(serve, play, text, has_route):
    server = serve(counted, routes() if has_route else None)
    played = play(server.url, ROWS, text=text)
    sent = prompts(server)
    assert [len(pieces(prompt)) + TEMPLATE_TOKENS for prompt in sent] == [tokens for _, tokens, _ in ROWS]
    few = not has_route and text != "random"
    assert played.result.manifest.client.text == (text or "prose") + " (a few passages)" * few
    assert ("--tokenizer" in played.notes) == few
    assert set(sent[-1].split()) <= COMMON if text == "random" else share_from(pythons_own(), sent[-1]) > 0.7
    assert ("\n    " in "".join(sent)) == (text == "code")


def test_text_that_a_tokenizer_joins_across_spaces_is_left_out(serve, play):
    def split(text):
        return pieces(text.replace(" such as ", " time "))

    server = serve(lambda call: answer(call, lambda prompt: len(split(prompt))), routes(split))
    played = play(server.url, [(i, 3000, 2) for i in range(10)])
    assert played.result.manifest.client.text == "prose" and set(played.rows["prompt_tokens"]) == {3000}


def test_a_server_that_takes_one_request_at_a_time_gets_prose(serve, play):
    busy, refused = threading.Lock(), []

    def script(call):
        if not busy.acquire(blocking=False):
            refused.append(call)
            return call.respond(429)
        call.pause(0.02)
        busy.release()
        return counted(call)

    played = play(serve(script).url, [(0, 300, 2)])
    assert refused and played.result.manifest.client.text.startswith("prose")
    assert played.rows["prompt_tokens"].tolist() == [300]


def test_where_tokens_cannot_be_counted_the_default_is_random_words_and_another_text_is_refused(serve, play):
    server = serve(lambda call: call.stream(delta("length", content="a"), DONE))
    played = play(server.url)
    assert played.result.manifest.client.text == "random" and "Prompts are random words" in played.notes
    assert set(" ".join(prompts(server)).split()) <= COMMON
    with pytest.raises(InputError, match="--tokenizer"):
        play(server.url, text="code")
    assert not server.load


@pytest.mark.parametrize(("text", "has_route", "workers"), [("prose", True, 2), ("code", True, 1), ("prose", False, 1)])
def test_prompts_share_what_the_trace_says_and_no_more(serve, play, text, has_route, workers):
    rng, blocks = np.random.default_rng(1), []
    for i in range(40):
        earlier = blocks[rng.integers(i)] if i % 8 else []
        blocks.append(earlier[: rng.integers(5)] + [100 * i + k for k in range(rng.integers(1, 3))])
    rows = [(i, 512 * len(ids), 2 + i, {"hash_ids": ids}) for i, ids in enumerate(blocks)]
    server = serve(counted, routes() if has_route else None)
    play(server.url, rows, api="completions", text=text, workers=workers)
    sent = [pieces(prompt) for prompt in prompts(server)]
    assert list(map(len, sent)) == [row[1] for row in rows]
    # By chance an opening word may be the same, and a prefix that is taken to two lengths parts within a word.
    strays = [
        common_start(sent[i], sent[k]) - 512 * common_start(blocks[i], blocks[k]) for i in range(40) for k in range(i)
    ]
    assert min(strays) > -32 and max(strays) <= 2 and np.mean(np.abs(strays)) < 0.5


@pytest.mark.parametrize("text", ["prose", "random"])
def test_a_repeated_run_has_the_same_text_after_a_new_opening(serve, play, text):
    server, runs = serve(counted, routes()), []
    for _ in range(2):
        play(server.url, ROWS[5:], text=text)
        runs.append([prompt.split(" ", 7) for prompt in prompts(server)])
    first, again = ([words[7] for words in run] for run in runs)
    assert first == again and len({rest[:60] for rest in first}) == len(first)
    assert len({tuple(words[:4]) for run in runs for words in run}) == 2 * len(first)
    play(server.url, ROWS[5:], text=text, seed=1)
    assert not {prompt.split(" ", 7)[7] for prompt in prompts(server)} & set(first)


@pytest.mark.slow
def test_the_steps_of_a_search_share_no_prefix(serve, tmp_path):
    server, trace = serve(counted, routes()), write_trace(tmp_path / "t.jsonl", [(50 * i, 60, 2) for i in range(20)])
    search = {"rates": [40, 50], "warm_up": "0s", "step_duration": "300ms", "step_requests": 15, "slo": "e2e:p50=10s"}
    result = replayer.capacity(trace, url=server.url, out=tmp_path / "out", check_answers=0, **search)
    openings = [tuple(prompt.split()[:4]) for prompt in prompts(server)]
    assert len(result.steps) > 1 and len(set(openings)) == len(openings) > 20


@pytest.mark.parametrize("seed", range(3))
def test_any_text_of_the_users_is_cut_exactly(serve, play, tmp_path, seed):
    odd = [
        " ",
        "  ",
        "\n",
        "\r\n",
        "\t",
        '"',
        "\\",
        "é",
        "e\u0301",
        "患者",
        "。",
        "😀",
        "\u2028",
        "\xa0",
        "<|im_end|>",
        "[INST]",
    ]
    parts = np.random.default_rng(seed).choice([*odd, "x" * 300, " " * 200, "42", "word", " word"], 2000)
    (tmp_path / "t.txt").write_bytes("".join(parts).encode())
    server = serve(counted, routes())
    played = play(server.url, ROWS, text=tmp_path / "t.txt")
    assert played.rows["prompt_tokens"].tolist() == [tokens for _, tokens, _ in ROWS]
    sent = "".join(prompts(server))
    assert "患者" in sent and "<|im_end|>" not in sent and "[INST]" not in sent


def test_a_folder_is_read_however_its_files_were_saved(serve, play, tmp_path):
    forms = {
        "plain": STORY.encode(),
        "notepad": STORY.replace("\n", " \r\n").encode("utf-16"),
        "mac": STORY.replace("é ", "e\u0301\xa0").encode(),
        "western": STORY.encode("cp1252"),
        "packed": gzip.compress(STORY.encode("utf-8-sig")),
    }
    server, names = serve(counted, routes()), set()
    for name, content in forms.items():
        (folder := tmp_path / name / ".git").mkdir(parents=True)
        (folder / "config").write_text("password")
        (folder.parent / "story.txt").write_bytes(content)
        (folder.parent / "logo.png").write_bytes(bytes(range(256)))
        played = play(server.url, [(0, 300, 2)], text=folder.parent)
        (sent,) = prompts(server)
        assert STORY.strip() in sent and "password" not in sent
        assert "logo.png" in played.notes and "longer prompts repeat it" in played.notes
        names.add(played.result.manifest.client.text)
    assert len(names) == 1


def test_the_users_text_is_never_kept_or_shown(serve, tmp_path):
    def quoting(call):
        call.respond(400, {"error": {"message": f"Input invalid: {call.prompt}"}})

    (tmp_path / "t.txt").write_text(STORY, "utf-8")
    server = serve(by_tokens({1: counted, 2: quoting, 3: counted}), routes())
    trace, out = write_trace(tmp_path / "t.jsonl", [(0, 80, 2), (1, 80, 3)]), tmp_path / "out"
    done = command("run", trace, "--url", server.url, "--text", tmp_path / "t.txt", "--out", out)
    kept = [pd.read_parquet(f).to_csv() if f.suffix == ".parquet" else f.read_text() for f in out.iterdir()]
    assert all("Kowalczyk" in prompt for prompt in prompts(server)) and "Input invalid" in done.stdout
    assert not re.findall("Zbigniew|Kowalczyk|charged", " ".join([done.stdout, done.stderr, *kept]))


def test_an_error_stays_readable_though_prose_has_its_words(serve, play):
    message = "The attribute value raised an exception: object has no such argument"
    server = serve(by_tokens({1: counted, 2: lambda call: call.respond(500, message.encode())}), routes())
    assert play(server.url, [(0, 9000, 2)]).rows["error"][0].endswith(message)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "takes prose, code, random"), (b" \n", "holds no text"), (b"\x89PNG" + bytes(300), "binary data")],
)
def test_bad_text_is_refused_before_any_request(serve, play, tmp_path, content, message):
    if content:
        (tmp_path / "t.txt").write_bytes(content)
    server = serve()
    with pytest.raises(InputError, match=message):
        play(server.url, text=str(tmp_path / "t.txt"))
    assert not server.calls


def test_a_scenarios_text_lies_beside_it(serve, tmp_path):
    (tmp_path / "t.txt").write_text(STORY, "utf-8")
    client = {"name": "a", "rate": 20, "arrivals": "constant", "input_tokens": 100, "output_tokens": 2}
    (tmp_path / "s.yaml").write_text(json.dumps({"duration": "100ms", "text": "t.txt", "clients": [client]}))
    server = serve(counted, routes())
    replayer.run(tmp_path / "s.yaml", url=server.url, out=tmp_path / "out")
    assert "Kowalczyk" in prompts(server)[0]


def test_a_python_without_its_manual_has_prose_in_its_docstrings(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydoc_data.topics", None)
    text = "".join(corpus.read_corpus("prose", 100_000).words)
    assert " ".join(inspect.getdoc(textwrap.wrap).split("\n\n")[1].split()) in text and len(text) > 100_000
