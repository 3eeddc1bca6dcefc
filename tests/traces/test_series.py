import numpy as np
import pandas as pd
import pytest

from replayer.core.errors import InputError
from tests.inputs import load_series

DAY = 1715299200  # 2024-05-10
DAYS = [DAY, DAY + 86400, DAY + 2 * 86400]


@pytest.fixture
def load(tmp_path):
    def load(content, value=None, **options):
        (tmp_path / "series").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_series(tmp_path / "series", value, **options)

    return load


@pytest.mark.parametrize(
    ("content", "unix_s", "first_label"),
    [
        ("1.5\nNaN\n3\n", None, None),
        ("rate\n1,5\nn/a\n3\n", None, None),
        ("[1.5, null, 3]", None, None),
        ("year,v\n1873,3\n1872,\n1871,1.5\n", None, "1871"),
        ("Report;\n\nmonth;v\n1987-01;1,5\n1987-02;\n1987-03;3\n", None, "1987-01"),
        ("v,host,when\n3,a,2024-05-12\n1.5,a,2024-05-10\n,a,2024-05-11\n", DAYS, "2024-05-10"),
        ("2024-05-10 00:00Z,1.5\n2024-05-11 02:00+02:00,\n2024-05-12 00:00Z,3\n", DAYS, "2024"),
        (f"{DAYS[0]}000,1.5\n{DAYS[1]}000,\n{DAYS[2]}000,3\n", DAYS, str(DAY)),
        ("day,v\n20240510,1.5\n20240511,\n20240512,3\n", DAYS, "20240510"),
        (pd.DataFrame({"t": pd.to_datetime(DAYS, unit="s"), "v": [1.5, None, 3]}).to_parquet(), DAYS, "2024-05-10"),
        (pd.DataFrame({"t": DAYS, "v": [1.5, None, 3]}).to_json(orient="records", lines=True), DAYS, str(DAY)),
        (pd.DataFrame({"t": DAYS, "v": [1.5, None, 3]}).to_csv(), DAYS, str(DAY)),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_forms(load, content, unix_s, first_label):
    series = load(content)
    np.testing.assert_array_equal(series.values, [1.5, np.nan, 3])
    assert (None if series.unix_s is None else series.unix_s.tolist()) == unix_s
    assert series.labels[0].startswith(first_label) if first_label else not series.labels


@pytest.mark.parametrize(
    ("content", "value", "expected"),
    [
        ("year,a,b\n1,2,3\n", None, "'year', 'a', 'b'. Name one with --value"),
        ("year,a\n1,2\n", "b", "no column 'b'"),
        ("a\n1\n2\nx\n", None, "line 4, column 'a': 'x' is not a number"),
        ("year,a\n1871,1\n1872,1\nTotal,2\n", None, "line 4, column 'year': 'Total'"),
        ("year,a\n,m3\n1871,1\n1872,1\n", None, "line 2"),
        ("year,a\n1871,\n1872,\n", None, "no column of numbers"),
        ("date,a\n45000,1\n45001,1\n", None, "spreadsheet"),
        ("a,b\nx,y\n", None, "no column of numbers"),
        ("date,a\n01/02/2024,1\n01/03/2024,1\n", None, "--date-order"),
    ],
)
def test_refusals(load, content, value, expected):
    with pytest.raises(InputError, match=expected):
        load(content, value)


def test_a_named_column_with_a_bad_row(load):
    series = load("year,a,Rate\n1,0,5\n2,0,x\n3,0,7\n", "rate", skip_bad_rows=True)
    assert (series.name, series.values.tolist(), series.labels) == ("Rate", [5, 7], ("1", "3"))


def test_a_gap_in_the_first_row_keeps_its_place(load):
    np.testing.assert_array_equal(load("m,v\n1987-01,\n1987-02,2\n").values, [np.nan, 2])


def test_published_series(public_traces):
    nile, taxi = (load_series(public_traces / name) for name in ("changepoint/nile.csv", "nab/nyc_taxi.csv"))
    assert (nile.values.mean(), nile.labels[28], nile.unix_s) == (pytest.approx(919.35), "1899", None)
    assert (taxi.values.mean(), set(np.diff(taxi.unix_s))) == (pytest.approx(15137.5694), {1800})
