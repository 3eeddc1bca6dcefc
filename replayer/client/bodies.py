"""The bytes of each planned request."""

from functools import cache

import msgspec
import numpy as np

from replayer.client.contents import Contents, Media
from replayer.client.own_bodies import OwnBodies
from replayer.client.server import Server, generated_tokens
from replayer.client.transport import Exchange
from replayer.core import graph
from replayer.core.pieces import Pieces
from replayer.core.tables import Plan, trace_id
from replayer.protocols.api import RequestTemplate
from replayer.protocols.embeddings import Pooling
from replayer.protocols.realtime import Realtime
from replayer.protocols.reply import Reply
from replayer.protocols.transcriptions import FORM, Transcriptions
from replayer.workload.prompts import Prompts


class Bodies:
    def __init__(self, plan: Plan, server: Server, media: Media, run_id: str, endpoint: int) -> None:
        """For those of the plan's requests that go to this server, which is that number among the endpoints."""
        self._endpoint = endpoint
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
            "cancel_tokens",
            "images",
            "media_tokens",
        )
        self._columns = {name: plan.column(name).data for name in names if name in plan.rows}
        # An own request's turn may need text in place of its history or its answer.
        longest = plan.rows[["input_tokens", "output_tokens"]].to_numpy() if plan.texts else generated_tokens(plan)
        self._prompts = Prompts(
            server.counting, int(max(longest.max(), plan.column("query_tokens").max())), int(run_id, 16)
        )
        self._contents = Contents(plan, media, self._prompts, int(run_id, 16)) if plan.contents else None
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

    def exchange(self, i: int, due_at: float, *, keep_text: bool = False) -> Exchange:
        """Another attempt gets the same prompt. A task or session stays with one URL, which has it cached."""
        columns, api = self._columns, self._api
        number, tokens = self._number(i), columns["output_tokens"][i]
        reply = Reply(
            api.decoder,
            tokens,
            cancel_chunks=columns["cancel_tokens"][i] if "cancel_tokens" in columns else 0,
            keep_text=keep_text or i in self._carriers,
            overruns=self._overruns(tokens),
        )
        group = self._groups[i] if self._groups else -1
        exchange = Exchange(i, due_at, (number if group < 0 else group // 2) % self._urls, api.route, b"", reply)
        name, exchange.endpoint = trace_id(self._run_id, number), self._endpoint
        exchange.headers = {"x-request-id": name} | self._headers[self._client[i]]
        if group >= 0 and self._session_header:
            exchange.headers.setdefault(self._session_header, f"{self._run_id}-{group:x}")
        if self._traceparent:
            exchange.headers["traceparent"] = f"00-{name}-{number + 1:016x}-01"
        if api.generates_text:
            self._add_prompt(exchange, number, tokens)
        else:
            self._add_content(exchange, number)
        return exchange

    def _number(self, i: int) -> int:
        return int(self._columns["request_id"][i]) if "request_id" in self._columns else i

    def _add_prompt(self, exchange: Exchange, number: int, tokens: int) -> None:
        i, columns = exchange.request_id, self._columns
        # Only a stream can be ended at its planned length by hanging up.
        stream = columns["stream"][i] or self._overruns(tokens)
        if self._is_own(i):
            model, priority = self._models[self._model[i]], self._sign * self._rank[i]
            exchange.route, exchange.body = self._own.encoded(i, number, stream=stream, model=model, priority=priority)
            return
        template, prompt = self._template(stream, self._model[i], self._rank[i]), self._prompt(i, number)
        exchange.route = template.route
        if self._contents and "images" in columns and columns["images"][i]:
            shares = "prefix" in columns and columns["prefix"][i] >= 0  # which new images in front would undo
            exchange.upload = template.with_images(
                prompt, self._contents.image_urls(i, number), tokens, text_first=shares
            )
        else:
            exchange.body = template.body(prompt, tokens)

    def _add_content(self, exchange: Exchange, number: int) -> None:
        i, api, contents = exchange.request_id, self._api, self._contents
        assert contents
        if isinstance(api, Realtime):
            exchange.speech = contents.speech(api, i, number)
        elif isinstance(api, Transcriptions):
            exchange.upload, exchange.headers = api.request(contents.wav(i, number)), exchange.headers | FORM
        elif isinstance(api, Pooling):
            exchange.body, exchange.reply.items = b"".join(contents.batch(api, i, number)), contents.results(i)

    def quotable(self, i: int) -> bytes:
        """JSON that has all the text of a request."""
        exchange = self.exchange(i, 0.0)
        if exchange.upload and self._api.generates_text:
            return b'"%b"' % b"".join(self._prompt(i, self._number(i)))
        return exchange.body or b"[]"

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
        tokens = columns["input_tokens"][i] - (columns["media_tokens"][i] if "media_tokens" in columns else 0)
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
