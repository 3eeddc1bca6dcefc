"""Take a request's text out of the server's message about it. Servers quote it whole, cut short or escaped."""

import html
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import msgspec

from replayer.workload.words import WORDS

_MASK = "[prompt]"
_PHRASE_CHARS, _PUBLIC_PHRASE_CHARS = 12, 24
_WORD_CHARS = 4
_NOT_TEXT = ("model", "role", "type")
# A letter of a script without spaces is a word by itself.
_WORD = re.compile(r"[0-9A-Za-z]+|[^\W_]")
_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|[nrt]|(?=\W))")
# Base64, and bytes as Python writes them.
_MEDIA = re.compile(r"(?<=base64,)[\w+/=\\.]+|(?=[a-z+/]*[A-Z0-9])[A-Za-z0-9+/]{40,}=*|\bb(['\"]).*?(\1|$)")
_OF_ERRORS = """
again allowed available because busy cannot content context could error exceeded exceeds failed found from full have
http input internal invalid length less limit long many maximum message messages model more must only output overloaded
please prompt queue rate request requested requests server service than that this timed timeout token tokens
unavailable upstream with your
"""
# Alone, these tell nothing of a prompt, and a message would be unreadable without them.
_COMMON = frozenset((*WORDS, *_OF_ERRORS.split()))


def without_echo(message: str, request_body: bytes, *, public: bool = False) -> str:
    """Masks each phrase of the message that the request has, and each such word that is not a common one.

    A `public` request is of Python's own text, which has most words that an error has. Only long phrases of it count.
    """
    message = _MEDIA.sub("[media]", message)
    least = _PUBLIC_PHRASE_CHARS if public else _PHRASE_CHARS
    texts = [text.lower() for text in _texts(msgspec.json.decode(request_body))]
    sent = "\n".join(texts)
    plain = _ESCAPE.sub(_unescaped, html.unescape(unquote(message)))
    words = list(_WORD.finditer(plain))
    hidden = [not public and _is_telling(word[0].lower()) and word[0].lower() in sent for word in words]
    for first, last in _phrases(words, least):
        phrase = plain[words[first].start() : words[last].end()].lower()
        if phrase in sent if len(phrase) >= least else any(phrase == text.strip(" .!?") for text in texts):
            hidden[first : last + 1] = [True] * (last + 1 - first)
    if not any(hidden):
        return message
    pieces, done = [], 0
    for i, word in enumerate(words):
        if hidden[i]:
            pieces += [] if i and hidden[i - 1] else [plain[done : word.start()], _MASK]
            done = word.end()
    return "".join([*pieces, plain[done:]])


def _is_telling(word: str) -> bool:
    return not word.isascii() or (len(word) >= _WORD_CHARS and word not in _COMMON)


def _phrases(words: list[re.Match[str]], least_chars: int) -> set[tuple[int, int]]:
    """From each word, forwards and backwards, the runs of words up to the first that is long enough to tell."""
    phrases = set()
    for start in range(len(words)):
        for others in range(start, len(words)), range(start, -1, -1):
            for other in others:
                first, last = sorted((start, other))
                phrases.add((first, last))
                if words[last].end() - words[first].start() >= least_chars:
                    break
    return phrases


def _unescaped(escape: re.Match[str]) -> str:
    if code := escape[1] or escape[2]:
        return character if (character := chr(int(code, 16))).isprintable() else " "
    return " " if escape[0][-1].isalpha() else ""


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        yield from _texts([item for key, item in value.items() if key not in _NOT_TEXT])
