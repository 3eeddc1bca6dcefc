"""A tokenizer from a model hub or a folder, through transformers."""

from replayer.traces.tokens import load_tokenizer
from replayer.workload.prompts import TokenCounting
from replayer.workload.words import WORDS

FEWEST_WORDS = 24


def local_ids(name: str, text: str) -> list[int]:
    return list(load_tokenizer(name)(text, add_special_tokens=False, return_attention_mask=False)["input_ids"])


def local_counting(name: str, *, chat: bool) -> TokenCounting:
    tokenizer = load_tokenizer(name)

    def counts(texts: list[str], *, special: bool = False) -> list[int]:
        return [len(ids) for ids in tokenizer(texts, add_special_tokens=special)["input_ids"]]

    alone, doubled = counts(list(WORDS)), counts([f"{word} {word}" for word in WORDS])
    words = tuple(
        word for word, one, two in zip(WORDS, alone, doubled, strict=True) if (one, two) == (min(alone), one + 1)
    )
    tokens_per_word = 1.0
    if len(words) < FEWEST_WORDS:
        words, tokens_per_word = WORDS, counts([" ".join(WORDS)])[0] / len(WORDS)
    if chat and tokenizer.chat_template:
        messages = [{"role": "user", "content": words[0]}]
        one_word = counts([tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)])[0]
    else:
        one_word = counts([words[0]], special=True)[0]
    return TokenCounting(words, one_word - tokens_per_word, tokens_per_word, "tokenizer")
