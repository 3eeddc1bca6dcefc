"""A DataFrame or a Trace stands wherever a file does."""

import dataclasses
import gc

import numpy as np
import pandas as pd
import pytest

import replayer
from replayer import InputError, load_trace
from replayer.traces import Reading, read_series, read_trace
from replayer.traces.sources import listed

START = pd.Timestamp("2024-05-10", tz="Europe/Paris")


def requests(count=4, gap_s=0.5, **columns):
    random = np.random.default_rng(0)
    usual = {
        "Timestamp": START + pd.to_timedelta(np.arange(count) * gap_s, "s"),
        "prompt_tokens": random.integers(10, 200, count),
        "completion_tokens": random.integers(2, 9, count),
    }
    return pd.DataFrame(usual | columns)


@pytest.mark.parametrize(
    "frame",
    [
        requests(),
        requests(tenant=["a", None, "b", "a"], stream=[True, None, False, True], priority=[1, 0, 1, 0])[::-1],
        requests(tenant=["a", 7, 7.5, None], other=[object()] * 4),
        requests(tenant=pd.Categorical(["a", "b", None, "a"]), prompt_tokens=[1.0, 2, 3, 4]).convert_dtypes(),
        requests(prompt_tokens=["1", 2, "3,000", 4]),
        requests(prompt_tokens=1024, hash_ids=[[1, 2], [1, 3], [1, 2], [4, 5]]),
        requests().set_index("Timestamp"),
        requests().set_index("Timestamp").rename_axis(None),
    ],
)
def test_a_frame_reads_as_its_file_does(frame, tmp_path):
    frame.to_csv(tmp_path / "trace.csv", index_label=None if "Timestamp" in frame else "time")
    before = frame.copy()
    found, expected = load_trace(frame), load_trace(tmp_path / "trace.csv")
    pd.testing.assert_frame_equal(found.rows, expected.rows)
    pd.testing.assert_frame_equal(frame, before)
    assert (found.source, found.start_unix_s) == ("DataFrame", START.timestamp())


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        (requests(prompt_tokens=[1, -4, 1, 1]), "DataFrame, position 1, column 'prompt_tokens': -4 is negative"),
        (requests(prompt_tokens=[1, 1, np.nan, 1]), "position 2, column 'prompt_tokens': the value is missing"),
        (requests(prompt_tokens=[1, 1, 2**70, 1]), "position 2, .* too large"),
        (requests(Timestamp=[START, pd.NaT, START, START]), "position 1, column 'Timestamp'"),
        (requests(Timestamp=[0, 30, 60, 90]), "--time-unit"),
        (requests().drop(columns="completion_tokens"), "has no column output_tokens"),
        (requests()[["Timestamp", "prompt_tokens", "prompt_tokens", "completion_tokens"]], "duplicate column"),
        (requests()[:0], "no rows"),
        (pd.DataFrame(), "none of a trace's columns"),
        ([{"timestamp_ms": 0}], "not a dict"),
    ],
)
def test_a_frame_is_checked_as_a_file_is(frame, expected):
    with pytest.raises(InputError, match=expected):
        load_trace(frame)


def test_options_and_several_frames():
    first = requests(prompt_tokens=[1, -1, 1, 1]).rename(columns={"prompt_tokens": "size"})
    trace = load_trace([first, first[2:]], column="input_tokens=size", skip_bad_rows=True)
    assert trace.rows["arrival_s"].tolist() == [0, 1, 1, 1.5, 1.5]
    with pytest.raises(InputError, match="named twice"):
        load_trace([first, first])


def test_a_trace_keeps_its_dates_and_prefixes():
    trace = load_trace(requests(prompt_tokens=1024, hash_ids=[[1, 2], [1, 3]] * 2, session_id=list("abab"), think_s=2))
    again = load_trace(trace)
    pd.testing.assert_frame_equal(again.rows, trace.rows)
    assert (again.prefixes, again.start_unix_s, again.notes) == (trace.prefixes, trace.start_unix_s, trace.notes)


def test_an_edited_trace_is_checked_again():
    trace = load_trace(requests())
    later = load_trace(dataclasses.replace(trace, rows=trace.rows[:1:-1]))
    assert (later.rows["arrival_s"].tolist(), later.start_unix_s) == ([0, 0.5], START.timestamp() + 1)
    with pytest.raises(InputError, match="not a whole number"):
        load_trace(dataclasses.replace(trace, rows=trace.rows.assign(input_tokens=1.5)))
    with pytest.raises(InputError, match="already read"):
        load_trace(trace, time_unit="ms")
    with pytest.raises(InputError, match="cannot be joined"):
        load_trace([trace, requests()])


def test_a_stored_name_does_not_keep_its_frame():
    names = listed(requests())
    gc.collect()
    with pytest.raises(InputError, match="no longer in memory"):
        read_trace(names)


@pytest.fixture(params=[pd.DataFrame, load_trace], ids=["DataFrame", "Trace"])
def traffic(request, tmp_path, monkeypatch):
    """The same requests in memory and in a file."""
    monkeypatch.chdir(tmp_path)
    frame = requests(600, gap_s=6)
    frame.to_parquet("DataFrame.parquet")
    return request.param(frame), "DataFrame.parquet"


def test_compose(traffic):
    pd.testing.assert_frame_equal(*(replayer.compose(each, rate=5).rows for each in traffic))


@pytest.mark.parametrize(
    "ask",
    [
        replayer.fit,
        replayer.drift,
        pytest.param(lambda trace: replayer.size(capacity_rps=0.1, demand=trace), id="size"),
        pytest.param(replayer.profile, marks=pytest.mark.slow),
        pytest.param(lambda trace: replayer.run(trace, virtual=True), id="run", marks=pytest.mark.slow),
        pytest.param(
            lambda trace: replayer.capacity(trace, virtual=True, rates=[2, 5], step_requests=40),
            id="capacity",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_answer_is_that_of_the_file(traffic, ask):
    in_memory, from_file = (ask(each).answer for each in traffic)
    assert in_memory == from_file.replace(".parquet", "")


def test_drift_of_a_series():
    series = pd.Series([1.0, 2] * 20 + [8, 9] * 20, pd.date_range("2024-01-01", periods=80), name="rate")
    assert read_series(series, None, Reading()).unix_s[0] == 1704067200
    assert replayer.drift(series).answer == replayer.drift(series.to_frame(), value="rate").answer
