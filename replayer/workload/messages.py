"""The prompt in a user's own request: packing it, measuring it, adding to it and shortening it."""

import string
from typing import Any

import msgspec

Body = dict[str, Any]
Place = tuple[Any, Any]  # an object and a key, or a list and an index

LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
# No UTF-8 has these bytes. The first parts a prompt's pieces, and the others open a piece that is JSON.
BREAK, _TOOL, _MEDIA = b"\xff", b"\xfd", b"\xfe"

_CHARS_A_TOKEN = 4
_MESSAGE_TOKENS = 8  # more than a chat template spends on a message
_NO_TOKEN_ALONE = string.ascii_letters.encode() + b" " + bytes(range(0x80, 0xC0))  # the last continue a character
_MEDIA_TYPES = ("image", "audio", "video", "file", "document")
_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode


class OwnRequest(msgspec.Struct, frozen=True, gc=False):
    """A body in two parts, so that prompts can be sorted and compared without being held twice."""

    prompt: bytes  # its pieces, in the order in which a model reads them
    frame: bytes  # the rest, as JSON
    input_tokens: int  # as the file gives them. A plan that has others has changed the request
    output_tokens: int
    source: str  # for messages: the file, and `line` or `row`
    number: int

    def __repr__(self) -> str:
        return f"<{self.source} {self.number}>"


def _places(body: Body) -> tuple[list[Place], int, int]:
    """Where the prompt's pieces are, how many are of the system prompt, and how many of that and the tools."""
    found: list[Place] = []
    if "system" in body or "instructions" in body:
        for name in "system", "instructions":
            _add_content(found, body, name)
    systems, messages = -1, body.get("messages") or body.get("input")
    if type(messages) is list:
        for number, message in enumerate(messages):
            if systems < 0 and message.get("role") not in ("system", "developer"):
                systems = len(found)
            if type(message.get("content")) is str and "tool_calls" not in message:
                found.append((message, "content"))
            elif "role" in message:
                _add_content(found, message, "content")
                _add_content(found, message, "tool_calls")
            else:
                found.append((messages, number))
    else:
        systems = len(found)
        found.append((body, "prompt" if type(body.get("prompt")) is str else "input"))
    systems = len(found) if systems < 0 else systems
    if type(tools := body.get("tools")) is not list:
        return found, systems, systems
    found[systems:systems] = ((tools, number) for number in range(len(tools)))
    return found, systems, systems + len(tools)


def _add_content(found: list[Place], holder: Body, name: str) -> None:
    if type(content := holder.get(name)) is str:
        found.append((holder, name))
    elif type(content) is list:
        for number, part in enumerate(content):
            found.append((part, "text") if type(part) is dict and type(part.get("text")) is str else (content, number))


def packed(body: Body) -> tuple[bytes, bytes, int, int]:
    """The prompt, the frame, and where the system prompt and the tools end in the first. It uses up `body`."""
    if "tools" in body and type(body["tools"]) is list:
        body["tools"] = [*body["tools"]]  # the turns of a conversation have one list
    places, systems, heads = _places(body)
    pieces = []
    for holder, name in places:
        if type(value := holder[name]) is str:
            pieces.append(value.encode())
            holder[name] = ""
        else:
            kind, data = value.get("type"), _encode(value)
            is_media = kind != "function" and (any(word in str(kind) for word in _MEDIA_TYPES) or b'"base64"' in data)
            pieces.append((_MEDIA if is_media else _TOOL) + data)
            holder[name] = {"type": kind}
    system_end = systems and len(BREAK.join(pieces[:systems])) + 1
    tools_end = system_end if heads == systems else len(BREAK.join(pieces[:heads])) + 1
    return BREAK.join(pieces), _encode(body), system_end, tools_end


def unpacked(request: OwnRequest, words: str = "", at: int = 0) -> Body:
    """A new copy of the body, with a line of any `words` as soon after `at` bytes of its prompt as they can go."""
    body: Body = _decode(request.frame)
    places, pieces = _places(body)[0], request.prompt.split(BREAK)
    for (holder, name), piece in zip(places, pieces, strict=True):
        holder[name] = _decode(piece[1:]) if piece.startswith((_TOOL, _MEDIA)) else piece.decode()
    at = min(at, len(request.prompt))
    for (holder, name), piece in zip(places, pieces, strict=True) if words else ():
        if at <= len(piece) and _inserted(body, holder, name, f"{words}\n", piece[: max(at, 0)]):
            break
        at -= len(piece) + 1
    return body


def _inserted(body: Body, holder: Any, name: Any, line: str, before: bytes) -> bool:
    if type(value := holder[name]) is str:
        chars = len(before.decode(errors="ignore"))
        holder[name] = value[:chars] + line + value[chars:]
    elif holder is body.get("tools") and type(tool := value.get("function") or value) is dict and "name" in tool:
        tool["description"] = f"{line}{tool.get('description') or ''}"
    elif any(word in str(value.get("type")) for word in _MEDIA_TYPES) and holder is not body.get("tools"):
        holder.insert(name, {"type": "input_text" if "input" in body else "text", "text": line})
    else:
        return False
    return True


def plain_text(prompt: bytes) -> str:
    """Of a packed prompt or the start of one. Tools are text to a model, but images, sound and video are not."""
    if _MEDIA in prompt:
        prompt = BREAK.join(piece for piece in prompt.split(BREAK) if not piece.startswith(_MEDIA))
    return prompt.replace(BREAK, b"\n").decode(errors="ignore")


def has_media(prompt: bytes) -> bool:
    return _MEDIA in prompt


def as_messages(body: Body) -> list[Body]:
    """Takes a chat's messages out of its body, or one message in place of its plain prompt."""
    return body.pop("messages", None) or [{"role": "user", "content": body.pop("prompt")}]


def estimated_tokens(text: str) -> int:
    """Four letters make a token, but a word or a Chinese character is never much less than one."""
    size = len(text) if text.isascii() else len(text) + 3 * (len(text.encode()) - len(text)) // 2
    if (spaces := text.count(" ")) <= (tokens := size // _CHARS_A_TOKEN):
        return tokens or 1
    return max(1, tokens, min(spaces, len(text.split())))


def _most_tokens(text: str) -> float:
    """Errs high for the usual tokenizers, in which a digit or a mark may be a token by itself."""
    data = text.encode()
    alone, spaces = len(data.translate(None, _NO_TOKEN_ALONE)), data.count(b" ")
    return alone + max(spaces + 1, (len(text) - alone) / _CHARS_A_TOKEN)


def shorten(body: Body, tokens: float) -> None:
    """To within that many tokens. The longest messages lose their ends, so that openings and short questions stay."""
    messages = body.get("messages") or [body]
    if (excess := len(messages) - max(int(tokens / 4 / _MESSAGE_TOKENS), 2)) > 1:
        del messages[1 : 1 + excess // 2 * 2]  # the oldest turns go in pairs, since roles must alternate
    places = [(holder, name) for holder, name in _places(body)[0] if type(holder[name]) is str]
    texts, tools = [holder[name] for holder, name in places], body.get("tools")
    room = max(tokens - _MESSAGE_TOKENS * len(messages) - (_most_tokens(_encode(tools).decode()) if tools else 0), 1)
    longest = min(max(map(len, texts), default=0), int(_CHARS_A_TOKEN * room))
    while longest > 1 and (most := sum(_most_tokens(text[:longest]) for text in texts if text)) > room:
        longest = max(int(longest * min(room / most, 0.98)), 1)
    for holder, name in places:
        holder[name] = holder[name][:longest]
