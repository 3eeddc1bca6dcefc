"""The engine against the wall clock. Whatever the machine's speed, its timeline must be the virtual one."""

import asyncio
import json
import time

import numpy as np

from replayer.core.settings import Replica
from replayer.runners.virtual import play_virtual
from replayer.simulator import wire
from replayer.simulator.engine import Request
from replayer.simulator.hardware import configure
from replayer.simulator.live import LiveEngine
from replayer.simulator.wire import ParsedRequest
from tests.simulator.reference import plan_of

CONFIG = configure(Replica(model="llama-3.2-1b", kv_blocks=20, max_num_batched_tokens=64))


def asked(prompt_tokens, output_tokens, stream):
    return ParsedRequest(False, prompt_tokens, output_tokens, "length", stream, False, False, 0, ())


def test_a_stall_leaves_the_timeline_as_virtual_time_has_it():
    async def play():
        engine, generations = LiveEngine(CONFIG), []
        for index in range(10):
            generations.append(engine.submit(asked(70, 40, False)))
            await asyncio.sleep(0.01)
            if index == 5:
                time.sleep(0.1)
        for generation in generations:
            await generation.changed.wait()
            assert time.perf_counter() >= generation.request.end_s
        return [generation.request for generation in generations]

    requests = asyncio.run(play())
    due_s = [request.arrival_s - CONFIG.front_end_s for request in requests]
    rows = play_virtual(plan_of(due_s, 70, 40), CONFIG, 600).rows
    np.testing.assert_allclose([request.first_token_s for request in requests], rows.first_token_s, rtol=0, atol=1e-6)
    np.testing.assert_allclose([request.end_s for request in requests], rows.end_s, rtol=0, atol=1e-6)


def test_tokens_that_are_late_together_share_a_chunk():
    async def tokens_at_first_wake():
        generation = LiveEngine(CONFIG).submit(asked(5, 10, True))
        time.sleep(0.1)  # the whole answer is due within 60 ms
        await generation.changed.wait()
        return generation.tokens

    assert asyncio.run(tokens_at_first_wake()) == 10
    parsed = wire.parse_request(b'{"prompt": "a", "stream": true}', False, CONFIG)
    event = wire.ReplyEncoder(parsed, "m").events(2, 9, Request(0.0, 1, 16))
    assert len(json.loads(event.removeprefix(b"data: "))["choices"][0]["text"].split()) == 7
