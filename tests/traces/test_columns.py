"""Which requests were streamed, what columns are called, and exports that were joined."""

import json

import pytest

import replayer
from replayer.core.errors import InputError
from tests.inputs import load_series

START = "2025-01-05T09:00:00Z"
OTEL = {"span_id": "a", "start_time": START, "gen_ai.usage.input_tokens": 5, "gen_ai.usage.output_tokens": 2}
LITELLM = {"call_type": "acompletion", "startTime": START, "prompt_tokens": 5, "completion_tokens": 2}
PROXY = {"ts": START, "prompt_tokens": 5, "completion_tokens": 2}
HEADER = "timestamp_ms,input_tokens,output_tokens\n"


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize(
    ("row", "whole", "streamed"),
    [
        (PROXY, {"streamed": False}, {"streamed": True}),
        (PROXY, {"isStreamed": "no"}, {"isStreamed": "yes"}),
        (PROXY, {"request": {"n": 1}}, {"request": {"stream": True}}),
        (OTEL, {}, {"gen_ai.request.stream": True}),
        (OTEL, {"llm.is_streaming": False}, {"llm.is_streaming": True}),
        (LITELLM, {}, {"stream": True}),
        (LITELLM, {"stream": None}, {"stream": True}),
        (
            LITELLM | {"endTime": "2025-01-05T09:00:09Z"},
            {"completionStartTime": "2025-01-05T09:00:09Z"},
            {"completionStartTime": "2025-01-05T09:00:01Z"},
        ),
    ],
)
def test_only_the_streamed_rows_are_streamed(read, row, whole, streamed):
    assert read(lines([row | whole] * 150 + [row | streamed])).rows["stream"].tolist() == [False] * 150 + [True]


@pytest.mark.parametrize(("row", "streamed"), [(OTEL, False), (LITELLM, False), (PROXY, True)])
def test_a_file_with_no_flag(read, row, streamed):
    assert list(read(lines([row])).rows.get("stream", [True])) == [streamed]


@pytest.mark.parametrize(
    ("name", "role"), [("stream_mode", "stream"), ("tennant", "tenant"), ("llmModel", "model"), ("conv_id", "session")]
)
def test_a_column_that_looks_useful_is_named(read, name, role):
    notes = [
        note for note in read(lines([PROXY | {name: "x", "upstream": 1, "status": 2}])).notes if "not used" in note
    ]
    assert notes == [f"Column '{name}' is not used. If it gives the {role}, add --column {role}='{name}'."]


@pytest.mark.parametrize(
    ("header", "later"),
    [
        ("arrival_time_ns,input_toks,output_toks", 2_500_000_000),
        ("ts_us,n_prompt_tokens,n_gen_tokens", 2_500_000),
        ("sentAtMs,tok_in,tok_out", 2500),
        ("request_start_ns,num_input_toks,generated_len", 2_500_000_000),
    ],
)
def test_common_names(read, header, later):
    rows = read(f"{header}\n0,7,3\n{later},8,4\n").rows
    assert rows[["arrival_s", "input_tokens", "output_tokens"]].to_numpy().tolist() == [[0, 7, 3], [2.5, 8, 4]]


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize(
    "again", [HEADER, f"\ufeff{HEADER}", '\ufeff"Timestamp_ms","input_tokens","output_tokens"\r\n']
)
def test_joined_exports(read, again):
    assert read(f"{HEADER}0,1,1\n5,2,1\n{again}9,3,1\n").rows["input_tokens"].tolist() == [1, 2, 3]


def test_joined_exports_with_titles(read):
    content = f"Export of 2025-01-04\n{HEADER}0,1,1\n\ufeffExport of 2025-01-05\n{HEADER}9,3,1\n"
    assert read(content).rows["input_tokens"].tolist() == [1, 3]


def test_a_second_header_in_another_order_is_never_skipped(refusal):
    content = f"{HEADER}0,1,9\n5,2,9\ntimestamp_ms,output_tokens,input_tokens\n9,9,3\n"
    assert "line 4: a second header" in refusal(content, skip_bad_rows=True)


@pytest.mark.parametrize("export", ["date,requests\n2025-01-0{0},{0}\n", "\ufeffrequests\n{0}\n"])
def test_joined_series(tmp_path, export):
    (tmp_path / "series.csv").write_text("".join(map(export.format, (1, 2, 3))))
    for value in None, "requests":
        assert load_series(tmp_path / "series.csv", value).values.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("date,requests\n2025-01-01,#N/A!\n2025-01-02,5\n2025-01-03,6\n", r"csv, line 2, column 'requests': '#N/A!'"),
        (f"{HEADER}0,1,1\n1,x,1\n", r"csv, line 3, column 'input_tokens': 'x'[^:]*$"),
        ("date,a,b\n2025-01-01,1,2\n", r"^\S+ has 2 columns of numbers"),
    ],
)
def test_drift_names_the_real_cause_first(tmp_path, content, cause):
    (tmp_path / "file.csv").write_text(content)
    with pytest.raises(InputError, match=cause):
        replayer.drift(tmp_path / "file.csv")


def test_a_stray_row_does_no_harm_with_a_limit_on_gaps(tmp_path):
    (tmp_path / "day.csv").write_text(HEADER + "".join(f"{ms},1,1\n" for ms in (*range(0, 9000, 1000), 10**10)))
    assert replayer.compose(tmp_path / "day.csv", max_gap="2s").rows["due_s"].max() == 10


def test_a_stray_row_is_named(read, refusal):
    rows = HEADER + "".join(f"{1730000000000 + 100 * n},1,1\n" for n in range(200))
    assert "line 202, column 'timestamp_ms': '1793072020000' is 2.0 years after" in refusal(
        f"{rows}1793072020000,1,1\n"
    )
    assert read(f"{rows}1720000000000,1,1\n", skip_bad_rows=True).duration_s == pytest.approx(19.9)
    assert "line 202 is" in str(read(f"{rows}1730007200000,1,1\n").notes)
