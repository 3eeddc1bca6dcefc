"""The workers of an experiment: how many there are, and that they are fit. They stay up from run to run."""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from replayer.client.server import Server
from replayer.client.tally import GiveUp, Standing
from replayer.client.transport import clock
from replayer.core.errors import InputError, NoAnswerError
from replayer.core.settings import Target
from replayer.core.tables import Plan, Run
from replayer.core.units import format_duration, parse_duration
from replayer.core.version import __version__
from replayer.runners.driver import drive
from replayer.runners.line import Line, WorkerLostError, answer, process_line
from replayer.runners.local import play_local
from replayer.runners.recorder import record_run
from replayer.runners.shards import workers_needed
from replayer.runners.worker import whereabouts

_START_S = 60.0
_SLOW_START_S = 10.0
_TOO_BUSY = 0.8
_MOST_A_CORE = 8
_COSTS = {"fast": 1, "httpx": 5}  # in CPU, by transport


class Crew:
    """With no `size`, it grows to what each plan needs. If `here`, this process plays a plan that needs only one."""

    def __init__(
        self,
        hire: Callable[[], Line],
        here: bool,
        size: int | None,
        cores: int,
        patience_s: float,
        note: Callable[[str], None],
    ) -> None:
        self._hire, self._size, self._cores, self._patience_s, self._note = hire, size, cores, patience_s, note
        self._lines: list[Line] = []
        self._newcomers: list[tuple[Line, Future[bytes]]] = []
        self._far: list[Line] = []
        self._servers: list[Server] = []
        self._dearer = 1.0  # how much more than expected the load has cost here
        self._here = here
        self._call_up(0 if here and size in (None, 1) else size or 1)

    def meet(self, server: Server) -> None:
        """Wait for the workers, and see that they can all reach this server."""
        self._greet()
        self._servers.append(server)
        _check_reach(self._far, server)

    def play(
        self, plan: Plan, server: Server, folder: Path, give_up: GiveUp | None, on_standing: Callable[[Standing], None]
    ) -> Run:
        needed = 0.0 if self._size else workers_needed(plan) * _COSTS[server.link.transport]
        wanted = self._size or math.ceil(needed * self._dearer - 1e-9)
        alone = self._here and min(wanted, self._size or self._cores) <= 1
        if not alone and not self._size:
            self._grow(wanted)
        play = play_local if alone or not self._lines else partial(drive, self._lines)
        run = record_run(plan, server, folder, give_up, on_standing, play)
        if needed and any((worker.busy or 0) > _TOO_BUSY for worker in run.info.workers):
            self._dearer = max(self._dearer, 2 * len(run.info.workers) / needed)
        return run

    def close(self) -> None:
        for line in (*self._lines, *(line for line, _ in self._newcomers)):
            line.close()

    def _grow(self, wanted: int) -> None:
        if (size := min(wanted, self._cores)) <= len(self._lines):
            return
        self._note(f"This load needs {wanted} workers{f', and there are cores for {size}' * (size < wanted)}.")
        self._call_up(size - len(self._lines))
        try:
            self._greet()
        except NoAnswerError as error:
            self._note(f"{error} Going on with {len(self._lines) or 1}.")
            for line, _ in self._newcomers:
                line.close()
            self._newcomers, self._size = [], len(self._lines) or 1

    def _call_up(self, count: int) -> None:
        for line in (self._hire() for _ in range(count)):
            self._newcomers.append((line, line.ask("hello")))

    def _greet(self) -> None:
        hellos, began = [hello for _, hello in self._newcomers], clock()
        if late := wait(hellos, _SLOW_START_S).not_done:
            self._note(f"Waiting for {len(late)} of {len(hellos)} workers. There are {self._cores} cores for them.")
        if late := wait(hellos, began + self._patience_s - clock()).not_done:
            raise NoAnswerError(
                f"{len(late)} of {len(hellos)} workers did not start within {format_duration(self._patience_s)}. "
                "On Ray each takes a whole CPU. Ask for fewer --workers, or allow a longer --wait."
            )
        far = []
        for line, hello in self._newcomers:
            try:
                version, place = answer(hello)
            except WorkerLostError as error:
                raise NoAnswerError(
                    f"A worker did not start ({error}). Every machine needs replayer {__version__} installed."
                ) from None
            if version != __version__:
                raise NoAnswerError(f"A worker has replayer {version}. Every machine needs {__version__}, as here.")
            far += [line] * (place != whereabouts())
        for server in self._servers:
            _check_reach(far, server)
        self._far += far
        self._lines += [line for line, _ in self._newcomers]
        self._newcomers = []


def _check_reach(lines: list[Line], server: Server) -> None:
    """Otherwise a firewall's doing would be booked to the server."""
    if lines and (own := [address for address in server.link.addresses if address.is_loopback]):
        raise InputError(
            f"A worker is on another machine, where {own[0]} is not this server. Give a --url that every node can "
            "reach; for the simulated replica, that of `replayer serve --host 0.0.0.0`."
        )
    for line, asked in [(line, line.ask("knock", server)) for line in lines]:
        try:
            line.host, problem = answer(asked, _START_S)
        except WorkerLostError as error:
            raise NoAnswerError(f"A worker was lost before the run: {error}.") from None
        if problem:
            raise NoAnswerError(f"The worker on {line.host} cannot reach the server ({problem}). Check its network.")


def _cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


@contextmanager
def open_crew(target: Target, note: Callable[[str], None]) -> Iterator[Crew]:
    workers = target.workers or "auto"
    size, patience_s = None if workers == "auto" else int(workers), max(_START_S, parse_duration(target.wait, "--wait"))
    hire: Callable[[], Line] = process_line
    cores = _cores()
    if size and target.ray in (None, "local") and size > cores:
        if size > _MOST_A_CORE * cores:
            raise InputError(f"--workers {size} is too many for {cores} cores. For more machines, use --ray.")
        note(f"There are {cores} cores here for {size} workers, so they will hold each other up.")
    with ExitStack() as stack:
        if target.ray is not None:
            from replayer.runners.cluster import joined

            hire, cores = stack.enter_context(joined(target.ray, max(size or 1, cores), note))
        crew = Crew(hire, target.ray is None, size, cores, patience_s, note)
        stack.callback(crew.close)
        yield crew
