"""Play a plan at a server from this process."""

import asyncio
import gc
import importlib.util
import os
import signal
import socket
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import anyio
from msgspec.structs import replace

from replayer.client.fast import FastTransport
from replayer.client.link import Link
from replayer.client.portable import HttpxTransport
from replayer.client.scheduler import Scheduler
from replayer.client.server import Server
from replayer.client.tally import GiveUp, Progress
from replayer.core.store import begin_run, end_run
from replayer.core.tables import Outcome, Plan, Run, RunInfo


def play_local(
    plan: Plan,
    server: Server,
    folder: Path,
    give_up: GiveUp | None = None,
    on_progress: Callable[[Progress], None] = lambda _: None,
) -> Run:
    """Rows go to `folder` as they finish. Ctrl-C ends the run, which is saved and says so."""
    link = server.link
    heard: list[int] = []

    async def play() -> RunInfo:
        transport = HttpxTransport(link) if link.transport == "httpx" else FastTransport(link)
        scheduler = Scheduler(plan, server, transport, journal, give_up, on_progress, lambda: bool(heard))
        info = await scheduler.play()
        # A server that died near the end left too few refusals for the scheduler to be sure.
        if scheduler.tally.last_outcome in (Outcome.CUT, Outcome.CONNECT_ERROR) and info.ending == "complete":
            return info if _listening(link) else replace(info, ending="server_lost")
        return info

    _raise_file_limit()
    with _hearing_signals(heard), closing(begin_run(folder, plan)) as journal:
        with _quiet_collector(off=link.transport == "fast"):
            info = _run_loop(play)
        if heard:
            info = replace(info, ending="interrupted")
        run = end_run(folder, journal, info)
    if heard and info.ending != "interrupted":  # it came while saving, and must still stop a search
        raise KeyboardInterrupt
    return run


def _run_loop(play: Callable[[], Awaitable[RunInfo]]) -> RunInfo:
    def run() -> RunInfo:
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
def _hearing_signals(heard: list[int]) -> Iterator[None]:
    """Ctrl-C and SIGTERM are only added to `heard`, so that neither can cut a save short."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: heard.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _listening(link: Link) -> bool:
    try:
        for address in () if link.proxy else link.addresses:
            socket.create_connection((address.host, address.port), timeout=2).close()
    except OSError:
        return False
    return True


def _raise_file_limit() -> None:
    if sys.platform == "win32":
        return
    import fcntl
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (1 << 20, 10_240):  # macOS refuses more than the second, whatever its hard limit says
        with suppress(ValueError, OSError):
            limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limit), hard))
            # Linux stops a threaded process for milliseconds each time its table of descriptors doubles: do it now.
            with socket.socket() as any_file:
                os.close(fcntl.fcntl(any_file, fcntl.F_DUPFD, min(limit, 1 << 15) - 1))
            return


@contextmanager
def _quiet_collector(*, off: bool) -> Iterator[None]:
    """A full collection stalls the loop for tens of milliseconds. httpx makes cycles, so it only gets a freeze."""
    enabled = gc.isenabled()
    gc.freeze()
    if off:
        gc.disable()
    try:
        yield
    finally:
        gc.unfreeze()
        if enabled:
            gc.enable()
