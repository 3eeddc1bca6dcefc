"""--selector, which profile, drift and size share."""

import json
import random

import pytest

from replayer import InputError
from replayer.core.selector import parse_selector


@pytest.mark.parametrize(
    ("text", "matchers"),
    [
        ("", []),
        ("job=vllm", ['job="vllm"']),
        (r"pod=~llm-\d+, model_name != org/8b,", [r'pod=~"llm-\\d+"', 'model_name!="org/8b"']),
        (""" { a="x,y}", b!~'it\\'s', "c.d"=`\\d` } """, ['a="x,y}"', "b!~'it\\'s'", '"c.d"=`\\d`']),
    ],
)
def test_matchers_come_out_as_promql(text, matchers):
    assert [matcher for _, matcher in parse_selector(text)] == matchers


@pytest.mark.parametrize(
    "text", ["job", "job=", "job==a", "job=~", "1a=b", 'a="b" c="d"', 'a="b"} or c{', 'a="b', 'a="b\nc"', r'a="\d"']
)
def test_anything_else_is_refused(text):
    with pytest.raises(InputError, match="label matchers"):
        parse_selector(text)


def test_any_quoted_value_stays_one_value():
    draw = random.Random(1)
    for _ in range(300):
        values = ["".join(draw.choices("a é\"'`\\,{}=~", k=draw.randrange(9))) for _ in range(draw.randint(1, 3))]
        matchers = [f"l={json.dumps(value)}" for value in values]
        assert parse_selector(", ".join(matchers)) == [("l", matcher) for matcher in matchers]
