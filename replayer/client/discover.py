"""Ask a server what it is: its dialect, its model and its context limit."""

import ssl
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import httpx
import msgspec

from replayer.client.link import Address, Link, fetch
from replayer.client.reply import error_message
from replayer.core.errors import InputError, NoAnswerError, suggest
from replayer.core.settings import Target
from replayer.core.text import printable
from replayer.core.units import parse_duration


@dataclass(frozen=True)
class Identity:
    dialect: str
    model: str
    context_tokens: int | None
    simulated: bool
    version: str | None
    models: tuple[str, ...]  # all that it lists
    slots: int | None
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
        advice = "Check the key in" if "authorization" in link.headers else "Put its API key in"
        raise InputError(
            f"{address} refused access ({link.scrub(message)}). {advice} REPLAYER_API_KEY or OPENAI_API_KEY, "
            "or name another variable with --api-key-env."
        )
    if status == 407:
        raise InputError("The environment's proxy refused access (HTTP 407). Check the user and password in its URL.")
    if status is not None and 300 <= status < 400:
        raise InputError(f"{address} redirects (HTTP {status}), and redirects are not followed. Give the final --url.")


def identify(client: httpx.Client, link: Link, address: Address, target: Target, wanted: Iterable[str]) -> Identity:
    """With no --model, the first of the `wanted` models that the server lists is the default."""
    models, ready_s = _models(client, link, address, parse_duration(target.wait, "--wait"))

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
    if dialect == "auto":
        dialect = "tgi" if "router" in info or target.api == "generate" else "openai"
    if not models and isinstance(info.get("model_id"), str):
        models = {info["model_id"]: {}}

    asked = target.model or next((name for name in wanted if name in models), None)
    model, notes = _choose_model(list(models), asked, address, strict=dialect != "openai")
    entry = models.get(model, {})
    # A LoRA adapter has the limit of the model under it.
    context, version = entry.get("max_model_len") or models.get(str(entry.get("parent")), {}).get("max_model_len"), None
    slots = None
    if dialect == "tgi":
        context, version = info.get("max_total_tokens"), info.get("version")
        most_input = info.get("max_input_tokens") or info.get("max_input_length")
        if isinstance(most_input, int) and isinstance(context, int) and most_input < context - 1:
            notes += (f"TGI takes prompts of {most_input:,} tokens at most. Longer ones are sent, and will fail.",)
    elif dialect == "llamacpp":
        props = optional("/props")
        settings, slots = props.get("default_generation_settings"), props.get("total_slots")
        context, version = settings.get("n_ctx") if isinstance(settings, dict) else None, props.get("build_info")
    elif dialect != "openai":
        version = optional("/version" if dialect == "vllm" else "/server_info").get("version")
    return Identity(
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


def _object(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError):
        return {}


def _models(
    client: httpx.Client, link: Link, address: Address, wait_s: float
) -> tuple[dict[str, dict[str, Any]], float | None]:
    """What it lists, and how long that had to be waited for."""
    began, ready_s = time.monotonic(), None
    while True:
        try:
            status, body = fetch(client, address.url("/v1/models"))
        except httpx.HTTPError as error:
            problem = unreachable(link, address, error)
        else:
            if status not in (502, 503, 504):
                break
            said = link.scrub(error_message(body))
            problem = NoAnswerError(f"{address} is not ready (HTTP {status}: {said}). Let it start with --wait 5m.")
        if time.monotonic() >= began + wait_s:
            raise problem
        time.sleep(0.25)
        ready_s = time.monotonic() - began
    check_access(link, address, status, f"HTTP {status}: {error_message(body)}")
    listed = _object(body).get("data")
    if status != 200 or not isinstance(listed, list):
        return {}, ready_s
    return {each["id"]: each for each in listed if isinstance(each, dict) and isinstance(each.get("id"), str)}, ready_s


def _choose_model(
    names: list[str], asked: str | None, address: Address, *, strict: bool
) -> tuple[str, tuple[str, ...]]:
    shown = [printable(name, 100) for name in names[:20]]
    if asked is None:
        if len(names) == 1:
            return names[0], ()
        if names:
            raise InputError(f"{address} serves {len(names)} models. Name one with --model: {', '.join(shown)}.")
        raise InputError(f"{address}/v1/models lists no model. Check --url, or name the model with --model.")
    if asked in names or not names:
        return asked, ()
    problem = f"{address} does not list the model {asked!r}. {suggest(asked, shown)}"
    if strict:  # TGI and llama.cpp would answer with another model and say nothing
        raise InputError(problem)
    return asked, (problem,)  # gateways serve more than they list, so a trial request decides
