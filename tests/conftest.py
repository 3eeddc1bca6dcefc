import os
from pathlib import Path

import pytest

from replayer.capacity.budget import EFFORTS
from tests.scripted import Scripted

FULL_EFFORTS = dict(EFFORTS)


@pytest.fixture(scope="session")
def public_traces():
    """The folder of public traces, which are read in place and are no part of the project."""
    folder = Path(os.environ.get("REPLAYER_TRACES", Path(__file__).parents[2] / "shared" / "traces"))
    if not folder.is_dir():
        if os.environ.get("CI"):
            pytest.fail(f"the public traces are missing from {folder}")
        pytest.skip("set REPLAYER_TRACES to the folder of public traces")
    return folder


def pytest_runtest_setup(item):
    """Most of a search's time is its twin's. Only the tests of its accuracy need the samples that users get."""
    full = item.get_closest_marker("real") or item.get_closest_marker("full_samples")
    for name, effort in FULL_EFFORTS.items():
        EFFORTS[name] = effort if full else effort._replace(small=1_500, large=6_000)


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
