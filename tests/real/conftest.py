import httpx
import pytest

from tests.scripted import TEMPLATE_TOKENS, Scripted, answer
from tests.support.servers import TOKENIZER, llama_server, vllm_render_server


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    with llama_server(tmp_path_factory.mktemp("llama")) as url:
        yield url


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    with vllm_render_server(tmp_path_factory.mktemp("vllm")) as url, httpx.Client(base_url=url, trust_env=False) as c:
        yield c


@pytest.fixture
def rendering(vllm):
    """A server that has vLLM judge and count each body, and then answers for it. Also gives what vLLM made of them."""
    rendered = []

    def script(call):
        reply = vllm.post(f"{call.path}/render", json=call.json)
        if reply.status_code != 200:
            return call.respond(reply.status_code, reply.content)
        body = reply.json()[0] if isinstance(reply.json(), list) else reply.json()
        rendered.append(body)
        return answer(call, lambda _: len(body["token_ids"]) - TEMPLATE_TOKENS * ("messages" in call.json))

    server = Scripted(script, {"/v1/models": {"data": [{"id": TOKENIZER, "owned_by": "vllm"}]}})
    yield server, rendered
    server.stop()
