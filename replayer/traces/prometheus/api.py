"""Prometheus's HTTP API: access, errors and paging."""

import base64
import os
import re
import ssl
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import httpx
import msgspec
import numpy as np

from replayer.core.errors import InputError, NoAnswerError
from replayer.core.tables import Floats
from replayer.core.text import printable

Labels = tuple[tuple[str, str], ...]

_PAGE_POINTS = 10_000  # Prometheus refuses more than 11,000
_FEWEST_PAGE_POINTS = 100
_MOST_VALUES = 20_000_000
_MOST_PAGE_BYTES = 256 * 2**20
_TIMEOUT = httpx.Timeout(130, connect=10)  # Prometheus gives up after two minutes, and then says why


class _QuerySeries(msgspec.Struct):
    metric: dict[str, str]
    values: list[tuple[float, str]] = []


class _QueryData(msgspec.Struct):
    result: list[_QuerySeries]


class _QueryReply(msgspec.Struct):
    status: str
    data: _QueryData | None = None
    error: str = ""
    warnings: list[str] = []


class _TooHeavyError(NoAnswerError):
    """A shorter range may do."""


@dataclass
class Prometheus:
    address: str  # fit to show and store
    client: httpx.Client = field(repr=False)
    secrets: Sequence[str] = field(repr=False)
    warnings: list[str] = field(default_factory=list)

    def over(self, query: str, moments: range) -> dict[Labels, Floats]:
        """Each series at these Unix seconds, with NaN where it has no finite value."""
        found: dict[Labels, Floats] = {}
        done, size = 0, _PAGE_POINTS
        while page := moments[done : done + size]:
            try:
                result = self._ask("query_range", query=query, start=page[0], end=page[-1], step=page.step)
            except _TooHeavyError:
                if len(page) <= _FEWEST_PAGE_POINTS:
                    raise
                size = len(page) // 4
                continue
            for series in result:
                if (labels := tuple(sorted(series.metric.items()))) not in found:
                    if (len(found) + 1) * len(moments) > _MOST_VALUES:
                        raise InputError(
                            f"The query gives over {_MOST_VALUES:,} values. Give a longer --step, or fewer series."
                        )
                    found[labels] = np.full(len(moments), np.nan)
                unix_s, values = np.array(series.values, float).reshape(-1, 2).T
                rows = np.rint((unix_s - moments.start) / moments.step).astype(int)
                kept = np.isfinite(values) & (rows >= 0) & (rows < len(moments))
                found[labels][rows[kept]] = values[kept]
            done += len(page)
        return found

    def samples(self, selector: str, window_s: int, end_s: int) -> list[Floats]:
        """For each series, its rows of time and value as they were scraped."""
        result = self._ask("query", query=f"{selector}[{window_s}s]", time=end_s)
        return [np.array(series.values, float).reshape(-1, 2) for series in result]

    def _ask(self, route: str, **form: Any) -> list[_QuerySeries]:
        status, body = self._get(route, form)
        if status in (401, 403):
            raise InputError(f"{self.address} refused access ({status}). Give a valid key by --prometheus-key-env.")
        try:
            reply = msgspec.json.decode(body, type=_QueryReply)
        except (msgspec.DecodeError, UnicodeDecodeError):
            if status >= 500 or status == 429:
                raise (_TooHeavyError if status == 504 else NoAnswerError)(
                    f"{self.address} answered {status}. Try again, or ask for less with --start or --selector."
                ) from None
            raise InputError(
                f"{self.address} does not answer as Prometheus does (status {status}). Give the address that has "
                "/api/v1/query_range under it, such as http://localhost:9090, and not a model server's /metrics."
            ) from None
        if reply.status == "success" and reply.data:
            self.warnings += [self._scrubbed(warning) for warning in reply.warnings]
            return reply.data.result
        cause = self._scrubbed(reply.error)
        if status >= 500 or status == 429 or "too many samples" in cause:
            raise _TooHeavyError(f"{self.address} could not answer: {cause}. Ask for less with --start or --selector.")
        raise InputError(f"Prometheus refused {printable(form['query'], 300)}: {cause}. Check --query and --selector.")

    def _get(self, route: str, form: Mapping[str, Any]) -> tuple[int, bytes]:
        body = bytearray()
        try:
            with self.client.stream("GET", f"{self.address}/api/v1/{route}", params=form) as response:
                for piece in response.iter_bytes():
                    body += piece
                    if len(body) > _MOST_PAGE_BYTES:
                        raise _TooHeavyError(f"The answer of {self.address} is too large. Ask for fewer series.")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause = self._scrubbed(str(error) or type(error).__name__)
            advice = (
                "Give --prometheus-ca-file." if "CERTIFICATE" in cause else "Check --prometheus, and that it is up."
            )
            raise NoAnswerError(f"Cannot reach Prometheus at {self.address}: {cause}. {advice}") from None
        return response.status_code, bytes(body)

    def _scrubbed(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return printable(text, 300)


@contextmanager
def connect(url: str, key_env: str | None, headers: Sequence[str], ca_file: str | None) -> Iterator[Prometheus]:
    try:
        parts = httpx.URL(url.strip() if "://" in url else f"http://{url.strip()}")
        usable = parts.scheme in ("http", "https") and parts.host and 0 < (parts.port or 80) < 65536
    except (httpx.InvalidURL, ValueError):
        usable = False
    if not usable:
        raise InputError("--prometheus must be an http or https address, such as http://localhost:9090.")
    if parts.password:
        raise InputError("--prometheus holds a password. Keep only the user there, and use --prometheus-key-env.")
    sent = dict(map(_header, headers))
    secrets = [word for value in sent.values() for word in value.split()[-1:]]
    if key_env is not None:
        key = os.environ.get(key_env, "").strip()
        if not (key and key.isascii() and key.isprintable()):
            raise InputError("--prometheus-key-env must name an environment variable that holds the key, in ASCII.")
        pair = base64.b64encode(f"{parts.username}:{key}".encode()).decode()
        sent["authorization"] = f"Basic {pair}" if parts.username else f"Bearer {key}"
        secrets += [pair, key]
    try:
        trust = ssl.create_default_context(cafile=ca_file) if ca_file else True
    except OSError as error:
        raise InputError(f"--prometheus-ca-file: cannot read {ca_file} ({error.strerror}). Give a PEM file.") from None
    path = re.sub(r"/(api/v1(/query(_range)?)?|graph|query)$", "", parts.raw_path.decode().split("?")[0].rstrip("/"))
    local = parts.host in ("localhost", "127.0.0.1", "::1")  # a proxy would reach its own loopback
    with httpx.Client(headers=sent, verify=trust, timeout=_TIMEOUT, trust_env=not local) as client:
        address = f"{parts.scheme}://{parts.netloc.decode()}{path}"
        yield Prometheus(address, client, [secret for secret in secrets if len(secret) >= 4])


def _header(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"\s*([\w-]+)\s*: *([ -~]*?) *", text, re.ASCII)):
        raise InputError("Write --prometheus-header as 'Name: value', in ASCII on one line.")
    return match[1].lower(), match[2]
