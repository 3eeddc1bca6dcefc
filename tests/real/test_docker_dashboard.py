"""The dashboard's queries, against a real Prometheus that scrapes compose's simulator and run, moved to loopback."""

import math
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import httpx
import pytest
import yaml

from tests.helpers import command
from tests.real.deployed import DASHBOARD, DOCKER, services
from tests.support.servers import free_port, serving

pytestmark = pytest.mark.real

BANNER, *PANELS = DASHBOARD["panels"]
TARGETS = [target for panel in PANELS for target in panel["targets"]]


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    """Gives the series that a query has numbers for, from before the run until after it."""
    folder, found = tmp_path_factory.mktemp("dashboard"), services()
    address, metrics = (f"127.0.0.1:{free_port()}" for _ in range(2))
    # The later --host and --port win.
    with serving([sys.executable, "-m", "replayer", *found["simulator"]["command"]], folder) as url:
        moved = {"simulator:8000": url.removeprefix("http://"), "replayer:9464": metrics}
        config = yaml.safe_load((DOCKER / "prometheus/prometheus.yml").read_text())
        for group in (group for job in config["scrape_configs"] for group in job["static_configs"]):
            group["targets"] = [moved[target] for target in group["targets"] if target in moved]
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        shutil.copy(DOCKER / "prometheus/rules.yml", folder)
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
        with (
            httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False) as api,
            subprocess.Popen(["prometheus", *flags], cwd=folder) as prometheus,
        ):
            start = time.time()

            def ask(query):
                # What Grafana puts in for a scrape interval of 2 s.
                query = query.replace("$__rate_interval", "8s").replace("$__range", "15m")
                reply = api.get("query_range", params={"query": query, "start": start, "end": time.time(), "step": 1})
                series = reply.raise_for_status().json()["data"]["result"]
                numbers = [
                    [float(value) for _, value in one["values"] if math.isfinite(float(value))] for one in series
                ]
                return [(one["metric"], values) for one, values in zip(series, numbers, strict=True) if values]

            try:
                while time.time() < start + 60:
                    with suppress(httpx.HTTPError):
                        if ask("up == 1"):
                            break
                    time.sleep(0.2)
                words = [word.replace("http://simulator:8000", url) for word in found["replayer"]["command"]]
                words[words.index("--serve-metrics") + 1] = metrics
                done = command(
                    *words, "--duration=10s", "--peak=factor=2,start=2s,ramp=1s,hold=2s,decay=1s", cwd=folder
                )
                assert list(folder.glob("results/*/result.json")), done.stderr
                yield ask
            finally:
                prometheus.kill()


@pytest.mark.parametrize("target", [target for target in TARGETS if "tgi_" not in target["expr"]])
def test_a_query_has_data_and_says_that_it_is_simulated(ask, target):
    assert {labels.get("simulated") for labels, _ in ask(target["expr"])} == {"true"}
    assert "simulated={{simulated}}" in target["legendFormat"]


def test_tgis_queries_parse_and_show_nothing_of_the_simulator(ask):
    queries = [target["expr"] for target in TARGETS if "tgi_" in target["expr"]]
    assert queries and not any(map(ask, queries))
    with pytest.raises(httpx.HTTPStatusError, match="400"):
        ask(queries[0].replace(" by ", " of "))


def test_the_banner_comes_on_with_the_first_simulated_figure(ask):
    ((_, values),) = ask(BANNER["targets"][0]["expr"])
    texts = BANNER["fieldConfig"]["defaults"]["mappings"][0]["options"]
    assert [texts[f"{values[at]:.0f}"]["text"].startswith("SIMULATED") for at in (0, -1)] == [False, True]
