"""A program that follows the released docs keeps working: nothing that the release showed may go."""

import json
from pathlib import Path

import pytest

from tests.contract.surface import surface

RELEASED = json.loads(Path(__file__).with_name("release.json").read_text())


@pytest.fixture(scope="module")
def today():
    return surface()


@pytest.mark.parametrize("part", RELEASED)
def test_all_that_was_released_is_still_there(today, part):
    lost = {name: set(items) - set(today[part].get(name, ())) for name, items in RELEASED[part].items()}
    assert all(RELEASED[part].values()) and not {name: items for name, items in lost.items() if items}
