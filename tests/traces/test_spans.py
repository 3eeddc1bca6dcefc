"""OpenTelemetry spans as tasks."""

import json
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest

from replayer.core import graph
from replayer.traces import read_trace
from tests.helpers import command
from tests.traces.graphs import lines, planned, sent_s, waits

START_S = 1_730_000_000
CACHED = "gen_ai.usage.cache_read.input_tokens"


def span(name, parent, start_s, end_s, operation=None, usage=None, trace="t1", **more):
    attributes = {"gen_ai.operation.name": operation} if operation else {}
    if usage:
        attributes |= {"gen_ai.usage.input_tokens": usage[0], "gen_ai.usage.output_tokens": usage[1]}
    start, end = (datetime.fromtimestamp(START_S + each, UTC).isoformat() for each in (start_s, end_s))
    ids = {"trace_id": trace, "span_id": name, "parent_span_id": parent}
    return ids | {"start_time": start, "end_time": end, "attributes": attributes | more}


def chat(number, parent, start_s, end_s, tokens=100, **more):
    return span(f"c{number}", parent, start_s, end_s, "chat", (tokens, number), **more)


AGENT = [
    span("root", None, 0, 30),
    span("main", "root", 0, 30, "invoke_agent", (9999, 99)),
    chat(1, "main", 0, 2),
    span("tool", "main", 2, 4, "execute_tool"),
    span("left", "main", 4, 14, "invoke_agent"),
    chat(2, "left", 4, 5, 50),
    chat(3, "left", 9, 13, 80),
    span("right", "main", 4, 12, "invoke_agent"),
    chat(4, "right", 6, 8, 50),
    span("failed", "main", 14, 15, "chat"),
    chat(5, "main", 16, 20, 300),
    span("server", "c5", 16.25, 19.75, None, (300, 5)),
    span("wrapper", "main", 21, 25, None, (200, 6)),
    chat(6, "wrapper", 21.5, 24, 200),
]
WAITS = {1: ([], None), 2: ([1], 2), 3: ([2], 4), 4: ([1], 4), 5: ([1, 3, 4], 3), 6: ([5], 1.5)}


def otlp(each):
    def value(item):
        return {"intValue": str(item)} if isinstance(item, int) else {"stringValue": item}

    times = {f"{side}TimeUnixNano": str(pd.Timestamp(each[f"{side}_time"]).value) for side in ("start", "end")}
    ids = {"traceId": each["trace_id"], "spanId": each["span_id"], "parentSpanId": each["parent_span_id"] or ""}
    attributes = [{"key": name, "value": value(item)} for name, item in each["attributes"].items()]
    return ids | times | ({"attributes": attributes} if attributes else {})


def export(spans):
    return {"resourceSpans": [{"scopeSpans": [{"spans": list(map(otlp, spans))}]}]}


def console(each):
    context = {name: f"0x{each[name]}" for name in ("trace_id", "span_id")}
    parent = each["parent_span_id"] and f"0x{each['parent_span_id']}"
    rest = {name: each[name] for name in ("start_time", "end_time", "attributes")}
    return json.dumps({"name": "x", "context": context, "parent_id": parent, **rest}, indent=4)


def flat(each):
    return {name: value for name, value in each.items() if name != "attributes"} | each["attributes"]


FORMS = {
    "plain": lines,
    "otlp": lambda spans: json.dumps(export(spans), indent=1),
    "otlp lines": lambda spans: lines(export([each]) for each in reversed(spans)),
    "console": lambda spans: "\n".join(map(console, reversed(spans))),
    "a trace a line": lambda spans: lines([{"trace_id": "t", "spans": [s | {"trace_id": None} for s in spans]}]),
    "flat": lambda spans: lines(map(flat, spans)),
    "csv": lambda spans: pd.DataFrame(map(flat, spans)).to_csv(index=False),
}


@pytest.fixture
def plan_of(tmp_path):
    def plan_of(spans, form="plain"):
        (tmp_path / "spans").write_text(FORMS[form](spans))
        return planned(tmp_path / "spans")

    return plan_of


@pytest.mark.parametrize("form", FORMS)
def test_an_agent_with_two_sub_agents(plan_of, form):
    plan = plan_of(AGENT, form)
    assert waits(plan) == WAITS
    assert plan.column("output_tokens").tolist() == [1, 2, 4, 3, 5, 6]
    assert pd.factorize(plan.column("session"))[0].tolist() == [0, 1, 2, 1, 0, 0]
    assert plan.shared_tokens.tolist() == [0, 0, 0, 52, 101, 0]
    for words in "assumed that 2 calls", "Left out 2 spans that repeat", "as with failed calls":
        assert words in str(plan.notes)


def test_a_trace_may_lie_in_several_files_and_be_exported_twice(tmp_path):
    (tmp_path / "1.json").write_text(FORMS["otlp"](AGENT[4:]))
    (tmp_path / "2.json").write_text(FORMS["otlp"](AGENT[2:6]))
    (tmp_path / "3.json").write_text(FORMS["otlp"](AGENT[1:2]))
    (tmp_path / "0.json").write_text(FORMS["otlp"](AGENT[:1]))
    assert waits(planned(tmp_path)) == WAITS


def test_cached_tokens_give_the_sharing(plan_of):
    def task(name, at_s):
        made = [(1, "r", 0, 100, 40), (2, "sub", 2, 150, 64), (3, "r", 4, 300, 96), (4, "r", 6, 400, 290)]
        spans = [span("r", None, at_s, at_s + 9), span("sub", "r", at_s + 2, at_s + 3, "invoke_agent")]
        spans += [chat(n, up, at_s + t, at_s + t + 1, size, **{CACHED: hit}) for n, up, t, size, hit in made]
        return [each | {"trace_id": name} for each in spans]

    plan = plan_of(task("a", 0) + task("b", 20), "otlp")
    assert plan.shared_tokens.tolist() == [0, 64, 96, 290, 40, 64, 96, 290]
    assert "assumed" not in str(plan.notes)


def test_counts_that_leave_out_the_cached_tokens(plan_of):
    calls = [chat(1, None, 0, 1, 5, **{"gen_ai.usage.cache_creation.input_tokens": 95})]
    plan = plan_of([*calls, chat(2, None, 2, 3, 10, **{"gen_ai.usage.cache_read_input_tokens": 95, CACHED: 95})])
    assert (plan.column("input_tokens").tolist(), plan.shared_tokens.tolist()) == ([100, 105], [0, 95])


def test_messages_give_the_sharing_and_reach_no_result(plan_of, tmp_path):
    def said(*letters):
        return {"gen_ai.input.messages": json.dumps([{"role": "user", "content": f"secret{c}" * 99} for c in letters])}

    spans = [chat(1, None, 0, 1, 100, **said(*"ab")), chat(2, None, 2, 3, 220, **said(*"abcd"))]
    spans += [chat(3, None, 4, 5, 100, **said(*"ax")), chat(4, None, 6, 7, 200, trace="t2", **said(*"abcy"))]
    assert plan_of(spans, "otlp").shared_tokens.tolist() == [0, 100, 50, 160]
    done = command("run", tmp_path / "spans", "--virtual", "--out", out := tmp_path / "out")
    assert "2 of 2 tasks" in done.stdout
    assert not any(b"secret" in path.read_bytes() for path in out.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([span("a", "b", 0, 9), span("b", "a", 0, 9), chat(1, "a", 1, 2)], "spans 'a' -> 'b' -> 'a' form a cycle"),
        ([span("a", None, 0, 9), chat(1, "gone", 1, 2)], "span 'c1' has the parent 'gone', which is missing"),
        ([chat(1, "gone", 1, 2), chat(2, None, 3, 4)], "span 'c1' has the parent 'gone', which is missing"),
        ([chat(1, None, 1, 2), chat(1, None, 3, 4)], "two spans have the id 'c1'"),
    ],
)
def test_a_broken_trace_is_refused_or_left_out_by_name(read, refusal, bad, message):
    later = [chat(7, "remote", 5, 6), chat(8, "c7", 7, 8)]
    content = lines([*(each | {"trace_id": "t2"} for each in bad), *later])
    assert message in refusal(content)
    assert "trace 't2'" in refusal(content)
    trace = read(content, skip_bad_rows=True)
    assert (trace.rows["arrival_s"].tolist(), trace.start_unix_s) == ([0, 2], START_S + 5)
    assert any(message in note and "'t2'" in note for note in trace.notes)
    assert "task" not in read(content, columns={"task": "-"}).rows


def test_one_call_to_a_trace_is_a_plain_log(read):
    spans = [chat(n, "remote", n, n + 1, trace=f"t{n}", **{"gen_ai.conversation.id": "talk"}) for n in (1, 2)]
    rows = read(lines(spans)).rows
    assert ("task" in rows, rows["session"].tolist()) == (False, ["talk", "talk"])


@pytest.mark.parametrize("seed", range(25))
def test_edges_are_the_order_of_the_spans_with_none_implied(tmp_path, seed):
    random, spans, paths = np.random.default_rng(seed), [span("0", None, 0, 60)], {}
    holders = [[("0", 0, 60)]]
    for n in range(1, 40):
        path = holders[random.integers(len(holders))]
        start, end = sorted(random.uniform(*path[-1][1:], 2).round(3).tolist())
        if n > 2 and random.random() < 0.3:
            spans.append(span(str(n), path[-1][0], start, end, "invoke_agent" if n % 2 else "execute_tool"))
            holders.append([*path, (str(n), start, end)])
        elif (end := round(start + (end - start) / 4, 3)) > start:
            spans.append(chat(n, path[-1][0], start, end))
            paths[n] = [*path, (f"c{n}", start, end)]

    def before(one, other):
        return next((a[2] <= b[1] for a, b in zip(paths[one], paths[other], strict=False) if a != b), False)

    (tmp_path / "spans").write_text(lines(spans))
    plan, rows = planned(tmp_path / "spans"), read_trace(tmp_path / "spans").rows.sort_values("call")
    names, turns = plan.column("output_tokens").tolist(), graph.earlier_turns(plan.rows)
    for (name, (parents, _)), turn in zip(waits(plan).items(), turns, strict=True):
        earlier = [each for each in paths if before(each, name)]
        direct = {each for each in earlier if not any(before(each, other) for other in earlier)}
        assert set(parents) == direct | ({names[turn]} if turn >= 0 else set()) <= set(earlier)
    took_s = [paths[name][-1][2] - paths[name][-1][1] for name in names]
    np.testing.assert_allclose(sent_s(plan, took_s), rows["arrival_s"], atol=1e-5)


def test_deep_nesting_is_read_and_too_many_edges_are_refused(read, refusal):
    nested = [span(f"s{n}", f"s{n - 1}" if n else None, n, 9999, "invoke_agent") for n in range(3000)]
    assert len(read(lines([*nested, *(chat(n + 1, f"s{n}", n, n + 0.5) for n in range(3000))])).rows) == 3000
    assert "which is the limit" in refusal(lines(chat(n + 1, None, n % 2 * 2, n % 2 * 2 + 1) for n in range(2200)))


def test_an_export_of_model_calls_alone_is_ordered_by_its_times(read):
    rows = read(lines([chat(1, "gone", 1, 2), chat(2, "lost", 3, 4)])).rows
    assert (rows["task"].nunique(), rows["think_s"].tolist()[1]) == (1, 1)
