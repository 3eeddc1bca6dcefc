"""Counting prompts with --tokenizer. The server's count settles a chat's template, so transformers is seldom needed."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from replayer.traces.tokens import load_tokenizer
from replayer.workload.prompts import TokenCounting
from replayer.workload.words import WORDS

FEWEST_WORDS = 24


@cache
def _encoder(name: str) -> Any:
    """Straight from a tokenizer.json that is on this machine, which is seconds quicker than through transformers."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    from tokenizers import Tokenizer

    with suppress(Exception):  # neither library has one error type. transformers then fetches it, or names the fault
        if not (path := Path(name, "tokenizer.json")).parent.is_dir():
            from huggingface_hub import hf_hub_download

            path = hf_hub_download(name, path.name, local_files_only=True)
        encoder = Tokenizer.from_file(str(path))
        encoder.no_truncation()
        encoder.no_padding()
        encode = encoder.encode_batch_fast
        return lambda texts, special: [each.ids for each in encode(texts, add_special_tokens=special)]
    tokenizer = load_tokenizer(name)
    return lambda texts, special: tokenizer(texts, add_special_tokens=special)["input_ids"]


def local_ids(name: str, text: str) -> list[int]:
    return list(_encoder(name)([text], False)[0])


def local_counting(name: str) -> TokenCounting:
    def counts(texts: list[str], *, special: bool = False) -> list[int]:
        return list(map(len, _encoder(name)(texts, special)))

    alone, doubled = counts(list(WORDS)), counts([f"{word} {word}" for word in WORDS])
    words = tuple(
        word for word, one, two in zip(WORDS, alone, doubled, strict=True) if (one, two) == (min(alone), one + 1)
    )
    tokens_per_word = 1.0
    if len(words) < FEWEST_WORDS:
        words, tokens_per_word = WORDS, counts([" ".join(WORDS)])[0] / len(WORDS)
    return TokenCounting(words, counts([words[0]], special=True)[0] - tokens_per_word, tokens_per_word, "tokenizer")


def with_chat_template(counting: TokenCounting, name: str) -> TokenCounting:
    if not (tokenizer := load_tokenizer(name)).chat_template:
        return counting
    messages = [{"role": "user", "content": counting.words[0]}]
    one_word = len(local_ids(name, tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)))
    return replace(counting, template_tokens=one_word - counting.tokens_per_word)
