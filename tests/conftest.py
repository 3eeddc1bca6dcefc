import os

import pytest

from replayer.capacity.budget import EFFORTS
from tests.scripted import Scripted
from tests.support.servers import GPU_DATA, TRACES

FULL_EFFORTS = dict(EFFORTS)


def _public(folder, variable):
    """Public data is read in place, and is no part of the project."""
    if not folder.is_dir():
        if os.environ.get("CI"):
            pytest.fail(f"{folder} is missing")
        pytest.skip(f"set {variable} to the folder of that public data")
    return folder


@pytest.fixture(scope="session")
def public_traces():
    return _public(TRACES, "REPLAYER_TRACES")


@pytest.fixture(scope="session")
def gpu_measurements():
    return _public(GPU_DATA, "REPLAYER_GPU_DATA")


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
