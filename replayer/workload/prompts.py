"""Prompt text of a given token count, cheap enough to cut at the moment of sending."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from replayer.workload.words import WORDS

_HEAD_WORDS = 7
_SPARE_WORDS = 1 << 15
_FIRST_PREFIX = 1 << 32  # beyond any request


@dataclass(frozen=True)
class TokenCounting:
    """How the server counts: n of `words`, joined by spaces, cost `template_tokens + n * tokens_per_word`."""

    words: tuple[str, ...] = WORDS
    template_tokens: float = 0
    tokens_per_word: float = 1
    method: str = "assumed"  # for people
    from_usage: bool = False  # whether the server's own count settled it
    turn_tokens: float = 0  # what the template adds for an earlier exchange in a chat


def single_token_words(count: Callable[[str], int], words: Sequence[str], most_calls: int) -> tuple[str, ...]:
    """Those of `words` that add one token to a text, by halving: a few odd words cost a few calls of `count`."""
    lead = words[0]
    base = count(lead)
    found: list[str] = []
    groups = [words]
    for _ in range(most_calls):
        if not groups:
            break
        group = groups.pop()
        if count(" ".join([lead, *group])) - base == len(group):
            found += group
        elif len(group) > 1:
            groups += [group[len(group) // 2 :], group[: len(group) // 2]]
    return tuple(found)


class Prompts:
    """A stretch of text is its serial number spelled in words, then a random slice of a pool of words.

    The serial's fastest digit comes first, so prompts part ways as early as the vocabulary allows. Serials start from
    `salt`, which is not the seed: a repeated run must not find its prompts in the prefix cache.
    """

    def __init__(self, counting: TokenCounting, longest_tokens: int, salt: int) -> None:
        self._counting, self._salt = counting, salt
        rng = np.random.default_rng(salt)
        self._words = [b" " + counting.words[i].encode() for i in rng.permutation(len(counting.words))]
        picks = rng.integers(len(self._words), size=self._word_count(longest_tokens) + 1 + _SPARE_WORDS)
        self._pool = b"".join(np.array(self._words, dtype=object)[picks])
        sizes = np.array([len(word) for word in self._words])[picks]
        self._starts = np.concatenate([[0], np.cumsum(sizes)]).data

    def _word_count(self, tokens: float) -> int:
        return max(0, round((tokens - self._counting.template_tokens) / self._counting.tokens_per_word))

    def text(self, number: int, tokens: int, path: Sequence[tuple[int, int]] = ()) -> bytes:
        """The prompt of request `number`, which opens with the prefixes of `path`. It goes into JSON as it is."""
        pieces, done = [], 0
        for key, end in path:
            count = self._word_count(end) - done
            pieces.append(self._stretch(_FIRST_PREFIX + key, count))
            done += count
        pieces.append(self._stretch(number, max(self._word_count(tokens) - done, not done)))
        return b"".join(pieces)[1:]

    def addition(self, number: int, tokens: float) -> bytes:
        """Words for about `tokens` tokens, with no template to pay for."""
        return self._stretch(number, max(1, self._word_count(tokens + self._counting.template_tokens)))[1:]

    def _stretch(self, number: int, count: int) -> bytes:
        serial = self._salt + number
        first, head = serial * 7919 % _SPARE_WORDS, []
        for _ in range(min(count, _HEAD_WORDS)):
            serial, digit = divmod(serial, len(self._words))
            head.append(self._words[digit])
        return b"".join(head) + self._pool[self._starts[first] : self._starts[first + count - len(head)]]
