"""Service-level objectives, and their one parser."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from replayer.core import graph
from replayer.core.errors import InputError, suggest
from replayer.core.metrics import LIVE, TIMES
from replayer.core.tables import Flags
from replayer.core.units import parse_duration

_FORM = re.compile(r"(?P<metric>\w+)(?::(?P<quantile>[^<=]+))?<?=(?P<bound>.+)")


@dataclass(frozen=True)
class Slo:
    """At most the share `allowed` of samples may exceed `bound_s`. For `errors`, at most that share may fail."""

    metric: str
    allowed: float
    bound_s: float = math.inf
    scope: str | None = None  # the client or tenant that it is for

    @property
    def percentile(self) -> float:
        return round(100 * (1 - self.allowed), 9)

    @property
    def least_samples(self) -> int:
        """The fewest samples in which the allowed share is one whole miss."""
        return math.ceil(1 / self.allowed - 1e-6) if self.allowed else 1

    def allowed_misses(self, samples: int) -> int:
        return math.floor(self.allowed * max(samples, self.least_samples) + 1e-6)

    def __str__(self) -> str:
        scope = "" if self.scope is None else f"@{self.scope}"
        if self.metric == "errors":
            return f"errors={100 * self.allowed:.9g}%{scope}"
        bound = f"{self.bound_s:.9g}s" if self.bound_s >= 1 else f"{self.bound_s * 1000:.9g}ms"
        return f"{self.metric}:p{self.percentile:.9g}={bound}{scope}"


def parse_slo(text: str) -> Slo:
    rule, at, scope = text.partition("@")
    if at and not scope.strip():
        raise InputError(f"SLO {text!r}: name a client or a tenant after the @.")
    return replace(_parse_rule(rule), scope=scope.strip() or None)


def _parse_rule(text: str) -> Slo:
    form = _FORM.fullmatch("".join(text.lower().split()))
    if not form:
        raise InputError(f"SLO {text!r} is not understood. Write it as ttft:p99=800ms or errors=1%.")
    metric, quantile, bound = form["metric"], form["quantile"], form["bound"]
    if metric == "errors":
        share = re.fullmatch(r"(\d+\.?\d*|\.\d+)%|0", bound)
        if quantile or not share or float(share[1] or 0) >= 100:
            raise InputError(f"SLO {text!r}: write the share of errors as a percentage below 100, such as errors=1%.")
        return Slo(metric, float(share[1] or 0) / 100)
    if metric not in TIMES:
        raise InputError(f"SLO {text!r}: unknown metric {metric!r}. {suggest(metric, (*TIMES, 'errors'))}")
    percent = re.fullmatch(r"p(\d+\.?\d*)", quantile or "")
    if not percent or not 0 < float(percent[1]) <= 100:
        raise InputError(
            f"SLO {text!r} needs a percentile above 0 and up to 100, as in {metric}:p99 or {metric}:p99.9."
        )
    bound_s = parse_duration(bound, f"SLO {text!r}")
    if not bound_s:
        raise InputError(f"SLO {text!r}: the bound must be above zero.")
    return Slo(metric, round(1 - float(percent[1]) / 100, 12), bound_s)


def parse_slos(texts: Iterable[str]) -> tuple[Slo, ...]:
    return tuple(dict.fromkeys(parse_slo(text) for text in texts))


def covered(slo: Slo, slos: Iterable[Slo], rows: pd.DataFrame) -> Flags:
    """The requests that `slo` judges. For its own requests, a scoped SLO replaces the general ones on that metric."""
    names = [slo.scope] if slo.scope else [other.scope for other in slos if other.scope and other.metric == slo.metric]
    named = np.zeros(len(rows), bool)
    for label in ("client", "tenant") if names else ():
        named |= rows[label].isin(names).to_numpy()
    kept = named if slo.scope else ~named
    if "kind" in rows and slo.metric in ("e2e", *LIVE):  # a live session lasts as long as its speaker does
        kept = kept & ((rows["kind"] == "realtime").to_numpy() == (slo.metric in LIVE))
    return kept & (graph.groups(rows) >= 0) if slo.metric == "task" else kept


def sample_share(slo: Slo, slos: Iterable[Slo], rows: pd.DataFrame) -> float:
    """The SLO's samples for each request: a task is one sample, however many calls it has."""
    kept = covered(slo, slos, rows)
    return float((kept & (graph.openers(rows) == np.arange(len(rows))) if slo.metric == "task" else kept).mean())
