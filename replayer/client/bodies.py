"""The bytes of each planned request."""

from functools import cache

import msgspec
import numpy as np

from replayer.client.own_bodies import OwnBodies
from replayer.client.server import Server
from replayer.client.transport import Exchange
from replayer.core import graph
from replayer.core.tables import Plan, trace_id
from replayer.protocols.api import RequestTemplate
from replayer.protocols.reply import Reply
from replayer.workload.prompts import Pieces, Prompts


class Bodies:
    def __init__(self, plan: Plan, server: Server, run_id: str) -> None:
        self._run_id, self._urls, self._traceparent = run_id, len(server.link.addresses), server.link.traceparent
        self._plan, self._api, self._turn_tokens = plan, server.api, server.counting.turn_tokens
        # Memory views give Python numbers without copying the plan.
        names = (
            "input_tokens",
            "output_tokens",
            "stream",
            "prefix",
            "prefix_tokens",
            "copy",
            "text",
            "request_id",
        )
        self._columns = {name: plan.column(name).data for name in names if name in plan.rows}
        sides = ["input_tokens", "output_tokens"] if plan.texts and "history" in plan.rows else ["input_tokens"]
        self._prompts = Prompts(server.counting, max(int(plan.rows[side].max()) for side in sides), int(run_id, 16))
        self._headers = [*server.link.client_headers.values(), {}]
        self._client = plan.by_label("client", {name: i for i, name in enumerate(server.link.client_headers)}, -1).data
        models, sign = [*server.models.values(), None], server.identity.priority_sign
        self._model = plan.by_label("model", {label: i for i, label in enumerate(server.models)}, -1).data
        self._rank = plan.by_label("priority", plan.ranks).data

        @cache
        def template(stream: bool, model: int, rank: int) -> RequestTemplate:
            return server.api.template(stream=stream, model=models[model], priority=sign * rank)

        self._template, self._overruns = template, server.overruns
        sources = graph.history_sources(plan.rows) if "history" in plan.rows else np.empty(0, np.int64)
        self._carriers: dict[int, list[int]] = {}  # the requests that carry each one's history
        for i in np.flatnonzero(sources >= 0).tolist():
            self._carriers.setdefault(int(sources[i]), []).append(i)
        self._groups = graph.groups(plan.rows).data if "session" in plan.rows else None
        self._session_header = server.link.session_header
        self._models, self._sign = models, sign
        self._own = OwnBodies(plan, server, self._prompts, self._carriers)
        self._asked: dict[int, Pieces] = {}
        self._history: dict[int, tuple[Pieces, float]] = {}  # with its tokens

    def is_carried(self, i: int) -> bool:
        return i in self._carriers

    def exchange(self, i: int, due_at: float, reply: Reply) -> Exchange:
        """Another attempt gets the same prompt. A task or session stays with one URL, which has it cached."""
        columns = self._columns
        number, tokens = columns["request_id"][i] if "request_id" in columns else i, columns["output_tokens"][i]
        # Only a stream can be ended at its planned length by hanging up.
        stream = columns["stream"][i] or self._overruns(tokens)
        if self._is_own(i):
            model, priority = self._models[self._model[i]], self._sign * self._rank[i]
            route, body = self._own.encoded(i, number, stream=stream, model=model, priority=priority)
        else:
            template = self._template(stream, self._model[i], self._rank[i])
            route, body = template.route, template.body(self._prompt(i, number), tokens)
        group = self._groups[i] if self._groups else -1
        exchange = Exchange(i, due_at, (number if group < 0 else group // 2) % self._urls, route, body, reply)
        name = trace_id(self._run_id, number)
        exchange.headers = {"x-request-id": name} | self._headers[self._client[i]]
        if group >= 0 and self._session_header:
            exchange.headers.setdefault(self._session_header, f"{self._run_id}-{group:x}")
        if self._traceparent:
            exchange.headers["traceparent"] = f"00-{name}-{number + 1:016x}-01"
        return exchange

    def answered(self, i: int, reply: Reply) -> None:
        """After a failure there is no answer to carry, so new text takes its place, and the prompt stays cached."""
        if self._is_own(i):
            self._own.answered(i, reply)
        self._history.pop(i, None)
        if (prompt := self._asked.pop(i, None)) is None:
            return
        between, spent = b" ", float(reply.prompt_tokens or self._columns["input_tokens"][i])
        if reply.text and reply.error is None:
            between = self._api.between_turns(msgspec.json.encode("".join(reply.text))[1:-1])
            spent += self._turn_tokens + (reply.completion_tokens or len(reply.stamps))
        self._history |= dict.fromkeys(self._carriers[i], ([*prompt, between], spent))

    def _is_own(self, i: int) -> bool:
        return "text" in self._columns and self._columns["text"][i] >= 0

    def _prompt(self, i: int, number: int) -> Pieces:
        columns = self._columns
        tokens = columns["input_tokens"][i]
        if i in self._history:
            before, spent = self._history[i]
            prompt = before + self._prompts.addition(number, tokens - spent)
        elif self._plan.prefixes is not None and columns["prefix"][i] >= 0:
            copy = columns["copy"][i] if "copy" in columns else 0
            path = self._plan.prefixes.path(columns["prefix"][i], columns["prefix_tokens"][i], copy)
            prompt = self._prompts.pieces(number, tokens, path)
        else:
            prompt = self._prompts.pieces(number, tokens)
        if i in self._carriers:
            self._asked[i] = prompt
        return prompt
