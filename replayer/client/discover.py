"""Ask a server what it is: its dialect, its model and its context limit."""

import os
import ssl
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import httpx
import msgspec

from replayer.client.address import Address
from replayer.client.fetching import fetch
from replayer.client.link import Link
from replayer.core.errors import InputError, NoAnswerError, suggest
from replayer.core.settings import Target
from replayer.core.text import printable
from replayer.protocols.reply import error_message
from replayer.protocols.servers import SERVERS, recognise


@dataclass(frozen=True)
class Identity:
    address: Address  # with the one layout under which it listed its models, if it did
    dialect: str
    model: str
    context_tokens: int | None
    max_input_tokens: int | None
    simulated: bool
    version: str | None
    models: tuple[str, ...]  # all that it lists
    slots: int | None
    priority_sign: int  # 1 if the lowest priority is served first, -1 if the highest, 0 if it takes none
    priority_note: str | None  # for a workload that has priorities
    ready_s: float | None  # how long it took to answer, if it was not ready at first
    notes: tuple[str, ...] = ()


def unreachable(link: Link, address: Address, error: Exception) -> NoAnswerError:
    cause = link.scrub(str(error) or type(error).__name__)
    advice = "Check --url and that the server is up, or add --wait 5m to wait for it."
    if "CERTIFICATE_VERIFY_FAILED" in cause:
        advice = "If the server has a private certificate authority, name its file with --ca-file."
    elif "SSL" in cause or isinstance(error, ssl.SSLError):
        advice = "Check whether the server speaks https or http."
    return NoAnswerError(f"Cannot reach {address}: {cause}. {advice}")


def check_access(link: Link, address: Address, status: int | None, message: str) -> None:
    """Raise for the statuses that mean a wrong key or address, whatever was asked."""
    if status in (401, 403):
        if not link.keyed:
            advice = "A client's own url gets only that client's 'headers', such as Authorization: Bearer ${KEY}."
        elif link.headers.keys() & {"authorization", "api-key", "x-api-key"}:
            advice = "A key was sent. Check the one in REPLAYER_API_KEY, --api-key-env or --header."
        else:
            advice = "No key was sent. Put it in REPLAYER_API_KEY, or name its variable with --api-key-env."
            if os.environ.get("OPENAI_API_KEY"):
                advice += " OPENAI_API_KEY goes to this address only if you add --api-key-env OPENAI_API_KEY."
        raise InputError(f"{address} refused access ({link.scrub(message)}). {advice}")
    if status == 407:
        raise InputError("The environment's proxy refused access (HTTP 407). Check the user and password in its URL.")
    if status is not None and 300 <= status < 400:
        raise InputError(f"{address} redirects (HTTP {status}), and redirects are not followed. Give the final --url.")


def identify(client: httpx.Client, link: Link, address: Address, target: Target, wanted: Iterable[str]) -> Identity:
    """With no --model, the first of the `wanted` models that the server lists is the default."""
    address, models, ready_s = _models(client, link, address, target)

    @cache
    def get(route: str) -> dict[str, Any]:
        try:
            status, body = fetch(client, address.url(route))
        except httpx.HTTPError:
            return {}
        return _object(body) if status == 200 else {}

    owner = next(iter(models.values()), {}).get("owned_by")
    profile = recognise(owner, target.api, get) if target.dialect == "auto" else SERVERS[target.dialect]
    if not models and isinstance(unlisted := profile.unlisted_model(get), str):
        models = {unlisted: {}}
    asked = target.model or next((name for name in wanted if name in models), address.deployment)
    model, notes = _choose_model(list(models), asked, address, strict=profile.lists_every_model)
    entry, info = models.get(model, {}), profile.describe(get)
    # A LoRA adapter has the limit of the model under it.
    listed_context = entry.get("max_model_len") or models.get(str(entry.get("parent")), {}).get("max_model_len")
    context_tokens = target.context_tokens or least_count(listed_context, info.context_tokens)
    max_input_tokens = least_count(info.max_input_tokens)
    if max_input_tokens and context_tokens and max_input_tokens >= context_tokens - 1:
        max_input_tokens = None  # the context, which must also hold an output token, is the only limit
    return Identity(
        address=address,
        dialect=profile.name,
        model=model,
        context_tokens=context_tokens,
        max_input_tokens=max_input_tokens,
        simulated=entry.get("simulated") is True,
        version=None if info.version is None else link.scrub(str(info.version)),
        models=tuple(models),
        slots=least_count(info.slots),
        priority_sign=info.priority_sign,
        priority_note=info.priority_note,
        ready_s=ready_s,
        notes=notes,
    )


def least_count(*values: object) -> int | None:
    """The least of those that are whole numbers above zero."""
    return min((value for value in values if isinstance(value, int) and value > 0), default=None)


def _object(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError):
        return {}


def _models(
    client: httpx.Client, link: Link, address: Address, target: Target
) -> tuple[Address, dict[str, dict[str, Any]], float | None]:
    """Where it lists its models, what it lists, and how long that had to be waited for."""
    status, body, ready_s = _first_answer(client, link, address, target.wait_s)
    if status == 200 and (models := _listed(body)):
        return address.candidates()[0], models, ready_s
    for other in address.candidates()[1:2]:
        with suppress(httpx.HTTPError):
            if models := _listed(fetch(client, other.url("/v1/models"))[1]):
                return other, models, ready_s
    # Gateways forbid the routes that they lack, and a key may be for completions alone. A trial request will tell.
    if status not in (401, 403) or not (target.model or address.deployment):
        check_access(link, address, status, f"HTTP {status}: {error_message(body)}")
    return address, {}, ready_s


def _listed(body: bytes) -> dict[str, dict[str, Any]]:
    listed = _object(body).get("data")
    entries = listed if isinstance(listed, list) else []
    return {each["id"]: each for each in entries if isinstance(each, dict) and isinstance(each.get("id"), str)}


def _first_answer(client: httpx.Client, link: Link, address: Address, wait_s: float) -> tuple[int, bytes, float | None]:
    began, ready_s = time.monotonic(), None
    while True:
        try:
            status, body = fetch(client, address.url("/v1/models"))
        except httpx.HTTPError as error:
            problem = unreachable(link, address, error)
        else:
            if status not in (502, 503, 504):
                return status, body, ready_s
            message = link.scrub(error_message(body))
            problem = NoAnswerError(f"{address} is not ready (HTTP {status}: {message}). Add --wait 5m to wait for it.")
        if time.monotonic() >= began + wait_s:
            raise problem
        time.sleep(0.25)
        ready_s = time.monotonic() - began


def _choose_model(
    names: list[str], asked: str | None, address: Address, *, strict: bool
) -> tuple[str, tuple[str, ...]]:
    shown = [printable(name, 100) for name in names[:20]]
    if asked is None:
        if len(names) == 1:
            return names[0], ()
        if names:
            raise InputError(f"{address} serves {len(names)} models. Name one with --model: {', '.join(shown)}.")
        raise InputError(f"{address} lists no model. Check --url, or name the model with --model.")
    if asked in names or not names:
        return asked, ()
    problem = f"{address} does not list the model {asked!r}. {suggest(asked, shown)}"
    if strict:  # TGI and llama.cpp would answer with another model and say nothing
        raise InputError(problem)
    return asked, (problem,)  # gateways serve more than they list, so a trial request decides
