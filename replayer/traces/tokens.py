"""Token counts for rows that have text in their place. The text goes no further than this."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replayer.core.errors import InputError
from replayer.core.text import printable
from replayer.traces.cells import Column, Columns, as_flags, as_text, blank, shown
from replayer.traces.layouts import TEXT_OF
from replayer.traces.settle import parsed

_BATCH_ROWS = 256


@cache
def load_tokenizer(name: str) -> Any:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # or it reports the absence of torch
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    from transformers import AutoTokenizer

    # The cache comes first: asking the hub whether it is current is slow, and slower with no network.
    for cached in (True, False):
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, local_files_only=cached, trust_remote_code=False)
        except Exception as error:  # transformers has no error type of its own
            cause = printable(str(error), 200)
        else:
            if tokenizer.vocab_size > 100:  # with its files missing, a tokenizer may load empty
                return tokenizer
            cause = "it has no vocabulary."
    raise InputError(f"Cannot load the tokenizer {name!r}: {cause} Give a hub name or a folder with tokenizer.json.")


def count_texts(columns: Columns, tokenizer: str | None) -> list[str]:
    """Replaces the columns of text with counts, wherever a row has none."""
    notes = []
    for role, text_role in TEXT_OF.items():
        if (texts := columns.pop(text_role, None)) is None:
            continue
        counts = columns.get(role)
        if counts is None and _holds_numbers(texts):  # `input` and `prompt` name counts as often as text
            columns[role] = texts
            continue
        lacking = np.ones(len(texts.cells), bool) if counts is None else blank(counts.cells)
        # An empty answer has no tokens, but an empty prompt is a fault.
        lacking &= ~blank(texts.cells) if role == "input_tokens" else as_flags(texts.cells.is_valid())
        found: list[str | None] = [None] * len(lacking)
        if len(rows := np.flatnonzero(lacking)):
            if tokenizer is None:
                raise InputError(
                    f"{texts.origin.source} has text in column {shown(texts.name)} and no count of its tokens. Name "
                    f"the model's tokenizer with --tokenizer, or a column of counts with --column {role}=NAME."
                )
            for batch in np.split(rows, range(_BATCH_ROWS, len(rows), _BATCH_ROWS)):
                cells = texts.cells.take(batch).to_pylist()
                for row, count in zip(batch, _count(cells, load_tokenizer(tokenizer), role), strict=True):
                    found[row] = str(count)
            notes.append(
                f"Counted the tokens of {len(rows):,} texts in column {shown(texts.name)} with {tokenizer}. "
                "The texts themselves are not kept."
            )
        elif counts is not None:
            continue
        cells = pa.chunked_array([pa.array(found, pa.string())])
        columns[role] = replace(
            counts or texts, cells=cells if counts is None else pc.if_else(lacking, cells, as_text(counts.cells))
        )
    return notes


def prompt_tokens(tokenizer: Any, text: str, body: dict[str, Any] | None = None) -> int:
    """Of a request's body in the chat template, or else of its plain text."""
    if body and tokenizer.chat_template:
        with suppress(Exception):  # a template may raise anything over the order of roles
            turns = body.get("messages") or [{"role": "user", "content": body["prompt"]}]
            messages = [{"role": turn["role"], "content": _content(turn)} for turn in turns]
            text = tokenizer.apply_chat_template(
                messages, body.get("tools"), add_generation_prompt=True, tokenize=False
            )
    return max(len(tokenizer(text, add_special_tokens=False)["input_ids"]), 1)


def _holds_numbers(column: Column) -> bool:
    numeric = as_flags(pc.match_substring_regex(column.cells, r"^\s*-?\d[\d.,' ]*$"))
    return bool(numeric.mean() > 0.9) if len(numeric) else True


def _count(cells: list[str], tokenizer: Any, role: str) -> list[int]:
    texts = [_model_text(cell, tokenizer, role == "input_tokens").encode(errors="replace").decode() for cell in cells]
    return [len(ids) for ids in tokenizer(texts, add_special_tokens=False)["input_ids"]]


def _model_text(cell: str, tokenizer: Any, is_prompt: bool) -> str:
    """What the model read or wrote: a cell may hold plain text, a chat, or a whole request or reply."""
    value = parsed(cell)
    if isinstance(value, dict):
        held = (value[name] for name in ("messages", "prompt", "choices") if name in value)
        value = next(held, [value] if "role" in value else None)
    if isinstance(value, str):
        return value
    if not isinstance(value, list) or not value:
        return cell
    if all(isinstance(item, str) for item in value):
        return "\n".join(value)
    if not all(isinstance(item, dict) and item.keys() & {"role", "content", "message", "text"} for item in value):
        return cell
    turns = [item["message"] if isinstance(item.get("message"), dict) else item for item in value]
    messages = [{"role": turn.get("role", "user"), "content": _content(turn)} for turn in turns]
    if is_prompt and tokenizer.chat_template:
        with suppress(Exception):  # a template may raise anything over the order of roles
            return str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
    return "\n".join(message["content"] for message in messages)


def _content(turn: dict[str, Any]) -> str:
    content = turn.get("content") or turn.get("text") or ""
    if isinstance(content, list):  # images and sound have no text to count
        content = "".join(str(part.get("text", "") if isinstance(part, dict) else part) for part in content)
    return str(content) + (json.dumps(turn["tool_calls"]) if turn.get("tool_calls") else "")
