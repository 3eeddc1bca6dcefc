"""Send a plan on time, whatever the server does. A request's time is a function of the plan alone."""

import time
from bisect import bisect_right
from collections.abc import Callable

import numpy as np

from replayer.client.reply import Reply
from replayer.client.server import Server
from replayer.client.stalls import Stalls
from replayer.client.tally import GiveUp, Progress, Tally
from replayer.client.transport import Exchange, Transport, clock
from replayer.core.journal import Journal, Row
from replayer.core.tables import Ending, Outcome, Plan, RunInfo
from replayer.core.units import format_duration
from replayer.workload.prompts import Prompts

_CHORES_S = 0.01
_REPORT_S = 0.25
_LOOK_AHEAD_S = 0.1
_WARM_UP_S = 2.0
_SENDS_A_TURN = 64  # so that a generator which has fallen behind still reads, and still hears Ctrl-C


class Scheduler:
    def __init__(
        self,
        plan: Plan,
        server: Server,
        transport: Transport,
        journal: Journal,
        give_up: GiveUp | None,
        on_progress: Callable[[Progress], None],
        interrupted: Callable[[], bool],
    ) -> None:
        self.ending: Ending | None = None
        self._interrupted = interrupted
        self._plan, self._link, self._transport = plan, server.link, transport
        self._journal, self._on_progress = journal, on_progress
        # Memory views give Python numbers without copying the plan.
        self._due_s, self._input_tokens, self._output_tokens, self._stream = (
            np.ascontiguousarray(plan.rows[name]).data for name in ("due_s", "input_tokens", "output_tokens", "stream")
        )
        self._templates = (server.form.template(stream=False), server.form.template(stream=True))
        self._prompts = Prompts(server.wording, int(plan.rows["input_tokens"].max()))
        measured = np.flatnonzero(plan.measured)
        self.tally = Tally(range(measured[0], measured[-1] + 1), give_up)
        self._stalls = Stalls()
        self._open: dict[int, Exchange] = {}  # oldest first
        self._next = 0
        self._next_at = self._start = self._report_at = 0.0

    async def play(self) -> RunInfo:
        transport = self._transport
        ready_by = clock() + _WARM_UP_S
        while not transport.expect(self._upcoming(0.0)) and clock() < ready_by and not self._interrupted():
            await transport.pause(0.0005)
        self._start = turn_at = chores_at = clock()
        self._next_at = self._start + self._due_s[0]
        started_unix_s = time.time()
        meant_s = 0.0
        try:
            while self.ending is None:
                now = clock()
                self._stalls.note_turn(turn_at, now, meant_s)
                turn_at = now
                self._send_due()
                # These were read in the turn before, so any stall that touched them is known by now.
                self._record_finished(self._send_due)
                if not self.tally.measured_left:
                    self.ending = "complete"
                    break
                transport.read(self._send_due)
                if now >= chores_at:
                    chores_at = now + _CHORES_S
                    self._chores(now)
                meant_s = await transport.pause(0.0 if transport.finished else self._next_at - clock())
        finally:
            for exchange in list(self._open.values()):
                exchange.abandon(Outcome.UNFINISHED, "the run ended first")
            await transport.close()
            self._record_finished(lambda: None)
        return RunInfo(
            duration_s=self._plan.duration_s,
            measured_s=self._plan.measured_s,
            ending=self.ending,
            started_unix_s=started_unix_s,
            loop_lag_ms=self._stalls.lag_ms(),
            timestamps=transport.timestamps,
        )

    def _send_due(self) -> None:
        sends = 0
        while clock() >= self._next_at and sends < _SENDS_A_TURN:
            i, sends = self._next, sends + 1
            template, output_tokens = self._templates[self._stream[i]], self._output_tokens[i]
            body = template.body(self._prompts.text(self._input_tokens[i]), output_tokens)
            url_index = i % len(self._link.addresses)
            self._open[i] = exchange = Exchange(i, self._next_at, url_index, template.route, body, Reply(output_tokens))
            self._transport.send(exchange)
            self._next = i = i + 1
            self._next_at = self._start + self._due_s[i] if i < len(self._due_s) else np.inf

    def _upcoming(self, elapsed_s: float) -> int:
        return bisect_right(self._due_s, elapsed_s + _LOOK_AHEAD_S, self._next) - self._next

    def _chores(self, now: float) -> None:
        elapsed_s, timeout_s = now - self._start, self._link.timeout_s
        if self._interrupted():
            self.ending = "interrupted"
            return
        self._transport.expect(self._upcoming(elapsed_s))
        for exchange in self._open.values():
            if now - exchange.due_at < timeout_s:
                break
            if exchange.reply.outcome is None:
                exchange.abandon(Outcome.TIMEOUT, f"not finished within {format_duration(timeout_s)}")
        if now < self._report_at:
            return
        self._report_at = now + _REPORT_S
        self._on_progress(self.tally.progress(elapsed_s, self._plan.duration_s, self._next, len(self._open)))
        if not self._journal.flush():
            self.ending = "disk_full"
        elif self.tally.server_lost:
            self.ending = "server_lost"
        elif self.tally.hopeless(elapsed_s, now, ((e, bool(self._stream[i])) for i, e in self._open.items())):
            self.ending = "gave_up"

    def _record_finished(self, between: Callable[[], None]) -> None:
        finished = self._transport.finished
        for exchange in finished:
            del self._open[exchange.request_id]
            row = self._row(exchange)
            self._journal.append(row)
            if row.outcome != Outcome.UNFINISHED:
                self.tally.add(row, self._due_s[exchange.request_id])
            between()
        finished.clear()

    def _row(self, exchange: Exchange) -> Row:
        reply, start, stalls = exchange.reply, self._start, self._stalls
        assert reply.outcome is not None and reply.end_at is not None
        # A reply that was not asked to stream has no first token to time.
        stamps = reply.stamps if self._stream[exchange.request_id] else reply.stamps[:0]
        gaps_us, max_gap_s = b"", None
        if len(stamps) > 1 and reply.outcome is Outcome.OK:
            times = np.frombuffer(stamps)
            gaps_s = times[1:] - times[:-1]
            gaps_us, max_gap_s = np.minimum(gaps_s * 1e6 + 0.5, 2**32 - 1).astype("<u4").tobytes(), float(gaps_s.max())
        if self._transport.timestamps == "user":
            read_lag_s = max(stalls.blur_s(reply.end_at), stalls.blur_s(stamps[0]) if stamps else 0.0)
        else:  # the kernel's stamp is that of a read's last packet: exact, unless later tokens shared the read
            read_lag_s = stalls.blur_s(stamps[0]) if len(stamps) > 1 and stamps[0] == stamps[1] else 0.0
        stall_count, stall_s = stalls.during(exchange.due_at, reply.end_at)
        return Row(
            request_id=exchange.request_id,
            url_index=exchange.url_index,
            sent_s=None if exchange.sent_at is None else exchange.sent_at - start,
            first_token_s=stamps[0] - start if stamps else None,
            first_answer_s=reply.first_answer_at - start if stamps and reply.first_answer_at else None,
            end_s=reply.end_at - start,
            prompt_tokens=reply.prompt_tokens,
            completion_tokens=reply.completion_tokens,
            cached_tokens=reply.cached_tokens,
            chunks=len(reply.stamps),
            status=reply.status,
            outcome=reply.outcome.value,
            error=None if reply.error is None else self._link.scrub(reply.error),
            queue_s=reply.queue_s,
            max_gap_s=max_gap_s,
            connect_s=exchange.connect_s,
            read_lag_s=read_lag_s,
            stall_s=stall_s,
            stalls=stall_count,
            gaps_us=gaps_us,
        )
