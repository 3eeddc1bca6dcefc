"""The live metrics, against the rows of the same runs."""

import socket

import httpx
import pandas as pd
import pytest
from prometheus_client.parser import text_string_to_metric_families

import replayer
from replayer.results.store import load_run
from tests.helpers import write_trace
from tests.scripted import answer, by_tokens


@pytest.mark.parametrize("workers", [1, 2])
def test_the_page_adds_up_the_rows_of_every_step_and_worker(serve, tmp_path, workers):
    server = serve(by_tokens({2: lambda call: answer(call, gap_s=0.01), 3: lambda call: call.respond(429)}))
    trace = write_trace(tmp_path / "t.jsonl", [(10 * i, 20, 2 + (i % 4 == 0)) for i in range(100)])

    class Scrape(replayer.Listener):
        url = page = None

        def note(self, text):
            self.url = text.split()[-1] if text.startswith("Live metrics") else self.url

        def step_ends(self, step):
            self.page = httpx.get(self.url, trust_env=False).text

    scrape, steps = Scrape(), {"warm_up": "0", "step_duration": "300ms", "step_requests": 30, "slo": "errors=50%"}
    options = {"case": "normal", "repeats": 2, "workers": workers, "serve_metrics": 0}
    replayer.stress(trace, url=server.url, out=tmp_path / "out", listener=scrape, **options, **steps)
    runs = [load_run(folder).rows for folder in (tmp_path / "out" / "steps").glob("[0-9]*")]
    rows = pd.concat(runs)
    ok = rows[rows.outcome == "ok"]
    samples = [sample for family in text_string_to_metric_families(scrape.page) for sample in family.samples]
    assert len(runs) == 2 and {sample.labels.pop("simulated") for sample in samples} == {"false"}
    value = {(sample.name.removeprefix("replayer_"), *sample.labels.values()): sample.value for sample in samples}
    assert value["requests_sent_total",] == (rows.outcome != "not_sent").sum()
    assert value["requests_ended_total", "ok"] == len(ok) == value["request_ttft_seconds_count",]
    assert value["requests_ended_total", "rejected"] == (rows.outcome == "rejected").sum() > 0
    assert (value["output_tokens_total",], value["requests_open",], value["workers",]) == (2 * len(ok), 0, workers)
    assert value["request_e2e_seconds_sum",] == pytest.approx((ok.end_s - ok.due_s).sum())
    for bound in "0.01", "0.015", "0.03", "+Inf":
        assert value["request_ttft_seconds_bucket", bound] == (ok.first_token_s - ok.due_s <= float(bound)).sum()


def test_a_port_in_use_is_bad_input(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(replayer.InputError, match="cannot listen"):
        replayer.run("short-qa", serve_metrics=taken.getsockname()[1], out=tmp_path / "out")
