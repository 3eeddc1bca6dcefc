"""The engine under speculative decoding, still without visiting every request in every step.

As a request starts to decode, its draws say how many steps it needs. The engine stores one token a step as ever, and
the accepted ones are added a block at a time. Each step verifies the mean number of drafted tokens for each request.
"""

from dataclasses import replace
from heapq import heappop, heappush

from replayer.simulator.drafts import draws_of
from replayer.simulator.engine import Engine, Request
from replayer.simulator.hardware import BLOCK_TOKENS, EngineConfig

_TOTALS = ("drafts", "draft_tokens", "accepted_tokens", "output_tokens", "first_tokens")  # as a run's metrics name them
_STRIDE = 10_125  # between requests' places: the golden share of the cycle, which spreads them evenly


def new_engine(config: EngineConfig, first_step: int = 0) -> Engine:
    return (SpeculativeEngine if config.drafting else Engine)(config, first_step)


class SpeculativeEngine(Engine):
    def __init__(self, config: EngineConfig, first_step: int = 0) -> None:
        assert config.drafting
        drafted = config.drafting.tokens * config.drafting.share
        # Drafted tokens draw on the step's budget, and every running request must fit in it.
        seats = max(min(config.max_num_seqs, int(config.max_num_batched_tokens / (1 + drafted))), 1)
        super().__init__(replace(config, max_num_seqs=seats), first_step)
        self._drafted, self._draft_tokens, self._draws = drafted, config.drafting.tokens, draws_of(config.drafting)
        self.totals = dict.fromkeys(_TOTALS, 0)  # of the requests that have left the batch
        # A heap of when accepted tokens next fill a block: the step, the ticket, that total of them, and the last step.
        self._fills: list[tuple[int, int, int, int]] = []

    def quiet_until_s(self) -> float:
        return self.next_step_s if self._fills and self._fills[0][0] <= self.steps else super().quiet_until_s()

    def last_draft(self, request: Request) -> tuple[int, int]:
        """The tokens that the last step drafted for a request that it served, and those that it kept."""
        if self.steps - 1 == request.stints[-1 if request.ticket in self.decoding else -2]:
            return 0, 0  # it ended the prefill
        step = request.draw + self.steps - 1, request.draw + self.steps
        return self._draft_tokens * self._draws.drafts.between(*step), self._draws.accepted.between(*step)

    def _last_step(self, request: Request) -> int:
        draws, place = self._draws, request.order * _STRIDE + request.generated
        request.draw = place - self.steps
        end = draws.tokens.reaching(draws.tokens.before(place) + request.output_tokens - request.generated - 1)
        self._await_fill(request, draws.accepted.before(place), end - request.draw)
        return end - request.draw

    def _await_fill(self, request: Request, accepted: int, last_step: int) -> None:
        total, accepted = self._draws.accepted, accepted + BLOCK_TOKENS
        if accepted <= total.before(request.draw + last_step - 1):
            step = total.reaching(accepted) - request.draw
            heappush(self._fills, (step, request.ticket, accepted, last_step))
            if step > self.steps:
                heappush(self._endings, (step, -1))  # nobody's ticket, so it only ends a span

    def _make_room(self) -> bool:
        before, fills = self.preemptions, self._fills
        while fills and fills[0][0] <= self.steps:
            if (request := self.decoding.get(fills[0][1])) and not self.free_blocks:
                self._preempt()
                continue
            _, _, accepted, last_step = heappop(fills)
            if request:
                self.free_blocks -= 1
                request.offset += BLOCK_TOKENS
                self._offsets += BLOCK_TOKENS
                self._await_fill(request, accepted, last_step)
        return super()._make_room() or self.preemptions > before

    def _stop_decoding(self, request: Request) -> None:
        steps, before = (request.draw + request.stints[-1] + 1, request.draw + self.steps), request.generated
        super()._stop_decoding(request)
        drafts, accepted = self._draws.drafts.between(*steps), self._draws.accepted.between(*steps)
        # As in vLLM, accepted tokens past the answer's end are counted, but not sent.
        request.generated = min(request.generated + accepted, request.output_tokens)
        totals = self.totals
        totals["drafts"] += drafts
        totals["draft_tokens"] += drafts * self._draft_tokens
        totals["accepted_tokens"] += accepted
        totals["output_tokens"] += request.generated - before
        totals["first_tokens"] += not before
