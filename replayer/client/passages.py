"""Count the tokens of a corpus as the server does, so that prompts of natural text have exact lengths."""

import os
import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import msgspec

from replayer.core.errors import InputError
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
    route: Tokenize,
    local: Tokenize | None,
    usage: Usage,
    *,
    longest_tokens: int,
    is_slow: bool,
) -> tuple[TokenCounting, list[str]]:
    """By the best way of counting that there is, with notes for the user. `longest_tokens` fit in the context."""

    def is_exact(counted: TokenCounting) -> bool:
        """The user may have named another model's tokenizer."""
        tokens = min(_CHECK_TOKENS, longest_tokens)
        if not counting.from_usage or tokens <= counting.template_tokens:
            return True
        prompts = Prompts(counted, tokens, random.getrandbits(64))
        allowed = 0 if counting.tokens_per_word == 1 else 0.1 * tokens  # then random words are not exact either
        counts = _at_once(usage, [prompts.text(number, tokens) for number in range(3)])
        return all(abs(count - tokens) <= allowed for count in counts)

    for tokenize in filter(None, (route, local)):
        with suppress(LookupError):
            passages = _by_tokenizer(corpus, counting, tokenize)
            counted, notes = replace(counting, text=corpus.name, passages=passages), list(corpus.notes)
            if longest_tokens > passages.tokens:
                notes.append(f"The text has only {passages.tokens:,} tokens, so longer prompts repeat it.")
            if tokenize is route or is_exact(counted):
                return counted, notes
    advice = "Check that --tokenizer is this model's" if local else _ADVICE
    is_default = corpus.name == "prose"
    if counting.from_usage and not (is_slow and is_default):
        with suppress(LookupError):
            few = _by_usage(corpus, counting, usage, min(_PASSAGE_BYTES, 2 * longest_tokens))
            return replace(counting, text=f"{corpus.name} (a few passages)", passages=few), [
                f"Only trial requests could count this server's tokens, so all prompts are cut from {few.tokens:,} "
                f"tokens of text, and shared prefixes are random words. {advice} if the server uses speculative "
                "decoding or a mixture of experts."
            ]
    if not is_default:
        raise InputError(f"--text cannot be cut to length, since this server's count of it is not known. {advice}.")
    return counting, [f"Prompts are random words, since this server's count of prose is not known. {advice}."]


def _at_once(usage: Usage, prompts: Sequence[bytes]) -> list[int]:
    """Together they delay the run by one round trip. A server that takes one request at a time gets them again."""
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(usage, prompts))
    counts = []
    for prompt, answer in zip(prompts, answers, strict=True):
        if not (count := answer or usage(prompt)):
            raise LookupError("A trial request failed.")
        counts.append(count)
    return counts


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
    return Passages.of(words, tokens, counting.tokens_per_word)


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


def _by_usage(corpus: Corpus, counting: TokenCounting, usage: Usage, most_bytes: int) -> Passages:
    """A trial request for each of a few passages. Their sizes double, so that some of them make up any length."""
    sizes = [size for halvings in range(1, 6) if (size := most_bytes >> halvings) >= _LEAST_PASSAGE_BYTES]
    sizes = [most_bytes] * _LONG_PASSAGES + sizes
    texts = [_passage(corpus.words, i * len(corpus.words) // len(sizes), size) for i, size in enumerate(sizes)]

    def framed(text: str) -> bytes:
        first, second, last = (word.encode() for word in random.sample(counting.words, 3))
        return b"%b %b%b %b" % (first, second, msgspec.json.encode(text)[1:-1], last)

    asked = list(dict.fromkeys([*texts, CLOSING, texts[-1] + CLOSING]))
    frame_tokens = counting.template_tokens + 3 * counting.tokens_per_word
    counts = _at_once(usage, list(map(framed, asked)))
    tokens = {text: count - frame_tokens for text, count in zip(asked, counts, strict=True)}
    adds_up = tokens[texts[-1] + CLOSING] == tokens[texts[-1]] + tokens[CLOSING]
    if min(tokens.values()) < counting.tokens_per_word / 2 or (counting.tokens_per_word == 1 and not adds_up):
        raise LookupError("These are not counts of tokens.")
    return Passages.of(texts[:_LONG_PASSAGES], tokens, counting.tokens_per_word, short=texts[_LONG_PASSAGES:])


def _passage(words: Sequence[str], first: int, most_bytes: int) -> str:
    passage = words[first]
    for word in words[first + 1 : first + most_bytes]:
        if len((passage + word).encode()) > most_bytes:
            break
        passage += word
    return passage
