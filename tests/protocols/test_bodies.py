"""Users' own bodies in each API. The expected forms are those of the APIs' references."""

import copy
import json
import random
from contextlib import suppress

import pytest

from replayer.core.errors import InputError
from replayer.protocols import APIS

SCHEMA = {"type": "object", "properties": {"day": {"type": "string"}}}
ASK = {"role": "user", "content": "When?"}
TOOLS = [{"type": "function", "function": {"name": "times", "description": "Boats", "parameters": SCHEMA}}]
FORMAT = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
IMAGE = "data:image/png;base64,AAAA"
CALLS = [{"id": name, "type": "function", "function": {"name": "times", "arguments": '{"day":"x"}'}} for name in "ab"]
CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {
            "role": "user",
            "content": [{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": IMAGE}}],
        },
        {"role": "assistant", "content": "Wait.", "tool_calls": CALLS},
        *({"role": "tool", "tool_call_id": name, "content": "9:00"} for name in "ab"),
    ],
    "tools": TOOLS,
    "tool_choice": {"type": "function", "function": {"name": "times"}},
    "parallel_tool_calls": False,
    "response_format": FORMAT,
    "reasoning_effort": "low",
    "temperature": 0,
    "max_completion_tokens": 7,
}
RESPONSES = {
    "input": [
        {"role": "system", "content": "Be brief."},
        {
            "role": "user",
            "content": [
                {"type": "input_text", "text": "Hi"},
                {"type": "input_image", "image_url": IMAGE, "detail": "auto"},
            ],
        },
        {"type": "message", "role": "assistant", "content": "Wait."},
        *({"type": "function_call", "call_id": name, "name": "times", "arguments": '{"day":"x"}'} for name in "ab"),
        *({"type": "function_call_output", "call_id": name, "output": "9:00"} for name in "ab"),
    ],
    "tools": [{"type": "function", "name": "times", "description": "Boats", "parameters": SCHEMA, "strict": False}],
    "tool_choice": {"type": "function", "name": "times"},
    "parallel_tool_calls": False,
    "text": {"format": {"type": "json_schema", "name": "trip", "schema": SCHEMA}},
    "reasoning": {"effort": "low"},
    "temperature": 0,
    "max_output_tokens": 7,
    "store": False,
}
MESSAGES = {
    "system": "Be brief.",
    "messages": [
        {
            "role": "user",
            "content": [
                {"type": "text", "text": "Hi"},
                {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
            ],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "text", "text": "Wait."},
                *({"type": "tool_use", "id": name, "name": "times", "input": {"day": "x"}} for name in "ab"),
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": name, "content": "9:00"} for name in "ab"]},
    ],
    "tools": [{"name": "times", "description": "Boats", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "times", "disable_parallel_tool_use": True},
    "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}, "effort": "low"},
    "temperature": 0,
    "max_tokens": 7,
}
FORMS = {"chat": CHAT, "responses": RESPONSES, "messages": MESSAGES}
PINS = {"ignore_eos", "min_tokens"}


def api_of(name, extra_body=None, optional=PINS):
    kind = APIS[name]
    return kind("m", extra_body or {}, kind.length_fields[0], tuple(n for n in kind.optional_fields if n in optional))


def sent(api, body, output_tokens=None):
    return json.loads(api.encode_body(body, stream=True, output_tokens=output_tokens, pin=True)[1])


@pytest.mark.parametrize("name", FORMS)
def test_a_chat_body_is_translated_and_a_native_one_is_kept(name):
    for body in CHAT, FORMS[name]:
        before = copy.deepcopy(body)
        assert sent(api_of(name), body) == FORMS[name] | {"model": "m", "stream": True}
        assert body == before


@pytest.mark.parametrize("name", FORMS)
def test_what_is_demanded_of_the_answer_reads_alike_in_every_form(name):
    assert api_of(name).answer_format(FORMS[name]) == (SCHEMA, {"times": SCHEMA}, True, True)
    assert api_of(name).answer_format(sent(api_of(name), {"messages": [ASK]})) == (None, {}, False, False)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("chat", {"messages": [ASK], "max_tokens": 5, "ignore_eos": True, "min_tokens": 5}),
        ("completions", {"prompt": "When?", "max_tokens": 5, "ignore_eos": True, "min_tokens": 5}),
        ("responses", {"input": [ASK], "max_output_tokens": 5, "ignore_eos": True, "min_tokens": 5, "store": False}),
        ("messages", {"messages": [ASK], "max_tokens": 5, "min_tokens": 5}),
    ],
)
def test_plain_text_goes_in_any_api_at_the_planned_length(name, expected):
    api = api_of(name)
    for body in {"messages": [ASK], "max_tokens": 99}, {"prompt": "When?"}:
        assert sent(api, body, 5) == expected | {"model": "m", "stream": True}
    assert json.loads(api.template(stream=True).body([b"When?"], 5)) == sent(api, body, 5)


def test_tgis_own_api_has_the_options_under_parameters():
    body = {"messages": [ASK], "temperature": 0, "stop": "\n", "seed": 1, "response_format": FORMAT}
    parameters = {"stop": ["\n"], "seed": 1, "grammar": {"type": "json", "value": SCHEMA}}
    fields = sent(api := api_of("generate"), body, 5)
    assert fields == {"inputs": "When?", "parameters": parameters | {"max_new_tokens": 5, "details": True}}
    assert api.answer_format(fields).json_schema == SCHEMA


def test_chats_newer_name_for_the_limit_is_translated():
    body = {"messages": [ASK], "max_completion_tokens": 7}
    assert sent(api_of("completions", optional=()), body) == {
        "prompt": "When?",
        "max_tokens": 7,
        "model": "m",
        "stream": True,
    }
    assert sent(api_of("generate"), body)["parameters"] == {"max_new_tokens": 7, "details": True}


def test_only_messages_gives_a_limit_to_a_request_with_none():
    assert sent(api_of("chat"), {"messages": [ASK]}).keys() == {"messages", "model", "stream"}
    assert sent(api_of("messages"), {"messages": [ASK]}).keys() == {"messages", "model", "stream", "max_tokens"}


@pytest.mark.parametrize("name", ["chat", "completions", "responses", "messages"])
def test_a_length_is_never_forced_under_a_grammar(name):
    grammars = [{"response_format": FORMAT}, {"response_format": {"type": "json_object"}}]
    if name != "completions":
        grammars += [{"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "required"}]
    if name != "messages":
        grammars += [{"guided_regex": "a+"}, {"structured_outputs": {"choice": ["a"]}}, {"grammar": 'root ::= "a"'}]
    for grammar in grammars:
        for own_pins in {}, {"ignore_eos": True, "min_tokens": 3}:
            assert not PINS & sent(api_of(name), {"messages": [ASK]} | grammar | own_pins, 5).keys()
            api = api_of(name, grammar | own_pins)
            assert not PINS & json.loads(api.template(stream=True).body([b"a"], 5)).keys() and not api.pins_length


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("free", [{"tools": TOOLS, "tool_choice": "none"}, {"response_format": {"type": "text"}}])
def test_tools_that_cannot_be_called_and_free_text_are_no_grammar(name, free):
    assert sent(api_of(name), {"messages": [ASK]} | free, 5)["min_tokens"] == 5


def test_a_server_that_reads_a_schema_only_in_chats_field_gets_it_there_too():
    fields = sent(api_of("responses", optional={"response_format"}), RESPONSES)
    assert fields["response_format"]["json_schema"]["schema"] == fields["text"]["format"]["schema"] == SCHEMA


@pytest.mark.parametrize(
    ("name", "body", "words"),
    [
        ("chat", RESPONSES, "'input'. Send it with --api responses"),
        ("chat", MESSAGES, "'system'. Send it with --api messages"),
        ("responses", {"prompt": [1, 2]}, "'prompt'. Send it with --api completions"),
        ("completions", {"messages": [ASK], "tools": TOOLS}, "'tools'. Send it with --api chat"),
        ("generate", {"messages": CHAT["messages"][:2]}, "'messages'"),
        ("responses", {"messages": [ASK], "logprobs": True}, "'logprobs'"),
        ("messages", {"messages": [ASK], "guided_regex": "a"}, "'guided_regex'"),
        ("messages", {"messages": [ASK, CHAT["messages"][0]]}, "'messages'"),
        ("chat", {"messages": [ASK], "n": 2}, "several answers"),
        ("completions", {"prompt": ["a", "b"]}, "several answers"),
        ("chat", {"text": "a"}, "none of 'messages'"),
    ],
)
def test_what_an_api_cannot_carry_is_refused_by_name(name, body, words):
    with pytest.raises(InputError, match=words):
        sent(api_of(name), body)


def test_fields_of_any_type_are_sent_or_refused():
    rng, odd = random.Random(5), [None, True, 2, "", "x", [], [1], [[]], [{}], {}, {"type": []}]

    def spoilt(value):
        if rng.random() < 0.04:
            return rng.choice(odd)
        if isinstance(value, dict):
            return {key: spoilt(each) for key, each in value.items()}
        return [spoilt(each) for each in value] if isinstance(value, list) else value

    encoded = 0
    for _ in range(4000):
        api = api_of(
            rng.choice([name for name in APIS if APIS[name].generates_text]),
            optional={*PINS, "stream_options", "response_format"},
        )
        body = {key: spoilt(value) for key, value in rng.choice([CHAT, *FORMS.values()]).items() if rng.random() < 0.8}
        api.answer_format(body)
        with suppress(InputError):
            encoded += bool(sent(api, body, rng.choice([None, 5])))
    assert encoded > 500
