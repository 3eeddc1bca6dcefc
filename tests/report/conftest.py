import json

import pytest

import replayer

# One seat bends sharply, and few requests make a search take a moment.
SCENARIO = {
    "name": "</script><b>x",
    "description": "[bold]a[/bold] :smile: \x1b[2J",
    "duration": "1m",
    "clients": [
        {"name": name, "rate": 2, "input_tokens": 100, "output_tokens": 10} for name in ("=1+1", "</script><b>x")
    ],
    "simulator": {"max_num_seqs": 1},
    "search": {"step_requests": 300},
}


@pytest.fixture(scope="session")
def scenario(tmp_path_factory):
    path = tmp_path_factory.mktemp("scenario") / "seat.yaml"
    path.write_text(json.dumps(SCENARIO))
    return path


@pytest.fixture(scope="session")
def searched(scenario, tmp_path_factory):
    """A capacity result, and its folder."""
    out = tmp_path_factory.mktemp("capacity") / "out"
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("REPLAYER_NO_CHARTS", raising=False)
        slos = ["ttft:p99=800ms", "tpot:p90=50ms"]
        return replayer.capacity(scenario, virtual=True, effort="quick", slo=slos, out=out), out


@pytest.fixture(scope="session")
def ran(scenario, tmp_path_factory):
    """A run in which some requests time out, and its folder."""
    out = tmp_path_factory.mktemp("run") / "out"
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("REPLAYER_NO_CHARTS", raising=False)
        return replayer.run(scenario, virtual=True, timeout="120ms", slo=["e2e:p99=1s", "errors=1%"], out=out), out
