"""What a scenario from a real Prometheus keeps of traffic that is known request by request."""

import math

import numpy as np
import pytest
import yaml

from replayer.traffic.profile.synthesis import synthesised_scenario
from tests.inputs import load_history
from tests.real.test_prometheus import START
from tests.support.prometheus import backfilled, exported, generated, planned

pytestmark = pytest.mark.real

RANDOM = np.random.default_rng(0)
PROMPTS = RANDOM.integers(200, 1800, 14_400)
ANSWERS = RANDOM.choice([100, 700, 1500, 2048, 3500], len(PROMPTS))


def tgi(job, longest):
    """Two requests a second. As in TGI's router, each round of 1,024 tokens is validated as an input."""
    t, labels = START + np.arange(0, 7201, 60), {"job": job}
    rounds = [prompt + np.arange(0, answer, 1024) for prompt, answer in zip(PROMPTS, ANSWERS, strict=True)]

    def counter(each):
        return np.append(0, np.cumsum(each))[::120]

    yield "tgi_request_success", labels, t, counter(np.ones(len(PROMPTS)))
    for name, values in ("input_length", rounds), ("generated_tokens", ANSWERS[:, None]):
        owners, flat = np.repeat(np.arange(len(values)), list(map(len, values))), np.concatenate(values)
        yield f"tgi_request_{name}_sum", labels, t, counter(np.bincount(owners, flat))
        yield f"tgi_request_{name}_count", labels, t, counter(np.bincount(owners))
        for edge in [*(longest / 100 * np.arange(1, 101)), math.inf]:
            bucket = labels | {"le": str(edge).replace("inf", "+Inf")}
            yield f"tgi_request_{name}_bucket", bucket, t, counter(np.bincount(owners, flat <= edge))


def as_sglang(series):
    """With two ranks, and a total beside the parts of two priorities."""
    names = {"request_success_total": "num_requests_total", "num_requests_running": "num_running_reqs"}
    names["num_requests_waiting"] = "num_queue_reqs"
    for name, labels, t, values in series:
        name = "sglang:" + names.get(name[5:], name[5:])
        if name.endswith("_reqs"):
            for priority, part in ("", values), ("1", values // 2), ("2", values - values // 2):
                yield from ((name, labels | {"priority": priority, "tp_rank": rank}, t, part) for rank in "01")
        else:
            yield name, labels, t, values


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    smooth, even, bursty = (
        planned(generated(**keys), folder) for keys in ({}, {"arrivals": "constant"}, {"arrivals": "gamma", "cv": 2})
    )
    minutely = even.assign(due_s=even["due_s"] // 60 * 60 + 20 + even["due_s"] % 60 / 10)
    series = [
        *exported(smooth, "poisson", 15),
        *exported(smooth, "poisson-slow", 60),
        *exported(bursty, "gamma", 15),
        *exported(bursty, "gamma-fleet", 15, replicas=4),
        *as_sglang(exported(bursty, "gamma-sglang", 15)),
        *exported(even.assign(due_s=even["due_s"] // 5 * 5 + even["due_s"] % 5 / 5), "every-5s", 15),
        *exported(minutely, "every-minute", 60),
        *exported(minutely, "every-minute-overloaded", 15),
        *tgi("tgi", 8192),
        *tgi("tgi-long-context", 32_768),
    ]
    with backfilled(folder, series) as address:
        yield address


def client_of(prometheus, **options):
    return yaml.safe_load(synthesised_scenario(load_history(prometheus=prometheus, **options)))["clients"][0]


@pytest.mark.parametrize(
    ("job", "least", "most"),
    [
        ("poisson", 1, 1.2),
        ("poisson-slow", 1, 1.3),
        ("gamma", 1.9, 2.5),
        ("gamma-fleet", 1.9, 2.5),
        ("every-5s", 2, 10),  # these two have the same count in every interval, and gap CVs of 3.9 and 15.6
        ("every-minute", 15, 20),
        ("every-minute-overloaded", 8, 20),
    ],
)
def test_the_scenario_is_as_bursty_as_the_traffic(prometheus, job, least, most):
    client = client_of(prometheus, selector=f"job={job}")
    assert least <= client.get("cv", 1) <= most and client["rate"] == pytest.approx(5, rel=0.05)


def test_a_query_of_a_counter_keeps_its_bursts(prometheus):
    counter = 'vllm:request_success_total{job="gamma"}'
    for query in counter, f"sum(rate({counter}[5m]))":
        assert 1.9 <= client_of(prometheus, query=query)["cv"] <= 2.5


def test_sglangs_requests_in_flight_count_once(prometheus):
    ours, theirs = (load_history(prometheus=prometheus, selector=f"job={job}") for job in ("gamma", "gamma-sglang"))
    assert ours.scrapes.in_flight.any() and theirs.scrapes.in_flight == pytest.approx(ours.scrapes.in_flight)


@pytest.mark.parametrize("job", ["tgi", "tgi-long-context"])
def test_tgis_later_rounds_are_not_prompts(prometheus, job):
    history = load_history(prometheus=prometheus, selector=f"job={job}")
    assert history.rates["input_tokens"]["all"].mean() == pytest.approx(2 * PROMPTS.mean(), rel=0.02)
    edges, counts = history.lengths["input_tokens"]
    assert np.cumsum(counts) / counts.sum() == pytest.approx([np.mean(edge >= PROMPTS) for edge in edges], abs=0.04)
