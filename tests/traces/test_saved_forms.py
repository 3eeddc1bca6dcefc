"""However a file was saved, it reads as the clean one does."""

import gzip
import io
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from replayer.core.errors import InputError
from replayer.traces import read_text
from replayer.traces.text import MAX_TEXT_BYTES

CSV = """timestamp_ms,tenant,input_tokens,output_tokens,stream
1730000000000.125,Zürich café,6420,820,true
1730000002000.5,007,12,0,false
1730000001000,NA,1000,7,
1730000001000,,5,1,true
"""
JSONL = """{"timestamp_ms": 1730000000000.125, "tenant": "Zürich café", "input_tokens": 6420, "output_tokens": 820}
{"timestamp_ms": 1730000002000.5, "tenant": "007", "input_tokens": 12, "output_tokens": 0, "stream": false}
{"timestamp_ms": 1730000001000, "tenant": "NA", "input_tokens": 1000, "output_tokens": 7, "stream": null}
{"timestamp_ms": 1730000001000, "input_tokens": 5, "output_tokens": 1, "extra": [1, {"a": 2}]}
"""
EXPECTED = pd.DataFrame(
    {
        "arrival_s": [0, 0.999875, 0.999875, 2.000375],
        "input_tokens": [6420, 1000, 5, 12],
        "output_tokens": [820, 7, 1, 0],
        "stream": [True, True, True, False],
        "tenant": pd.Categorical(["Zürich café", "NA", None, "007"]),
    }
)
EUROPEAN = CSV.replace(",", ";").replace(".", ",")
EITHER = {
    "clean": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last line end": str.rstrip,
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n\n"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "names as words": lambda text: text.replace("input_tokens", "Input Tokens ").replace("tenant", "TENANT"),
    "whole with a point": lambda text: text.replace("6420", "6420.0").replace(" 12,", " 1.2e1,"),
    "thousands": lambda text: text.replace("6420", '"6,420"'),
    "separate accents": lambda text: text.replace("é", "e\u0301"),
    **{
        encoding: lambda text, encoding=encoding: text.encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
}
FORMS = {
    **{f"csv {name}": change(CSV) for name, change in EITHER.items()},
    **{f"jsonl {name}": change(JSONL) for name, change in EITHER.items()},
    "tabs": CSV.replace(",", "\t"),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace(";6420", ";6.420").replace(";1000", ";1.000"),
    "thousands spaces": EUROPEAN.replace(";6420", ";6\u00a0420").replace(";1000", ";1 000"),
    "title rows": 'sep=,\n"Traffic; all, by day\n\n' + CSV,
    "padding": CSV.replace(",", ", ").replace("NA", '"NA"'),
    "bare separators": CSV + ",,,,\n,,,,\n",
    "repeated extra columns": CSV.replace("\n", ',x,"x\ny"\n').replace('"x\ny"', "x", 1),
    "capital flags": CSV.replace("false", "FALSE"),
    "one key in capitals": JSONL.replace('"tenant": "NA"', '"Tenant": "NA"'),
    "files joined": JSONL.replace("\n{", "\n\ufeff{"),
}


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize("form", FORMS)
def test_reads_as_the_clean_file(read, form):
    pd.testing.assert_frame_equal(read(FORMS[form]).rows, EXPECTED, check_exact=True)


@pytest.mark.parametrize("text", [CSV, CSV.replace("\n", "\r\n"), CSV.replace("NA", '"NA"'), JSONL])
def test_clean_files_are_parsed_by_arrow(read, monkeypatch, text):
    monkeypatch.delattr("replayer.traces.delimited._parse_by_row")
    monkeypatch.delattr("replayer.traces.jsonlines.tabulate")
    assert len(read(text).rows) == 4


@pytest.mark.parametrize("container", ["csv", "jsonl", "parquet", "parquet.gz"])
@pytest.mark.parametrize(
    ("layout", "names", "times"),
    [
        ("footprint", ["timestamp_ms", "input_tokens", "output_tokens"], [500, 3000]),
        ("mooncake", ["timestamp", "input_length", "output_length"], [500, 3000]),
        ("azure", ["TIMESTAMP", "ContextTokens", "GeneratedTokens"], ["2024-01-31 23:59:59.5", "2024-02-01 00:00:02"]),
    ],
)
def test_each_layout_in_each_container(read, container, layout, names, times):
    table = pd.DataFrame(dict(zip(names, [times, [10, 20], [1, 2]], strict=True))).assign(priority=[1, 0])
    content = {
        "csv": table.to_csv,
        "jsonl": lambda: table.to_json(orient="records", lines=True),
        "parquet": table.to_parquet,
        "parquet.gz": lambda: gzip.compress(table.to_parquet()),
    }[container]()
    trace = read(content)
    assert trace.format == layout
    assert trace.rows.to_numpy().tolist() == [[0, 10, 1, "1"], [2.5, 20, 2, "0"]]


def test_parquet_types(read):
    table = pa.table(
        {
            "TIMESTAMP": pa.array([1_730_000_000_000_001_000, 1_730_000_001_000_003_000], pa.timestamp("ns", "+02:00")),
            "ContextTokens": pa.array([1, 2], pa.decimal128(24, 1)),
            "GeneratedTokens": pa.array([3, 4], pa.uint8()),
            "stream": [None, False],
            "tenant": pa.array(["null", "a"], pa.large_string()),
            "model": [None, None],
        }
    )
    pq.write_table(table, file := io.BytesIO(), row_group_size=1)
    rows = read(file.getvalue()).rows
    assert rows.pop("model").isna().all()
    assert rows.to_numpy().tolist() == [[0, 1, 3, True, "null"], [1.000002, 2, 4, False, "a"]]


@pytest.mark.usefixtures("any_block_size")
def test_a_key_may_first_appear_late_and_change_type(read):
    record = {"timestamp_ms": 1, "input_tokens": 1, "output_tokens": 1}
    records = [record] * 120 + [record | {"Tenant": "a"}, record | {"priority": 2}, record | {"priority": "low"}]
    rows = read("\n".join(map(json.dumps, records))).rows
    assert rows["tenant"].dropna().tolist() == ["a"]
    assert rows["priority"].dropna().tolist() == ["2", "low"]
    assert "model" not in rows


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("tenant", ["é", "Москва", "東京" * 30, "😀" * 9])
def test_wide_text_that_is_unlike_prose(read, encoding, tenant):
    text = "timestamp_ms,input_tokens,output_tokens,tenant\n" + f"0,1,1,{tenant}\n" * 300
    assert set(read(text.encode(encoding)).rows["tenant"]) == {tenant}


def test_lookalike_labels_stay_apart_with_a_note(read):
    trace = read(CSV.replace("007", "na"))
    assert {"NA", "na"} < set(trace.rows["tenant"])
    assert "both 'NA' and 'na'" in trace.notes[-1]


@pytest.mark.parametrize("form", ["crlf", "cr", "gzip", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_read_text(tmp_path, form):
    text = "name: Zürich café\nrate: 2\n"
    content = EITHER[form](text)
    (tmp_path / "a").write_bytes(content.encode() if isinstance(content, str) else content)
    assert read_text(tmp_path / "a") == text


def test_read_text_limits_the_unpacked_size(tmp_path):
    (tmp_path / "a").write_bytes(gzip.compress(b" " * (MAX_TEXT_BYTES + 1), 1))
    with pytest.raises(InputError, match="over 16 MiB"):
        read_text(tmp_path / "a")
