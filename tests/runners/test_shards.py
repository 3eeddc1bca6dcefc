import numpy as np
import pandas as pd
import pytest

from replayer.core.tables import Plan
from replayer.runners.shards import shards, workers_needed


def plan_of(count, duration_s=10.0, output_tokens=100, concurrency=None, texts=(), **columns):
    rows = {"due_s": np.linspace(0, duration_s, count, endpoint=False), "input_tokens": 1, "stream": True}
    rows = pd.DataFrame(rows | {"output_tokens": output_tokens} | columns)
    return Plan(rows, duration_s, concurrency=concurrency, texts=texts, headers={"a": {"x-key": "secret"}})


@pytest.mark.parametrize("seed", range(40))
def test_shards_hold_each_row_once_and_each_session_whole(seed):
    rng = np.random.default_rng(seed)
    count, workers, urls = (int(rng.integers(1, most)) for most in (200, 9, 5))
    texts, users = [f"text {i}" for i in range(30)], int(rng.integers(1, 12)) if seed % 2 else None
    sessions, places = rng.integers(-20, 20, count).clip(min=-1), rng.integers(-1, 30, count)
    plan = plan_of(count, concurrency=users, texts=texts, session=sessions, text=places)
    parts = shards(plan, workers, urls)
    assert 0 < len(parts) <= workers and all(len(part.rows) and not part.headers for part in parts)
    assert sorted(i for part in parts for i in part.rows.request_id) == list(range(count))
    for part in parts:
        ids = part.rows.request_id.to_numpy()
        assert (np.diff(ids) > 0).all() and part.rows.due_s.tolist() == plan.rows.due_s[ids].tolist()
        assert set(sessions[ids]) & set(np.delete(sessions, ids)) <= {-1}
        said = [part.texts[place] if place >= 0 else None for place in part.rows.text]
        assert said == [texts[place] if place >= 0 else None for place in places[ids]]
    if users and count > 50:
        assert sum(part.concurrency for part in parts) == users


@pytest.mark.parametrize(("workers", "urls"), [(2, 2), (4, 2), (2, 4), (3, 5), (4, 1)])
def test_each_worker_has_an_even_share_of_each_url(workers, urls):
    for part in shards(plan_of(10 * workers * urls), workers, urls):
        assert np.bincount(part.rows.request_id % urls).tolist() == [10] * urls


@pytest.mark.parametrize(("users", "workers", "urls"), [(8, 2, 1), (8, 2, 2), (6, 3, 2), (3, 2, 1), (2, 2, 2)])
def test_the_users_of_a_closed_loop_get_the_same_mix_of_a_periodic_plan(users, workers, urls):
    plan = plan_of(2304, output_tokens=np.tile([10, 100, 10, 100, 10, 700], 384), concurrency=users)
    for part in shards(plan, workers, urls):
        share, rows = part.concurrency / users, part.rows
        assert rows.output_tokens.sum() == pytest.approx(share * plan.rows.output_tokens.sum(), rel=0.03)
        assert np.bincount(rows.request_id % urls) == pytest.approx([share * 2304 / urls] * urls, rel=0.03)


def test_the_busiest_seconds_decide_how_many_workers_a_plan_needs():
    # 500 requests/s of 100 tokens: 50,000 / 25,000 for the tokens, and 500 / 2,000 for the requests.
    assert workers_needed(plan_of(30_000, 60.0)) == pytest.approx(2.25, rel=0.01)
    burst = plan_of(2_500, 5.0)
    assert workers_needed(Plan(burst.rows, 600.0)) == pytest.approx(2.25, rel=0.01)
    assert workers_needed(plan_of(30_000, 60.0, stream=False)) == pytest.approx(0.27, rel=0.01)
    assert workers_needed(plan_of(10, concurrency=1_000)) == 4
