import csv
import json

import numpy as np
import pandas as pd
import pytest

from replayer.core.errors import InputError
from replayer.core.tables import LABELS
from replayer.traces import read_trace, write_footprints

PIECES = [
    "NA",
    "null",
    "007",
    "1.0",
    "=1+1",
    "+",
    "-",
    "@",
    "'",
    '"',
    ",",
    ";",
    " ",
    "\t",
    "\n",
    "\r",
    "\\",
    "é",
    "租",
    "{",
]


def plan_rows(seed, count=50):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {
            "due_s": np.append(0, np.sort(rng.integers(0, 10 ** rng.integers(1, 15), count - 1))) / 1e6,
            "input_tokens": rng.integers(0, 200_000, count),
            "output_tokens": rng.integers(0, 3, count),
            "stream": rng.random(count) < 0.5,
        }
    )
    for name in LABELS:
        labels = ["".join(rng.choice(PIECES, rng.integers(1, 4))) for _ in range(rng.integers(0, 9))]
        rows[name] = pd.Categorical(rng.choice(np.array([*labels, None]), count))
    return rows


def values(rows):
    return rows.astype(object).where(rows.notna(), None).to_numpy().tolist()


@pytest.mark.parametrize("extension", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("seed", range(20))
def test_round_trip(tmp_path, monkeypatch, extension, seed):
    monkeypatch.setattr("replayer.traces.write._BATCH_ROWS", 16)
    rows = plan_rows(seed)
    write_footprints(rows.assign(client="a"), path := tmp_path / f"plan.{extension}")
    assert values(read_trace(path).rows) == values(rows)


def test_a_record(tmp_path):
    rows = plan_rows(0, 1).assign(due_s=1.2345678, tenant="a", scenario=None, model="m", priority="low")
    write_footprints(rows.assign(input_tokens=5, output_tokens=6, stream=True), path := tmp_path / "plan.JSONL")
    assert json.loads(path.read_text()) == {
        "timestamp_ms": 1234.568,
        "tenant": "a",
        "scenario": None,
        "model": "m",
        "input_tokens": 5,
        "output_tokens": 6,
        "stream": True,
        "priority": "low",
    }


@pytest.mark.parametrize("label", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1"])
def test_a_formula_stays_text(tmp_path, label):
    write_footprints(plan_rows(0, 1).assign(tenant=label), path := tmp_path / "plan.csv")
    with path.open(newline="") as file:
        assert next(csv.DictReader(file))["tenant"] == f"'{label}"


@pytest.mark.parametrize("extension", ["jsonl", "csv", "parquet"])
def test_no_rows(tmp_path, extension):
    write_footprints(plan_rows(0)[:0], path := tmp_path / f"plan.{extension}")
    with pytest.raises(InputError, match=r"no rows|is empty"):
        read_trace(path)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "plan.csv").write_text("old")
    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(InputError, match="No space left"):
        write_footprints(plan_rows(0), path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


@pytest.mark.parametrize(("name", "expected"), [("plan.txt", "extension"), ("absent/plan.csv", "cannot be written")])
def test_bad_destination(tmp_path, name, expected):
    with pytest.raises(InputError, match=expected):
        write_footprints(plan_rows(0), tmp_path / name)
