import subprocess
from pathlib import Path

import pytest

from tests.support.environments import CACHE

pytestmark = pytest.mark.real


def test_the_github_workflow_passes_actionlint():
    workflow = Path(__file__).parents[2] / "docs/examples/gate.yml"
    done = subprocess.run([CACHE / "lint/bin/actionlint", workflow], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
