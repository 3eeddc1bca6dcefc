import pytest

from tests.real.servers import llama_server


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    with llama_server(tmp_path_factory.mktemp("llama")) as url:
        yield url
