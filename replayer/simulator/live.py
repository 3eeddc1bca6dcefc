"""The engine, paced by the wall clock.

A step starts when the last one ended on the engine's own timeline, whenever this process gets round to it. So a stall
delays the tokens due during it, and nothing after.
"""

import asyncio
import math
from dataclasses import dataclass, field
from itertools import chain
from time import perf_counter

from replayer.simulator.engine import Request
from replayer.simulator.hardware import EngineConfig
from replayer.simulator.metrics import ReplicaMetrics
from replayer.simulator.speculative import SpeculativeEngine, new_engine
from replayer.simulator.wire import ParsedRequest

_TIMER_S = 0.001  # the loop rounds a shorter wait down to none, and would spin


@dataclass(slots=True)
class Generation:
    """A request as its handler sees it. The engine is up to a step ahead of this."""

    request: Request
    streamed: bool
    finish_reason: str
    tokens: int = 0
    last_token_s: float = math.inf
    closed: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class LiveEngine:
    def __init__(self, config: EngineConfig) -> None:
        self._engine = new_engine(config)
        self._open: dict[Request, Generation] = {}
        self._awake = False
        self._step_under_way = False
        self._metrics = ReplicaMetrics(self._engine)

    def submit(self, parsed: ParsedRequest) -> Generation:
        arrival_s = perf_counter() + self._engine.config.front_end_s
        request = Request(arrival_s, parsed.prompt_tokens, parsed.output_tokens, parsed.priority, parsed.path)
        generation = self._open[request] = Generation(request, parsed.stream, parsed.finish_reason)
        self._engine.add(request)
        if not self._awake:
            self._awake = True
            self._tick()
        return generation

    def close(self, generation: Generation) -> None:
        """Let go of a request, aborting it if it has not finished."""
        if self._open.pop(generation.request, None):
            self._engine.abort(generation.request)
        generation.closed = True
        generation.changed.set()

    def metrics(self) -> bytes:
        return self._metrics.render()

    def _tick(self) -> None:
        """Catch up with the clock. Handlers run only afterwards, so tokens that are late together go out together."""
        engine, loop, now_s = self._engine, asyncio.get_running_loop(), perf_counter()
        while (next_s := engine.now_s if self._step_under_way else engine.next_step_s) <= now_s:
            if self._step_under_way:
                self._deliver()
                # Queued behind the handlers that were just woken, so the lag includes their writes.
                loop.call_soon(self._observe_lag, next_s)
            else:
                engine.step()
            self._step_under_way = not self._step_under_way
        self._awake = next_s < math.inf
        if self._awake:
            loop.call_later(max(next_s - perf_counter(), _TIMER_S), self._tick)

    def _deliver(self) -> None:
        engine, metrics = self._engine, self._metrics
        last_draft = engine.last_draft if isinstance(engine, SpeculativeEngine) else None
        for request in chain(engine.decoding.values(), engine.finished):
            if (generation := self._open.get(request)) is None:
                continue  # its client left during its last step
            if request.rejected:
                generation.changed.set()
                continue
            if generation.tokens:
                metrics.itl.observe(engine.now_s - generation.last_token_s)
            else:
                metrics.ttft.observe(engine.now_s - request.arrival_s + engine.config.front_end_s)
                metrics.prompt_tokens += request.prompt_tokens
            tokens = 1
            if last_draft:
                drafted, accepted = last_draft(request)
                metrics.count_draft(drafted, accepted)
                tokens = min(1 + accepted, request.output_tokens - generation.tokens)
            metrics.generation_tokens += tokens
            generation.tokens += tokens
            generation.last_token_s = engine.now_s
            if generation.tokens == request.output_tokens:
                metrics.finish(request, generation.finish_reason)
                generation.changed.set()
            elif generation.streamed:
                generation.changed.set()

    def _observe_lag(self, step_end_s: float) -> None:
        self._metrics.lag.observe(perf_counter() - step_end_s)
