"""vLLM V1's scheduler: continuous batching, chunked prefill, a prefix cache, and preemption by recompute.

It does no I/O and reads no clock. Requests say when they arrive, and the caller says when to step.

A step never visits the requests that are merely decoding. That rests on the shape of vLLM's running list: a prompt is
cut short only when it exhausts the step's budget, so the list is always some decoding requests, each of which gets one
token every step, followed by at most one unfinished prefill. Sums therefore stand in for the decoding requests, and
while the batch stays the same each step is longer than the last by a constant, so many can be taken at once.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import NamedTuple

from replayer.simulator.cache import Path, PrefixCache
from replayer.simulator.hardware import BLOCK_TOKENS, EngineConfig


@dataclass(slots=True, eq=False)
class Request:
    """One request's progress. A time is infinite until it has come."""

    arrival_s: float  # at the scheduler
    prompt_tokens: int
    output_tokens: int
    priority: int = 0
    path: Path = ()  # what of its text, prompt and answer, other requests may have too
    order: int = -1  # of arrival
    waits: bool = False
    refused: bool = False  # as too long; it never reaches the engine
    loaded: bool = False  # another replica has computed its keys and values, and sent them
    rejected: bool = False  # as the queue was full
    cached_tokens: int = 0
    held: int = 0  # its leading blocks that the cache knows
    scheduled_s: float = math.inf  # the first admission, where vLLM's queue time ends
    first_token_s: float = math.inf
    end_s: float = math.inf
    generated: int = 0  # not kept up while it decodes
    # Pairs of step numbers: it got a token in each step from the first of a pair up to, not including, the second.
    stints: list[int] = field(default_factory=list)
    ticket: int = -1  # its key among the decoding requests
    offset: int = 0  # while it decodes, it has `offset + s` tokens stored at the start of step s
    reserved: int = 0  # blocks, for sliding windows and recurrent state
    bounded_s: float = 0  # what those cost in each step that it decodes, on average
    draw: int = 0  # under speculative decoding, step s takes the draw at `draw + s`


class StepSpan(NamedTuple):
    """Steps taken back to back on one batch. Step i of them takes `first_s + i * growth_s`."""

    start_s: float
    steps: int
    first_s: float
    growth_s: float


class Engine:
    def __init__(self, config: EngineConfig, first_step: int = 0) -> None:
        self.config = config
        self.now_s = -math.inf  # the end of the last step
        self.steps = first_step
        self.preemptions = 0
        self.free_blocks = config.kv_blocks
        self.waiting = 0
        self.incoming: deque[Request] = deque()  # yet to reach the scheduler
        self.cache_queries = self.cache_hits = 0  # in tokens
        self._queue: list[tuple[int, int, Request]] = []  # a heap; an aborted request stays until it is at the top
        self._arrivals = 0
        self._blocked = False  # the last step admitted nobody, and no room has been made since
        self._cache = PrefixCache()
        self.decoding: dict[int, Request] = {}  # in order of admission
        self.prefilling: Request | None = None
        self.finished: list[Request] = []  # by the last call of `step`
        self._prefilled = 0  # tokens stored for `prefilling`
        self._offsets = 0  # summed over `decoding`
        self._bounded_s = 0.0  # likewise
        self._tickets = 0
        # Under async scheduling a batch is chosen as the step before it starts, so it misses what that step brings.
        self._chosen_s = -math.inf
        self._unseen_seats = self._unseen_blocks = 0
        self._drafted = 0.0  # the tokens that a step verifies for each decoding request, beside its own
        self._endings: list[tuple[int, int]] = []  # a heap of (steps when done, ticket); some tickets have left
        # How many decoding requests open a new block in step s, at s % BLOCK_TOKENS. Held twice, so slices can wrap.
        self._openings = [0] * (2 * BLOCK_TOKENS)

    @property
    def next_step_s(self) -> float:
        """When the next step starts: never, if there is nothing to do."""
        if self.decoding or self.prefilling or self.waiting:
            return self.now_s
        return max(self.now_s, self.incoming[0].arrival_s) if self.incoming else math.inf

    @property
    def running(self) -> int:
        return len(self.decoding) + (self.prefilling is not None)

    def quiet_until_s(self) -> float:
        """Left alone, it need not be stepped before this: no request ends earlier. `step` must then be given it."""
        decodes = len(self.decoding)
        if self.incoming or self.prefilling or not decodes or (self.waiting and not self._blocked):
            return self.next_step_s
        roofline = self.config.roofline
        growth_s = roofline.kv_read_s * decodes
        tokens = decodes + round(decodes * self._drafted) if self._drafted else decodes
        first_s = roofline.batch_s(tokens, tokens) + roofline.kv_read_s * (self._offsets + decodes * (self.steps + 1))
        first_s += self._bounded_s
        steps = self._endings[0][0] - self.steps
        if (steps // BLOCK_TOKENS + 1) * decodes > self.free_blocks:
            steps = self._steps_alike(self.now_s, math.inf, first_s, growth_s, self.free_blocks)
        # The middle of the last of those steps, which no rounding can move into another.
        return self.now_s + (steps - 0.5) * (first_s + growth_s * (steps - 1.5) / 2) if steps > 0 else self.now_s

    def add(self, request: Request) -> None:
        """Queue a request that `config.refusal` accepts. Add them in order of arrival, as far ahead as you like."""
        self.incoming.append(request)

    def abort(self, request: Request) -> None:
        """Drop a request and free its blocks, unless it has finished. Call this once a request at most."""
        self._blocked = False
        if request.ticket in self.decoding:
            self._stop_decoding(request)
        elif request is self.prefilling:
            self._stop_prefilling()
        elif request.waits:
            request.waits = False
            self.waiting -= 1
        elif request.order < 0:
            self.incoming.remove(request)

    def step(self, until_s: float = -math.inf) -> StepSpan:
        """Take the next step, and any like it that start before `until_s`. There must be something to do."""
        config, roofline, decoding = self.config, self.config.roofline, self.decoding
        start_s = self.next_step_s
        self.finished = []
        if not (config.async_scheduling and (decoding or self.prefilling)):
            self._chosen_s, self._unseen_seats, self._unseen_blocks = start_s, 0, 0
        while self.incoming and self.incoming[0].arrival_s <= self._chosen_s:
            self._arrive(self.incoming.popleft())
        rejected, preempted = len(self.finished), self._make_room()
        decodes = len(decoding)
        spare_blocks = self.free_blocks
        self.free_blocks -= self._openings[self.steps % BLOCK_TOKENS]

        drafted = round(decodes * self._drafted) if self._drafted else 0
        tokens, requests = decodes + drafted, decodes
        # One token's attention is bound by memory on any GPU, so it is linear in the context and can be summed.
        attention_s = roofline.kv_read_s * (self._offsets + decodes * (self.steps + 1)) + self._bounded_s
        caught_up = []
        while tokens < config.max_num_batched_tokens:
            request = self.prefilling or (self._admit(requests) if self.waiting and not preempted else None)
            if request is None:
                break
            stored = self._prefilled
            missing = request.prompt_tokens + request.generated - stored
            chunk = min(missing, config.max_num_batched_tokens - tokens)
            self.free_blocks -= _blocks(stored + chunk) - _blocks(stored)
            attention_s += roofline.chunk_s + roofline.attention_s(chunk, stored)
            tokens += chunk
            requests += 1
            if chunk == missing:
                caught_up.append(request)
                if request.path:
                    self._share(request, stored + chunk)
                self.prefilling, self._prefilled = None, 0
            else:
                self.prefilling, self._prefilled = request, stored + chunk

        first_s = roofline.batch_s(tokens, requests + drafted) + attention_s
        growth_s = roofline.kv_read_s * decodes
        steps = 1
        self._blocked = requests == decodes and not preempted and not (self._unseen_seats and self.waiting)
        if self._blocked and start_s + first_s < until_s:
            steps = self._steps_alike(start_s, until_s, first_s, growth_s, spare_blocks)
            self.free_blocks = spare_blocks - self._blocks_opened(steps)
        self.steps += steps
        self.now_s = start_s + steps * (first_s + growth_s * (steps - 1) / 2)
        self._chosen_s = self.now_s - first_s - growth_s * (steps - 1) if steps > 1 else start_s

        for request in caught_up:
            self._start_decoding(request)
        free_blocks = self.free_blocks
        while self._endings and self._endings[0][0] <= self.steps:
            if request := decoding.get(heappop(self._endings)[1]):
                self._stop_decoding(request)
                request.end_s, self._blocked = self.now_s, False
                self.finished.append(request)
        self._unseen_seats, self._unseen_blocks = len(self.finished) - rejected, self.free_blocks - free_blocks
        return StepSpan(start_s, steps, first_s, growth_s)

    def _arrive(self, request: Request) -> None:
        config = self.config
        request.order = self._arrivals = self._arrivals + 1
        if self.waiting + self.running >= config.max_num_queued_reqs:
            request.rejected, request.end_s = True, request.arrival_s
            self.finished.append(request)
            return
        if not config.by_priority:
            request.priority = 0
        if not config.prefix_caching:
            request.path = ()
        self._enqueue(request)

    def _enqueue(self, request: Request) -> None:
        request.waits = True
        self.waiting += 1
        heappush(self._queue, (request.priority, request.order, request))

    def _make_room(self) -> bool:
        """Preempt the last in priority and arrival until the others have blocks for this step. Says if any went."""
        before = self.preemptions
        while True:
            needed = self._openings[self.steps % BLOCK_TOKENS]
            if newest := self.prefilling:
                budget = self.config.max_num_batched_tokens - len(self.decoding)
                if self._drafted:
                    budget -= round(len(self.decoding) * self._drafted)
                stored = min(newest.prompt_tokens + newest.generated, self._prefilled + budget)
                needed += _blocks(stored) - _blocks(self._prefilled)
            if needed <= self.free_blocks:
                return self.preemptions > before
            self._preempt()

    def _preempt(self) -> None:
        victim = self.prefilling or next(reversed(self.decoding.values()))
        if self.config.by_priority:
            victim = max([victim, *self.decoding.values()], key=lambda each: (each.priority, each.order))
        self.abort(victim)
        self._enqueue(victim)
        self.preemptions += 1

    def _admit(self, running: int) -> Request | None:
        """The head of the queue, if it has a seat and room for all it knows. Nothing is set aside for its output."""
        if running + self._unseen_seats >= self.config.max_num_seqs:
            return None
        while not (head := self._queue[0][2]).waits:
            heappop(self._queue)
        known, hit, revived = head.prompt_tokens + head.generated, 0, 0
        if head.path:
            self._cache.settle(self.free_blocks)
            hit, revived = self._cache.match(head.path, (known - 1) // BLOCK_TOKENS)  # the last token must be computed
        reserved = reserve.blocks(head.prompt_tokens + head.output_tokens) if (reserve := self.config.reserve) else 0
        if _blocks(known) - hit + revived + reserved > self.free_blocks - self._unseen_blocks:
            return None
        head.reserved = reserved
        if hit:
            self.free_blocks -= self._cache.move(head.path, 0, hit)
            head.held, self._prefilled = hit, hit * BLOCK_TOKENS
        elif head.loaded:
            head.loaded, self._prefilled = False, known - 1
            self.free_blocks -= _blocks(known - 1)
        self.free_blocks -= reserved
        if head.scheduled_s == math.inf:
            head.scheduled_s, head.cached_tokens = self._chosen_s, self._prefilled
            self.cache_queries, self.cache_hits = self.cache_queries + known, self.cache_hits + self._prefilled
        head.waits = False
        self.waiting -= 1
        return heappop(self._queue)[2]

    def _steps_alike(self, start_s: float, until_s: float, first_s: float, growth_s: float, spare_blocks: int) -> int:
        """How many decode steps pass before a request ends, one arrives, the pool runs dry or `until_s` comes."""
        steps = self._endings[0][0] - self.steps
        # A head that has arrived and was refused stays refused: until a request leaves, the pool only shrinks.
        if self.incoming and self.incoming[0].arrival_s < until_s:
            until_s = self.incoming[0].arrival_s
        if (left_s := until_s - start_s) <= 0:
            return 1
        if steps * (first_s + growth_s * (steps - 1) / 2) > left_s:
            # The root of that quadratic, in the form that loses no digits when the growth is tiny.
            linear_s = first_s - growth_s / 2
            root = 2 * left_s / (linear_s + math.sqrt(linear_s * linear_s + 2 * growth_s * left_s))
            steps = min(steps, math.ceil(root))
        if self._blocks_opened(steps) > spare_blocks:
            rounds, spare_blocks = divmod(spare_blocks, len(self.decoding))
            steps = rounds * BLOCK_TOKENS
            while (spare_blocks := spare_blocks - self._openings[(self.steps + steps) % BLOCK_TOKENS]) >= 0:
                steps += 1
        return steps

    def _blocks_opened(self, steps: int) -> int:
        """By the decoding requests, in the next so many steps."""
        phase = self.steps % BLOCK_TOKENS
        return steps // BLOCK_TOKENS * len(self.decoding) + sum(self._openings[phase : phase + steps % BLOCK_TOKENS])

    def _start_decoding(self, request: Request) -> None:
        """The step that has just ended its prefill also gave it a token."""
        if not request.generated:
            request.first_token_s = self.now_s
        request.stints.append(self.steps - 1)
        request.offset = request.prompt_tokens + request.generated - self.steps
        request.ticket = self._tickets = self._tickets + 1
        self.decoding[request.ticket] = request
        heappush(self._endings, (self._last_step(request), request.ticket))
        self._offsets += request.offset
        if request.reserved:
            roofline, stored = self.config.roofline, request.prompt_tokens + request.generated
            seen = roofline.in_window(stored, request.prompt_tokens + request.output_tokens)
            request.bounded_s = roofline.state_s + roofline.window_read_s * seen
            self._bounded_s += request.bounded_s
        phase = -request.offset % BLOCK_TOKENS
        self._openings[phase] += 1
        self._openings[phase + BLOCK_TOKENS] += 1

    def _last_step(self, request: Request) -> int:
        """The count of steps when a request that starts to decode now will be done."""
        return self.steps + request.output_tokens - request.generated - 1

    def _stop_decoding(self, request: Request) -> None:
        request.generated += self.steps - request.stints[-1]
        request.stints.append(self.steps)
        del self.decoding[request.ticket]
        self._release(request, request.offset + self.steps)
        self._offsets -= request.offset
        self._bounded_s -= request.bounded_s
        phase = -request.offset % BLOCK_TOKENS
        self._openings[phase] -= 1
        self._openings[phase + BLOCK_TOKENS] -= 1

    def _stop_prefilling(self) -> None:
        assert self.prefilling
        self._release(self.prefilling, self._prefilled)
        self.prefilling, self._prefilled = None, 0

    def _share(self, request: Request, stored: int) -> None:
        """Let others hit the full blocks that the request has stored. Any that they had too are now held once."""
        blocks = min(stored // BLOCK_TOKENS, request.path[-1][1])
        if blocks > request.held:
            self._cache.settle(self.free_blocks)
            self.free_blocks += blocks - request.held - self._cache.move(request.path, request.held, blocks)
            request.held = blocks

    def _release(self, request: Request, stored: int) -> None:
        self.free_blocks += request.reserved
        if not request.path and not self._cache.runs:
            self.free_blocks += _blocks(stored)
            return
        if request.path:
            self._share(request, stored)
        self._cache.settle(self.free_blocks)
        self.free_blocks += _blocks(stored) - request.held
        self._cache.settle(self.free_blocks)
        self.free_blocks -= self._cache.move(request.path, request.held, 0)
        request.held = 0


def _blocks(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
