import inspect
import json
import random
import textwrap
from pydoc_data.topics import topics

import pytest
from scipy.stats import fisher_exact

from replayer.analysis.answers import Share
from replayer.client.answer_faults import faults_of
from replayer.protocols.api import AnswerFormat
from replayer.protocols.chat import Chat
from replayer.protocols.reply import Reply
from replayer.workload.words import WORDS
from tests.scripted import DONE, delta, sse, usage

GOOD = "The river is low in August, and the boats stay at the quay. In spring they go up to the mill again."
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
FREE, JSON, TOOLS = AnswerFormat(), AnswerFormat(json_schema=SCHEMA), AnswerFormat(tools={"count": SCHEMA})


def faults(*events, finish="stop", tokens=30, wanted=FREE, forced=None, **counts):
    reply = Reply(Chat.decoder, 100, keep_text=True)
    reply.begin(200, [])
    events = (delta(content=each) if isinstance(each, str) else each for each in events)
    reply.feed(sse(*events, delta(finish), usage(5, tokens, **counts), DONE), 0.0)
    reply.end(0.0)
    assert reply.outcome == "ok"
    return faults_of(reply, wanted, forced_tokens=forced)


def call(arguments, name=None, index=0):
    return delta(tool_calls=[{"index": index, "function": {"name": name, "arguments": arguments}}])


@pytest.mark.parametrize(
    ("expected", "events", "options"),
    [
        ("", [GOOD], {}),
        ("", ["Paris"], {"tokens": 1}),
        (
            "",
            ["河水在八月很低、船停在码头。到了春天、船又沿着河到磨坊去、船上的人在河边的磨坊里住几天、再回到码头。"],
            {},
        ),
        ("", [GOOD[:50] + "\ufffd"], {"finish": "length"}),
        ("", [delta(reasoning_content=GOOD)], {"finish": "length"}),
        ("", [""], {"finish": "length", "completion_tokens_details": {"reasoning_tokens": 30}}),
        ("repetition", ["!"] * 8, {"finish": "length", "tokens": 8}),
        ("repetition", [GOOD, " And so it goes." * 12], {}),
        ("repetition", [delta(reasoning_content="!" * 30)], {"finish": "length"}),
        ("repetition", [" ".join(random.Random(0).choices(WORDS[:7], k=56))], {"finish": "length"}),
        ("repetition", [GOOD[:30], "\n" * 50], {"finish": "length"}),
        ("", [GOOD, "\n", "-" * 30, "\n\n"], {}),
        ("scrambled", [" ".join(WORDS[:60])], {"finish": "length"}),
        ("broken_text", ["The \ufffd\ufffdver is l\ufffdw in August."], {}),
        ("empty", ["\n"] * 30, {"finish": "length"}),
        ("empty", [delta(reasoning_content=GOOD)], {}),
        ("early_stop", [GOOD[:48]], {}),
        ("early_stop", [GOOD], {"forced": 100}),
        ("", ['{"n"', ": 3}"], {"wanted": JSON}),
        ("", [json.dumps([{"value": 1}] * 50)], {"wanted": AnswerFormat(json_schema={})}),
        ("", ['{"n": '], {"wanted": JSON, "finish": "length"}),
        ("", ['{"n": 3}'], {"wanted": AnswerFormat(json_schema={"type": 7})}),
        ("", [delta(reasoning_content=GOOD)], {"wanted": JSON, "finish": "length"}),
        ("empty", ["\n"] * 30, {"wanted": JSON, "finish": "length"}),
        ("invalid_json", ['{"n": "3"}'], {"wanted": JSON}),
        ("invalid_json", ['{"n": 3} Hope this helps.'], {"wanted": JSON}),
        ("invalid_json", ["Sure, here is"], {"wanted": JSON, "finish": "length"}),
        ("", [call('{"n"', "count"), call("{", "count", 1), call(": 3}"), call('"n": 4}', index=1)], {"wanted": TOOLS}),
        ("", [call('{"n"', "count")], {"wanted": TOOLS, "finish": "length"}),
        ("", [GOOD], {"wanted": TOOLS}),
        ("bad_tool_call", [call('{"n": 3', "count")], {"wanted": TOOLS}),
        ("bad_tool_call", [call("{}", "count")], {"wanted": TOOLS}),
        ("bad_tool_call", [call('{"n": 3}', "other")], {"wanted": TOOLS}),
        ("bad_tool_call", [GOOD], {"wanted": TOOLS._replace(needs_tool=True)}),
    ],
)
def test_each_fault_is_told_from_a_sound_answer(expected, events, options):
    assert faults(*events, **options) == set(expected.split())


def test_a_schemas_reference_is_not_fetched(serve):
    server = serve()
    assert not faults("{}", wanted=AnswerFormat(json_schema={"$ref": f"{server.url}/schema.json"}))
    assert not server.calls


@pytest.mark.parametrize("text", [" ".join(" ".join(topics.values()).split()), inspect.getsource(textwrap)], ids=len)
def test_peoples_own_prose_and_code_rarely_look_broken(text):
    draw = random.Random(0)
    passages = [text[at : at + draw.randint(40, 2000)] for at in draw.sample(range(len(text) - 2000), 200)]
    assert sum(bool(faults(passage, finish="length")) for passage in passages) <= 6


def test_the_chance_of_a_rise_is_fishers():
    draw = random.Random(0)
    for _ in range(50):
        one, other = (Share(draw.randint(0, n), n) for n in (draw.randint(1, 300), draw.randint(1, 40)))
        table = [[each.faulty, each.checked - each.faulty] for each in (one, other)]
        assert one.chance(other) == pytest.approx(fisher_exact(table, alternative="greater").pvalue, abs=1e-9)
