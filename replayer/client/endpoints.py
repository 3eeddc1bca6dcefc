"""A plan whose clients have APIs or servers of their own: each is made ready as the main one is."""

from dataclasses import replace

import numpy as np
from msgspec import structs

from replayer.client.address import parse_address
from replayer.client.contents import prepare_media
from replayer.client.link import chosen_api, make_link
from replayer.client.own_bodies import added_fields
from replayer.client.server import Server, connect
from replayer.core.errors import InputError
from replayer.core.kinds import Endpoint
from replayer.core.settings import Target
from replayer.core.tables import Plan


def needs_simulator(plan: Plan) -> bool:
    """Whether any request has no server, where there is no --url."""
    endpoints, which = plan.by_endpoint()
    unaddressed = [each for each in endpoints if each.url is None]
    if plan.column("images")[np.array([each.url is None for each in endpoints])[which]].any():
        raise InputError("The simulated server takes no images. Name a server with --url, or add --virtual.")
    for kind in (each.kind for each in unaddressed if each.kind):
        virtual = "" if kind == "realtime" else ", or add --virtual"
        raise InputError(f"The simulated server has no {kind} API. Name a server with --url{virtual}.")
    return bool(unaddressed)


def connect_all(target: Target, plan: Plan, trial_timeout_s: float | None, seed: int, *, embedded: bool) -> Server:
    """The main endpoint's server, which holds the others. Bad media are refused before any server is touched."""
    media, (endpoints, which) = prepare_media(plan, seed, target.timeout_s), plan.by_endpoint()
    servers = {}
    for number, endpoint in enumerate(endpoints):
        own, part = _own_target(target, endpoint, is_main=not number), plan
        if endpoints[1:]:
            part = replace(plan, rows=plan.rows[which == number].reset_index(drop=True))
        keyed = endpoint.url is None or (not embedded and _is_among(endpoint.url, target.urls))
        owner = None if keyed else str(part.rows["client"].iloc[0])
        link = make_link(own, plan.headers, embedded=embedded and endpoint.url is None, owner=owner)
        api = chosen_api(own, link.addresses)
        if api.generates_text == bool(endpoint.kind):
            raise InputError(
                f"{link.addresses[0]} is named with the route of {api.name}. Set that as its client's 'api'."
            )
        if api.name != "chat" and part.column("images").any():
            raise InputError(f"Images are sent in the chat API only, not in {api.name}. Use that, or leave them out.")
        if api.generates_text:  # so that a bad row is named before any trial request
            added_fields(part, api("", {}, api.length_fields[0]))
        servers[endpoint] = connect(link, own, part, trial_timeout_s, seed)
        if number:
            _check_lengths(servers[endpoint], part)
    main, *others = servers.values()
    notes = [note for each in others for note in (each.describe(), *each.notes)]
    every_note = tuple(dict.fromkeys((*main.notes, *notes)))
    return replace(main, media=media, endpoints=tuple(servers), others=tuple(others), notes=every_note)


def _is_among(url: str, urls: tuple[str, ...]) -> bool:
    return parse_address(url, "A client's url").origin in [parse_address(each).origin for each in urls]


def _own_target(target: Target, endpoint: Endpoint, *, is_main: bool) -> Target:
    """The flags that describe a model are for the main endpoint alone."""
    if not is_main:
        plain = Target()
        names = ("model", "tokenizer", "dialect", "context_tokens", "extra_body", *(("api",) if endpoint.url else ()))
        target = structs.replace(target, **{name: getattr(plain, name) for name in names})
    urls = (endpoint.url,) if endpoint.url else target.urls
    return structs.replace(target, urls=urls, api=endpoint.api or target.api, model=endpoint.model or target.model)


def _check_lengths(server: Server, part: Plan) -> None:
    """--too-long goes by the main endpoint's limits."""
    texts = part.column("input_tokens") - part.column("media_tokens") + part.column("output_tokens")
    lengths = np.where(part.column("items") > 0, part.column("longest_tokens"), texts)
    if (limit := server.identity.context_tokens) and lengths.max() > limit:
        raise InputError(
            f"The client {part.rows['client'][int(lengths.argmax())]!r} has a text of {lengths.max():,} tokens, and "
            f"{server.link.addresses[0]} takes {limit:,}. Give its lengths a max."
        )
