"""Get ready to load a server: a few trial requests find the fields it takes and how it counts a prompt."""

import random
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated

import httpx
import msgspec
import numpy as np

from replayer.client import realtime
from replayer.client.address import Address
from replayer.client.contents import Media
from replayer.client.discover import Identity, check_access, identify, least_count, unreachable
from replayer.client.echo import without_echo
from replayer.client.fetching import FETCH_TIMEOUT_S, fetch
from replayer.client.link import Link, chosen_api
from replayer.client.passages import with_text
from replayer.client.tokenizer import FEWEST_WORDS, local_counting, local_ids, with_chat_template
from replayer.core.errors import InputError
from replayer.core.kinds import AUDIO, Endpoint
from replayer.core.outcome import Outcome
from replayer.core.settings import Target
from replayer.core.tables import Ints, Plan
from replayer.protocols import APIS
from replayer.protocols.api import Api
from replayer.protocols.realtime import Realtime
from replayer.protocols.reply import QUOTING_OUTCOMES, Reply
from replayer.protocols.servers import SERVERS
from replayer.workload.corpus import read_corpus
from replayer.workload.prompts import TokenCounting, single_token_words
from replayer.workload.words import WORDS

_TRIAL_WORDS = 8
_TRIAL_TIMEOUT_S = 120.0
_SLOW_PREFILL_S = 1.0  # for the longest trial. Counting passages by trial requests would take ten times that.
_LEAST_LENGTHS = (16, 256)  # to try where a server refuses to give one token, and does not say what it wants
_LOST_WITHOUT = {
    "stream_options": "streams may carry no token counts",
    "ignore_eos": "answers may be shorter than planned",
    "priority": "it will treat every request alike",
    "min_tokens": "some tokens may stream as no text",
    "encoding_format": "vectors come as decimal numbers",
    "response_format": "it may ignore JSON schemas",
}

SendTrial = Callable[[Api, bytes], Reply]
_Id = Annotated[int, msgspec.Meta(ge=0, le=sys.maxunicode)]


class _Tokens(msgspec.Struct):
    tokens: list[_Id]


class _Token(msgspec.Struct):  # TGI gives a list of these
    id: _Id


@dataclass(frozen=True)
class Server:
    link: Link
    identity: Identity
    api: Api
    counting: TokenCounting
    models: dict[str, str]  # for the plan's `model` labels that do not go to the default model
    trials: int  # one-token requests sent before the run
    trial_latencies_s: tuple[float, ...]  # of those that succeeded
    notes: tuple[str, ...]
    public_prompts: bool = False  # all are Python's own text, and none is the user's
    # Only the main endpoint's has these. Its own endpoint is the first.
    endpoints: tuple[Endpoint, ...] = ()
    others: tuple["Server", ...] = ()
    media: Media = field(default_factory=Media)

    @property
    def every(self) -> tuple["Server", ...]:
        return self, *self.others

    def describe(self) -> str:
        return f"Server for {self.api.name}: {self.api.model} at {self.link.addresses[0]} ({self.identity.dialect})."

    @property
    def idle_latency_s(self) -> float:
        return min(self.trial_latencies_s, default=0.0)

    def overruns(self, output_tokens: int) -> bool:
        """Whether it would generate more than this if asked for it, so that the client has to hang up."""
        size = SERVERS[self.identity.dialect].round_tokens
        return 0 < size < output_tokens and output_tokens % size > 0

    def trial_latency_s(self, timeout_s: float = _TRIAL_TIMEOUT_S) -> float | None:
        """How long the slowest address takes over the smallest request, up to a timeout. None if any fails."""
        with self.link.client(FETCH_TIMEOUT_S) as client, suppress(httpx.HTTPError):
            replies = [_trial(client, self.link, a, self.api, _trial_text(), timeout_s) for a in self.link.addresses]
            if all(reply.outcome in (Outcome.OK, Outcome.TIMEOUT) for reply in replies):
                return max(reply.end_at or 0.0 for reply in replies)
        return None


def connect(link: Link, target: Target, plan: Plan, timeout_s: float | None = None, seed: int = 0) -> Server:
    """`plan` says what will be needed: which models, and whether priorities and chat histories.

    No trial request is given longer than `timeout_s`. The `seed` chooses the text of generated prompts.
    """
    chosen = chosen_api(target, link.addresses)
    alike = [api for api in APIS.values() if api is chosen or (api.generates_text and chosen.generates_text)]
    if own := [name for name in target.extra_body if any(name in api.planned_fields for api in alike)]:
        raise InputError(f"--extra-body cannot set {own[0]!r}: the workload and the other flags decide it.")
    try:
        msgspec.json.encode(target.extra_body)
    except (TypeError, ValueError) as error:
        raise InputError(f"--extra-body cannot be sent as JSON: {error}.") from None
    target = msgspec.structs.replace(target, api=chosen.name)
    trial_s = timeout_s or _TRIAL_TIMEOUT_S
    longest_tokens = int(generated_tokens(plan).max(initial=0))
    corpus = read_corpus(plan.text, longest_tokens) if longest_tokens and plan.text != "random" else None
    with link.client(FETCH_TIMEOUT_S) as client:
        labels = plan.rows["model"].dropna().unique().tolist()
        wanted = [plan.models.get(label, label) for label in labels]
        identities = [identify(client, link, address, target, wanted) for address in link.addresses]
        identity = _common_identity(identities, link)
        plainest = APIS[target.api](identity.model, target.extra_body, APIS[target.api].length_fields[0])
        located = [_find_layout(client, link, each.address, plainest, trial_s) for each in identities]
        link = replace(link, addresses=tuple(address for address, _ in located))
        trials = [reply for _, replies in located for reply in replies]
        in_api = SERVERS[identity.dialect].in_api(target.api)
        counting = local_counting(target.tokenizer) if target.tokenizer else None

        def send(api: Api, prompt: bytes, address: Address = link.addresses[0]) -> Reply:
            with _reaching(link, address):
                reply = _trial(client, link, address, api, prompt, trial_s)
            trials.append(reply)
            if api.name == "realtime" and reply.status == 403 and not link.headers.get("authorization"):
                reply.status = 404  # as ASGI servers refuse a WebSocket that they have no route for
            check_access(link, address, reply.status, reply.error or "")
            if reply.encoding:
                raise InputError(f"{address} cannot be measured: {link.scrub(reply.error or '')}.")
            # A web site that answers every path with its front page lists no model either.
            if reply.status in (404, 405, 501) or (reply.outcome is Outcome.MALFORMED and not identity.models):
                route = address.route(api.stream_route)
                raise InputError(
                    f"{address}{route} did not serve the model {api.model!r} "
                    f"({link.scrub(reply.error or '')}). Check --url, --model and --api."
                )
            return reply

        extras = ["stream_options", "encoding_format", *in_api.fields]
        if plan.ranks and identity.priority_sign:
            extras.append("priority")
        optional = tuple(name for name in extras if name in plainest.optional_fields and name not in target.extra_body)
        api, first, notes = _accepted_fields(send, link, replace(plainest, optional=optional))
        for address in link.addresses[1:]:
            send(api, _trial_text(), address)
        models, model_notes = _models(plan, labels, identity, forced=target.model is not None)
        for name in set(models.values()) - set(identity.models):
            send(replace(api, model=name), _trial_text())
        counting = (
            counting
            or (None if api.name in AUDIO else _route_counting(client, link.addresses[0], identity))
            or TokenCounting()
        )
        cold = len(trials)
        if first.outcome is Outcome.OK:
            if api.name not in AUDIO:
                counting = _calibrated(
                    counting, lambda text: send(api, text.encode()).prompt_tokens, identity.context_tokens
                )
            if "history" in plan.rows and api.has_chat_template and counting.from_usage:
                counting = _with_turns(counting, api, lambda text: send(api, text).prompt_tokens)
        else:
            notes.append(f"A trial request failed ({link.scrub(first.error or '')}). The run goes ahead.")
        if target.tokenizer and api.has_chat_template and not counting.from_usage:
            counting = with_chat_template(counting, target.tokenizer)
        counting = replace(counting, seed=seed)
        if corpus:
            most_tokens = identity.max_input_tokens or identity.context_tokens
            warm_s = [reply.end_at or 0.0 for reply in trials[cold:]] or [0.0]
            counting, text_notes = with_text(
                counting,
                corpus,
                partial(_route_ids, client, link.addresses[0], identity),
                partial(local_ids, target.tokenizer) if target.tokenizer else None,
                lambda text: send(api, text).prompt_tokens,
                longest_tokens=min(longest_tokens, (most_tokens or longest_tokens + 1) - 1),
                is_slow=max(warm_s) - min(warm_s) > _SLOW_PREFILL_S,
            )
            notes += text_notes if api.generates_text else []
    if not counting.from_usage and api.name not in AUDIO:
        notes.append("The server reports no usable prompt_tokens, so prompt lengths could not be checked in advance.")
    if api.generates_text:
        notes += _length_notes(api, identity, int(plan.rows["output_tokens"].min()))
    if plan.ranks and identity.priority_note:
        notes.append(identity.priority_note)
    every_note = *link.notes, *identity.notes, *notes, *model_notes
    latencies_s = tuple(reply.end_at for reply in trials if reply.outcome is Outcome.OK and reply.end_at)
    public = plan.text in ("prose", "code") and counting.passages is not None and not len(plan.texts)
    public = public and not any(content.batches for content in plan.contents.values())
    return Server(link, identity, api, counting, models, len(trials), latencies_s, every_note, public)


def generated_tokens(plan: Plan) -> Ints:
    """The longest text that has to be generated for each request."""
    prompts: Ints = (plan.column("input_tokens") - plan.column("media_tokens")) * (plan.column("text") < 0)
    if "items" not in plan.rows:
        return prompts
    texts: Ints = plan.column("longest_tokens") * (plan.column("content") < 0)
    return np.where(plan.column("items") > 0, texts, prompts)


def _length_notes(api: Api, identity: Identity, shortest_tokens: int) -> Iterator[str]:
    in_api = SERVERS[identity.dialect].in_api(api.name)
    if api.pin_field not in in_api.fields:
        yield "This server has no way to force an output length in this API, so answers may be shorter than planned."
    elif api.answer_format({}).has_grammar:
        yield "--extra-body has a grammar or tools, so lengths are not forced and answers may be shorter."
    if in_api.note and not identity.simulated:
        yield in_api.note
    if shortest_tokens < api.least_tokens:
        yield f"The server refuses outputs under {api.least_tokens} tokens, so shorter ones are raised to that."


def _find_layout(
    client: httpx.Client, link: Link, address: Address, api: Api, timeout_s: float
) -> tuple[Address, list[Reply]]:
    """The layout of the URL under which requests are served, and the trial requests that it took to find."""
    candidates, forbidden, replies = address.candidates(), [], []
    if len(candidates) == 1:
        return address, []
    for candidate in candidates:
        with _reaching(link, address):
            replies.append(reply := _trial(client, link, candidate, api, _trial_text(), timeout_s))
        if reply.status in (401, 403):
            forbidden.append(candidate)
        elif reply.status not in (404, 405, 501) and reply.outcome is not Outcome.MALFORMED:
            return candidate, replies
    return [*forbidden, *candidates][0], replies


def _models(plan: Plan, labels: list[str], identity: Identity, *, forced: bool) -> tuple[dict[str, str], list[str]]:
    """A label goes to the model that the scenario names for it; else, with no --model, to a listed one of its name."""
    if identity.simulated:  # it has the one model, whatever the scenario's real server has
        return {}, []
    own = {label: label for label in labels if label in identity.models and not forced}
    models = own | {label: plan.models[label] for label in labels if label in plan.models}
    rest = [label for label in labels if label not in models and label != identity.model]
    if not rest:
        return models, []
    names = ", ".join(rest[:5]) + (" and others" if len(rest) > 5 else "")
    advice = "To send them elsewhere, map them under 'models' in the scenario."
    return models, [f"Requests for the model {names} go to {identity.model}. {advice}"]


def _with_turns(counting: TokenCounting, api: Api, usage: Callable[[bytes], int | None]) -> TokenCounting:
    first, answer, second = (word.encode() for word in counting.words[:3])
    counted = usage(first + api.between_turns(answer) + second)
    plain = counting.template_tokens + 3 * counting.tokens_per_word
    return replace(counting, turn_tokens=counted - plain) if counted else counting


@contextmanager
def _reaching(link: Link, address: Address) -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise unreachable(link, address, error) from None


def _common_identity(identities: list[Identity], link: Link) -> Identity:
    first = identities[0]
    for address, other in zip(link.addresses, identities, strict=True):
        if (other.model, other.dialect, other.simulated) != (first.model, first.dialect, first.simulated):
            raise InputError(
                f"{address} ({other.dialect}, {other.model!r}) differs from {link.addresses[0]} "
                f"({first.dialect}, {first.model!r}). Several URLs must be replicas of one server."
            )
    return replace(
        first,
        context_tokens=least_count(*(each.context_tokens for each in identities)),
        max_input_tokens=least_count(*(each.max_input_tokens for each in identities)),
    )


def _trial_text() -> bytes:
    return " ".join(random.sample(WORDS, _TRIAL_WORDS)).encode()


def _trial(client: httpx.Client, link: Link, address: Address, api: Api, prompt: bytes, timeout_s: float) -> Reply:
    """Ask for one token, or the fewest that the server gives. The reply's times count from the sending."""
    timeout_s = min(link.timeout_s, timeout_s, _TRIAL_TIMEOUT_S)
    if isinstance(api, Realtime):
        return realtime.trial(link, address, api, timeout_s)
    (route, body, headers), reply, started = api.trial(prompt), Reply(api.decoder, 1), time.perf_counter()
    try:
        with client.stream("POST", address.url(route), content=body, headers=headers, timeout=timeout_s) as response:
            reply.begin(response.status_code, response.headers.raw)
            for data in response.iter_raw():
                reply.feed(data, time.perf_counter() - started)
                if time.perf_counter() - started > timeout_s:
                    raise httpx.ReadTimeout("")
                if reply.outcome or reply.done:
                    break
    except httpx.ReadTimeout:
        reply.fail(Outcome.TIMEOUT, "timed out", timeout_s)
    except (httpx.ReadError, httpx.RemoteProtocolError):
        reply.end(time.perf_counter() - started, broken=True)
    reply.end(time.perf_counter() - started)
    reply.error = reply.error and without_echo(link.scrub(reply.error), b"[]" if headers else body)
    return reply


def _accepted_fields(send: SendTrial, link: Link, wanted: Api) -> tuple[Api, Reply, list[str]]:
    """As much of `wanted` as the server takes, its answer to that, and what had to go."""

    def refused(reply: Reply) -> bool:
        # Gateways pass a refusal on as a 500, or inside a stream. Then only the field's name gives it away.
        named = any(name in (reply.error or "") for name in (*wanted.optional, wanted.length_field) if name)
        return reply.status in (400, 422) or (named and reply.outcome in QUOTING_OUTCOMES)

    first = send(wanted, _trial_text())
    if not refused(first):
        return wanted, first, []
    api, answer = _accepted_length(send, link, replace(wanted, optional=()), refused)
    notes = []
    for name in wanted.optional:
        fuller = replace(api, optional=(*api.optional, name))
        if refused(reply := send(fuller, _trial_text())):
            lost = _LOST_WITHOUT["ignore_eos" if name == api.pin_field else name]
            notes.append(f"The server rejects {name}, so it is left out: {lost}.")
        else:
            api, answer = fuller, reply
    return api, answer, notes


def _accepted_length(send: SendTrial, link: Link, plainest: Api, refused: Callable[[Reply], bool]) -> tuple[Api, Reply]:
    """Servers differ in what they call the output length, and in the least that it may be."""
    variants, errors = [replace(plainest, length_field=name) for name in plainest.length_fields], []
    for api in variants:
        if not refused(answer := send(api, _trial_text())):
            return api, answer
        errors.append((answer.error or "").removeprefix(f"HTTP {answer.status}: "))
    named = sorted({int(number) for number in re.findall(r"\b\d{1,3}\b", " ".join(errors))} - {0, 1})
    for least_tokens in sorted({*named[:3], *_LEAST_LENGTHS}) if plainest.generates_text else ():
        for api in (replace(each, least_tokens=least_tokens) for each in variants):
            if not refused(answer := send(api, _trial_text())):
                return api, answer
    advice = "Check --extra-body." if plainest.extra_body else "Check --model, or try another --api."
    raise InputError(f"{link.addresses[0]} refuses even the plainest request ({errors[0]}). {advice}")


def _route_counting(client: httpx.Client, address: Address, identity: Identity) -> TokenCounting | None:
    tokenize = SERVERS[identity.dialect].tokenize
    if tokenize is None:
        return None

    def count(text: str) -> int:
        status, answer = fetch(client, address.url(tokenize.route), tokenize.body(identity.model, text))
        if status != 200:
            raise LookupError(status)
        return int(tokenize.count(msgspec.json.decode(answer)))

    # A gateway may hide the route, or answer it with anything at all.
    with suppress(httpx.HTTPError, msgspec.DecodeError, LookupError, TypeError, ValueError):
        words = single_token_words(count, WORDS, most_calls=200)
        if len(words) >= FEWEST_WORDS:
            return TokenCounting(words, method="tokenize route")
    return None


def _route_ids(client: httpx.Client, address: Address, identity: Identity, text: str) -> list[int]:
    if tokenize := SERVERS[identity.dialect].tokenize:
        with suppress(httpx.HTTPError, msgspec.DecodeError):
            _, answer = fetch(client, address.url(tokenize.route), tokenize.body(identity.model, text))
            found = msgspec.json.decode(answer, type=_Tokens | list[_Token])
            return list(found.tokens if isinstance(found, _Tokens) else (token.id for token in found))
    raise LookupError("The server has no tokenize route that gives ids.")


def _calibrated(
    counting: TokenCounting, usage: Callable[[str], int | None], context_tokens: int | None
) -> TokenCounting:
    """Let the server's own count settle the template's cost: it may not be the template that the tokenizer ships."""
    most = max(2 * _TRIAL_WORDS, (context_tokens or 1 << 20) // 2)
    words = tuple(random.sample(counting.words[:most], min(most, len(counting.words))))
    short = usage(" ".join(words[:_TRIAL_WORDS]))
    if short is None:
        return counting
    long = usage(" ".join(reversed(words)))
    if long is None and len(words) > 4 * _TRIAL_WORDS:  # the context may be small, and not stated
        words = words[: 4 * _TRIAL_WORDS]
        long = usage(" ".join(reversed(words)))
    if long is None or long <= short:
        return counting
    method = "usage" if counting.method == "assumed" else f"{counting.method} and usage"
    tokens_per_word = (long - short) / (len(words) - _TRIAL_WORDS)
    if 1 < tokens_per_word < 1.1:  # a few odd words: worth finding, to be exact
        even = single_token_words(lambda text: usage(text) or 0, words, most_calls=40)
        if len(even) >= FEWEST_WORDS and (exact := usage(" ".join(even[:_TRIAL_WORDS]))):
            return TokenCounting(even, exact - _TRIAL_WORDS, 1, method, from_usage=True)
    return TokenCounting(words, short - _TRIAL_WORDS * tokens_per_word, tokens_per_word, method, from_usage=True)
