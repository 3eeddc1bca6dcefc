"""The text in a user's own prompt: measuring it, adding to it and shortening it."""

import json
import string
from collections.abc import Mapping
from typing import Any, NamedTuple

Prompt = str | list[dict[str, Any]]

_CHARS_A_TOKEN = 4
_MESSAGE_TOKENS = 8  # more than a chat template spends on a message
_NO_TOKEN_ALONE = string.ascii_letters.encode() + b" " + bytes(range(0x80, 0xC0))  # the last continue a character


class Piece(NamedTuple):
    """A message's content, or one part of it."""

    text: str
    message: int = 0
    part: int | None = None
    is_system: bool = False
    is_text: bool = True  # or else `text` is its JSON


def pieces(prompt: Prompt) -> list[Piece]:
    if isinstance(prompt, str):
        return [Piece(prompt)]
    found = []
    for number, message in enumerate(prompt):
        content, is_system = message.get("content") or "", message.get("role") in ("system", "developer")
        for place, part in enumerate(content) if isinstance(content, list) else [(None, content)]:
            text = part.get("text") if place is not None and isinstance(part, dict) else part
            is_text = isinstance(text, str)
            found.append(Piece(str(text) if is_text else json.dumps(part), number, place, is_system, is_text))
    return found


def plain_text(prompt: Prompt) -> str:
    return "\n".join(piece.text for piece in pieces(prompt))


def estimated_tokens(text: str) -> int:
    """Four letters make a token, but a word or a Chinese character is never much less than one."""
    by_size = len(text) + 3 * (len(text.encode()) - len(text)) // 2
    return max(1, by_size // _CHARS_A_TOKEN, min(text.count(" "), len(text.split())))


def _most_tokens(text: str) -> float:
    """Errs high for the usual tokenizers, in which a digit or a mark may be a token by itself."""
    data = text.encode()
    alone, spaces = len(data.translate(None, _NO_TOKEN_ALONE)), data.count(b" ")
    return alone + max(spaces + 1, (len(text) - alone) / _CHARS_A_TOKEN)


def _rewritten(prompt: Prompt, texts: Mapping[Piece, str]) -> Prompt:
    if isinstance(prompt, str):
        return texts.get(Piece(prompt), prompt)
    messages = [*prompt]
    for piece, text in texts.items():
        content: Any = text
        if piece.part is not None:
            content = [*messages[piece.message]["content"]]
            part = content[piece.part]
            if piece.is_text:
                content[piece.part] = part | {"text": text} if isinstance(part, dict) else text
            else:
                content.insert(piece.part, {"type": "text", "text": text})
        messages[piece.message] = messages[piece.message] | {"content": content}
    return messages


def with_words(prompt: Prompt, words: str, chars: int) -> Prompt:
    """The prompt, with a line of these words after that many characters of its plain text."""
    found = [piece for piece in pieces(prompt) if piece.is_text or piece.part is not None]
    for piece in found:
        if chars <= len(piece.text) or piece is found[-1]:
            before, after = (piece.text[:chars], piece.text[chars:]) if piece.is_text else ("", "")
            return _rewritten(prompt, {piece: f"{before}{words}\n{after}"})
        chars -= len(piece.text) + 1
    return prompt


def shortened(prompt: Prompt, tokens: float) -> Prompt:
    """Within that many tokens. The longest messages lose their ends, so that openings and short questions stay."""
    if not isinstance(prompt, str) and (excess := len(prompt) - max(int(tokens / 4 / _MESSAGE_TOKENS), 2)) > 1:
        prompt = prompt[:1] + prompt[1 + excess // 2 * 2 :]  # the oldest turns go in pairs, since roles must alternate
    texts = [piece for piece in pieces(prompt) if piece.is_text and piece.text]
    room = max(tokens - _MESSAGE_TOKENS * (1 if isinstance(prompt, str) else len(prompt)), 1)
    longest = min(max((len(piece.text) for piece in texts), default=0), int(_CHARS_A_TOKEN * room))
    while longest > 1 and (most := sum(_most_tokens(piece.text[:longest]) for piece in texts)) > room:
        longest = max(int(longest * min(room / most, 0.98)), 1)
    return _rewritten(prompt, {piece: piece.text[:longest] for piece in texts})
