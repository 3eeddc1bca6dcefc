"""What a release stored must open whole in every later one."""

import json
from pathlib import Path

import pytest

from tests.helpers import command

STORED = Path(__file__).parents[1] / "stored"


def holds(new, old):
    """A later version may add keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == (pytest.approx(old) if isinstance(old, float) else old)


@pytest.mark.parametrize("folder", sorted(STORED.glob("format-*/*/")), ids=lambda path: "/".join(path.parts[-2:]))
def test_a_stored_result_gives_its_figures_again(folder, tmp_path, charts):
    done = command("report", folder, "--out", tmp_path / "out", "--json")
    assert holds(json.loads(done.stdout), json.loads((folder / "result.json").read_text())), done.stderr
    assert (tmp_path / "out" / "report.html").exists()
