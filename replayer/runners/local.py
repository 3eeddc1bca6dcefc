"""Play a plan, or a shard of one, from this process."""

import asyncio
import gc
import importlib.util
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Literal

import anyio

from replayer.client.answers import Answer
from replayer.client.fast_transport import FastTransport
from replayer.client.httpx_transport import HttpxTransport
from replayer.client.realtime import WithRealtime
from replayer.client.scheduler import RunControl, Scheduler
from replayer.client.server import Server
from replayer.client.stalls import loop_lag_ms
from replayer.client.tally import RunStats
from replayer.client.transport import Transport, clock
from replayer.core.limits import raise_file_limit
from replayer.core.tables import Ending, Plan, RunInfo, Worker
from replayer.runners.recorder import Recorder


@dataclass(frozen=True)
class ShardResult:
    ending: Ending
    stats: RunStats
    timestamps: Literal["kernel", "user"]
    packed_lags: bytes
    busy: float  # the share of a core
    answers: list[Answer]


def play_local(plan: Plan, server: Server, recorder: Recorder) -> RunInfo:
    result = play_shard(plan, server, recorder)
    recorder.answers += result.answers
    return recorder.conclude(
        result.ending,
        result.stats,
        loop_lag_ms=loop_lag_ms([result.packed_lags]),
        timestamps=result.timestamps,
        workers=(Worker(requests=len(plan.rows), busy=result.busy),),
    )


def play_shard(plan: Plan, server: Server, control: RunControl) -> ShardResult:
    link, links = server.link, [each.link for each in server.every]
    live = any(each.websocket for each in links)

    async def play() -> ShardResult:
        transport: Transport = HttpxTransport(links) if link.transport == "httpx" else FastTransport(links)
        transport = WithRealtime(transport, links) if live else transport
        scheduler = Scheduler(plan, server, transport, control)
        began, spent_s = clock(), time.thread_time()
        ending = await scheduler.play()
        busy = round((time.thread_time() - spent_s) / (clock() - began), 3)
        stats, lags = scheduler.stats(), scheduler.stalls.packed_lags()
        return ShardResult(ending, stats, transport.timestamps, lags, busy, scheduler.answers.checked())

    raise_file_limit()
    with _quiet_collector(off=link.transport == "fast" and not live):
        return _run_loop(play)


def _run_loop(play: Callable[[], Awaitable[ShardResult]]) -> ShardResult:
    def run() -> ShardResult:
        return anyio.run(play, backend_options={"use_uvloop": importlib.util.find_spec("uvloop") is not None})

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # as in a notebook, and a thread has room for one loop
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(run).result()
    return run()


@contextmanager
def _quiet_collector(*, off: bool) -> Iterator[None]:
    """A full collection stalls the loop for tens of ms. httpx and websockets make cycles, so they get only a freeze."""
    with ExitStack() as undo:
        if not off:
            gc.freeze()
            undo.callback(gc.unfreeze)
        elif gc.isenabled():
            gc.disable()
            undo.callback(gc.enable)
        yield
