"""A program that follows the released docs keeps working: nothing that the release showed may go."""

import json
from pathlib import Path

import pytest

from tests.contract.surface import surface

RELEASED = json.loads(Path(__file__).with_name("release.json").read_text())
# The release's types let these through, but its docs give a function only its command's flags.
NEVER_FLAGS = {
    "stress": {"concurrency"},
    "gate": {"url", "virtual", "simulator", "metrics_url", "dcgm_url", "effort", "rates", "label"},
}


@pytest.fixture(scope="module")
def today():
    return surface()


@pytest.mark.parametrize("part", RELEASED)
def test_all_that_was_released_is_still_there(today, part):
    lost = {name: set(items) - set(today[part].get(name, ())) for name, items in RELEASED[part].items()}
    lost = {name: items - NEVER_FLAGS.get(name, set()) for name, items in lost.items()}
    assert all(RELEASED[part].values()) and not {name: items for name, items in lost.items() if items}
