"""From a row of a file of requests, in any known layout, to the bodies that it stands for."""

import base64
import math
import mimetypes
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from replayer.traces.cells import shown
from replayer.traces.roles import key, listing
from replayer.traces.settle import dig, parsed
from replayer.workload.messages import LIMITS, Body, as_messages
from replayer.workload.request_columns import LISTS, OF_GATEWAYS, SENT, STATED, RowLayout, layout_of
from replayer.workload.scenario import MAX_TOKENS

Row = dict[str, Any]

_SPELT = SENT | {"model", "messages", "prompt"}
_FRACTIONS = ("temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty")
_LEAVES_OPEN = frozenset((*LIMITS, "continue_final_message", "stream"))  # a last assistant message is no reply
_ROLES = {
    **dict.fromkeys(("human", "user", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "assistant", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool"), "user"),
    "system": "system",
}
_GRAMMARS = """
guided_json guided_regex guided_choice guided_grammar structural_tag structured_outputs grammar json_schema regex ebnf
"""
_GRAMMAR_FIELDS = frozenset(_GRAMMARS.split())
_MAY_CONSTRAIN = _GRAMMAR_FIELDS | {"tools", "functions", "response_format", "output_format", "text", "output_config"}
_ROUTES = ("completions", "responses", "messages")


class BadRowError(ValueError):
    """Its message never quotes the row, which may be a prompt."""


class NoRequestError(BadRowError):
    """The row is sound, but asks for no text. It is left out, with a note."""


@dataclass(slots=True)
class Turn:
    body: Body  # of a turn that `carries`, the messages are only those that it adds
    output_tokens: int = 0  # as recorded; 0 if they were not
    reply: str = ""  # as recorded
    think_s: float = 0.0
    carries: bool = False  # the turns before it, with the server's answers
    session: str | None = None  # rows that have the same one follow one another
    is_text: bool = False  # it is made from a user's words, and was not written as a request


class RowReader:
    """`stated` has the columns that the user named. A table's or a log's other columns are never a body's fields."""

    def __init__(self, stated: Mapping[str, str], folder: Path, *, is_table: bool = False) -> None:
        self._stated, self._folder, self._is_table = stated, folder, is_table
        self._layouts: dict[tuple[str, ...], RowLayout] = {}
        self.unsent: dict[str, None] = {}

    def fits(self, names: list[str]) -> bool:
        layout = self.layout(tuple(names))
        return bool(layout.whole or layout.prompts)

    def layout(self, names: tuple[str, ...]) -> RowLayout:
        if (layout := self._layouts.get(names)) is None:
            layout = self._layouts[names] = layout_of(names, self._stated, is_table=self._is_table)
        return layout

    def turns(self, row: Any) -> list[Turn]:
        if type(row) is not dict:
            row = {"messages" if isinstance(row, list) else "text": row}
        layout = self._layouts.get(names := tuple(row)) or self.layout(names)
        if (
            layout.whole
            and "body" in row
            and type(url := row.get("url")) is str
            and not url.split("?")[0].endswith(_ROUTES)
        ):
            raise NoRequestError("the url is not one that generates text")
        for name in layout.whole:
            if body := _whole_body(row[name] if name in row else dig(row, name), any_object=name == "body"):
                turns = [Turn(self._as_sent(body))]
                break
        else:
            if not (turns := self._from_columns(row, layout)):
                raise NoRequestError("no user says anything")
        last = turns[-1]
        for name, inside in layout.counts:
            if (count := dig(parsed(row[name]), inside) if inside else row[name]) is None or not _is_count(name, count):
                continue
            last.output_tokens = whole_number(count, name)
            if name in STATED.split() and last.output_tokens and has_grammar(last.body):  # so it is only a ceiling
                last.body = last.body | {next(filter(last.body.get, LIMITS), LIMITS[0]): last.output_tokens}
            break
        if layout.replies and not last.output_tokens:
            last.reply = last.reply or _said(row[layout.replies[0]])
        if layout.session and row[layout.session] not in (None, ""):
            turns[0].session = str(row[layout.session])
        if "delay" in row or "think_s" in row:
            turns[0].think_s = _think_s(row)
        return turns

    def _as_sent(self, body: Body) -> Body:
        if _SPELT.issuperset(body):
            return body
        added = [name for name in body if OF_GATEWAYS.fullmatch(name)]
        added += ["metadata"] if "user_api_key" in str(body.get("metadata")) else []
        self.unsent.update(dict.fromkeys(added))
        return {name: value for name, value in body.items() if name not in added} if added else body

    def _from_columns(self, row: Row, layout: RowLayout) -> list[Turn]:
        for name in layout.prompts:
            if prompt := row[name] if name in row else dig(row, name):
                break
        else:
            if row.get("conversations") == []:
                return []
            if not any(row[column] for column, _ in layout.media):
                raise BadRowError(self._lack(row, layout))
            name, prompt = "text", ""
        if layout.unsent:
            self.unsent.update(dict.fromkeys(layout.unsent))
        fields = {field: row[column] for field, column in layout.fields}
        for each in layout.more:
            if isinstance(more := parsed(row[each]), dict):
                fields |= {k: v for k, v in more.items() if not each.startswith("model") or k in SENT}
        if self._is_table:
            fields = {field: _cell(field, value) for field, value in fields.items() if value is not None}
        if not layout.is_body and "tools" in fields:  # data sets give them as text, and as bare functions
            tools = [each if "type" in each else _tool(each) for each in _decoded(fields.pop("tools")) or ()]
            fields |= {"tools": tools} if tools else {}
        if name == "messages" and _is_chat(prompt) and prompt[-1]["role"] != "assistant" and not layout.system:
            fields["messages"] = prompt
            return [Turn(fields)]
        if type(prompt) is str and key(name) in LISTS:
            prompt = each if isinstance(each := parsed(prompt), list) else prompt
            if type(prompt) is str and key(name) not in ("messages", "input") and "input_text" not in self._stated:
                raise BadRowError(f"{shown(name)} must be a list of messages")
        if name == "input" and layout.is_body:
            return [Turn(_checked(fields | {"input": prompt}))]
        if name == "texts" and isinstance(prompt, list):
            prompt = "\n".join(_contents(prompt))
        if type(prompt) is str:
            if layout.context and isinstance(context := row[layout.context], str) and context:
                prompt = f"{prompt}\n\n{context}"
            if not layout.media and not layout.system:
                fields["prompt"] = prompt
                return [Turn(fields, is_text=True)]
            parts = [self._part(each, kind) for column, kind in layout.media for each in _contents(row[column])]
            said = [{"type": "text", "text": prompt}] if prompt else []
            fields["messages"] = [*_system(row, layout), {"role": "user", "content": said + parts if parts else prompt}]
            return [Turn(fields, is_text=True)]
        if type(prompt) is not list:
            raise BadRowError(f"{shown(name)} must be text or a list of messages")
        if name in ("turns", "payloads") and isinstance(prompt[0], dict) and not _is_message(prompt[0]):
            return self._nested(prompt, fields, carries=name == "turns")
        messages = [each if type(each) is dict and "role" in each else _message(each, name) for each in prompt]
        if layout.system:
            messages[:0] = _system(row, layout)
        if name == "messages" and (messages[-1]["role"] != "assistant" or not _LEAVES_OPEN.isdisjoint(fields)):
            fields["messages"] = messages
            return [Turn(_checked(fields))]
        if isinstance(prompt[0], str):  # a user's questions, with no answers between
            asked = [messages[: len(messages) - len(prompt) + 1], *([each] for each in messages[-len(prompt) :][1:])]
            return [Turn(fields | {"messages": each}, carries=bool(i)) for i, each in enumerate(asked)]
        if messages[-1] is prompt[-1] or not _is_chat(messages):  # they came with roles
            _checked({"messages": messages})
            messages = [{k: v for k, v in each.items() if k in _OF_MESSAGES} for each in messages]
            # A row that holds its answer is a data set's, and its other keys say something about it.
            about = dict.fromkeys(field for field, _ in layout.fields if field not in _SPELT)
            self.unsent |= about
            fields = {field: value for field, value in fields.items() if field not in about}
        return _exchanges(messages, fields)

    def _nested(self, rows: list[Any], fields: Row, *, carries: bool) -> list[Turn]:
        turns: list[Turn] = []
        for before, row in zip([Row(), *rows], rows, strict=False):
            for turn in self.turns(row if carries else {"body": row}):
                turn.body, turn.carries = fields | turn.body, carries and bool(turns)
                if carries:
                    turn.body["messages"] = as_messages(turn.body)
                if "timestamp" in row and "timestamp" in before and "delay" not in row:
                    turn.think_s = _think_s({"delay": row["timestamp"] - before["timestamp"]})
                turns.append(turn)
        return turns

    def _lack(self, row: Row, layout: RowLayout) -> str:
        if layout.prompts:
            return f"{shown(layout.prompts[0])} is empty"
        if stated := self._stated.get("input_text"):
            return f"it has no column {shown(stated)}, only {listing(list(row))}"
        return (
            f"it has no 'messages', 'prompt' or 'text', only {listing(list(row))}. Name one with --column prompt=NAME"
        )

    def _part(self, media: Any, kind: str) -> Row:
        """An address stays one. A file's name or a data set's bytes become a data URL."""
        name, data = (media.get("path") or "", media.get("bytes")) if isinstance(media, dict) else (str(media), None)
        if data is None and name.startswith(("http://", "https://", "data:")):
            return {"type": kind, kind: {"url": name}}
        if kind == "audio_url" and name.startswith(("wav,", "mp3,")):
            return {"type": "input_audio", "input_audio": {"format": name[:3], "data": name[4:]}}
        family = kind.removesuffix("_url")
        mime = mimetypes.guess_type(name)[0] or (f"{family}/{'png' if family == 'image' else 'wav'}" if data else "")
        try:
            if not mime.startswith(family) or not (isinstance(data, bytes) or (self._folder / name).is_file()):
                raise OSError
            data = data if isinstance(data, bytes) else (self._folder / name).read_bytes()
        except (OSError, ValueError):
            raise BadRowError(f"its {family} is neither an address nor a file of that kind beside this one") from None
        return {"type": kind, kind: {"url": f"data:{mime};base64,{base64.b64encode(data).decode()}"}}


def flat(row: Row) -> Row:
    """A session's time is that of its first turn."""
    turns = row.get("turns")
    return turns[0] | row if type(turns) is list and turns and type(turns[0]) is dict else row


def has_grammar(body: Body) -> bool:
    """Or tools that may be called. Either way the answer's length cannot be forced."""
    forms = body.get("response_format"), body.get("output_format"), *(dig(body, f"{name}.format") for name in _HOLDERS)
    choice = body.get("tool_choice") or body.get("function_call")
    calls = (body.get("tools") or body.get("functions")) and "none" not in (choice, dig(choice, "type"))
    return bool(
        calls or any(dig(f, "type") not in (None, "text") for f in forms) or any(map(body.get, _GRAMMAR_FIELDS))
    )


def measuring(body: Body, unsent: dict[str, None]) -> tuple[int, bool, int]:
    """Its limit or 0, whether it has a grammar, and its `stream` or -1. Pins that a grammar forbids go to `unsent`."""
    limit = 0
    for name in LIMITS:
        if name in body and body[name] is not None:
            limit = body[name] = whole_number(body[name], name)
            if not limit:  # as data sets write that there is none
                del body[name]
    if "n" in body and body["n"] not in (None, 1):
        raise BadRowError("'n' asks for several answers, whose tokens cannot be timed apart")
    if grammar := not _MAY_CONSTRAIN.isdisjoint(body) and has_grammar(body):
        unsent |= {f"{name} beside a grammar": None for name in _PINS if body.pop(name, None) is not None}
    return limit, grammar, -1 if (stream := body.get("stream")) is None else bool(stream)


def _system(row: Row, layout: RowLayout) -> list[Row]:
    text = layout.system and row[layout.system]
    return [{"role": "system", "content": text}] if text and isinstance(text, str) else []


def _tool(function: Row) -> Row:
    return {"type": "function", "function": function}


_HOLDERS, _PINS = ("text", "output_config"), ("ignore_eos", "min_tokens")
_OF_MESSAGES = ("role", "content", "name", "tool_calls", "tool_call_id")


def _cell(field: str, value: Any) -> Any:
    if field in _FRACTIONS and isinstance(value, str):
        with suppress(ValueError):
            if math.isfinite(number := float(value.replace(",", "."))):
                return number
        raise BadRowError(f"{shown(field)} must be a number")
    return _decoded(value)


def _decoded(value: Any) -> Any:
    """Tables hold numbers and tools as text."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(value.lower() if value.lower() in ("true", "false") else value)
    return value


def _whole_body(value: Any, *, any_object: bool) -> Body | None:
    if type(value) is dict or type(value := parsed(value)) is dict:
        if type(value.get("body")) in (dict, str):
            return _whole_body(value["body"], any_object=any_object)
        if value.get("messages") or value.get("prompt") or value.get("input"):
            return _checked(value)
        if any_object:
            raise BadRowError("its body has no 'messages', 'prompt' or 'input'")
    return None


def _is_chat(messages: Any) -> bool:
    for message in messages if type(messages) is list else [None]:
        if type(message) is not dict or type(role := message.get("role")) is not str:
            return False
        if type(message.get("content")) not in (str, list) and role != "assistant":
            return False
    return True


def _checked(body: Body) -> Body:
    if messages := body.get("messages"):
        if not _is_chat(messages):
            raise BadRowError("each message needs content, as text or a list of parts, and a role")
    elif "prompt" in body:
        if isinstance(body["prompt"], list) and len(body["prompt"]) == 1:
            body["prompt"] = body["prompt"][0]
        if type(body["prompt"]) is not str:
            raise BadRowError("'prompt' must be one text, not several or token ids")
    elif type(body["input"]) is not str and not (type(body["input"]) is list and type(body["input"][0]) is dict):
        raise BadRowError("'input' must be text or a list of items")
    return body


def _is_message(item: Row) -> bool:
    return "from" in item or ("role" in item and "content" in item)


def _message(item: Any, column: str) -> Row:
    """A user's text, or one of ShareGPT's messages."""
    if type(item) is dict and type(value := item.get("value")) is str and (role := _ROLES.get(item.get("from", ""))):
        return {"role": role, "content": value}
    if isinstance(item, str) and item:
        return {"role": "user", "content": item}
    if isinstance(item, dict):
        said = {key(name): value for name, value in item.items()}
        speaker, text = said.get("from") or said.get("role"), said.get("value", said.get("content", said.get("text")))
        if isinstance(speaker, str) and isinstance(text, str):
            if speaker.lower() in _ROLES:
                return {"role": _ROLES[speaker.lower()], "content": text}
            raise BadRowError(f"a message is from {shown(speaker[:20])}, which is not human, gpt or system")
    raise BadRowError(f"each item of {shown(column)} must be text, or a message with a role and content")


def _exchanges(messages: list[Row], fields: Row) -> list[Turn]:
    """A recorded conversation, cut at each reply. Tool calls stay as recorded, since their results refer to them."""
    turns, asked = list[Turn](), list[Row]()
    for message in messages:
        if message["role"] != "assistant" or (message.get("tool_calls") and asked and message is not messages[-1]):
            # Many chat templates refuse roles that do not alternate.
            if asked and all(m["role"] == "user" and type(m["content"]) is str for m in (asked[-1], message)):
                asked[-1] = asked[-1] | {"content": f"{asked[-1]['content']}\n\n{message['content']}"}
            else:
                asked.append(message)
        elif asked and asked[-1]["role"] not in ("system", "developer"):
            turns.append(Turn(fields | {"messages": asked}, reply=_said(message), carries=bool(turns)))
            asked = []
        elif turns and not asked:
            turns[-1].reply += f"\n\n{_said(message)}"
    if asked and asked[-1]["role"] not in ("system", "developer"):
        turns.append(Turn(fields | {"messages": asked}, carries=bool(turns)))
    return turns


def _said(reply: Any) -> str:
    """The text of a recorded reply: plain, a message, or an API's whole answer."""
    if type(reply) is dict and len(reply) == 2 and type(text := reply.get("content")) is str:
        return text
    if isinstance(reply, str):
        inner = parsed(reply)
        return _said(inner) if isinstance(inner, dict) and inner.keys() & {"choices", "role"} else reply
    if isinstance(reply, list):
        return "".join(map(_said, reply))
    if not isinstance(reply, dict):
        return ""
    inner = ("body", "choices", "output", "message", "reasoning_content", "content", "text", "tool_calls", "function")
    return "".join(_said(reply.get(name)) for name in (*inner, "arguments"))


def _contents(value: Any) -> list[Any]:
    """AIPerf gives one item, a list of them, or a list of named lists."""
    items = value if isinstance(value, list) else [value] if value else []
    return [
        c for each in items for c in (each["contents"] if isinstance(each, dict) and "contents" in each else [each])
    ]


def _is_count(name: str, value: Any) -> bool:
    """Some of the names that counts go by are also those of replies."""
    return value not in ("", "-") and (name != "out" or isinstance(value, int))


def whole_number(value: Any, name: str) -> int:
    if type(value) is not int:
        with suppress(ValueError, TypeError, OverflowError):
            value = int(number) if (number := float(value)).is_integer() and value is not True else None
    if type(value) is not int or not 0 <= value <= MAX_TOKENS:
        raise BadRowError(f"{shown(name)} must be a whole number from 1 to {MAX_TOKENS:,}")
    return value


def _think_s(row: Row) -> float:
    name, per_second = ("think_s", 1) if "think_s" in row else ("delay", 1000)
    with suppress(ValueError, TypeError, OverflowError):
        if 0 <= (seconds := float(row[name] or 0) / per_second) < 1e9:
            return seconds
    raise BadRowError(f"{shown(name)} must be a number, 0 or more")
