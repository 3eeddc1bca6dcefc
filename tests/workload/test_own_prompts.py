"""Users' own prompts keep what they share when they are sent again, and are clipped to the context."""

import json
from itertools import combinations

import numpy as np
import pytest

from replayer.workload.messages import estimated_tokens, packed, shorten, unpacked
from replayer.workload.request_files import read_texts
from replayer.workload.shared_prefixes import find_sharing
from tests.helpers import command, common_start
from tests.scripted import answer

RULES = " ".join(f"rule{i}" for i in range(60))


def own(i):
    return " ".join(f"q{i}w{n}" for n in range(40))


def chat(*contents):
    return [
        {"role": role, "content": text}
        for role, text in zip(("system", "user")[-len(contents) :], contents, strict=True)
    ]


def scenario(folder, prompts, more=""):
    rows = ({"text" if isinstance(each, str) else "messages": each} for each in prompts)
    (folder / "p.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    client = f"{{name: c, rate: 40, arrivals: constant, prompts: p.jsonl, output_tokens: 3{more}}}"
    (folder / "s.yaml").write_text(f"{{duration: 0.5s, clients: [{client}]}}")
    return folder / "s.yaml"


def plain_text(body):
    contents = [message["content"] for message in body.get("messages", [{"content": body.get("prompt")}])]
    return "\n".join(each if isinstance(each, str) else "\n".join(p["text"] for p in each) for each in contents)


def shared(one, other):
    return plain_text(one)[: common_start(plain_text(one), plain_text(other))]


FORMS = {
    "plain text": lambda i: f"{RULES} {own(i)}",
    "a user message": lambda i: chat(f"{RULES} {own(i)}"),
    "a system message": lambda i: chat(RULES, own(i)),
    "a system message with its own documents": lambda i: chat(f"{RULES} {own(i)}", "Why?"),
    "parts": lambda i: chat([{"type": "text", "text": RULES}, {"type": "text", "text": own(i)}]),
    "two questions a document": lambda i: f"{RULES} {own(i // 2)} question{i}",
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_copy_shares_as_the_file_does_and_with_others_only_the_common_opening(tmp_path, form):
    scenario(tmp_path, map(form, range(12)))
    texts = read_texts(tmp_path / "p.jsonl")
    prompts, first, second = (
        [unpacked(each, word, at) for each, at in zip(texts.requests, texts.opening_bytes, strict=True)]
        for word in ("", "X", "Y")
    )
    assert {shared(one, other).strip() for one in first for other in second} == {RULES}
    for a, b in combinations(range(12), 2):
        assert shared(first[a], first[b]).replace("X\n", "") == shared(prompts[a], prompts[b])


@pytest.mark.parametrize("seed", range(10))
def test_the_tree_has_the_hits_of_comparing_every_pair(seed):
    random = np.random.default_rng(seed)
    texts = ["".join(letter * 80 for letter in random.choice([*"abc"], random.integers(1, 6))) for _ in range(70)]
    texts = ["z" * 1600 * (seed % 2) + text for text in texts]
    _, tree, nodes = find_sharing([packed({"prompt": text})[0] for text in texts])
    hits = tree.hits(nodes, np.append(tree.end, 0)[nodes], np.zeros(len(texts), int))
    assert hits.tolist() == [max([0, *(common_start(t, o) for o in texts[:i])]) // 4 for i, t in enumerate(texts)]


@pytest.mark.parametrize(
    "words",
    [
        ["capacity", "--rates", 30, "--budget", "6s", "--step-duration", "0.5s"],
        ["stress", "--case", "mixed", "--case", "normal", "--repeats", 2, "--step-duration", "0.5s"],
    ],
    ids=lambda words: words[0],
)
def test_steps_keep_the_opening_and_carry_nothing_else_over(tmp_path, serve, words):
    server, path = serve(), scenario(tmp_path, map(FORMS["plain text"], range(5)))
    flags = "--url", server.url, "--slo", "e2e:p50=5s", "--warm-up", 0, "--out", tmp_path / "out"
    command(words[0], path, *words[1:], *flags)
    sent = [call.prompt for call in server.load]
    assert len({call.headers["x-request-id"][:16] for call in server.load}) > 1
    assert all(text.startswith(RULES) for text in sent)
    assert len(set(sent)) == len(sent)


LONG = {
    "words": "a b c d " * 700,
    "prose": "The committee was unable to reach an agreement. " * 300,
    "chinese": "今天天气很好 " * 400,
    "chat": chat(RULES, "word " * 3000),
    "many turns": [{"role": ("user", "assistant")[i % 2], "content": own(i)} for i in range(201)],
}


def test_clip_shortens_what_is_sent(tmp_path, serve):
    def counted(call):
        return sum(len(each["content"].split()) + 4 for each in call.json["messages"])

    server = serve(lambda call: call.respond(400) if counted(call) + call.tokens > 1000 else answer(call))
    path = scenario(tmp_path, [*LONG.values(), "short"])
    flags = "--too-long", "clip", "--context-tokens", 1000, "--out", tmp_path / "out", "--json"
    result = json.loads(command("run", path, "--url", server.url, *flags).stdout)
    assert result["requests"]["ok"] == result["requests"]["planned"] == 20
    sent = [call.json["messages"] for call in server.load]
    assert chat("short") in sent
    assert any(messages[0]["content"] == RULES and messages[1]["content"].count("word") > 400 for messages in sent)


def test_clipped_turns_still_alternate_and_end_with_the_question():
    shorten(body := {"messages": [dict(each) for each in LONG["many turns"]]}, 500)
    kept = body["messages"]
    assert [each["role"] for each in kept] == [("user", "assistant")[i % 2] for i in range(len(kept))]
    assert kept[-1]["content"].startswith("q200w0")
    assert estimated_tokens(plain_text(body)) <= 500


@pytest.mark.parametrize("flags", [["--scale-by", "input"], ["--input-scale", 2]])
def test_their_lengths_cannot_be_scaled(tmp_path, flags):
    done = command("capacity", scenario(tmp_path, ["hello"]), "--virtual", *flags, "--out", tmp_path / "out")
    assert (done.returncode, "your own prompts" in done.stderr) == (2, True)
