"""What the middleware costs, as CPU time of the whole process, its writing thread included."""

import asyncio
import json
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from benchmarks.publish import publish, table
from replayer.middleware import Footprints, Message, Receive, Send

App = Callable[[Message, Receive, Send], Awaitable[None]]

ROUNDS = 9
LONG_CHUNKS = 1000
_HEADERS = [(b"host", b"llm"), (b"authorization", b"Bearer 0123"), (b"accept", b"*/*"), (b"x-tenant", b"search")]
_SCOPE = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "headers": _HEADERS}
_USAGE = {"usage": {"prompt_tokens": 1000, "total_tokens": 1200, "completion_tokens": 200}}


def streaming(chunks: int, running_usage: bool) -> App:
    envelope = {"id": f"chatcmpl-{'0' * 32}", "object": "chat.completion.chunk", "created": 1700000000, "model": "m"}
    choice = {"index": 0, "delta": {"content": " word"}, "logprobs": None, "finish_reason": None}
    token = f"data: {json.dumps(envelope | {'choices': [choice]} | (_USAGE if running_usage else {}))}\n\n".encode()
    last = f"data: {json.dumps(envelope | {'choices': []} | _USAGE)}\n\ndata: [DONE]\n\n".encode()

    async def app(scope: Message, receive: Receive, send: Send) -> None:
        await receive()
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        for _ in range(chunks):
            await send({"type": "http.response.body", "body": token, "more_body": True})
        await send({"type": "http.response.body", "body": last})

    return app


async def added_us(app: App, prompt_bytes: int, requests: int, file: Path) -> list[float]:
    """For each round, the CPU time that the middleware adds to a request. Rounds with and without it take turns."""
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "word " * (prompt_bytes // 5)}]}).encode()
    recorder = Footprints(app, file)

    async def receive() -> Message:
        return {"type": "http.request", "body": body}

    async def send(message: Message) -> None:
        pass

    async def cost_us(tried: App) -> float:
        began_s = time.process_time()
        for _ in range(requests):
            await tried(_SCOPE, receive, send)
        recorder.flush()
        return (time.process_time() - began_s) / requests * 1e6

    added = [await cost_us(recorder) - await cost_us(app) for _ in range(ROUNDS)]
    assert recorder.counts == {"recorded": ROUNDS * requests}, recorder.counts
    return added


def main() -> None:
    cases = [
        ("A request with a 4 kB prompt", streaming(0, False), 4000, 5000, 1),
        ("A request with a 500 kB prompt", streaming(0, False), 500_000, 200, 1),
        ("A chunk", streaming(LONG_CHUNKS, False), 4000, 100, LONG_CHUNKS),
        ("A chunk that carries usage", streaming(LONG_CHUNKS, True), 4000, 100, LONG_CHUNKS),
    ]
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, app, prompt_bytes, requests, parts in cases:
            added = [us / parts for us in asyncio.run(added_us(app, prompt_bytes, requests, Path(folder) / "f.jsonl"))]
            rows.append([name, f"{statistics.median(added):.1f}", f"{min(added):.1f} to {max(added):.1f}"])
    publish("middleware", table(["For each", "Added CPU, µs", f"Range of {ROUNDS} rounds"], rows))


if __name__ == "__main__":
    main()
