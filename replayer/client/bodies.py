"""The bytes of each planned request."""

from functools import cache

import msgspec

from replayer.client.server import Server
from replayer.client.transport import Exchange
from replayer.core.tables import Plan, trace_id
from replayer.protocols.api import RequestTemplate
from replayer.protocols.reply import Reply
from replayer.workload.messages import estimated_tokens, plain_text, shortened, with_words
from replayer.workload.prompts import Prompts

_LEAD_TOKENS = 4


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
            "opening_chars",
            "request_id",
            "session",
        )
        self._columns = {name: plan.column(name).data for name in names if name in plan.rows}
        self._prompts = Prompts(server.counting, int(plan.rows["input_tokens"].max()), int(run_id, 16))
        self._estimates = cache(lambda text: estimated_tokens(plain_text(plan.texts[text])))
        self._spare_tokens = server.counting.template_tokens + 2 * _LEAD_TOKENS
        self._headers = [*server.link.client_headers.values(), {}]
        self._client = plan.by_label("client", {name: i for i, name in enumerate(server.link.client_headers)}, -1).data
        models, sign = [*server.models.values(), None], server.identity.priority_sign
        self._model = plan.by_label("model", {label: i for i, label in enumerate(server.models)}, -1).data
        self._rank = plan.by_label("priority", plan.ranks).data

        @cache
        def template(stream: bool, model: int, rank: int, own_prompt: bool) -> RequestTemplate:
            return server.api.template(stream=stream, model=models[model], priority=sign * rank, own_prompt=own_prompt)

        self._template, self._overruns = template, server.overruns
        self._carrier: dict[int, int] = {}  # the turn that carries each request's history
        if "history" in plan.rows:
            turns = enumerate(plan.earlier_turn.tolist())
            carries = plan.column("history")
            self._carrier = {earlier: i for i, earlier in turns if earlier >= 0 and carries[i]}
        self._asked: dict[int, bytes] = {}
        self._history: dict[int, tuple[bytes, float]] = {}  # with its tokens

    def is_carried(self, i: int) -> bool:
        return i in self._carrier

    def exchange(self, i: int, due_at: float, reply: Reply) -> Exchange:
        """Another attempt gets the same prompt. A session stays with one URL, which has its history cached."""
        columns = self._columns
        number, tokens = columns["request_id"][i] if "request_id" in columns else i, columns["input_tokens"][i]
        own_prompt = "text" in columns and columns["text"][i] >= 0
        if own_prompt:
            prompt = self._own_prompt(i)
        elif i in self._history:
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
        # Only a stream can be ended at its planned length by hanging up.
        stream = columns["stream"][i] or self._overruns(columns["output_tokens"][i])
        template = self._template(stream, self._model[i], self._rank[i], own_prompt)
        session = columns["session"][i] if "session" in columns else -1
        body = template.body(prompt, columns["output_tokens"][i])
        exchange = Exchange(i, due_at, (number if session < 0 else session) % self._urls, template.route, body, reply)
        name = trace_id(self._run_id, number)
        exchange.headers = {"x-request-id": name} | self._headers[self._client[i]]
        if self._traceparent:
            exchange.headers["traceparent"] = f"00-{name}-{number + 1:016x}-01"
        return exchange

    def answered(self, i: int, reply: Reply) -> None:
        """After a failure the next turn has no answer to carry, so it gets new text of its planned length."""
        self._history.pop(i, None)
        if (prompt := self._asked.pop(i, None)) is not None and reply.text and reply.error is None:
            answer = msgspec.json.encode("".join(reply.text))[1:-1]
            spent = (reply.prompt_tokens or self._columns["input_tokens"][i]) + self._turn_tokens
            spent += reply.completion_tokens or len(reply.stamps)
            self._history[self._carrier[i]] = self._api.history(prompt, answer), spent

    def _own_prompt(self, i: int) -> bytes:
        columns = self._columns
        prompt = self._plan.texts[columns["text"][i]]
        if columns["input_tokens"][i] < self._estimates(columns["text"][i]):  # the plan has clipped it
            prompt = shortened(prompt, columns["input_tokens"][i] - self._spare_tokens)
        if copy := columns["copy"][i]:  # sent again as it is, all of it would be served from the prefix cache
            prompt = with_words(
                prompt, self._prompts.addition(copy, _LEAD_TOKENS).decode(), columns["opening_chars"][i]
            )
        return self._api.encode_own_prompt(prompt)
