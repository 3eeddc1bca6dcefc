"""The signs of a broken answer. A healthy model shows some of them at times, so only their shares are judged."""

import json
import re
from collections.abc import Mapping
from typing import Any

from replayer.core.answers import Fault
from replayer.protocols.api import AnswerFormat
from replayer.protocols.reply import Reply

_FEWEST_TOKENS = 8  # a shorter answer may well be blank, or one character
_TAIL_CHARS = 1000
_LOOPING = 0.3  # the share of distinct runs of characters. Prose and code have over 0.6.
_FEW_WORDS, _WINDOW = 0.4, 24  # the share of distinct words among that many in a row. Prose and code have about 0.75.
_SCRAMBLED, _FEWEST_WORDS = 0.94, 40  # the share of distinct words and marks. Any language repeats its commonest.
_WORD = re.compile(r"[\u2e80-\ud7af]|[^\W\u2e80-\ud7af]+|\S")
_WORD_OR_BREAK = re.compile(rf"([^\w\s])\1+|{_WORD.pattern}|[^ ]")  # a ruled line is one word
_UNPRINTABLE = re.compile(r"[\ufffd\x00-\x08\x0e-\x1a\x1c-\x1f]")


def faults_of(reply: Reply, wanted: AnswerFormat, *, forced_tokens: int | None) -> set[Fault]:
    """`reply` succeeded, and kept its text."""
    text, reasoning = "".join(reply.text or ()), "".join(reply.reasoning)
    tokens = reply.completion_tokens or len(reply.stamps)
    cut = reply.finish_reason in ("length", None)  # by the limit, which is no fault of the answer
    shown = tokens - (0 if reasoning else reply.reasoning_tokens)
    blank = not (text + (reasoning if cut else "")).strip() and (shown >= _FEWEST_TOKENS or not cut)
    found: dict[Fault, bool] = {}
    if reply.tool_calls:
        calls = [("".join(call.name), "".join(call.arguments)) for call in reply.tool_calls.values()]
        found["bad_tool_call"] = not all(_is_call(*call, wanted.tools) for call in calls[: len(calls) - cut])
        text = text + calls[-1][1] if cut else text
    elif wanted.needs_tool:
        found["bad_tool_call"] = not cut
    elif wanted.json_schema is not None:
        begun = not text.strip() or text.lstrip()[0] in '{["-0123456789tfn'
        found["invalid_json"] = not (begun if cut else _is_valid(text, wanted.json_schema))
        found["empty"] = cut and blank  # a grammar allows white space without end
        text = text if cut else ""  # whole JSON may rightly repeat its keys
    else:
        found["empty"] = blank
        short = tokens < 0.9 * forced_tokens if forced_tokens else _ends_mid_sentence(text)
        found["early_stop"] = not cut and short
    said = (reasoning + text).lstrip()[-_TAIL_CHARS:]
    found["repetition"] = tokens >= _FEWEST_TOKENS and (_loops(said) or _has_few_words(said))
    found["broken_text"] = len(_UNPRINTABLE.findall(said[:-1])) > max(2, 0.02 * len(said))
    found["scrambled"] = len(words := _WORD.findall(said)) >= _FEWEST_WORDS and _distinct(words) > _SCRAMBLED
    return {fault for fault, present in found.items() if present}


def _distinct(parts: list[str]) -> float:
    return len(set(parts)) / len(parts)


def _loops(text: str) -> bool:
    """Its second half counts by itself too, since an answer may begin well."""
    for part in text, text[len(text) // 2 :] if len(text) >= 80 else "":
        size = min(len(part) // 4, 8)
        if size > 1 and _distinct([part[i : i + size] for i in range(len(part) - size + 1)]) < _LOOPING:
            return True
    return False


def _has_few_words(text: str) -> bool:
    """A damaged model that samples goes round a few words and line breaks, in no fixed order."""
    words = [found[0] for found in _WORD_OR_BREAK.finditer(text)]
    words = words[-max(_WINDOW, len(words) // 2) :]
    shares = [_distinct(words[i : i + _WINDOW]) for i in range(len(words) - _WINDOW + 1)]
    return sum(shares) < _FEW_WORDS * len(shares)


def _ends_mid_sentence(text: str) -> bool:
    last_line = text.strip().rpartition("\n")[2]
    return last_line.count(" ") >= 3 and (last_line[-1].isalpha() or last_line[-1] == ",")


def _is_call(name: str, arguments: str, tools: Mapping[str, Any]) -> bool:
    return (name in tools or not tools) and _is_valid(arguments or "{}", tools.get(name) or {"type": "object"})


def _is_valid(text: str, schema: Any) -> bool:
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return False
    try:
        # With a registry of its own, it fetches no reference from the network.
        return bool(validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry()).is_valid(value))
    except Exception:  # a faulty schema can raise anything, and says nothing of the answer
        return True
