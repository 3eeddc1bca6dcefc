"""Results in memory: passed on as they are, printed briefly, and shown in a notebook."""

from pathlib import Path

import pytest

import replayer
from replayer.cli import app
from replayer.replay.reread import open_result
from replayer.report.document import Table, describe
from tests.helpers import write_trace

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_trace(tmp_path / "trace.jsonl", [(700 * i + i * i % 300, 100 + i % 7, 5) for i in range(2000)])


def forbid_reading_again(monkeypatch):
    monkeypatch.setattr("replayer.replay.reread.reread", lambda *_: pytest.fail("the result was analysed again"))


def test_drift_takes_a_capacity_in_memory(trace, monkeypatch):
    folder = STORED / "format-2" / "capacity"
    from_path, capacity = replayer.drift(trace, since="10m", capacity=folder, out="a"), open_result(folder)
    forbid_reading_again(monkeypatch)
    result = replayer.drift(trace, since="10m", capacity=capacity, out="b")
    assert result.since == from_path.since and result.since.decision
    document = describe(result)
    assert "simulated" in document.warnings[0] and not document.simulated  # the traffic is real


@pytest.mark.parametrize("kind", ["csv", "prom", "hlog"])
def test_export_takes_a_result_in_memory(tmp_path, monkeypatch, kind):
    folder, files = STORED / "format-1" / "run", [tmp_path / f"{name}.{kind}" for name in "ab"]
    replayer.export(folder, out=files[0])
    run = open_result(folder)
    forbid_reading_again(monkeypatch)
    replayer.export(run, out=files[1])
    assert files[0].read_bytes() == files[1].read_bytes()


@pytest.mark.parametrize("name", ["profile", "drift", "compose", "fit"])
def test_a_result_prints_briefly_and_shows_in_a_notebook(trace, name):
    result = getattr(replayer, name)(trace)
    assert result.answer in repr(result) and len(repr(result)) < 500
    assert ("&lt;svg" in result._repr_html_()) == (name in ("profile", "drift"))


def test_the_hour_of_the_week_is_a_heat_map_on_the_page_and_digits_in_the_terminal(tmp_path):
    rows = [(1000 * (3600 * hour + 60 * i), 9, 9) for hour in range(30) for i in range(0, 60, 1 if hour == 5 else 5)]
    document = describe(replayer.profile(write_trace(tmp_path / "t.jsonl", rows), out=tmp_path / "out"))
    page, text = (
        next(each for each in document.shown(medium) if isinstance(each, Table) and "week" in each.title)
        for medium in ("page", "text")
    )
    assert page.rows[0][5:8] == ["20", "100", "20"] and page.shades[0][4:7] == pytest.approx([0.2, 1, 0.2], 1e-5)
    assert text.rows[0][2] == "2 2 9" and text.rows[1][-1] == "- - -"


def test_the_command_line_must_say_where_a_plan_goes(trace):
    with pytest.raises(replayer.InputError, match="--out FILE"):
        app(["compose", str(trace)], standalone_mode=False)
