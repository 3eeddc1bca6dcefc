import json

import pytest

import replayer
from tests.helpers import command, write_trace
from tests.support.environments import CACHE
from tests.support.servers import llama_server

pytestmark = pytest.mark.real


def test_the_gate_fails_a_faster_model_that_has_lost_most_of_its_layers(llama, tmp_path):
    trace = write_trace(tmp_path / "t.jsonl", [(100 * i, 48, 56) for i in range(24)])
    with llama_server(tmp_path, model=CACHE / "whole.gguf") as url:
        whole = replayer.run(trace, url=url, concurrency=4, out=tmp_path / "whole")
    damaged = replayer.run(trace, url=llama, concurrency=4, out=tmp_path / "damaged")
    assert (whole.answers.loaded.checked, whole.answers.breakage, damaged.answers.breakage) == (24, None, None)
    assert damaged.e2e_ms.p50 < whole.e2e_ms.p50

    done = command("gate", tmp_path / "whole", tmp_path / "damaged", "--json", "--out", tmp_path / "gate")
    verdicts = {check["name"]: check["verdict"] for check in json.loads(done.stdout)["checks"]}
    assert (done.returncode, verdicts["answers"]) == (1, "fail")
