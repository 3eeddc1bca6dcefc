"""How many workers a plan needs, and which of its rows each one plays."""

from dataclasses import replace

import numpy as np

from replayer.core import graph
from replayer.core.tables import Flags, Ints, Plan

# About half of what fills a core (docs/benchmarks.md), since a worker is only exact with time to spare.
TOKENS_PER_S = 25_000
_REQUESTS_PER_S = 2_000
_PROMPT_TOKENS_PER_S = 20_000_000
_TEXTS_PER_S = 25_000
_LIVE_SESSIONS = 200
_USER_TOKENS_PER_S = 100  # a closed loop's pace is the server's, and not known beforehand
_PEAK_S = 5.0
_ROUNDS = 16  # of all the users, within which sessions are sorted by their work


def workers_needed(plan: Plan) -> float:
    """For the plan's busiest seconds."""
    if plan.concurrency:
        return plan.concurrency * _USER_TOKENS_PER_S / TOKENS_PER_S
    chunks = np.where(plan.column("stream"), plan.column("output_tokens"), 1)
    costs_s = chunks / TOKENS_PER_S + plan.column("input_tokens") / _PROMPT_TOKENS_PER_S + 1 / _REQUESTS_PER_S
    if "content" in plan.rows or "items" in plan.rows:
        costs_s = (
            costs_s
            + plan.column("items") / _TEXTS_PER_S
            + plan.column("audio_s") * plan.column("stream") / _LIVE_SESSIONS
        )
    due_s = plan.column("due_s")
    if "task" in plan.rows:  # its calls all have the time of its start
        calls_s = plan.rows["think_s"].fillna(0) + plan.rows["output_tokens"] / _USER_TOKENS_PER_S
        due_s = due_s + (calls_s.groupby(plan.rows["session"]).cumsum() - calls_s).to_numpy() * (
            plan.column("task") >= 0
        )
        due_s, costs_s = np.sort(due_s), costs_s[np.argsort(due_s)]
    spent_s = np.append(0, np.cumsum(costs_s))
    window_s = min(max(plan.duration_s, 1.0), _PEAK_S)
    return float((spent_s[np.searchsorted(due_s, due_s + window_s)] - spent_s[:-1]).max() / window_s)


def shards(plan: Plan, workers: int, urls: int = 1) -> list[Plan]:
    """At most `workers` plans, none empty, that hold each row once. Tasks and sessions stay whole, headers out."""
    openers = graph.openers(plan.rows)
    opens = openers == np.arange(len(openers))
    turns = np.cumsum(opens)[openers] - 1  # a count of its session, or of itself if it has none
    if plan.concurrency:
        workers = min(workers, plan.concurrency)
        owners = _users(plan, plan.concurrency, turns, opens, urls)[turns] % workers
    else:
        # Requests take the URLs in turn too. The shift keeps a worker from getting only some of them.
        owners = (turns % urls + turns // urls) % workers
    order = np.argsort(owners, kind="stable")
    parts = np.split(order, np.cumsum(np.bincount(owners))[:-1])
    users = [len(range(number, plan.concurrency or 0, workers)) or None for number in range(workers)]
    return [_shard(plan, ids, concurrency) for ids, concurrency in zip(parts, users, strict=False) if len(ids)]


def _users(plan: Plan, users: int, turns: Ints, opens: Flags, urls: int) -> Ints:
    """A user for each session of a closed loop. Each gets the same mix of work, so that none runs out early.

    Dealing in turn would fall into step with anything periodic, such as two clients that alternate.
    """
    firsts, sessions = np.flatnonzero(opens), graph.groups(plan.rows)[opens] // 2
    url_of, places = np.where(sessions < 0, firsts, sessions) % urls, np.arange(len(firsts))
    tokens = (np.bincount(turns, plan.column(name)) for name in ("input_tokens", "output_tokens"))
    alike = np.lexsort((*tokens, url_of, places // (_ROUNDS * users * urls)))
    shifts = np.random.default_rng(0).integers(users, size=len(places))[places // users]
    dealt = np.empty_like(places)
    dealt[alike] = (places + shifts) % users
    return dealt


def _shard(plan: Plan, ids: Ints, concurrency: int | None) -> Plan:
    rows, texts = plan.rows.iloc[ids].reset_index(drop=True).assign(request_id=ids), []
    if "text" in rows:
        places = rows["text"].to_numpy()
        used = np.unique(places[places >= 0])
        rows["text"], texts = np.where(places < 0, -1, np.searchsorted(used, places)), [plan.texts[i] for i in used]
    # Headers may hold keys. They travel with the Link, which is small enough never to be stored on its way.
    return replace(plan, rows=rows, concurrency=concurrency, texts=texts, headers={})
