"""What `vllm bench serve --save-detailed` writes, from Python or from Rust: parallel lists, in seconds."""

import heapq
import math
from typing import Annotated, Any

import msgspec

from replayer.core.errors import InputError
from replayer.core.tables import Outcome
from replayer.traces.peers.record import Benchmark, Count, Request, Time, failure


class _File(msgspec.Struct):
    duration: Time
    completed: Count
    input_lens: list[Count]
    output_lens: list[Count]
    ttfts: list[Time]
    itls: list[list[Time]]
    errors: list[str | None]
    start_times: list[Time] | None = None
    latencies: list[Time] | None = None
    queue_times: list[Annotated[float, msgspec.Meta(ge=-1e11, le=1e11)]] | None = None
    server_queue_times: list[Time | None] | None = None
    model_id: str | None = None
    request_rate: Annotated[float, msgspec.Meta(gt=0)] | str | None = None
    max_concurrency: Count | None = None


def describe(record: dict[str, Any]) -> str:
    cap = record.get("max_concurrency")
    return f"rate {record.get('request_rate')}" + f", concurrency {cap}" * bool(cap)


def read(record: dict[str, Any]) -> Benchmark:
    if "ttfts" not in record:
        raise InputError(
            "it has only the summary of vllm bench, or is not of text generation. "
            "Run that again with --save-result --save-detailed."
        )
    file = msgspec.convert(record, _File)
    size = len(file.ttfts)
    if any(isinstance(each, list) and len(each) != size for each in msgspec.structs.astuple(file)):
        raise InputError("its lists of requests are not all of one length. Import the file as vllm bench wrote it.")
    # A failure can have an empty message.
    ok = [not file.errors[i] and bool(file.output_lens[i] or file.ttfts[i]) for i in range(size)]
    if sum(ok) != file.completed:
        raise InputError(f"it says that {file.completed:,} requests succeeded, but lists {sum(ok):,}.")
    lasted_s = file.latencies or [ttft + sum(gaps) for ttft, gaps in zip(file.ttfts, file.itls, strict=True)]
    rate_rps = file.request_rate if isinstance(file.request_rate, float) else math.inf
    starts_s = file.start_times or _paced(lasted_s, rate_rps, file.max_concurrency or size)
    notes = ["vllm bench takes the first chunk as the first token, even an empty one, so its TTFT can be too short."]
    if not file.start_times:
        notes.append("The file has no start times. They are made up from its rate and concurrency, with no bursts.")

    # A replayed trace also has the rate "inf", but its requests do not come all at once.
    arrivals_s = [start - wait for start, wait in zip(starts_s, file.queue_times or [0] * size, strict=True)]
    at_once = size > 0 and max(arrivals_s) - min(arrivals_s) < 0.1 * file.duration
    closed = rate_rps == math.inf and (at_once or (file.max_concurrency and not file.queue_times))
    if file.queue_times and not closed:
        notes.append("A request counts as due when vllm bench released it. Lateness before that is not in the file.")
        if file.max_concurrency:
            notes.append(f"Waits for its --max-concurrency of {file.max_concurrency:,} count as send lag.")

    def request(i: int) -> Request:
        sent_s, due_s = starts_s[i], min(starts_s[i], arrivals_s[i]) if file.queue_times else None
        if not ok[i]:
            outcome, status, error = failure(file.errors[i] or "")
            end_s = sent_s + lasted_s[i] if lasted_s[i] else None
            return Request(
                sent_s, outcome, due_s, end_s=end_s, prompt_tokens=file.input_lens[i], status=status, error=error
            )
        return Request(
            sent_s,
            Outcome.OK,
            due_s,
            first_token_s=sent_s + file.ttfts[i],
            end_s=sent_s + lasted_s[i],
            prompt_tokens=file.input_lens[i],
            completion_tokens=file.output_lens[i],
            chunks=len(file.itls[i]) + 1,
            queue_s=file.server_queue_times[i] if file.server_queue_times else None,
            gaps_s=file.itls[i],
        )

    first_s = min(starts_s, default=0)
    return Benchmark(
        "vllm",
        [request(i) for i in range(size)],
        model=file.model_id,
        concurrency=min(file.max_concurrency or size, size) if closed else None,
        window_s=(first_s, first_s + file.duration),
        notes=notes,
    )


def _paced(lasted_s: list[float], rate_rps: float, users: int) -> list[float]:
    """Evenly spaced, but never with more than `users` open."""
    free_s, starts_s = [0.0] * min(users, len(lasted_s)), []
    for i, length_s in enumerate(lasted_s):
        starts_s.append(max(i / rate_rps, free_s[0]))
        heapq.heapreplace(free_s, starts_s[-1] + length_s)
    return starts_s
