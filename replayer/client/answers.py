"""A sample of a run's answers: kept while the load is on, and checked once it is over."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import httpx
import msgspec
import numpy as np

from replayer.client.answer_faults import faults_of
from replayer.client.server import Server
from replayer.client.transport import Exchange
from replayer.core.answers import Fault, Sampling
from replayer.core.outcome import Outcome
from replayer.core.tables import Plan
from replayer.protocols.api import Api
from replayer.protocols.reply import Reply

_MOST_BODY_BYTES = 32 << 20
_BYTES_A_TOKEN = 4


@dataclass(frozen=True)
class Answer:
    """It holds its request, to send again when the server is idle. That never reaches a file."""

    request_id: int
    url_index: int
    route: str
    output_tokens: int
    headers: dict[str, str] = field(repr=False)
    body: bytes = field(repr=False)
    faults: frozenset[Fault] = frozenset()
    text: str | None = field(default=None, repr=False)

    def checked(self, reply: Reply, api: Api, *, keep_text: bool) -> "Answer":
        body = msgspec.json.decode(self.body)
        forced = body.get("ignore_eos") is True or body.get("min_tokens") == self.output_tokens
        faults = faults_of(reply, api.answer_format(body), forced_tokens=self.output_tokens if forced else None)
        calls = (f"{''.join(call.name)}({''.join(call.arguments)})" for call in reply.tool_calls.values())
        text = "".join([*reply.reasoning, *(reply.text or ()), *calls]) if keep_text else None
        return replace(self, faults=frozenset(faults), text=text)


class AnswerSample:
    def __init__(self, plan: Plan, server: Server, sampling: Sampling) -> None:
        """A simulated server's text means nothing, so none of it is taken."""
        # Only a text's answer is checked, and only the main endpoint's.
        of_text = plan.is_text
        if server.others:
            endpoints, which = plan.by_endpoint()
            of_text &= np.array([each == server.endpoints[0] for each in endpoints])[which]
        measured, self._api, self._keep_text = np.flatnonzero(plan.measured & of_text), server.api, sampling.keep_text
        room = _MOST_BODY_BYTES / _BYTES_A_TOKEN / plan.rows["input_tokens"].mean()
        size = 0 if server.identity.simulated else min(sampling.answers, math.ceil(room), len(measured))
        # At random, since a stride could fall in step with a file of requests or a round of replicas.
        self.chosen = frozenset(np.random.default_rng(0).choice(measured, size, replace=False).tolist())
        self._ids = plan.column("request_id") if plan.is_shard else np.arange(len(plan.rows))
        self._sent: dict[int, tuple[Answer, Reply]] = {}
        self._bytes = 0

    def add(self, exchange: Exchange, output_tokens: int) -> None:
        i, body = exchange.request_id, exchange.body
        if self._bytes < 2 * _MOST_BODY_BYTES:  # images are larger than their tokens suggest
            self._bytes += len(body)
            answer = Answer(
                int(self._ids[i]), exchange.url_index, exchange.route, output_tokens, exchange.headers, body
            )
            self._sent[i] = answer, exchange.reply

    def checked(self) -> list[Answer]:
        succeeded = (each for each in self._sent.values() if each[1].outcome is Outcome.OK)
        return [answer.checked(reply, self._api, keep_text=self._keep_text) for answer, reply in succeeded]


def ask_again(server: Server, answers: Iterator[Answer], until: float, *, keep_text: bool) -> Iterator[Answer]:
    """Sends their requests one at a time, until one fails or `time.monotonic` reaches `until`."""
    link = server.link
    with link.client(link.timeout_s) as client, suppress(httpx.HTTPError):
        for answer in answers:
            if (left_s := until - time.monotonic()) <= 0:
                return
            url, tokens = link.addresses[answer.url_index].url(answer.route), answer.output_tokens
            reply = Reply(server.api.decoder, tokens, keep_text=True, overruns=server.overruns(tokens))
            with client.stream("POST", url, content=answer.body, headers=answer.headers, timeout=left_s) as response:
                reply.begin(response.status_code, response.headers.raw)
                for data in response.iter_raw():
                    reply.feed(data, 0.0)
                    if reply.outcome or reply.done or time.monotonic() > until:
                        break
            reply.end(0.0)
            if reply.outcome is not Outcome.OK:
                return
            yield answer.checked(reply, server.api, keep_text=keep_text)
