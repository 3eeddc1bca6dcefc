"""Play a plan at a server from this process."""

import gc
import importlib.util
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import anyio
import anyio.abc
import msgspec

from replayer.client.fast import FastTransport
from replayer.client.link import Link
from replayer.client.portable import HttpxTransport
from replayer.client.scheduler import Scheduler
from replayer.client.server import Server
from replayer.client.tally import GiveUp, Progress
from replayer.core.store import begin_run, journal_run, save_run
from replayer.core.tables import Outcome, Plan, Run, RunInfo


def play_local(
    plan: Plan,
    server: Server,
    folder: Path,
    give_up: GiveUp | None = None,
    on_progress: Callable[[Progress], None] = lambda _: None,
) -> Run:
    """Rows go to `folder` as they finish. Ctrl-C ends the run, which then says so, and raises nothing."""
    link = server.link
    journal = begin_run(folder, plan)

    async def play() -> RunInfo:
        transport = HttpxTransport(link) if link.transport == "httpx" else FastTransport(link)
        scheduler = Scheduler(plan, server, transport, journal, give_up, on_progress)
        async with anyio.create_task_group() as tasks:
            await tasks.start(_hear_signals, scheduler)
            info = await scheduler.play()
            tasks.cancel_scope.cancel()
        # A server that died near the end left too few refusals for the scheduler to be sure.
        if scheduler.tally.last_outcome in (Outcome.CUT, Outcome.CONNECT_ERROR) and info.ending == "complete":
            return info if _listening(link) else msgspec.structs.replace(info, ending="server_lost")
        return info

    _raise_file_limit()
    try:
        with _quiet_collector(off=link.transport == "fast"):
            info = anyio.run(play, backend_options={"use_uvloop": importlib.util.find_spec("uvloop") is not None})
    finally:
        whole = journal.close()
    run = journal_run(folder, plan, info if whole else msgspec.structs.replace(info, ending="disk_full"))
    with suppress(OSError):  # the journal stays, and reads back the same
        return save_run(folder, run)
    return run


async def _hear_signals(scheduler: Scheduler, *, task_status: anyio.abc.TaskStatus[None]) -> None:
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        task_status.started()
        return
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        task_status.started()
        async for _ in signals:
            scheduler.ending = "interrupted"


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
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (1 << 20, 10_240):  # macOS refuses more than the second, whatever its hard limit says
        with suppress(ValueError, OSError):
            limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limit), hard))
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
