"""--selector, which profile, drift and size share, and what a --query reads."""

import json
import random

import pytest

from replayer import InputError
from replayer.core.selector import parse_selector
from replayer.traces.prometheus.query import outline


@pytest.mark.parametrize(
    ("text", "matchers"),
    [
        ("", []),
        ("job=vllm", ['job="vllm"']),
        (r"pod=~llm-\d+, model_name != org/8b,", [r'pod=~"llm-\\d+"', 'model_name!="org/8b"']),
        (""" { a="x,y}", b!~'it\\'s', "c.d"=`\\d` } """, ['a="x,y}"', 'b!~"it\'s"', r'"c.d"="\\d"']),
    ],
)
def test_matchers_come_out_as_promql(text, matchers):
    assert [matcher for _, matcher in parse_selector(text)] == matchers


@pytest.mark.parametrize(
    "text",
    [
        "job",
        "job=",
        "job==a",
        "job=~",
        "1a=b",
        'a="b" c="d"',
        'a="b"} or c{',
        'a="b',
        'a="b\nc"',
        r'a="\d"',
        'a="b" or c="d"',
        "a=~(",
    ],
)
def test_anything_else_is_refused(text):
    with pytest.raises(InputError, match="label matchers"):
        parse_selector(text)


def test_any_quoted_value_stays_one_value():
    draw = random.Random(1)
    for _ in range(300):
        values = ["".join(draw.choices("a é\"'`\\,{}=~", k=draw.randrange(9))) for _ in range(draw.randint(1, 3))]
        found = parse_selector(", ".join(f"l={json.dumps(value)}" for value in values))
        assert found == [("l", f"l={json.dumps(value, ensure_ascii=False)}") for value in values]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ('hits{route=~"a|}"}', ('hits{route=~"a|}"}', True, None, False)),
        (r'sum(rate(a:b{pod=~"x\\d[1m]"}[1h30m]))', (r'a:b{pod=~"x\\d[1m]"}', False, 5400, True)),
        ('rate(hits{team="a or b"}[$__rate_interval])', ('hits{team="a or b"}', False, None, True)),
        ("rate(hits[1m] offset 1d)", ("hits", False, 60, False)),
        ("rate(hits[1m]) or vector(0)", ("hits", False, 60, False)),
        ("sum(rate(", (None, False, None, False)),
    ],
)
def test_what_a_query_reads(query, expected):
    assert outline(query) == expected
