"""Count the tokens of a corpus as the server does, so that prompts of natural text have exact lengths."""

import os
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import msgspec

from replayer.workload.corpus import Corpus
from replayer.workload.prompts import CLOSING, Passages, Prompts, TokenCounting

Tokenize = Callable[[str], Sequence[int]]  # raises LookupError if it cannot
Usage = Callable[[bytes], int | None]  # the server's count for a trial request, from the inside of a JSON string

_CALL_CHARS = 2**15
_CHECKED_WORDS = 64
_CHECK_TOKENS = 300
_PASSAGE_BYTES, _LEAST_PASSAGE_BYTES, _LONG_PASSAGES = 2400, 40, 5
_ADVICE = "Name the model's --tokenizer"


def with_text(
    counting: TokenCounting,
    corpus: Corpus,
    tokenizers: Iterable[Tokenize],
    usage: Usage,
    longest_tokens: int,
    context_tokens: int | None,
    trials_s: float,
) -> tuple[TokenCounting, list[str]]:
    """By the first way of counting that the server's own count bears out, with notes for the user."""
    check_tokens = min(_CHECK_TOKENS, (context_tokens or 1 << 20) // 2)

    def is_exact(counted: TokenCounting, checks: int) -> bool:
        prompts = Prompts(counted, check_tokens, random.getrandbits(64))
        allowed = 0 if counting.tokens_per_word == 1 else 0.1 * check_tokens  # then random words are not exact either
        counts = (usage(prompts.text(number, check_tokens)) for number in range(checks if counting.from_usage else 0))
        return all(count is None or abs(count - check_tokens) <= allowed for count in counts)

    for tokenize in tokenizers:
        try:
            passages = _by_tokenizer(corpus, counting, tokenize)
        except LookupError:
            continue
        if is_exact(counted := replace(counting, text=corpus.name, passages=passages), checks=2):
            notes = list(corpus.notes)
            if longest_tokens > passages.tokens:
                notes.append(f"The text has only {passages.tokens:,} tokens, so longer prompts repeat it.")
            return counted, notes
    most_bytes = min(_PASSAGE_BYTES, 2 * longest_tokens, context_tokens or _PASSAGE_BYTES)
    if counting.from_usage and (few := _by_usage(corpus, counting, usage, most_bytes, trials_s)):
        note = (
            f"Only trial requests could count this server's tokens, so all prompts are cut from {few.tokens:,} tokens "
            f"of text, and shared prefixes are random words. {_ADVICE} if the server uses speculative decoding."
        )
        if is_exact(counted := replace(counting, text=corpus.name, passages=few), checks=1):
            return counted, [note]
    return counting, [f"Prompts are random words, since this server's count of other text is not known. {_ADVICE}."]


def _by_tokenizer(corpus: Corpus, counting: TokenCounting, tokenize: Tokenize) -> Passages:
    """Every word is counted. A run of words that does not cost the sum of its words is left out."""
    whole = "".join(corpus.words).lower()
    marks = (f" {one} {other}" for one, other in pairwise(sorted(counting.words, reverse=True)))
    count = _counter(tokenize, next((mark for mark in marks if mark not in whole), ""))
    tokens = count([CLOSING, *dict.fromkeys(corpus.words)])
    runs = [corpus.words[i : i + _CHECKED_WORDS] for i in range(0, len(corpus.words), _CHECKED_WORDS)]
    together = count(["".join(run) for run in runs])
    words = [word for run in runs if together["".join(run)] == sum(map(tokens.__getitem__, run)) for word in run]
    if len(words) < len(corpus.words) / 2 or sum(map(tokens.__getitem__, words)) < counting.tokens_per_word:
        raise LookupError("The tokenizer joins words.")
    return Passages.of(words, tokens, counting.tokens_per_word, closing=True)


def _counter(tokenize: Tokenize, mark: str) -> Callable[[list[str]], dict[str, int]]:
    """Counts many texts in a call, by the tokens between the marks. Of all that routes give, only ids are common."""

    def spelled(text: str) -> str:  # ids as characters, to be searched
        return "".join(map(chr, tokenize("the" + text)))

    once, twice = spelled(mark), spelled(2 * mark)
    same = len(os.path.commonprefix([once, twice]))  # noqa: RUF071  (an end token may follow)
    mark_ids = twice[same : same + len(twice) - len(once)]
    if len(set(mark_ids)) < 2:
        raise LookupError("These are not the ids of tokens.")

    def count(texts: list[str]) -> dict[str, int]:
        found: dict[str, int] = {}
        for batch in _batches(texts):
            parts = spelled(mark.join(["", *batch, ""])).split(mark_ids)[1:-1]
            if len(parts) != len(batch):
                raise LookupError("The text was cut short.")
            found.update(zip(batch, map(len, parts), strict=True))
        return found

    return count


def _batches(texts: list[str]) -> Iterator[list[str]]:
    first = size = 0
    for i, text in enumerate(texts, 1):
        if (size := size + len(text)) >= _CALL_CHARS or i == len(texts):
            yield texts[first:i]
            first, size = i, 0


def _by_usage(
    corpus: Corpus, counting: TokenCounting, usage: Usage, most_bytes: int, trials_s: float
) -> Passages | None:
    """A trial request for each of a few passages. Their sizes double, so that some of them make up any length."""
    sizes = [size for halvings in range(5, 0, -1) if (size := most_bytes >> halvings) >= _LEAST_PASSAGE_BYTES]
    sizes += [most_bytes] * _LONG_PASSAGES
    texts = [_passage(corpus.words, i * len(corpus.words) // len(sizes), size) for i, size in enumerate(sizes)]
    tokens, deadline = dict[str, float](), time.monotonic() + trials_s
    for text in dict.fromkeys([CLOSING, *texts] if len(sizes) > _LONG_PASSAGES else texts):
        first, second, last = (word.encode() for word in random.sample(counting.words, 3))
        count = usage(b"%b %b%b %b" % (first, second, msgspec.json.encode(text)[1:-1], last)) or 0
        if (cost := count - counting.template_tokens - 3 * counting.tokens_per_word) < counting.tokens_per_word:
            break
        tokens[text] = cost
        if time.monotonic() > deadline:
            break
    if not (counted := [text for text in tokens if text != CLOSING]):
        return None
    long = [text for text in counted if text in texts[-_LONG_PASSAGES:]] or counted[-1:]
    short = [text for text in reversed(counted) if text not in long]
    return Passages.of(long, tokens, counting.tokens_per_word, closing=CLOSING in tokens, short=short)


def _passage(words: Sequence[str], first: int, most_bytes: int) -> str:
    passage = words[first]
    for word in words[first + 1 : first + most_bytes]:
        if len((passage + word).encode()) > most_bytes:
            break
        passage += word
    return passage
