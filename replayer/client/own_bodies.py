"""The bytes of users' own requests, and what was added to them."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from replayer.client.server import Server
from replayer.core.errors import InputError
from replayer.core.tables import Plan
from replayer.protocols.api import Api
from replayer.protocols.reply import Reply
from replayer.workload.messages import Body, OwnRequest, as_messages, shorten, unpacked
from replayer.workload.prompts import Prompts

_LEAD_TOKENS = 4
_COLUMNS = ("text", "copy", "opening_chars", "history", "natural_end", "input_tokens", "output_tokens")


class OwnBodies:
    def __init__(self, plan: Plan, server: Server, prompts: Prompts, carriers: Mapping[int, list[int]]) -> None:
        """`carriers` has the requests that carry each one's history."""
        self._texts, self._api, self._prompts, self._carriers = plan.texts, server.api, prompts, carriers
        self._columns = [plan.column(name).data for name in _COLUMNS] if plan.texts else []
        self._spare_tokens = server.counting.template_tokens + 2 * _LEAD_TOKENS
        self._context_tokens = server.identity.context_tokens if "clipped_too_long" in plan.adjusted else None
        self._asked: dict[int, tuple[list[Body], int, int]] = {}  # with the request's number and its answer's length
        self._history: dict[int, Sequence[Body]] = {}

    def encoded(self, i: int, number: int, **how: Any) -> tuple[str, bytes]:
        text, copy, opening, carries, natural, inputs, outputs = (column[i] for column in self._columns)
        request: OwnRequest = self._texts[text]
        # Sent again as it is, all of it would be served from the prefix cache.
        body = unpacked(request, self._words(copy, _LEAD_TOKENS) if copy and not carries else "", opening)
        if carries:
            earlier = self._history.get(i) or [  # a step may begin in the middle of a session
                {"role": "user", "content": self._words(number, inputs - request.input_tokens)},
                {"role": "assistant", "content": self._words(number, 1)},
            ]
            asked = as_messages(body)  # a table's column gives each turn the system prompt again
            body["messages"] = [*earlier, *asked[asked[0]["role"] == earlier[0]["role"] == "system" :]]
        if inputs < request.input_tokens or (carries and inputs + outputs == self._context_tokens):
            shorten(body, inputs - self._spare_tokens)
        if i in self._carriers:
            self._asked[i] = as_messages(dict(body)) if "input" not in body else [], number, outputs
        return _encoded(self._api, request, body, outputs, natural=bool(natural), **how)

    def answered(self, i: int, reply: Reply) -> None:
        """An answer that failed, or that only called tools, is replaced by text of its planned length."""
        self._history.pop(i, None)
        if i in self._asked:
            messages, number, tokens = self._asked.pop(i)
            answer = "".join(reply.text) if reply.text and reply.error is None else self._words(number, tokens)
            self._history |= dict.fromkeys(self._carriers[i], (*messages, {"role": "assistant", "content": answer}))

    def _words(self, serial: int, tokens: int) -> str:
        return msgspec.json.decode(b'"%b"' % b"".join(self._prompts.addition(serial, tokens)), type=str)


def _encoded(api: Api, request: OwnRequest, body: Body, tokens: int, *, natural: bool, **how: Any) -> tuple[str, bytes]:
    as_it_is = natural and tokens == request.output_tokens
    return api.encode_body(body, output_tokens=None if as_it_is else tokens, pin=not natural, **how)


def added_fields(plan: Plan, api: Api) -> list[str]:
    """The fields that are added or changed. If this API cannot carry some request, InputError names its line."""
    if not plan.texts or not (plan.column("text") >= 0).any():
        return []
    names = "text", "natural_end", "stream", "output_tokens"
    texts, natural, streams, outputs = (plan.column(name).data for name in names)
    rows = np.flatnonzero(plan.column("text") >= 0).data
    kinds = {(plan.texts[texts[i]].frame, natural[i], streams[i]): i for i in reversed(rows)}
    added: dict[str, None] = {}
    for i in sorted(kinds.values()):
        request = plan.texts[texts[i]]
        sent = _tried(api, request, outputs[i], natural=bool(natural[i]), stream=bool(streams[i]))
        body = unpacked(request)
        added |= {name: None for name, value in msgspec.json.decode(sent).items() if body.get(name) != value}
    # A longer step may play the rest of the file.
    planned = {frame for frame, _, _ in kinds}
    for request in {each.frame: each for each in reversed(plan.texts) if each.frame not in planned}.values():
        _tried(api, request, request.output_tokens, natural=True, stream=True)
    return list(added)


def _tried(api: Api, request: OwnRequest, tokens: int, *, natural: bool, stream: bool) -> bytes:
    try:
        return _encoded(api, request, unpacked(request), tokens, natural=natural, stream=stream)[1]
    except InputError as error:
        raise InputError(f"{request.source} {request.number}: {error}") from None
