import os
from pathlib import Path

import pytest

from tests.scripted import Scripted


@pytest.fixture(scope="session")
def public_traces():
    """The folder of public traces, which are read in place and are no part of the project."""
    folder = Path(os.environ.get("REPLAYER_TRACES", Path(__file__).parents[2] / "shared" / "traces"))
    if not folder.is_dir():
        if os.environ.get("CI"):
            pytest.fail(f"the public traces are missing from {folder}")
        pytest.skip("set REPLAYER_TRACES to the folder of public traces")
    return folder


def pytest_configure():
    os.environ["REPLAYER_NO_CHARTS"] = "1"  # drawing would be most of the tests' time


@pytest.fixture
def charts(monkeypatch):
    """For a test that wants pages and pictures."""
    monkeypatch.delenv("REPLAYER_NO_CHARTS")


@pytest.fixture
def serve():
    servers = []

    def start(*args, **options):
        servers.append(Scripted(*args, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()
