"""Speculative decoding in the simulator: what each step drafts, and how much of that is kept."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

from replayer.core.errors import InputError
from replayer.core.settings import Replica

_CYCLE = 2**14


@dataclass(frozen=True)
class Drafting:
    tokens: int  # in a draft
    acceptance_length: float  # the mean tokens of a step that has a draft
    share: float  # of the steps, those that have one
    seed: int

    @classmethod
    def of(cls, replica: Replica) -> "Drafting | None":
        tokens, length = replica.num_speculative_tokens, replica.synthetic_acceptance_length
        if tokens is None and length is None and replica.draft_share == 1:
            return None
        if tokens is None or length is None:
            raise InputError(
                "Speculative decoding needs both num_speculative_tokens and synthetic_acceptance_length, "
                "such as 3 and 2.5."
            )
        if length > tokens + 1:
            raise InputError(
                f"synthetic_acceptance_length is {length:g}, but a step with num_speculative_tokens {tokens} gives at "
                f"most {tokens + 1} tokens."
            )
        return cls(tokens, length, replica.draft_share, replica.draft_seed)

    def describe(self) -> dict[str, float]:
        return {
            "num_speculative_tokens": self.tokens,
            "synthetic_acceptance_length": self.acceptance_length,
            "draft_share": self.share,
        }

    @property
    def tokens_per_step(self) -> float:
        return 1 + self.share * (self.acceptance_length - 1)


class RunningTotal:
    """Of values that repeat without end."""

    def __init__(self, values: list[int]) -> None:
        self._sums = [0, *accumulate(values)]

    def before(self, place: int) -> int:
        return place // _CYCLE * self._sums[-1] + self._sums[place % _CYCLE]

    def between(self, start: int, end: int) -> int:
        return self.before(end) - self.before(start)

    def reaching(self, total: int) -> int:
        """The first place before which there is that much."""
        cycles, rest = divmod(total - 1, self._sums[-1])
        return cycles * _CYCLE + bisect_left(self._sums, rest + 1)


class Draws:
    """A seeded cycle of steps, which each request enters at a place of its own. A lookup then skips any number."""

    def __init__(self, drafting: Drafting) -> None:
        import numpy as np  # a server that does not draft starts sooner without it

        # Each drafted token is kept with one chance, if those before it were. Their sum rises with that chance.
        positions, low, high = np.arange(1, drafting.tokens + 1), 0.0, 1.0
        for _ in range(40):
            chance = (low + high) / 2
            low, high = (chance, high) if (chance**positions).sum() < drafting.acceptance_length - 1 else (low, chance)
        # Even quantiles in a random order, so that the cycle's mean is the distribution's.
        quantiles = (np.random.default_rng(drafting.seed).permutation(_CYCLE) + 0.5) / _CYCLE
        accepted = np.searchsorted(-drafting.share * chance**positions, -quantiles)
        self.drafts = RunningTotal((quantiles < drafting.share).tolist())
        self.accepted, self.tokens = RunningTotal(accepted.tolist()), RunningTotal((accepted + 1).tolist())


draws_of = lru_cache(maxsize=16)(Draws)
