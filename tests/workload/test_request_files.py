"""Each layout of a file of requests gives the bodies, turns and lengths that it holds."""

import gzip
import hashlib
import json
import os
import random

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import replayer
from replayer.core.errors import InputError
from replayer.core.graph import earlier_turns
from replayer.workload.clients import read_files
from replayer.workload.compose import compose
from replayer.workload.load import load_scenario
from replayer.workload.messages import unpacked
from replayer.workload.request_files import read_texts
from tests.helpers import command, write_trace

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 50_000}}
TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}
FORTY = "Forty letters make ten tokens, they say."


def user(text):
    return {"role": "user", "content": text}


def asks(text, **fields):
    return {"messages": [user(text)], **fields}


def lines(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def planned(path, **flags):
    scenario = load_scenario(path, **flags)
    return compose(scenario, read_files(scenario))


def sent(plan):
    """For each request: its body, its planned answer, whether that is pinned, and whether it carries a history."""
    columns = (plan.column(name).tolist() for name in ("text", "output_tokens", "natural_end", "history"))
    rows = zip(*columns, strict=True)
    return [(unpacked(plan.texts[i]) if i >= 0 else None, n, not natural, later) for i, n, natural, later in rows]


def talk(*said):
    return [{"from": who, "value": text} for who, text in said]


RICH = asks("Hi", max_tokens=9, temperature=0, tools=[TOOL], some_new_field={"a": [1]})
LAYOUTS = {
    "chat": ([RICH], [(RICH, 9, False, False)]),
    "batch": (
        [
            {"custom_id": "1", "url": "/v1/embeddings", "body": {"input": "Hi"}},
            {"custom_id": "2", "method": "POST", "url": "/v1/chat/completions", "body": RICH},
        ],
        [(RICH, 9, False, False)],
    ),
    "sharegpt": (
        [
            {"id": "a", "conversations": []},
            {"conversations": talk(("gpt", "x"), ("human", "A"), ("human", "B"), ("gpt", FORTY), ("human", "C"))},
        ],
        [(asks("A\n\nB"), 10, True, False), (asks("C"), 256, False, True)],
    ),
    "mt-bench": (
        [{"question_id": 1, "category": "c", "turns": ["A", "B"], "reference": ["x", "y"]}],
        [(asks("A"), 256, False, False), (asks("B"), 256, False, True)],
    ),
    "vllm custom": ([{"prompt": "A", "output_tokens": 700}], [({"prompt": "A"}, 700, True, False)]),
    "aiperf single turn": (
        [{"texts": ["A", "B"], "output_length": 5, "extra": {"top_k": 3}}],
        [({"top_k": 3, "prompt": "A\nB"}, 5, True, False)],
    ),
    "aiperf turns": (
        [{"session_id": "s", "turns": [{"text": "A", "output_length": 7}, {"text": "B", "output_length": 9}]}],
        [(asks("A"), 7, True, False), (asks("B"), 9, True, True)],
    ),
    "aiperf turns as rows": (
        [{"session_id": "s", "text": text, "output_length": 3} for text in "AB"],
        [({"prompt": "A"}, 3, True, False), ({"prompt": "B"}, 3, True, True)],
    ),
    "aiperf payloads": (
        [{"data": [{"session_id": "s", "payloads": [RICH, asks("B", max_tokens=4)]}]}],
        [(RICH, 9, False, False), (asks("B", max_tokens=4), 4, False, False)],
    ),
    "alpaca": (
        [{"instruction": "A", "input": "B", "output": FORTY, "text": "A B Forty"}],
        [({"prompt": "A\n\nB"}, 10, True, False)],
    ),
    "recorded chat": (
        [{"messages": [user("A"), {"role": "assistant", "content": FORTY, "toxic": False}], "prompt": "A", "votes": 3}],
        [(asks("A"), 10, True, False)],
    ),
    "a grammar": (
        [asks("A", output_length=6, response_format={"type": "json_object"}, ignore_eos=True, min_tokens=6)],
        [(asks("A", max_tokens=6, response_format={"type": "json_object"}), 6, False, False)],
    ),
    "responses with a format": (
        [body := {"model": "m", "input": "A", "text": {"format": {"type": "json_object"}}}],
        [(body, 256, False, False)],
    ),
    "plain strings": (["A, B", "C"], [({"prompt": text}, 256, False, False) for text in ("A, B", "C")]),
    "responses": (
        [body := {"instructions": "S", "input": [user("A"), {"type": "function_call_output", "output": "1"}]}],
        [(body, 256, False, False)],
    ),
}
FORMS = {
    "lines": lambda rows: "".join(json.dumps(row) + "\n" for row in rows).encode(),
    "array": lambda rows: json.dumps(rows, indent=1).encode(),
    "windows": lambda rows: "".join(json.dumps(row) + "\r\n\r\n" for row in rows).encode("utf-16"),
    "gzip": lambda rows: gzip.compress(json.dumps(rows).encode()),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(("rows", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(tmp_path, form, rows, expected):
    (tmp_path / "file").write_bytes(form(rows))
    assert sent(planned(tmp_path / "file")) == expected


def test_a_long_file_of_one_object_is_recognised(tmp_path):
    sessions = [{"session_id": str(i), "payloads": [asks(FORTY * 500)]} for i in range(60)]
    (tmp_path / "inputs.json").write_text(json.dumps({"data": sessions}, indent=1))
    assert len(planned(tmp_path / "inputs.json").texts) == 60


def test_a_table_gives_its_named_columns_and_no_others(tmp_path):
    table = pd.DataFrame({"riddle": ["Why, é?", "How?"], "key": [FORTY, FORTY * 2], "votes": [1, 2]})
    table.to_parquet(tmp_path / "a.parquet")
    table.to_csv(tmp_path / "a.csv", sep=";", index=False)
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="--column prompt=NAME"):
            planned(path)
        plan = planned(path, columns={"prompt": "riddle", "completion": "key"})
        assert sent(plan) == [({"prompt": "Why, é?"}, 10, True, False), ({"prompt": "How?"}, 20, True, False)]
        assert "These fields are not sent: 'votes'." in plan.notes


def test_a_spreadsheets_settings_are_numbers(tmp_path):
    (path := tmp_path / "a.csv").write_text('"Prompt";"Max Tokens";"Temperature"\n"A";"7";"0,5"\n"B";"8";"n/a"\n')
    with pytest.raises(InputError, match="line 3: 'temperature' must be a number"):
        planned(path)
    assert sent(planned(path, skip_bad_rows=True))[0][0] == {"prompt": "A", "max_tokens": 7, "temperature": 0.5}


def test_an_image_is_sent_and_not_counted(tmp_path):
    body = asks([{"type": "text", "text": FORTY}, IMAGE])
    plan = planned(lines(tmp_path / "a", body, body))
    assert [each[0] for each in sent(plan)] == [body, body]
    assert plan.column("input_tokens").tolist() == [10, 10] and plan.shared_tokens.max() <= 10
    picture = {"question": [FORTY], "image": [{"bytes": b"ABC" * 50_000, "path": None}]}
    pq.write_table(pa.table(picture), tmp_path / "b")
    assert sent(planned(tmp_path / "b"))[0][0] == body


def test_a_tokenizer_counts_the_template_the_tools_and_the_reply(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(200)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for t in tools or [] %}a tool {% endfor %}{% for m in messages %}says {{ m.content }} {% endfor %}go"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(tmp_path / "t")
    rows = {"prompt": FORTY, "completion": "a b c"}, asks([{"type": "text", "text": FORTY}, IMAGE], tools=[TOOL])
    plan = planned(lines(tmp_path / "a", *rows), tokenizer=str(tmp_path / "t"))
    assert plan.rows[["input_tokens", "output_tokens"]].to_numpy().tolist() == [[9, 3], [11, 256]]


def test_a_gateway_log_keeps_its_times_labels_and_bodies_but_no_key(tmp_path):
    def call(second, body, **more):
        counts = {"prompt_tokens": 30, "completion_tokens": 5 + second, "call_type": "acompletion", "team_id": "t"}
        return {"startTime": f"2026-01-05T09:00:0{second}Z", "proxy_server_request": body, **counts} | more

    keyed = asks("A", stream=True, api_key="sk-1", metadata={"user_api_key": "sk-2"})
    rows = [call(3, asks("B", max_tokens=99)), call(0, keyed), call(4, {}), call(5, asks("redacted-by-litellm"))]
    path = lines(tmp_path / "log", *rows, call(6, {"input": "x"}, call_type="aembedding"))
    plan = planned(path)
    assert sent(plan) == [
        (asks("A", stream=True), 5, True, False),
        (asks("B", max_tokens=99), 8, True, False),
        (None, 9, True, False),
        (None, 10, True, False),
    ]
    columns = plan.rows[["due_s", "stream", "tenant"]].to_numpy().tolist()
    assert columns == [[0, True, "t"], [3, False, "t"], [4, False, "t"], [5, False, "t"]]
    assert plan.column("input_tokens")[2:].tolist() == [30, 30]
    assert not planned(path, columns={"prompt": "-"}).texts


@pytest.mark.parametrize("nested", [False, True])
def test_timed_turns_wait_for_their_answers(tmp_path, nested):
    turns = [{"timestamp": 0, "text": "A", "output_length": 2}, {"delay": 500, "text": "B", "output_length": 3}]
    rows = [{"session_id": "s", "turns": turns}] if nested else [turn | {"session_id": "s"} for turn in turns]
    plan = planned(lines(tmp_path / "a", *rows, {"timestamp": 2000, "text": "C", "output_length": 4}))
    assert plan.column("due_s").tolist() == [0, 0.5, 2] and earlier_turns(plan.rows).tolist() == [-1, 0, -1]
    assert plan.column("history").tolist() == [False, True, False] and plan.column("think_s")[1] == 0.5


@pytest.mark.parametrize("prompt", ["template-7", "900", 900])
def test_a_trace_whose_prompt_is_no_prompt_stays_a_trace(tmp_path, prompt):
    plan = planned(write_trace(tmp_path / "t", [(ms, 900, 5, {"prompt": prompt}) for ms in (0, 10)]))
    assert not plan.texts and plan.column("input_tokens").tolist() == [900, 900]


def test_a_tenant_called_chat_is_no_header(tmp_path):
    (path := tmp_path / "t.csv").write_text("timestamp_ms,tenant,input_tokens,output_tokens\n0,chat,9,2\n5,text,9,2\n")
    assert planned(path).rows["tenant"].tolist() == ["chat", "text"]
    path.write_text(path.read_text().replace("timestamp_ms", "moment"))
    with pytest.raises(InputError, match="no column time"):
        planned(path)


def test_the_rate_counts_requests_and_a_duration_reuses_the_file(tmp_path):
    path = lines(tmp_path / "a", *({"turns": [f"A{i}", "B"]} for i in range(10)))
    once, longer = planned(path, rate=4), planned(path, rate=4, duration="15s")
    assert (len(once.rows), once.duration_s, once.column("copy").max()) == (20, 5, 0)
    assert (len(longer.rows), longer.duration_s, longer.column("copy").max()) == (60, 15, 2)


def test_a_trace_gets_prompts_of_its_lengths(tmp_path):
    sizes = [20, 100, 101, 102, 400]
    prompts = lines(tmp_path / "p", *({"prompt": str(n).ljust(4 * n, "x"), "max_tokens": 77} for n in sizes))
    wanted = [390, 100, 25, 100, 100, 410]
    trace = write_trace(tmp_path / "t", [(100 * i, n, 2 + i, {"tenant": "a"}) for i, n in enumerate(wanted)])
    plan = planned(trace, prompts=prompts)
    got = [len(body["prompt"]) // 4 for body, *_ in sent(plan)]
    assert [got[0], got[2], got[5], *sorted(got[1:2] + got[3:5])] == [400, 20, 400, 100, 101, 102]
    assert [each[1:3] for each in sent(plan)] == [(2 + i, True) for i in range(6)]
    assert plan.column("due_s").tolist() == [i / 10 for i in range(6)]
    assert plan.column("copy").tolist() == [0, 0, 0, 0, 0, 1]
    assert any("not the trace's load" in note for note in planned(trace, prompts=lines(prompts, asks("A"))).notes)


BAD = {
    '{"messages": [{"role": "user", "content": "secret"}': "not valid JSON",
    '{"messages": [{"content": "secret"}]}': "must be text, or a message",
    '{"messages": [{"role": "user"}]}': "needs content",
    '{"messages": "secret", "max_tokens": -1}': "'max_tokens' must be a whole number",
    '{"prompt": "secret", "output_tokens": 1.5}': "'output_tokens' must be a whole number",
    '{"prompt": "secret", "temperature": NaN}': "NaN is no number",
    '{"prompt": "secret\\ud800"}': "surrogate",
    '{"prompt": ""}': "'prompt' is empty",
    '{"words": "secret"}': "it has no 'messages'",
    '{"body": {"prompt": "secret", "n": 2}}': "several answers",
    '{"conversations": [{"from": "cat", "value": "secret"}]}': "is from 'cat'",
}


@pytest.mark.parametrize(("row", "cause"), BAD.items())
def test_a_bad_row_is_named_by_its_line(tmp_path, row, cause):
    (path := tmp_path / "a").write_text(f'{{"prompt": "A"}}\n\n{row}\n{{"prompt": "B"}}\n')
    with pytest.raises(InputError, match=f"a, line 3: .*{cause}") as error:
        planned(path)
    assert "secret" not in str(error.value)
    plan = planned(path, skip_bad_rows=True)
    assert len(plan.rows) == 2 and any("line 3" in note for note in plan.notes)


def test_a_damaged_row_is_read_or_refused_and_never_crashes(tmp_path):
    chance, path = random.Random(0), tmp_path / "a"
    rows = [row for each, _ in LAYOUTS.values() for row in each]

    def damaged(value):
        if chance.random() < 0.12:
            return chance.choice([None, "", "x", 0, -1, 1e30, True, [], {}, [[]], [None], ["x"], {"text": 1}])
        if isinstance(value, dict):
            return {name: damaged(item) for name, item in value.items() if chance.random() > 0.05}
        return list(map(damaged, value)) if isinstance(value, list) else value

    refused = 0
    for _ in range(300):
        try:
            texts = read_texts(lines(path, {"prompt": "A"}, damaged(chance.choice(rows))))
        except InputError as error:
            refused += 1
            assert "line 2" in str(error)
        else:
            assert all(unpacked(each, "X", 0) for each in texts.requests)
    assert 30 < refused < 270


def test_a_data_set_by_its_address(tmp_path, serve):
    files = {}
    for name in "train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001":
        pq.write_table(pa.table({"question": [name], "answer": [FORTY]}), tmp_path / "part")
        files[f"data/{name}.parquet"] = (tmp_path / "part").read_bytes()

    def download(name):
        def reply(call):
            data = files[name]
            etag = hashlib.sha256(data).hexdigest()
            call.start(200, {"content-length": len(data), "etag": etag, "x-repo-commit": "0" * 40})
            call.write(*[data] * (call.method == "GET"))

        return reply

    listing = [{"type": "file", "path": name, "size": len(data), "oid": "0" * 40} for name, data in files.items()]
    hub = serve(routes={"/datasets/a/b/tree/main": listing} | {name: download(name) for name in files})
    env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
    env["HF_HUB_DISABLE_TELEMETRY"] = env["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1"
    done = command("compose", "hf://datasets/a/b/data/train*", "--out", tmp_path / "plan.csv", env=env)
    assert done.returncode == 0, done.stderr
    assert pd.read_csv(tmp_path / "plan.csv")["output_tokens"].tolist() == [10, 10]
    done = command("compose", "hf://datasets/a/b", "--out", tmp_path / "other.csv", env=env)
    assert done.returncode == 2 and "data/train*.parquet" in done.stderr


def test_init_starts_from_a_file_of_requests(tmp_path):
    path = lines(tmp_path / "a.jsonl", RICH)
    assert sent(planned(replayer.init(tmp_path / "s.yaml", workload=path))) == sent(planned(path))
