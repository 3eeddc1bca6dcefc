"""Send a plan on time, whatever the server does."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import islice
from typing import Protocol

import numpy as np

from replayer.client.answers import AnswerSample
from replayer.client.requests import Requests
from replayer.client.server import Server
from replayer.client.stalls import Stalls
from replayer.client.tally import GiveUp, RunStats, Tally
from replayer.client.transport import Exchange, Transport, clock
from replayer.core.answers import Sampling
from replayer.core.journal import Row
from replayer.core.outcome import Outcome
from replayer.core.tables import Ending, Plan
from replayer.core.units import format_duration
from replayer.protocols.reply import Reply
from replayer.workload.agenda import Agenda

_HOUSEKEEPING_S = 0.01
_REPORT_S = 0.25
_LOOK_AHEAD_S = 0.1
_MOST_PACE = 8
_WARM_UP_S = 2.0
_TLS_AHEAD_S = 1.5  # at the start every request needs a connection of its own, and handshakes are slow
_LONG_TOKENS = 4096  # from which a prompt is joined before it is due
_PREPARE_REQUESTS = 6  # how far ahead such prompts are looked for
_PREPARE_S = 0.006  # the least pause in which to join one, so that the next request is not late
_MOST_SPARE = 32  # connections for requests that wait on open ones, which never all end at once
_SENDS_A_TURN = 64  # so that a generator which has fallen behind still reads, and still notices Ctrl-C


class RunControl(Protocol):
    """Tells a scheduler when to start and stop, and takes its rows."""

    run_id: str
    give_up: GiveUp | None
    sampling: Sampling

    def start_at(self) -> float:
        """By `clock`, and infinite until it is known. It is first asked once the scheduler is ready."""

    def ending(self) -> Ending | None:
        """Why to stop now, if at all."""

    def record(self, row: Row) -> None: ...

    def report(self, stats: RunStats) -> None: ...


class Scheduler:
    def __init__(self, plan: Plan, server: Server, transport: Transport, control: RunControl) -> None:
        self.stalls, self.answers = Stalls(), AnswerSample(plan, server, control.sampling)
        self._decoder = server.api.decoder
        self._plan, self._link, self._transport, self._control = plan, server.link, transport, control
        self._stream = plan.column("stream").data
        self._agenda, self._requests = Agenda(plan), Requests(plan, server, control.run_id)
        self._starts_s = plan.column("due_s")[self._agenda.starts].data
        self._followers: dict[int, int] = {}  # of the open requests: how many are due as soon as each ends
        measured = np.flatnonzero(plan.measured)
        self._tally = Tally(range(measured[0], measured[-1] + 1) if len(measured) else range(0), control.give_up)
        self._open: dict[int, Exchange] = {}  # oldest first
        is_long = plan.column("input_tokens") >= _LONG_TOKENS
        self._is_long, self._has_long, self._prepared = is_long.data, bool(is_long.any()), dict[int, Exchange]()
        self._first_attempts: dict[int, Exchange] = {}  # of the requests that are being tried again
        self._patience: list[tuple[float, int, float]] = []  # a heap of when it runs out, the request and its attempt
        self._unrecorded = len(plan.rows)
        self._start = self._report_at = 0.0

    async def play(self) -> Ending:
        transport, counts, ending = self._transport, self._tally.now, None
        # A shard keeps its load on while the others may still have measured requests open.
        whole = not self._plan.is_shard
        try:
            ending = await self._get_ready()
            turn_at = housekeep_at = clock()
            meant_s = 0.0
            while ending is None:
                now = clock()
                self.stalls.note_turn(turn_at, now, meant_s)
                turn_at = now
                self._send_due()
                # These were read in the turn before, so any stall that touched them is known by now.
                self._record_finished(self._send_due)
                if not (counts.measured_left if whole else self._unrecorded):
                    return "complete"
                transport.read(self._send_due)
                if now >= housekeep_at:
                    self._housekeep(now, min(1 + int((now - housekeep_at) / _HOUSEKEEPING_S), _MOST_PACE))
                    housekeep_at, ending = now + _HOUSEKEEPING_S, self._control.ending()
                next_at = self._start + self._agenda.next_s
                if self._has_long and not transport.finished and next_at - clock() > _PREPARE_S:
                    self._prepare()
                meant_s = await transport.pause(0.0 if transport.finished else next_at - clock())
            return ending
        finally:
            for exchange in list(self._open.values()):
                exchange.abandon(Outcome.UNFINISHED, "the run ended first")
            await transport.close()
            self._record_finished(lambda: None, last=True)
            for exchange in list(self._first_attempts.values()):
                exchange.reply = Reply(self._decoder, 0)
                exchange.abandon(Outcome.UNFINISHED, "the run ended first")
                self._record(exchange)

    def stats(self) -> RunStats:
        now, self._tally.now.open = clock(), len(self._open)
        streams = ((exchange, bool(self._stream[i])) for i, exchange in self._open.items())
        return self._tally.stats(max(0.0, now - self._start), now, streams)

    async def _get_ready(self) -> Ending | None:
        """Open the first connections, and keep them fresh until the start is known."""
        ready_by, self._start = clock() + _WARM_UP_S, math.inf
        for _ in range(_PREPARE_REQUESTS):
            self._prepare()
        ahead_s = _TLS_AHEAD_S if any(address.secure for address in self._link.addresses) else _LOOK_AHEAD_S
        while (ending := self._control.ending()) is None:
            if not self._transport.expect(self._upcoming(0.0, ahead_s)) and clock() < ready_by:
                await self._transport.pause(0.0005)  # each turn starts only a few dials
                continue
            self._start = self._control.start_at()
            if self._start < math.inf:
                break
            await self._transport.pause(0.003)
        return ending

    def _send_due(self) -> None:
        agenda, sends = self._agenda, 0
        while clock() >= (due_at := self._start + agenda.next_s) and sends < _SENDS_A_TURN:
            i, sends = agenda.pop(), sends + 1
            self._open[i] = exchange = self._prepared.pop(i, None) or self._exchange(i)
            exchange.due_at = due_at
            if i in self.answers.chosen:
                self.answers.add(exchange, exchange.reply.output_tokens)
            self._transport.send(exchange)
            if followers := agenda.followers(i, _LOOK_AHEAD_S):
                self._followers[i] = followers
            self._tally.now.sent += 1
            if retry := agenda.retry_of(i):
                heappush(self._patience, (due_at + min(retry.patience_s, self._link.timeout_s), i, due_at))

    def _exchange(self, i: int) -> Exchange:
        return self._requests.exchange(i, 0.0, keep_text=i in self.answers.chosen)

    def _prepare(self) -> None:
        """Join one long prompt ahead of its time, since that can take a few milliseconds."""
        coming = [i for i in self._agenda.coming(_PREPARE_REQUESTS) if self._is_long[i]]
        if (i := next((i for i in coming if i not in self._prepared), None)) is not None:
            if len(self._prepared) >= 4 * _PREPARE_REQUESTS:
                self._prepared = {i: self._prepared[i] for i in coming if i in self._prepared}
            self._prepared[i] = self._exchange(i)

    def _upcoming(self, elapsed_s: float, ahead_s: float) -> int:
        agenda, starts_s = self._agenda, self._starts_s
        spare = sum(islice(self._followers.values(), _MOST_SPARE))
        if users := self._plan.concurrency:
            return min(users, len(self._plan.rows) - self._tally.now.sent) + spare
        passed = bisect_left(starts_s, min(elapsed_s, agenda.next_s))
        waiting = agenda.due_by(elapsed_s + ahead_s) if len(starts_s) < len(self._plan.rows) else 0
        return bisect_right(starts_s, elapsed_s + ahead_s) - passed + waiting + spare

    def _housekeep(self, now: float, pace: int) -> None:
        """`pace` counts the rounds of housekeeping that were due. In a loop that slow, dials must start sooner."""
        elapsed_s, timeout_s = now - self._start, self._link.timeout_s
        upcoming = self._upcoming(elapsed_s, pace * _LOOK_AHEAD_S)
        for _ in range(pace):
            if self._transport.expect(upcoming):
                break
        for exchange in self._open.values():
            if now - exchange.due_at < timeout_s:
                break
            if exchange.reply.outcome is None:
                self._time_out(exchange, now, f"not finished within {format_duration(timeout_s)}")
        while self._patience and self._patience[0][0] <= now:
            at, i, due_at = heappop(self._patience)
            if (waiting := self._open.get(i)) and waiting.due_at == due_at and not waiting.reply.stamps:
                self._time_out(waiting, now, f"the client gave up after {format_duration(at - due_at)}")
        if now >= self._report_at:
            self._report_at = now + _REPORT_S
            self._control.report(self.stats())

    def _time_out(self, exchange: Exchange, now: float, message: str) -> None:
        """It is the server's doing only if the server had most of the time."""
        late_s = 0.0 if exchange.sent_at is None else exchange.sent_at - exchange.connect_s - exchange.due_at
        if max(late_s, self.stalls.longest_within_s(exchange.due_at, now)) > (now - exchange.due_at) / 2:
            exchange.abandon(Outcome.CLIENT_STALL, "its time ran out while the generator was stalled")
        else:
            exchange.abandon(Outcome.TIMEOUT, message)

    def _record_finished(self, between: Callable[[], None], *, last: bool = False) -> None:
        finished = self._transport.finished
        for exchange in finished:
            i, reply = exchange.request_id, exchange.reply
            assert reply.outcome is not None and reply.end_at is not None
            del self._open[i]
            self._followers.pop(i, None)
            # A client does not wait longer to try again than it would wait for an answer.
            waits = not last and reply.retry_after_s <= self._link.timeout_s
            end_s = reply.end_at - self._start
            if waits and self._agenda.retried(i, end_s, reply.outcome, reply.status, reply.retry_after_s):
                self._first_attempts.setdefault(i, exchange)
            else:
                self._requests.answered(exchange)
                self._agenda.ended(i, end_s)
                between()
                self._record(exchange)
            between()
        finished.clear()

    def _record(self, exchange: Exchange) -> None:
        row = self._row(exchange, self._first_attempts.pop(exchange.request_id, exchange))
        self._unrecorded -= 1
        if row.outcome != Outcome.UNFINISHED:
            self._tally.add(row, self._agenda.due_s[row.request_id])
        self._control.record(row)

    def _row(self, exchange: Exchange, first: Exchange) -> Row:
        """A request was sent when its `first` attempt was, and ended as its last did."""
        reply, start, stalls = exchange.reply, self._start, self.stalls
        assert reply.outcome is not None and reply.end_at is not None
        # A reply that was not asked to stream has no first token to time.
        stamps = reply.stamps if self._stream[exchange.request_id] else reply.stamps[:0]
        gaps_us, max_gap_s = b"", None
        if len(stamps) > 1 and reply.outcome is Outcome.OK and exchange.speech is None:
            times = np.frombuffer(stamps)
            gaps_s = times[1:] - times[:-1]
            gaps_us, max_gap_s = np.minimum(gaps_s * 1e6 + 0.5, 2**32 - 1).astype("<u4").tobytes(), float(gaps_s.max())
        if self._transport.timestamps == "user" or exchange.speech:
            read_lag_s = max(stalls.blur_s(reply.end_at), stalls.blur_s(stamps[0]) if stamps else 0.0)
        else:  # the kernel's stamp is that of a read's last packet: exact, unless later tokens shared the read
            read_lag_s = stalls.blur_s(stamps[0]) if len(stamps) > 1 and stamps[0] == stamps[1] else 0.0
        stall_count, stall_s = stalls.during(first.due_at, reply.end_at)
        if (connect_s := first.connect_s) and first.sent_at is not None:
            connect_s = max(0.0, connect_s - stalls.of_dial_s(first.sent_at - connect_s, first.sent_at))
        names_replica = self._link.replica_header and not exchange.endpoint
        return Row(
            request_id=exchange.request_id,
            url_index=None if exchange.endpoint else exchange.url_index,
            sent_s=None if first.sent_at is None else first.sent_at - start,
            first_token_s=stamps[0] - start if stamps else None,
            first_answer_s=reply.first_answer_at - start if stamps and reply.first_answer_at else None,
            end_s=reply.end_at - start,
            prompt_tokens=reply.prompt_tokens,
            completion_tokens=reply.completion_tokens,
            tokens_at_first=reply.tokens_at_first if stamps else None,
            cached_tokens=reply.cached_tokens,
            draft_tokens=reply.draft_tokens,
            accepted_tokens=reply.accepted_tokens,
            chunks=len(reply.stamps),
            status=reply.status,
            outcome=reply.outcome.value,
            error=reply.error,
            queue_s=reply.queue_s,
            max_gap_s=max_gap_s,
            connect_s=connect_s,
            read_lag_s=read_lag_s,
            stall_s=stall_s,
            stalls=stall_count,
            gaps_us=gaps_us,
            due_s=self._agenda.due_s[exchange.request_id],
            attempts=self._agenda.attempts.get(exchange.request_id, 1),
            prefill_s=reply.prefill_s,
            decode_s=reply.decode_s,
            replica=self._link.replica_of(reply.headers) if names_replica else None,
            lag_s=reply.lag_s,
        )
