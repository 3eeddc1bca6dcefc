"""A server's address, and where its API lies under that."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from ipaddress import ip_address
from typing import Literal
from urllib.parse import quote, unquote, urlsplit

from replayer.core.errors import InputError
from replayer.protocols import APIS

# Where the API's routes are: under /v1 after the prefix, right after the prefix, or the prefix is itself the one route.
Layout = Literal["v1", "no_v1", "route"]

_API_OF_ROUTE = {route: api.name for api in APIS.values() for route in (api.route, api.stream_route)}
_ROUTES = "|".join(route.removeprefix("/v1") for route in (*_API_OF_ROUTE, "/v1/models"))
_ENDING = re.compile(rf"(?P<v1>/v1)?(?P<route>{_ROUTES})?$")


@dataclass(frozen=True)
class Address:
    secure: bool
    host: str
    port: int
    authority: str
    prefix: str  # the path before /v1, or before the route where there is no /v1
    query: str = field(repr=False)  # some gateways take their key here
    layouts: tuple[Layout, ...] = ("v1",)  # those that the URL allows, the likeliest first
    api: str | None = None  # if the URL named an API's route

    def __str__(self) -> str:
        return f"{'https' if self.secure else 'http'}://{self.authority}{self.prefix}"

    @property
    def origin(self) -> tuple[bool, str, int]:
        return self.secure, self.host.rstrip("."), self.port

    @property
    def is_loopback(self) -> bool:
        with suppress(ValueError):
            return ip_address(self.host).is_loopback or ip_address(self.host).is_unspecified
        return self.host.rstrip(".").rpartition(".")[2] == "localhost"

    @property
    def deployment(self) -> str | None:
        """The name in the URL of an Azure OpenAI deployment, which serves one model."""
        found = re.search(r"/openai/deployments/([^/]+)$", self.prefix)
        return unquote(found[1]) if found else None

    def candidates(self) -> list["Address"]:
        """An address for each layout that the URL allows."""
        return [replace(self, layouts=(layout,)) for layout in self.layouts]

    def route(self, route: str) -> str:
        """What follows the prefix, for a route as OpenAI's API has it."""
        if self.layouts[0] == "v1" or not route.startswith("/v1/"):
            return route
        return "" if self.layouts[0] == "route" else route.removeprefix("/v1")

    def path(self, route: str) -> str:
        return self.prefix + self.route(route) + self.query

    def url(self, route: str) -> str:
        return f"{self}{self.route(route)}{self.query}"


def parse_address(url: str, flag: str = "--url") -> Address:
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError:
        raise InputError(f"{flag} has a bad host or port. Write it as http://localhost:8000.") from None
    if parts.username is not None:
        raise InputError(f"{flag} holds a user name or password. Put the key in REPLAYER_API_KEY, or use --header.")
    if parts.scheme not in ("http", "https") or not re.fullmatch(r"[\w.:-]+", host) or port == 0:
        raise InputError(f"{flag} must be an http or https address, such as http://localhost:8000.")
    secure, path = parts.scheme == "https", parts.path.rstrip("/")
    ending = _ENDING.search(path)
    assert ending
    layouts: tuple[Layout, ...]
    if ending["v1"]:
        layouts = ("v1",)
    elif ending["route"]:
        layouts = ("no_v1",) if f"/v1{ending['route']}" in _API_OF_ROUTE else ("v1", "no_v1")
    else:
        layouts = ("v1", "no_v1", "route") if path else ("v1", "no_v1")
    return Address(
        secure=secure,
        host=host,
        port=port or (443 if secure else 80),
        authority=(f"[{host}]" if ":" in host else host) + (f":{port}" if port else ""),
        prefix=quote(path[: ending.start()], safe="/%:@=+,"),
        query=f"?{quote(parts.query, safe='=&%+,:/')}" if parts.query else "",
        layouts=layouts,
        api=_API_OF_ROUTE.get(f"/v1{ending['route']}") or _API_OF_ROUTE.get(ending["route"]),
    )
