"""Embeddings, rerank, images and audio in traces."""

import json

import pandas as pd
import pytest

from replayer.core.tables import LABELS
from replayer.traces import Reading, read_lengths, read_trace, write_footprints

HEAD = "timestamp_ms,input_tokens,output_tokens"
MIXED = f"""{HEAD},kind,items,images,image_width,image_height,media_tokens,audio_s
0,640,,embeddings,16,,,,,
40,1500,200,,,2,640,480,800,
50,900,0,rerank,20,,,,,
90,,,transcriptions,,,,,,12.5
95,30,7,realtime,,,,,25,3
99,10,5,,,,,,,
"""
SIZES = {
    "input_tokens": [640, 1500, 900, 0, 30, 10],
    "output_tokens": [0, 200, 0, 0, 7, 5],
    "kind": ["embeddings", None, "rerank", "transcriptions", "realtime", None],
    "items": [16, 0, 20, 0, 0, 0],
    "audio_s": [0, 0, 0, 12.5, 3, 0],
    "images": [0, 2, 0, 0, 0, 0],
    "image_width": [0, 640, 0, 0, 0, 0],
    "image_height": [0, 480, 0, 0, 0, 0],
    "media_tokens": [0, 800, 0, 0, 25, 0],
}


def sizes(trace):
    return {name: [None if pd.isna(v) else v for v in trace.rows[name]] for name in SIZES if name in trace.rows}


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_a_mixed_table_is_read_and_checked_again(read):
    trace = read(MIXED)
    assert sizes(trace) == sizes(read_trace(trace)) == SIZES
    assert [str(trace.rows[name].dtype) for name in ("kind", "items", "audio_s")] == ["category", "int64", "float64"]
    only = {"input_tokens": [900], "output_tokens": [0], "kind": ["rerank"], "items": [20]}
    assert sizes(read(MIXED, kind="rerank")) == sizes(read_trace(trace, Reading(kind="rerank"))) == only


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_a_written_plan_reads_back(tmp_path, suffix):
    plan = pd.DataFrame(SIZES).fillna({"kind": ""}).assign(due_s=range(6), stream=True, **dict.fromkeys(LABELS))
    write_footprints(plan, tmp_path / f"plan{suffix}")
    assert sizes(read_trace(tmp_path / f"plan{suffix}")) == SIZES
    write_footprints(plan.drop(columns="audio_s"), tmp_path / f"plan{suffix}")
    assert sizes(read_trace(tmp_path / f"plan{suffix}"))["kind"] == SIZES["kind"]


@pytest.mark.parametrize("order", [1, -1])
def test_keys_may_first_appear_late(read, any_block_size, order):
    text, audio = {"input_tokens": 9, "output_tokens": 2, "images": 3}, {"kind": "realtime", "audio_s": 1.5}
    first, last = (text, audio)[::order]
    found = sizes(read(lines({"timestamp_ms": at} | (first if at < 150 else last) for at in range(151))))
    ends = [(found["input_tokens"][i], found["images"][i], found["kind"][i], found["audio_s"][i]) for i in (0, -1)]
    assert ends[::order] == [(9, 3, None, 0), (0, 0, "realtime", 1.5)]


def test_files_with_and_without_sizes_are_joined(tmp_path):
    (tmp_path / "a.csv").write_text(MIXED)
    (tmp_path / "b.csv").write_text(f"{HEAD}\n500,4,4\n")
    found = sizes(read_trace(tmp_path))
    assert found["items"] == [*SIZES["items"], 0] and found["kind"] == [*SIZES["kind"], None]
    assert read_lengths(tmp_path).rows["input_tokens"].tolist() == [1500, 10, 4]


@pytest.mark.parametrize(
    "others",
    [
        {"kind": ["batch", "realtime"]},
        {"kind": ["realtime", "realtime"]},
        {"api": ["embeddings", "chat"], "batch_size": [8, 8]},
        {"kind": [{"a": 1}, {"a": 2}], "items": [[1], [2]], "images": [["a.png"], []]},
        {"items": [3, -1], "image_width": [5, 5], "media_tokens": [99, 99]},
        {"images": [1, 2.5]},
        {"audio_duration": [3.5, 2]},
    ],
)
def test_unrelated_columns_are_ignored(read, tmp_path, others):
    counts = {"input_tokens": [9, 8], "output_tokens": [2, 3]}
    frame = pd.DataFrame({"timestamp_ms": [0, 5]} | counts | others)
    frame.to_parquet(tmp_path / "t.parquet")
    for trace in (
        read(frame.to_csv(index=False)),
        read(lines(frame.to_dict("records"))),
        read_trace(tmp_path / "t.parquet"),
    ):
        assert sizes(trace) == counts


def test_other_spellings_and_stated_columns(read):
    assert sizes(read("time_s,Audio Duration\n0,3.5\n1,2\n"))["kind"] == ["transcriptions"] * 2
    assert sizes(read("time_s,api,prompt_tokens,batch_size\n0,/v1/embeddings,50,4\n"))["items"] == [4]
    assert sizes(read(f"{HEAD},NumImages\n0,900,5,2\n"))["images"] == [2]
    assert "images" not in read(f"{HEAD},NumImages\n0,900,5,2\n", columns={"images": "-"}).rows
    assert sizes(read(f"{HEAD},clip\n0,9,5,2.5\n", columns={"audio_s": "clip"}))["audio_s"] == [2.5]


def test_a_stated_kind_needs_fewer_columns(read, refusal):
    assert sizes(read("time_s\n0\n", kind="realtime")) == {
        "input_tokens": [0],
        "output_tokens": [0],
        "kind": ["realtime"],
    }
    found = sizes(read(f"{HEAD},batch_size\n0,50,9,4\n", kind="embeddings"))
    assert found == {"input_tokens": [50], "output_tokens": [0], "kind": ["embeddings"], "items": [4]}
    assert "has no column input_tokens" in refusal("time_s\n0\n", kind="rerank")
    assert "no row of rerank" in refusal(f"{HEAD},kind\n0,5,0,embeddings\n", kind="rerank")


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("rerank", "rerenk", "line 4, column 'kind': 'rerenk' is not a kind of request"),
        (",16,", ",1.5,", "line 2, column 'items': '1.5' is not a whole number of items"),
        ("12.5", "-1", "line 5, column 'audio_s': '-1' is negative"),
        (",800,", ",1501,", "line 3, column 'media_tokens': '1501' is more than the input tokens"),
        ("0,640,,", "0,,,", "line 2, column 'input_tokens': the value is missing"),
        ("10,5,", "10,,", "line 7, column 'output_tokens': the value is missing"),
    ],
)
def test_bad_values_are_named_or_skipped(read, refusal, old, new, problem):
    assert problem in refusal(MIXED.replace(old, new))
    assert len(read(MIXED.replace(old, new), skip_bad_rows=True).rows) == 5


def test_text_generation_still_needs_its_counts(refusal):
    assert "has no column output_tokens" in refusal("time_s,input_tokens,kind\n0,5,batch\n")
    assert "or with --api" in refusal("time_s,input_tokens,batch_size\n0,5,2\n")


def test_a_gateways_log_gives_the_kind_that_is_asked_for(read, refusal):
    calls = [("acompletion", 9, 2), ("aembedding", 50, 0), ("atranscription", 0, 0), ("embedding", 60, None)]
    log = lines(
        {"startTime": 1.7e9 + at, "call_type": kind, "prompt_tokens": i, "completion_tokens": o, "images": 2}
        for at, (kind, i, o) in enumerate(calls)
    )
    assert sizes(read(log)) == {"input_tokens": [9], "output_tokens": [2]}
    assert sizes(read(log, kind="embeddings"))["input_tokens"] == [50, 60]
    assert sizes(read(log, kind="transcriptions"))["kind"] == ["transcriptions"]
    assert "has no request for rerank" in refusal(log, kind="rerank")


def test_spans_of_embeddings_need_no_output_tokens(read):
    attributes = [{"gen_ai.operation.name": name, "gen_ai.usage.input_tokens": 7} for name in ("embeddings", "other")]
    spans = [
        {"trace_id": f"t{at}", "span_id": f"s{at}", "start_time": f"2025-01-01T00:00:0{at}Z", "attributes": each}
        for at, each in enumerate(attributes)
    ]
    trace = read(lines(spans), kind="embeddings")
    assert trace.format == "otel" and sizes(trace) == {
        "input_tokens": [7],
        "output_tokens": [0],
        "kind": ["embeddings"],
    }
