"""What `vllm bench serve` writes, from Python or from Rust, and SGLang's `bench_serving`, which began as its copy.

Both have a summary in milliseconds and, if asked, parallel lists of the requests in seconds.
"""

import heapq
import math
from typing import Annotated, Any

import msgspec

from replayer.core.errors import InputError
from replayer.core.outcome import Outcome
from replayer.traces.peers.record import (
    PEERS,
    Benchmark,
    Count,
    PeerRequest,
    PeerSummary,
    Time,
    failure,
    figure,
    ratio,
    statistics,
)


class _ServerInfo(msgspec.Struct):
    served_model_name: str | None = None
    model_path: str | None = None


class _SummaryFile(msgspec.Struct, kw_only=True):
    duration: Time
    completed: Count
    failed: Count | None = None
    num_prompts: Count | None = None
    model_id: str | None = None
    server_info: _ServerInfo | None = None
    request_rate: Annotated[float, msgspec.Meta(gt=0)] | str | None = None
    max_concurrency: Count | None = None

    @property
    def model(self) -> str | None:
        info = self.server_info or _ServerInfo()
        return self.model_id or info.served_model_name or info.model_path


class _DetailedFile(_SummaryFile, kw_only=True):
    input_lens: list[Count]
    output_lens: list[Count]
    ttfts: list[Time]
    itls: list[list[Time]]
    errors: list[str | None]
    start_times: list[Time] | None = None
    latencies: list[Time] | None = None
    queue_times: list[Annotated[float, msgspec.Meta(ge=-1e11, le=1e11)]] | None = None
    server_queue_times: list[Time | None] | None = None


def describe(record: dict[str, Any]) -> str:
    cap = record.get("max_concurrency")
    return f"rate {record.get('request_rate')}" + (f", concurrency {cap}" if cap else "")


def _peer(record: dict[str, Any]) -> str:
    own_keys = {"total_output_tokens_retokenized", "mean_e2e_latency_ms", "median_e2e_latency_ms"}
    return "vllm" if own_keys.isdisjoint(record) else "sglang"


def has_requests(record: dict[str, Any]) -> bool:
    """Some backends time no request, and leave their lists at zero."""
    ttfts = record.get("ttfts")
    return isinstance(ttfts, list) and (any(ttfts) or not record.get("completed"))


def summary(record: dict[str, Any]) -> PeerSummary:
    file = msgspec.convert(record, _SummaryFile)
    sent = len(errors) if isinstance(errors := record.get("errors"), list) else file.num_prompts
    outputs = figure(record.get("total_output_tokens"))

    def latency(*names: str) -> dict[str, float]:
        endings = [f"_{name}_ms" for name in names]
        return statistics({k.removesuffix(end): v for k, v in record.items() for end in endings if k.endswith(end)})

    return PeerSummary(
        peer=_peer(record),
        model=file.model,
        rate_rps=figure(file.request_rate),
        concurrency=file.max_concurrency,
        duration_s=file.duration,
        succeeded=file.completed,
        failed=max(0, sent - file.completed) if file.failed is None and sent else file.failed,
        throughput_rps=ratio(file.completed, file.duration),
        output_tokens_per_s=ratio(outputs, file.duration),
        mean_input_tokens=ratio(figure(record.get("total_input_tokens")), file.completed),
        mean_output_tokens=ratio(outputs, file.completed),
        ttft_ms=latency("ttft"),
        tpot_ms=latency("tpot"),
        itl_ms=latency("itl"),
        e2e_ms=latency("e2el", "e2e_latency"),
    )


def read(record: dict[str, Any]) -> Benchmark:
    file, peer = msgspec.convert(record, _DetailedFile), _peer(record)
    size = len(file.ttfts)
    if any(isinstance(each, list) and len(each) != size for each in msgspec.structs.astuple(file)):
        raise InputError("its lists of requests are not all of one length. Import the file as it was written.")
    ok = [not file.errors[i] and bool(file.output_lens[i] and file.ttfts[i]) for i in range(size)]
    # The tools count an empty answer as completed, and a failure can have no message: only their total tells the two
    # apart. SGLang gives an empty answer the length that was asked for.
    silent = sorted((i for i in range(size) if not ok[i] and not file.errors[i]), key=lambda i: not file.output_lens[i])
    if not sum(ok) <= file.completed <= sum(ok) + len(silent):
        raise InputError(f"it says that {file.completed:,} requests succeeded, but lists {sum(ok):,}.")
    empty = set(silent[: file.completed - sum(ok)])
    lasted_s = file.latencies or [ttft + sum(gaps) for ttft, gaps in zip(file.ttfts, file.itls, strict=True)]
    rate_rps = file.request_rate if isinstance(file.request_rate, float) else math.inf
    starts_s = file.start_times or _paced(lasted_s, rate_rps, file.max_concurrency or size)
    notes = []
    if peer == "vllm":
        notes.append(
            "vllm bench takes the first chunk as the first token, even an empty one, so its TTFT can be too short."
        )
    if empty:
        notes.append(f"{len(empty):,} empty answers count as failures here. {PEERS[peer]} counts them as completed.")
    if not file.start_times:
        notes.append("The file has no start times. They are estimated from its rate and concurrency, with no bursts.")

    # A replayed trace also has the rate "inf", but its requests do not come all at once.
    arrivals_s = [start - wait for start, wait in zip(starts_s, file.queue_times or [0] * size, strict=True)]
    at_once = size > 0 and max(arrivals_s) - min(arrivals_s) < 0.1 * file.duration
    closed = rate_rps == math.inf and (at_once or (file.max_concurrency and not file.queue_times))
    if file.queue_times and not closed:
        notes.append("Send lag is measured from when vllm bench released a request. The file shows no earlier delay.")
        if file.max_concurrency:
            notes.append(f"Waits for its --max-concurrency of {file.max_concurrency:,} count as send lag.")

    def request(i: int) -> PeerRequest:
        sent_s, due_s = starts_s[i], min(starts_s[i], arrivals_s[i]) if file.queue_times else None
        if not ok[i]:
            outcome, status, error = (Outcome.EMPTY, None, None) if i in empty else failure(file.errors[i] or "")
            end_s = sent_s + lasted_s[i] if lasted_s[i] else None
            return PeerRequest(
                sent_s, outcome, due_s, end_s=end_s, prompt_tokens=file.input_lens[i], status=status, error=error
            )
        return PeerRequest(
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
        peer,
        [request(i) for i in range(size)],
        model=file.model,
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
