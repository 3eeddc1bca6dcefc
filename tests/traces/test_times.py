import pandas as pd
import pytest

from replayer.core.errors import InputError

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens"
MOONCAKE = "timestamp,input_length,output_length"
FOOTPRINT = "timestamp_ms,input_tokens,output_tokens"


def table(header, times):
    return header + "".join(f'\n"{time}"' + ",1" * header.count(",") for time in times)


@pytest.mark.parametrize(
    ("times", "duration_s"),
    [
        (["2023-11-16 18:17:03.9799600", "2023-11-16 18:17:04.0319610"], 0.052001),
        (["2024-05-12 00:00:00+00:00", "2024-05-12 00:00:00.009930+00:00"], 0.00993),
        (["2024-05-12T00:00:00Z", "2024-05-12 05:30:01.5+05:30", "2024-05-11 20:00:02-0400"], 2),
        (["2024-05-12 00:00:00 UTC", " 2024-05-12 00:00:01,25"], 1.25),
        (["2024/05/12 0:00:00 -03:30", "2024/05/12 03:30:01Z"], 1),
        (["31/01/2024 23:59:59", "01/02/2024 00:00:01"], 2),
        (["1/31/2024 11:59:59 PM", "2/1/2024 12:00:01 AM"], 2),
        (["01.02.2024 00:00:00", "2 Feb 2024 00:00:00"], 86400),
        (["02/02/2024 10:00:00", "02/02/2024 10:00:03"], 3),
    ],
)
def test_dates(read, times, duration_s):
    assert read(table(AZURE, times)).duration_s == duration_s


@pytest.mark.parametrize(
    ("header", "times", "unit", "duration_s", "note"),
    [
        (MOONCAKE, [0, 3000], None, 3, "milliseconds (whole numbers in the mooncake layout), so the trace lasts 3 s"),
        (MOONCAKE, [0, 10**9, 2 * 10**9], None, 2e6, "as milliseconds"),
        (MOONCAKE, [0, 0], None, 0, "as milliseconds"),
        (MOONCAKE, [0, 2.5], None, 2.5, "as seconds (it has fractions)"),
        (MOONCAKE + ",chat_id", [0, 3000], None, 3000, "as seconds"),
        (MOONCAKE, [1730000000, 1730000002], None, 2, "as seconds (Unix time"),
        (MOONCAKE, [1730000000000.001, 1730000000000.004], None, 3e-6, "as milliseconds (Unix time"),
        (MOONCAKE, [1730000000000001, 1730000000000004], None, 3e-6, "as microseconds"),
        (AZURE, [1730000000000001000, 1730000000000004000], None, 3e-6, "as nanoseconds"),
        (MOONCAKE, [0, 3], "s", 3, "as seconds (as asked)"),
        (FOOTPRINT, [1730000000, 1730000002], "s", 2, "as seconds (as asked)"),
        ("Time (ms),prompt_tokens,completion_tokens", [0, 2.5], None, 0.0025, "milliseconds (by its name)"),
        ("Timestamp,Request tokens,Response tokens", [5, 45], None, 40, "seconds (as in the burstgpt"),
        (FOOTPRINT, [0, 0.5], None, 0.0005, "as milliseconds"),
    ],
)
def test_units(read, header, times, unit, duration_s, note):
    trace = read(table(header, times), unit)
    assert trace.duration_s == duration_s
    assert note in trace.notes[0]


@pytest.mark.parametrize(
    ("header", "times", "expected"),
    [
        (AZURE, ["01/02/2024 10:00:00", "01/02/2024 10:00:03"], "--date-order"),
        (AZURE, ["01/02/24 10:00:00"], "--date-order"),
        (AZURE, ["13/02/2024 10:00:00", "02/13/2024 10:00:00"], "another order"),
        (MOONCAKE, [0, 30, 75], "--time-unit"),
        ("time,prompt_tokens,completion_tokens", [0, 3000], "--time-unit"),
        (MOONCAKE, range(100), "--time-unit"),
        (MOONCAKE, range(0, 600, 30), "--time-unit"),
        (MOONCAKE, [0, 310.5, 720.25], "--time-unit"),
        (FOOTPRINT, [1730000000, 1730000002], "look like Unix time in seconds"),
        (AZURE, [45432.11, 45432.12], "spreadsheet's days"),
        (MOONCAKE, [1730000000, 0, 1730000002], "line 3, column 'timestamp': '0' is years away"),
        (FOOTPRINT, ["1.73E+12", "1.73001E+12"], "lost its last digits"),
        (AZURE, ["01/02/2024 10:00:00", "02/02/2024 10:00:00"], "the day or the month"),
        (AZURE, ["2024-05-12 00:00:00+02:00", "2024-05-12 00:00:01"], "has no time zone"),
        (AZURE, ["2024-02-28 00:00:00", "2024-02-30 00:00:00"], "line 3"),
        (AZURE, ["7", "2024-02-28 00:00:00", "2024-02-28 00:00:01"], "line 2"),
        (AZURE, ["2024-05-12 00:00:00", "2024-05-12"], "line 3"),
        (AZURE, ["2024-05-12 00:00+00:00", "2024-05-12 00:01+00:00"], "to the second"),
        (AZURE, ["11/16/2023 18:17"], "to the second"),
        (AZURE, ["March 2024 10:00:00"], "is not a date"),
        (AZURE, ["4 March 10:00:00"], "is not a date"),
        (AZURE, ["today 10:00:00"], "is not a date"),
        (AZURE, ["2024/13/02 10:00:00"], "is not a date"),
        (AZURE, ["03.02.2024 10:00:00", "03.14.2024 10:00:00"], "line 3"),
        (AZURE, ["45-Mar-24 10:00:00"], "is not a date"),
        (AZURE, ["17:03.9"], "to the second"),
    ],
)
def test_doubtful_times(refusal, header, times, expected):
    assert expected in refusal(table(header, times))


@pytest.mark.parametrize(
    ("time", "order", "start_unix_s"),
    [
        ("01/02/2024 00:00:00", "dmy", 1706745600),
        ("01/02/24 00:00:00", "mdy", 1704153600),
        ("2024-02-01T01:00:00.5+01:00", None, 1706745600.5),
        ("2024/02/01 00:00:00", "dmy", 1706745600),
        ("Thu, 1st Feb 2024 00:00:00", "mdy", 1706745600),
        (1706745600250, None, 1706745600.25),
    ],
)
def test_the_start_is_kept(read, time, order, start_unix_s):
    assert read(table(AZURE, [time]), date_order=order).start_unix_s == start_unix_s
    assert read(table(FOOTPRINT, [5000])).start_unix_s is None


def test_a_stated_order_holds_for_every_row(refusal):
    assert "order mdy" in refusal(table(AZURE, ["02.03.2024 10:00:00", "14.03.2024 10:00:00"]), date_order="mdy")


def test_epoch_times_in_32_bits(refusal):
    rows = pd.DataFrame({"timestamp_ms": [1.73e12], "input_tokens": 1, "output_tokens": 1}, dtype="float32")
    assert "32-bit" in refusal(rows.to_parquet())


def test_unknown_unit(read):
    with pytest.raises(InputError, match="Unknown time unit 'minutes'"):
        read(table(MOONCAKE, [0]), "minutes")
