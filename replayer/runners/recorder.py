"""A run's one record, whoever sends its requests: its start, its journal, and when and why it ends."""

import secrets
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from replayer.client.answers import Answer
from replayer.client.link import Link
from replayer.client.server import Server
from replayer.client.tally import GiveUp, RunStats
from replayer.client.transport import clock
from replayer.core.answers import Sampling
from replayer.core.journal import Journal, Row, packed
from replayer.core.tables import Ending, Plan, Run, RunInfo, run_info
from replayer.results.store import begin_run, end_run


class Recorder:
    """The RunControl of a whole plan."""

    def __init__(
        self,
        plan: Plan,
        link: Link,
        journal: Journal,
        give_up: GiveUp | None,
        sampling: Sampling,
        on_stats: Callable[[RunStats], None],
        signals: list[int],
    ) -> None:
        self.run_id, self.give_up, self.journal = secrets.token_hex(8), give_up, journal
        self.sampling, self.answers = sampling, list[Answer]()
        self._plan, self._link, self._on_stats, self._signals = plan, link, on_stats, signals
        self._ending: Ending | None = None
        self._started_unix_s = time.time()

    def start_at(self, lead_s: float = 0.0) -> float:
        self._started_unix_s = time.time() + lead_s
        return clock() + lead_s

    def ending(self) -> Ending | None:
        return "interrupted" if self._signals else self._ending

    def record(self, row: Row) -> None:
        self.journal.append(packed(row))

    def report(self, stats: RunStats) -> None:
        self._on_stats(stats)
        rule = self.give_up
        if not self.journal.flush():
            self._ending = "disk_full"
        elif stats.server_lost:
            self._ending = "server_lost"
        elif not stats.measured_left:
            self._ending = "complete"
        elif rule and stats.elapsed_s >= rule.after_s and stats.misses > rule.misses:
            self._ending = "gave_up"
        elif rule and stats.elapsed_s >= rule.until_s:
            self._ending = "deadline"

    def conclude(self, ending: Ending, last: RunStats, **observed: Any) -> RunInfo:
        self._on_stats(last)
        # A server that died near the end left too few refusals to be sure.
        if ending == "complete" and last.ends_badly:
            try:
                self._link.check_reach()
            except OSError:
                ending = "server_lost"
        ending = "interrupted" if self._signals else ending
        if self._link.addresses[1:]:
            observed["urls"] = tuple(map(str, self._link.addresses))
        return run_info(self._plan, run_id=self.run_id, ending=ending, started_unix_s=self._started_unix_s, **observed)


def record_run(
    plan: Plan,
    server: Server,
    folder: Path,
    give_up: GiveUp | None,
    sampling: Sampling,
    on_stats: Callable[[RunStats], None],
    play: Callable[[Plan, Server, Recorder], RunInfo],
) -> tuple[Run, list[Answer]]:
    """Rows go to `folder` as they finish. Ctrl-C ends the run, which is saved and says so."""
    received: list[int] = []
    with _deferring_signals(received), closing(begin_run(folder, plan)) as journal:
        recorder = Recorder(plan, server.link, journal, give_up, sampling, on_stats, received)
        info = play(plan, server, recorder)
        run = end_run(folder, journal, info)
    if received and info.ending != "interrupted":  # it came while saving, and must still stop a search
        raise KeyboardInterrupt
    return run, recorder.answers


@contextmanager
def _deferring_signals(received: list[int]) -> Iterator[None]:
    """Ctrl-C and SIGTERM are only added to `received`, so that neither can cut a save short."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
