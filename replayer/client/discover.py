"""Ask a server what it is: its dialect, its model and its context limit."""

import os
import ssl
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx
import msgspec

from replayer.client.address import Address
from replayer.client.dialects import DIALECTS
from replayer.client.link import Link, fetch
from replayer.client.reply import error_message
from replayer.core.errors import InputError, NoAnswerError, suggest
from replayer.core.settings import Target
from replayer.core.text import printable
from replayer.core.units import parse_duration


@dataclass(frozen=True)
class Identity:
    address: Address  # with the one layout under which it listed its models, if it did
    dialect: str
    model: str
    context_tokens: int | None
    simulated: bool
    version: str | None
    models: tuple[str, ...]  # all that it lists
    slots: int | None
    priority_sign: int  # as in Dialect, after what the server says of its own settings
    priority_note: str | None  # for a workload that has priorities
    ready_s: float | None  # how long it took to answer, if it was not ready at first
    notes: tuple[str, ...] = ()


def unreachable(link: Link, address: Address, error: Exception) -> NoAnswerError:
    cause = link.scrub(str(error) or type(error).__name__)
    advice = "Check --url and that the server is up, or let it start with --wait 5m."
    if "CERTIFICATE_VERIFY_FAILED" in cause:
        advice = "If the server has a private certificate authority, name its file with --ca-file."
    elif "SSL" in cause or isinstance(error, ssl.SSLError):
        advice = "Check whether the server speaks https or http."
    return NoAnswerError(f"Cannot reach {address}: {cause}. {advice}")


def check_access(link: Link, address: Address, status: int | None, message: str) -> None:
    """Raise for the statuses that mean a wrong key or address, whatever was asked."""
    if status in (401, 403):
        if link.headers.keys() & {"authorization", "api-key"}:
            advice = "Check the key that was sent: that in REPLAYER_API_KEY, or the one from --api-key-env or --header."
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

    def optional(route: str) -> dict[str, Any]:
        try:
            status, body = fetch(client, address.url(route))
        except httpx.HTTPError:
            return {}
        return _object(body) if status == 200 else {}

    owner = next(iter(models.values()), {}).get("owned_by")
    dialect: str = target.dialect
    if dialect == "auto" and owner in ("vllm", "sglang", "llamacpp"):
        dialect = owner
    info = optional("/info") if dialect in ("auto", "tgi") else {}
    if dialect == "auto" and ("router" in info or target.api == "generate"):
        dialect = "tgi"
    ollama = optional("/api/version") if dialect in ("auto", "ollama") else {}
    if dialect == "auto":  # other programs have one of Ollama's routes
        dialect = "ollama" if "version" in ollama and "models" in optional("/api/ps") else "openai"
    if not models and isinstance(info.get("model_id"), str):
        models = {info["model_id"]: {}}

    asked = target.model or next((name for name in wanted if name in models), address.deployment)
    model, notes = _choose_model(list(models), asked, address, strict=dialect not in ("openai", "ollama"))
    entry = models.get(model, {})
    # A LoRA adapter has the limit of the model under it.
    context, version = entry.get("max_model_len") or models.get(str(entry.get("parent")), {}).get("max_model_len"), None
    slots, settings = None, {}
    if dialect == "tgi":
        context, version = info.get("max_total_tokens"), info.get("version")
        most_input = info.get("max_input_tokens") or info.get("max_input_length")
        if isinstance(most_input, int) and isinstance(context, int) and most_input < context - 1:
            notes += (f"TGI takes prompts of {most_input:,} tokens at most. Longer ones are sent, and will fail.",)
    elif dialect == "llamacpp":
        props = optional("/props")
        usual, slots = props.get("default_generation_settings"), props.get("total_slots")
        context, version = usual.get("n_ctx") if isinstance(usual, dict) else None, props.get("build_info")
    elif dialect == "sglang":
        settings = optional("/server_info") or optional("/get_server_info")
        context, version = _sglang_context(settings, context), settings.get("version")
    elif dialect != "openai":
        version = (optional("/version") if dialect == "vllm" else ollama).get("version")
    priority_sign, priority_note = _priorities(dialect, settings)
    return Identity(
        address=address,
        priority_sign=priority_sign,
        priority_note=priority_note,
        dialect=dialect,
        model=model,
        context_tokens=target.context_tokens or (context if isinstance(context, int) and context > 0 else None),
        simulated=entry.get("simulated") is True,
        version=None if version is None else link.scrub(str(version)),
        models=tuple(models),
        slots=slots if isinstance(slots, int) else None,
        ready_s=ready_s,
        notes=notes,
    )


def _sglang_context(settings: dict[str, Any], listed: object) -> int | None:
    """A request must also fit in the KV pool. Older versions give only the longest prompt, which is 5 tokens less."""
    most_input = settings.get("max_req_input_len")
    limits = listed, settings.get("max_req_len") or (most_input + 5 if isinstance(most_input, int) else None)
    return min((limit for limit in limits if isinstance(limit, int)), default=None)


def _priorities(dialect: str, settings: dict[str, Any]) -> tuple[int, str | None]:
    sign = DIALECTS[dialect].priority_sign
    if not sign:
        return 0, f"The {dialect} dialect has no priorities, so every request is served alike."
    if dialect == "vllm":
        return sign, "vLLM ignores priorities unless it was started with --scheduling-policy priority."
    if settings.get("enable_priority_scheduling") is False:
        return 0, "SGLang ignores priorities, since it was started without --enable-priority-scheduling."
    return -sign if settings.get("schedule_low_priority_values_first") is True else sign, None


def _object(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError):
        return {}


def _models(
    client: httpx.Client, link: Link, address: Address, target: Target
) -> tuple[Address, dict[str, dict[str, Any]], float | None]:
    """Where it lists its models, what it lists, and how long that had to be waited for."""
    status, body, ready_s = _first_answer(client, link, address, parse_duration(target.wait, "--wait"))
    if status == 200 and (models := _listed(body)):
        return address.readings()[0], models, ready_s
    for other in address.readings()[1:2]:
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
            said = link.scrub(error_message(body))
            problem = NoAnswerError(f"{address} is not ready (HTTP {status}: {said}). Let it start with --wait 5m.")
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
