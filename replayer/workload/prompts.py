"""Prompt text of a given token count, cheap enough to cut at the moment of sending."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from replayer.workload.words import WORDS

_HEAD_WORDS = 7
_SPARE_WORDS = 1 << 15


@dataclass(frozen=True)
class Wording:
    """How the server counts: n of `words`, joined by spaces, cost `template_tokens + n * tokens_per_word`."""

    words: tuple[str, ...] = WORDS
    template_tokens: float = 0
    tokens_per_word: float = 1
    method: str = "assumed"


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
    """Each prompt is a serial number spelled in words, then a random slice of a pool of words.

    The serial's fastest digit comes first, so prompts part ways as early as the vocabulary allows. It starts from
    the system's entropy and not from the seed: a repeated run must not find its prompts in the prefix cache.
    """

    def __init__(self, wording: Wording, longest_tokens: int) -> None:
        self._wording = wording
        rng = np.random.default_rng()
        self._words = [wording.words[i].encode() for i in rng.permutation(len(wording.words))]
        self._serial = secrets.randbits(62)
        picks = rng.integers(len(self._words), size=self._word_count(longest_tokens) + _SPARE_WORDS)
        self._pool = b" " + b" ".join(np.array(self._words, dtype=object)[picks])
        sizes = np.array([len(word) + 1 for word in self._words])[picks]
        self._starts = np.concatenate([[0], np.cumsum(sizes)]).data

    def _word_count(self, tokens: int) -> int:
        return max(1, round((tokens - self._wording.template_tokens) / self._wording.tokens_per_word))

    def text(self, tokens: int) -> bytes:
        """Lower-case ASCII and spaces, so it goes into JSON as it is."""
        count = self._word_count(tokens)
        self._serial = serial = self._serial + 1
        first = serial * 7919 % _SPARE_WORDS
        head = []
        for _ in range(min(count, _HEAD_WORDS)):
            serial, digit = divmod(serial, len(self._words))
            head.append(self._words[digit])
        return b" ".join(head) + self._pool[self._starts[first] : self._starts[first + count - len(head)]]
