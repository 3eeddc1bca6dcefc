"""What is wrong or ambiguous is refused, with its place and its cause."""

import gzip
import random
from contextlib import suppress

import pandas as pd
import pytest

from replayer.core.errors import InputError
from replayer.traces import read_trace

HEADER = "timestamp_ms,input_tokens,output_tokens,tenant\n"
# Rows and lines differ: a title, a blank line and a cell of two lines come before line 7.
CSV = f'Report\n{HEADER}0,4808,1,"a\nb"\n\n5,20,1,a\n'
RECORD = '{"timestamp_ms": 0, "input_tokens": 1, "output_tokens": 1}\n'


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("9,-3,1,a", "column 'input_tokens': '-3' is negative"),
        ("9,1.5,1,a", "column 'input_tokens': '1.5' is not a whole"),
        ("9,1.234,1,a", "column 'input_tokens': '1.234' is not a whole"),
        ("9,1,99999999999999999999,a", "column 'output_tokens': '99999999999999999999' is over"),
        ("9,NaN,1,a", "'NaN' is not a number"),
        ("9,0x10,1,a", "'0x10' is not a number"),
        ("9,true,1,a", "'true' is not a number"),
        ("9,,1,a", "column 'input_tokens': the value is missing"),
        (",1,1,a", "column 'timestamp_ms': the value is missing"),
        ("inf,1,1,a", "column 'timestamp_ms': 'inf' is not a number"),
        ("-1,1,1,a", "'-1' is negative"),
        ("1e300,1,1,a", "'1e300' is too large"),
        ("1730000000000,1,1,a", "'1730000000000' is years away"),
        ("9,1", "Column 'output_tokens' is missing"),
        ("9,1,234,1,a", "this row has 5"),
        ('9,1,1,"a', "a quote is not closed"),
        ("9,\x1b[2J" + "x" * 500 + ",1,a", r"'\x1b[2Jxxx"),
    ],
)
def test_bad_csv_row(refusal, row, expected):
    message = refusal(f"{CSV}{row}\n10,1,1,a\n")
    assert "line 7" in message
    assert expected in message
    assert message.isprintable()
    assert "x" * 70 not in message


def test_an_open_quote_cannot_swallow_rows(refusal):
    assert "line 2: a quote" in refusal(f'{HEADER}0,1,1,"a\n1,1,1,b\n')
    assert "line 3: a quote" in refusal(f'{HEADER}0,1,1,a\n1,1,1,"b')


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize("gap", [RECORD, "\n"])
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (RECORD.replace("1,", "true,"), "column 'input_tokens': 'true' is not a number"),
        (RECORD.replace("1,", "NaN,"), "is not a number"),
        (RECORD.replace("1,", "-2,"), "is negative"),
        (RECORD.replace("1,", "2.5,"), "is not a whole number"),
        (RECORD.replace("1,", "[1],"), "is not a single value"),
        (RECORD.replace("1,", "null,"), "column 'input_tokens': the value is missing"),
        (RECORD.replace("}", ', "input_tokens": 2}'), "duplicate"),
        (RECORD.replace("}", ', "stream": "maybe"}'), "column 'stream': 'maybe' is neither"),
        (RECORD.replace("}", r', "tenant": "\udc00"}'), "half of a Unicode"),
        ("{}\n", "column 'timestamp_ms': the value is missing"),
        (RECORD[:30] + "\n", "not valid JSON"),
        (RECORD.strip() + RECORD, "not valid JSON"),
        ("null\n", "not a JSON object"),
        # Newer Pythons go as deep as the C stack allows.
        pytest.param('{"a":' * 200_000 + "\n", "nested too deeply", id="deep"),
    ],
)
def test_bad_json_line(refusal, gap, line, expected):
    message = refusal(RECORD + gap + line + RECORD)
    assert "line 3" in message
    assert expected in message


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([1, -4], "row 2, column 'input_tokens': -4 is negative"),
        ([1, None], "row 2, column 'input_tokens': the value is missing"),
        ([True, False], "row 1, column 'input_tokens': 'true' is not a number"),
        ([[1], [2]], "column 'input_tokens': its type"),
    ],
)
def test_bad_parquet_row(refusal, counts, expected):
    assert expected in refusal(
        pd.DataFrame({"timestamp_ms": 0, "input_tokens": counts, "output_tokens": 1}).to_parquet()
    )


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", "is empty"),
        ("\ufeff \n\n", "is empty"),
        (HEADER, "no rows"),
        ("a,b\n1,2\n", "none of a trace's columns. It has 'a', 'b'"),
        ("Title\ntimestamp_ms;input_tokens\n1;2\n", "no column output_tokens"),
        ("Input Tokens," + HEADER, "duplicate column: 'Input Tokens' and 'input_tokens'"),
        (f"[{RECORD},", "line 2: not valid JSON"),
        (random.Random(0).randbytes(2000), "binary data"),
        (bytes(2000), "binary data"),
        (b"PK\x03\x04", "Excel"),
        (b"PAR1" + bytes(20), "Parquet file that is damaged"),
        (gzip.compress(CSV.encode(), mtime=0)[:-12], "gzip file that is damaged"),
        (CSV.encode("utf-16")[:-1], "not valid utf-16"),
        (f"{HEADER}0,1,1,Москва\n".encode("cp1251"), "line 2: the file's encoding"),
        (f"{HEADER}0,1,1,é\n".encode() + b"0,1,1,\xe9\n", "line 3: the file's encoding"),
        (f"{HEADER}0,12,1,a\n0,1.000,1,a\n", "line 3, column 'input_tokens': '1.000' is ambiguous"),
        (HEADER.replace(",", ";") + "1.250;1;1;a\n", "'1.250' is ambiguous"),
        (HEADER.replace(",", ";") + "0;4808;1;a\n1;1.234;1;a\n", "'1.234' is not a whole"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_file(refusal, content, expected):
    assert expected in refusal(content)


def test_a_nested_label_in_parquet(refusal):
    rows = pd.DataFrame({"timestamp_ms": 0, "input_tokens": 1, "output_tokens": 1, "tenant": [{"id": 1}]})
    assert "column 'tenant': its type" in refusal(rows.to_parquet())


def test_bad_path(tmp_path):
    with pytest.raises(InputError, match="is a folder"):
        read_trace(tmp_path)
    with pytest.raises(InputError, match="does not exist"):
        read_trace(tmp_path / "absent.csv")


@pytest.mark.parametrize("seed", range(3))
def test_damage_is_never_a_crash(read, seed):
    rng = random.Random(seed)
    table = pd.DataFrame(
        {"TIMESTAMP": "2024-05-10 00:00:01.5+02:00", "ContextTokens": [1, 2000], "GeneratedTokens": 3, "tenant": "a"}
    )
    for clean in (table.to_csv().encode(), table.to_json(orient="records", lines=True).encode(), table.to_parquet()):
        for _ in range(30):
            data = bytearray(clean)
            for _ in range(rng.randint(1, 3)):
                data[rng.randrange(len(data))] = rng.choice(b'\x00\n\r ",.-:{}[\\e09\xff')
            with suppress(InputError):
                read(bytes(data))
