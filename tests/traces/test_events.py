import pytest

from replayer.core.errors import InputError
from replayer.traffic.profile.inputs import read_events

LAUNCH = {"name": "launch", "start": "2024-03-04T14:00:00", "end": "2024-03-04T15:30:00"}
ROW = "launch,4 Mar 2024 14:00,4 Mar 2024 15:30\n"


@pytest.fixture
def events(tmp_path):
    def events(text, date_order=None):
        (tmp_path / "events").write_text(text)
        return read_events(tmp_path / "events", date_order)

    return events


@pytest.mark.parametrize(
    "text",
    [
        f"name,start,end\n{ROW}",
        f"Launches, 2024\n\nEvent,Start Time,End Time\n{ROW},,\n",
        'name,start,end\nlaunch,"March 4th, 2024 2:00 PM","Mar 4, 2024, 3:30 PM"\n',
        "Launches;;;\nName;Date;From;To\nlaunch;04.03.2024;14:00;15:30\n",
        "- {name: launch, start: 4 March 2024 14:00, end: 4 March 2024 15:30}",
    ],
)
def test_forms(events, text):
    assert events(text) == [LAUNCH]


def test_joined_exports(events):
    again = "\ufeffApril,,\nend,name,start\n4 Mar 2024 15:30,launch,4 Mar 2024 14:00\n"
    assert events(f"March,,\nname,start,end\n{ROW}{again}") == [LAUNCH, LAUNCH]


def test_zones_offsets_and_days(events):
    found = events("name,start,end\na,4 Mar 2024 14:00 +01:00\nb,90m\n") + events("name,start\nc,4 Mar 2024")
    assert [event["start"] for event in found] == ["2024-03-04T13:00:00+00:00", "90m", "2024-03-04T00:00:00"]


def test_the_order_of_day_and_month_is_never_guessed(events):
    text = "name,start\na,04/03/2024\n"
    with pytest.raises(InputError, match="--date-order"):
        events(text)
    assert events(text, "mdy")[0]["start"] == "2024-04-03T00:00:00"
    assert events(f"{text}b,25/03/2024\n")[0]["start"] == "2024-03-04T00:00:00"
