"""Each layout, as its publisher describes it, gives the same two requests."""

import io
import json

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from replayer.core.errors import InputError
from replayer.traces import read_trace

EXPECTED = [[0, 100, 10], [2.5, 200, 20]]
START_S = 1715364000  # 2024-05-10 18:00:00 UTC
CALLS = [("2024-05-10 18:00:02.500000", 200, 20, "b"), ("2024-05-10 18:00:00", 100, 10, "a")]  # logged as they end


def core(trace):
    return trace.rows[["arrival_s", "input_tokens", "output_tokens"]].to_numpy().tolist()


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def flat(records):
    cells = [{k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in r.items()} for r in records]
    return pd.DataFrame(cells, dtype=object)


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


CONTAINERS = {
    "jsonl": lines,
    "array": json.dumps,
    "envelope": lambda records: json.dumps({"meta": {"page": 1}, "data": records}, indent=1),
    "tsv": lambda records: flat(records).to_csv(sep="\t"),
    "xlsx": lambda records: saved(lambda file: flat(records).to_excel(file, index=False)),
    "parquet": lambda records: saved(lambda file: pq.write_table(pa.Table.from_struct_array(pa.array(records)), file)),
    "zstd": lambda records: pa.compress(lines(records).encode(), "zstd", asbytes=True),
}
SPEND = {"call_type": "acompletion", "cache_hit": "None", "api_key": "secret", "team_id": "", "spend": 0.1}
LOGS = {
    "litellm": [
        *(
            SPEND
            | {"startTime": t, "prompt_tokens": i, "completion_tokens": o, "metadata": {"user_api_key_team_alias": who}}
            for t, i, o, who in CALLS
        ),
        SPEND | {"startTime": CALLS[0][0], "prompt_tokens": 7, "completion_tokens": 0, "call_type": "aembedding"},
        SPEND | {"startTime": CALLS[0][0], "prompt_tokens": 7, "completion_tokens": 7, "cache_hit": "True"},
    ],
    "envoy": [
        {"start_time": CALLS[0][0] + "Z", "gen_ai.usage.input_tokens": None, "gen_ai.usage.output_tokens": None},
        *(
            {"start_time": t + "Z", "gen_ai.usage.input_tokens": i, "gen_ai.usage.output_tokens": o, "x-tenant-id": who}
            for t, i, o, who in CALLS
        ),
    ],
    "langfuse": [
        {"type": "SPAN", "start_time": CALLS[0][0], "usage_details": {"input": 300, "output": 30}, "input": "text"},
        *(
            {"type": "GENERATION", "start_time": t, "user_id": who, "input": "text"}
            | {"usage_details": {"input": i - 64, "input_cached_tokens": 64, "output": o, "total": i + o}}
            for t, i, o, who in CALLS
        ),
    ],
    "table": [
        {"Created At": t, "customer_id": who, "usage": {"prompt_tokens": i, "completion_tokens": o}}
        for t, i, o, who in CALLS
    ],
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("layout", LOGS)
def test_gateway_logs(read, layout, container):
    trace = read(CONTAINERS[container](LOGS[layout]))
    assert (trace.format, core(trace), trace.start_unix_s) == (layout, EXPECTED, START_S)
    assert trace.rows["tenant"].tolist() == ["a", "b"]
    assert ("Left out 1 of" in str(trace.notes)) == (layout != "table")


def span(offset_ns, operation, **usage):
    attributes = [{"key": f"gen_ai.usage.{name}", "value": {"intValue": count}} for name, count in usage.items()]
    attributes.append({"key": "gen_ai.operation.name", "value": {"stringValue": operation}})
    return {"spanId": "ab", "startTimeUnixNano": str(START_S * 10**9 + offset_ns), "attributes": attributes}


def test_spans(read):
    spans = [
        span(0, "invoke_agent", input_tokens=300, output_tokens=30),
        span(0, "chat", input_tokens="100", output_tokens="10"),
        span(2_500_000_000, "text_completion", prompt_tokens=200, completion_tokens=20),
    ]
    service = {"attributes": [{"key": "service.name", "value": {"stringValue": "bot"}}]}
    exports = [{"resourceSpans": [{"resource": service, "scopeSpans": [{"spans": [each]}]}]} for each in spans]
    whole = {"resourceSpans": [export["resourceSpans"][0] for export in exports]}
    for content in (lines(exports), json.dumps(whole, indent=2)):
        trace = read(content)
        assert (trace.format, core(trace), trace.rows["tenant"].tolist()) == ("otel", EXPECTED, ["bot", "bot"])
    assert core(read(lines(spans))) == EXPECTED
    flattened = [
        {"start_time": t, "attributes": {"gen_ai.usage.input_tokens": i, "gen_ai.usage.output_tokens": o}}
        for t, i, o, _ in CALLS
    ]
    assert core(read(json.dumps({"spans": flattened}))) == EXPECTED


def test_an_older_langfuse_export_has_its_users_apart(tmp_path):
    calls = [{k: v for k, v in r.items() if k != "user_id"} | {"trace_id": r.get("user_id")} for r in LOGS["langfuse"]]
    users = [{"id": "b", "user_id": "bea"}, {"id": "a", "user_id": "al"}]
    for folder, records in {"observations": calls, "traces": users, "scores": [{"value": 1}]}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "1.jsonl").write_text(lines(records))
    assert read_trace(tmp_path).rows["tenant"].tolist() == ["al", "bea"]


def test_aiperf_turns_follow_by_their_delay(read):
    turns = [
        {"timestamp": 0, "input_length": 100, "output_length": 10},
        {"delay": 2500, "input_length": 200, "output_length": 20},
    ]
    for content in (lines(turn | {"session_id": "s"} for turn in turns), lines([{"session_id": "s", "turns": turns}])):
        trace = read(content)
        assert (trace.format, core(trace), trace.rows["think_s"][1]) == ("aiperf", EXPECTED, 2.5)


def test_weka_ids_hold_within_a_conversation(read):
    rows = [{"id": name, "t": 0, "in": 128, "out": 1, "hash_ids": [1, 2]} for name in "abb"]
    talks = [{"id": "a", "requests": rows[:1]}, {"id": "b", "requests": rows[1:]}]
    for content in (lines(rows), lines(talks), CONTAINERS["parquet"](talks)):
        nodes = read(content).rows["prefix"].tolist()
        assert nodes[0] != nodes[1] == nodes[2]


def test_columns_by_role(read, refusal):
    content = "day;when;q;a;team\n" + "".join(f"x;{t};{i};{o};{who}\n" for t, i, o, who in CALLS)
    assert "--column time=NAME" in refusal(content)
    trace = read(content, columns={"time": "when", "input": "Q", "output_tokens": "a", "tenant": "-"})
    assert (core(trace), "tenant" in trace.rows) == (EXPECTED, False)
    assert "no column 'wen' for time" in refusal(content, columns={"time": "wen"})
    with pytest.raises(InputError, match="Did you mean 'tenant'"):
        read(content, columns={"tenent": "team"})


def test_a_day_and_a_time_in_two_columns(read):
    content = "Date,Time,input,output\n" + "".join(f"{t.replace(' ', ',')},{i},{o}\n" for t, i, o, _ in CALLS)
    assert core(read(content)) == EXPECTED


def test_the_sheet_is_found_or_asked_for(read, refusal):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    for name in ("May", "June"):
        sheet = book.create_sheet(name)
        for row in [["Report"], [], ["time", "in", "out"], *([pd.Timestamp(t), i, o] for t, i, o, _ in CALLS)]:
            sheet.append(row)
        if name == "May":
            assert core(read(saved(book.save))) == EXPECTED
    assert "--sheet" in refusal(saved(book.save))
    assert core(read(saved(book.save), sheet="June")) == EXPECTED


def test_text_is_counted_and_dropped(read, refusal, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(200)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": "< {{ messages[0].content }} >"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    content = lines(
        [
            {"timestamp": 0, "prompt": "secret " * 100, "response": "secret " * 10},
            {"timestamp": 2.5, "messages": [{"role": "user", "content": "secret " * 198}], "response": "secret " * 20},
        ]
    )
    assert "--tokenizer" in refusal(content)
    trace = read(content, tokenizer=str(tmp_path))
    assert core(trace) == EXPECTED
    assert "secret" not in repr(trace)
