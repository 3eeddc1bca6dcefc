"""The bytes of each planned request."""

from functools import cache

import msgspec

from replayer.client.own_bodies import OwnBodies
from replayer.client.server import Server
from replayer.client.transport import Exchange
from replayer.core.tables import Plan, trace_id
from replayer.protocols.api import RequestTemplate
from replayer.protocols.reply import Reply
from replayer.workload.prompts import Prompts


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
            "session",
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
        self._carrier: dict[int, int] = {}  # the turn that carries each request's history
        if "history" in plan.rows:
            turns = enumerate(plan.earlier_turn.tolist())
            carries = plan.column("history")
            self._carrier = {earlier: i for i, earlier in turns if earlier >= 0 and carries[i]}
        self._models, self._sign = models, sign
        self._own = OwnBodies(plan, server, self._prompts, self._carrier)
        self._asked: dict[int, bytes] = {}
        self._history: dict[int, tuple[bytes, float]] = {}  # with its tokens

    def is_carried(self, i: int) -> bool:
        return i in self._carrier

    def exchange(self, i: int, due_at: float, reply: Reply) -> Exchange:
        """Another attempt gets the same prompt. A session stays with one URL, which has its history cached."""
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
        session = columns["session"][i] if "session" in columns else -1
        exchange = Exchange(i, due_at, (number if session < 0 else session) % self._urls, route, body, reply)
        name = trace_id(self._run_id, number)
        exchange.headers = {"x-request-id": name} | self._headers[self._client[i]]
        if self._traceparent:
            exchange.headers["traceparent"] = f"00-{name}-{number + 1:016x}-01"
        return exchange

    def answered(self, i: int, reply: Reply) -> None:
        """After a failure the next turn has no answer to carry, so it gets new text of its planned length."""
        if self._is_own(i):
            self._own.answered(i, reply)
        self._history.pop(i, None)
        if (prompt := self._asked.pop(i, None)) is not None and reply.text and reply.error is None:
            answer = msgspec.json.encode("".join(reply.text))[1:-1]
            spent = (reply.prompt_tokens or self._columns["input_tokens"][i]) + self._turn_tokens
            spent += reply.completion_tokens or len(reply.stamps)
            self._history[self._carrier[i]] = self._api.history(prompt, answer), spent

    def _is_own(self, i: int) -> bool:
        return "text" in self._columns and self._columns["text"][i] >= 0

    def _prompt(self, i: int, number: int) -> bytes:
        columns = self._columns
        tokens = columns["input_tokens"][i]
        if i in self._history:
            before, spent = self._history[i]
            prompt = before + self._prompts.addition(number, tokens - spent)
        elif self._plan.prefixes is not None and columns["prefix"][i] >= 0:
            copy = columns["copy"][i] if "copy" in columns else 0
            path = self._plan.prefixes.path(columns["prefix"][i], columns["prefix_tokens"][i], copy)
            prompt = self._prompts.text(number, tokens, path)
        else:
            prompt = self._prompts.text(number, tokens)
        if i in self._carrier:
            self._asked[i] = prompt
        return prompt
