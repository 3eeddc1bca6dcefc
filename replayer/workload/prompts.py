"""Prompt text of a given token count, cheap enough to cut at the moment of sending."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import msgspec
import numpy as np

from replayer.core.pieces import Pieces
from replayer.workload.words import WORDS

# It ends in a word, as every prompt does: a template's line break could merge with a full stop.
CLOSING = " ...\n\nWrite a long and detailed explanation of the text above"

_HEAD_WORDS = 7
_CACHED_PREFIXES = 50_000
_SPARE_WORDS = 1 << 15
_FIRST_PREFIX = 1 << 32  # beyond any request
_MASK = (1 << 64) - 1
_CLOSED_FROM = 4  # times its length, a stretch has room for the closing


@dataclass(frozen=True)
class Passages:
    """Counted text, escaped for JSON. Its lengths are in the tokens of one random word, which is nearly always one."""

    data: bytes = field(repr=False)
    offsets: Sequence[int] = field(repr=False)  # where it may be cut, from 0 to its end
    counts: Sequence[int] = field(repr=False)  # the tokens before each of those
    closing: tuple[bytes, int]
    # Where cuts are far apart, shorter passages to fill up with, the longest first. None if each word is a cut.
    short: tuple[tuple[bytes, int], ...] | None = field(repr=False)

    @property
    def tokens(self) -> int:
        return self.counts[-1]

    @classmethod
    def of(
        cls,
        texts: Sequence[str],
        tokens: Mapping[str, float],
        tokens_per_word: float,
        short: Sequence[str] | None = None,
    ) -> "Passages":
        def running(values: Sequence[float], unit: float = 1) -> Sequence[int]:
            return array("i", np.rint(np.cumsum([0, *values]) / unit).astype(np.intc).tobytes())

        def counted(text: str) -> tuple[bytes, int]:
            return escaped[text], round(tokens[text] / tokens_per_word)

        escaped = {text: msgspec.json.encode(text)[1:-1] for text in tokens}
        pieces = [escaped[text] for text in texts]
        return cls(
            b"".join(pieces),
            running(list(map(len, pieces))),
            running([tokens[text] for text in texts], tokens_per_word),
            counted(CLOSING),
            None if short is None else tuple(map(counted, short)),
        )

    def cut(self, start: int, tokens: int) -> tuple[Pieces, int]:
        """As much as fits in `tokens`, from about token `start` on and round again, and the tokens left to fill."""
        counts, offsets, data = self.counts, self.offsets, memoryview(self.data)
        first = bisect_right(counts, start % counts[-1]) - 1
        laps, end = divmod(counts[first] + tokens, counts[-1])
        last = bisect_right(counts, end) - 1
        low, high, left = offsets[first], offsets[last], end - counts[last]
        text: Pieces = [data[low:], *[data] * (laps - 1), data[:high]] if laps else [data[low:high]]
        for passage, count in self.short or ():
            if count <= left:
                text, left = [*text, passage], left - count
        return text, left


@dataclass(frozen=True)
class TokenCounting:
    """How the server counts: n of `words`, joined by spaces, cost `template_tokens + n * tokens_per_word`."""

    words: tuple[str, ...] = WORDS
    template_tokens: float = 0
    tokens_per_word: float = 1
    method: str = "assumed"  # for people
    from_usage: bool = False  # whether the server's own count settled it
    turn_tokens: float = 0  # what the template adds for an earlier exchange in a chat
    text: str = "random"  # or the name of the corpus that `passages` are from
    passages: Passages | None = None
    seed: int = 0  # of each prompt's place in the text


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


def _spread(number: int, size: int) -> int:
    """A place below `size`. Steps of the golden share keep successive numbers' places far apart, whatever the size."""
    return (number * 0x9E3779B97F4A7C15 & _MASK) * size >> 64


class Prompts:
    """A stretch of text is its serial number spelled in words, then a slice of the corpus, then random words to fill.

    The serial's fastest digit comes first, so prompts part ways as early as the vocabulary allows. Serials start from
    `salt`, which is not the seed: a repeated run must not find its prompts in the prefix cache. All else is the seed's.
    """

    def __init__(self, counting: TokenCounting, longest_tokens: int, salt: int) -> None:
        self._counting, self._passages, self._salt = counting, counting.passages, salt
        words = np.array([b" " + word.encode() for word in sorted(counting.words)], dtype=object)
        self._digits = np.random.default_rng(salt).permutation(words).tolist()
        rng = np.random.default_rng(counting.seed)
        self._origin = int(rng.integers(1 << 62))
        picks = rng.integers(len(words), size=self._word_count(longest_tokens) + 1 + _SPARE_WORDS)
        self._pool = memoryview(b"".join(words[picks]))
        sizes = np.array([len(word) for word in words])[picks]
        self._starts = np.concatenate([[0], np.cumsum(sizes)]).data
        self._prefix = lru_cache(_CACHED_PREFIXES)(self._stretch)  # each step of an agent has all those before it

    def _word_count(self, tokens: float) -> int:
        return max(0, round((tokens - self._counting.template_tokens) / self._counting.tokens_per_word))

    def text(self, number: int, tokens: int, path: Sequence[tuple[int, int]] = ()) -> bytes:
        """The prompt of request `number`, which opens with the prefixes of `path`. It goes into JSON as it is."""
        return b"".join(self.pieces(number, tokens, path))

    def pieces(self, number: int, tokens: int, path: Sequence[tuple[int, int]] = ()) -> Pieces:
        pieces, done, passages = Pieces(), 0, self._passages
        # Each stretch lies further on in the corpus than the last, and all within one round, so none repeats another.
        size = passages.tokens if passages else 1
        first = skipped = 0
        for key, end in path:
            count, prefix = self._word_count(end) - done, _FIRST_PREFIX + key
            if done:
                skipped += _spread(self._origin + prefix, (size // 2 - skipped) // 4)
            else:
                first = _spread(self._origin + prefix, size)
            # Requests take a prefix to different lengths, and those would share too little of a long passage.
            start = first + skipped + done if passages and passages.short is None else None
            pieces += self._prefix(prefix, count, start) if count > 0 else ()
            done += count
        count = max(self._word_count(tokens) - done, not done)
        skipped += _spread(self._origin + number, max(0, size - skipped - done - count) if done else size)
        pieces += self._stretch(number, count, first + skipped + done, last=True)
        pieces[0] = pieces[0][1:]
        return pieces

    def addition(self, number: int, tokens: float) -> Pieces:
        """Text of about `tokens` tokens, with no template to pay for."""
        return self.pieces(number, round(tokens + self._counting.template_tokens))

    def _stretch(self, number: int, count: int, start: int | None, *, last: bool = False) -> Pieces:
        """`start` is its place in the corpus, or None for random words."""
        serial, digits, head, text, closing = self._salt + number, self._digits, [], Pieces(), b""
        for _ in range(min(count, _HEAD_WORDS)):
            serial, digit = divmod(serial, len(digits))
            head.append(digits[digit])
        count -= len(head)
        if self._passages and start is not None and count > 1:
            # A stretch ends in a plain word, as the closing does.
            closing, kept = self._passages.closing
            if not last or _CLOSED_FROM * kept > count:
                closing, kept = b"", 1
            text, count = self._passages.cut(start, count - kept)
            count += not closing
        first = _spread(self._origin + number, _SPARE_WORDS)
        return [b"".join(head), *text, self._pool[self._starts[first] : self._starts[first + count]], closing]
