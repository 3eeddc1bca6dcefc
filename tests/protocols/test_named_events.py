"""The decoders of the Responses and Messages APIs give back what was said, however the stream is split."""

import json
import random

import pytest

from replayer.protocols import APIS
from replayer.protocols.reply import Reply
from tests.protocols.named_events import EVENTS_OF, WHOLE_OF, Said, event, message_events, response, response_events
from tests.protocols.test_reply import split
from tests.scripted import encode

both = pytest.mark.parametrize("api", EVENTS_OF)
PIECES = ["a", " the", "é😀", "\u2028", "\n\n", '"', "\\", "event: error", "data: [DONE]", "delta"]
AB = Said(("a", "b"))


def read(api, pieces, asked=100):
    """Piece i arrives at time i."""
    reply = Reply(APIS[api].decoder, asked, keep_text=True)
    reply.status = 200
    for at, piece in enumerate(pieces):
        reply.feed(piece, at)
    reply.end(99)
    return reply


def random_answer(rng):
    def pieces(least):
        return tuple(rng.choices(PIECES, k=rng.randint(least, 4)))

    calls = tuple(
        (rng.choice("fg"), tuple(filter(None, split(json.dumps({"x": pieces(0)}), rng))))
        for _ in range(rng.choice([0, 0, 1, 3]))
    )
    return Said(
        pieces(0 if calls else 1), pieces(0), calls, rng.randint(50, 99), rng.randint(0, 48), rng.random() < 0.3
    )


@both
@pytest.mark.parametrize("streamed", [True, False])
def test_any_answer_in_any_split_is_read_as_it_was_said(api, streamed):
    rng = random.Random(3)
    for _ in range(300):
        said = random_answer(rng)
        body = b"".join(EVENTS_OF[api](said)) if streamed else encode(WHOLE_OF[api](said))
        reply = read(api, split(body.replace(b"\n", rng.choice([b"\n", b"\r\n"])), rng))
        calls = [("".join(name), json.loads("".join(arguments))) for name, arguments in reply.tool_calls.values()]
        assert (reply.outcome, "".join(reply.text), reply.done) == ("ok", "".join(said.text), streamed)
        assert calls == [(name, json.loads("".join(arguments))) for name, arguments in said.calls]
        assert (reply.prompt_tokens, reply.cached_tokens) == (said.prompt_tokens, said.cached_tokens)
        assert (reply.completion_tokens, len(reply.stamps)) == (said.tokens, said.tokens if streamed else 1)
        assert reply.finish_reason == ("length" if said.cut else "tool_calls" if said.calls else "stop")
        assert not streamed or tuple(reply.reasoning) == said.reasoning


@both
def test_the_first_token_is_no_opening_event(api):
    for said, first, answer in (
        (Said(("A", "B")), b'"A"', b'"A"'),
        (Said(("A",), ("R",)), b'"R"', b'"A"'),
        (Said(calls=(("F", ("{", "}")),)), b'"F"', None),
    ):
        events = EVENTS_OF[api](said)
        reply = read(api, events)
        places = [next((i for i, each in enumerate(events) if text and text in each), None) for text in (first, answer)]
        assert [reply.stamps[0], reply.first_answer_at] == places and reply.end_at == reply.stamps[-1]


@both
def test_a_stream_that_stops_before_its_finish_is_cut(api):
    events = EVENTS_OF[api](AB)
    finish = len(events) - (2 if api == "messages" else 1)
    assert {read(api, events[:n], asked=2).outcome for n in range(finish + 1)} == {"cut"}


@both
def test_reasoning_that_is_counted_and_not_streamed_came_before_the_first_token(api):
    details = {"reasoning_tokens" if api == "responses" else "thinking_tokens": 30}
    counts = encode({"output_tokens": 32, "output_tokens_details": details})[1:-1]
    body = b"".join(EVENTS_OF[api](AB)).replace(b'"output_tokens": 2', counts)
    assert read(api, [body]).tokens_at_first == 31


@pytest.mark.parametrize(("status", "asked"), [("incomplete", 100), ("completed", 2)])
def test_servers_that_say_completed_at_the_limit(status, asked):
    """vLLM 0.29 gives the true status inside the event, and llama.cpp gives only the count."""
    last = event("response.completed", response=response(AB) | {"status": status})
    assert read("responses", [*response_events(AB)[:-1], last], asked).finish_reason == "length"


def test_a_later_prompt_count_replaces_the_opening_one():
    """vLLM learns of the cached part only at the end."""
    opening = event("message_start", message={"usage": {"input_tokens": 50, "output_tokens": 0}})
    for usage, counts in (
        ({"input_tokens": 18, "cache_read_input_tokens": 32}, (50, 32)),
        ({"input_tokens": 0, "cache_read_input_tokens": 0}, (50, None)),
    ):
        last = event("message_delta", delta={"stop_reason": "end_turn"}, usage=usage | {"output_tokens": 2})
        reply = read("messages", [opening, *message_events(AB)[1:-2], last])
        assert (reply.prompt_tokens, reply.cached_tokens, reply.completion_tokens) == (*counts, 2)


def test_llamas_calls_whose_deltas_name_another_id():
    item = {"type": "function_call", "call_id": "c", "name": "f"}
    events = [
        event("response.output_item.added", item=item | {"arguments": ""}),
        event("response.function_call_arguments.delta", item_id="other", delta="{}"),
        event("response.output_item.done", item=item | {"arguments": "{}"}),
        event("response.completed", response={"usage": {"output_tokens": 2}}),
    ]
    assert list(read("responses", events).tool_calls.values()) == [(["f"], ["{}"])]


@both
def test_fields_of_any_type_never_raise(api):
    rng, odd = random.Random(4), [None, True, -1, 1.5, "", "x", [], [1], [{}], {}, {"type": []}]

    def spoilt(value):
        if rng.random() < 0.08:
            return rng.choice(odd)
        if isinstance(value, dict):
            return {key: spoilt(each) for key, each in value.items()}
        return [spoilt(each) for each in value] if isinstance(value, list) else value

    for _ in range(400):
        said = random_answer(rng)
        payloads = [json.loads(each.partition(b"data: ")[2]) for each in EVENTS_OF[api](said)]
        assert read(api, [b"data: %b\n\n" % encode(spoilt(each)) for each in payloads]).outcome
        assert read(api, [encode(spoilt(WHOLE_OF[api](said)))]).outcome
