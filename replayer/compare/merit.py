"""What a candidate is ranked by, and which are too close to call."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from replayer.compare.entry import Entry
from replayer.compare.result import Basis, RankedCandidate
from replayer.core.labels import figure
from replayer.core.units import four_digits

_HARDWARE = ("model", "gpu", "gpus", "quantization")


class Merit(NamedTuple):
    """More is better."""

    value: float
    low: float
    high: float


def divisor_of(labels: dict[str, str], basis: Basis) -> float:
    return figure(labels, {"price": "price", "gpu": "gpus"}.get(basis, "")) or 1.0


def merit_of(candidate: RankedCandidate, basis: Basis) -> Merit:
    if basis == "latency":
        low, high = candidate.tie_interval or candidate.p99_interval_ms or (0, np.inf)
        return Merit(-(candidate.p99_ms or np.inf), -high, -low)
    (low, high), divisor = candidate.tie_interval or candidate.interval or (0, 0), divisor_of(candidate.labels, basis)
    return Merit((candidate.capacity or 0) / divisor, low / divisor, high / divisor)


def leaders_of(merits: Mapping[str, Merit]) -> list[str]:
    """The best, and those whose intervals overlap its own."""
    names = sorted(merits, key=lambda name: -merits[name].value)
    return [name for name in names if merits[name].high >= merits[names[0]].low]


def with_tie_interval(candidate: RankedCandidate, entry: Entry, entries: Sequence[Entry]) -> RankedCandidate:
    """A preset ties with whatever lies inside its error. The same model on the same GPUs has the same error."""
    result, servers = entry.result, [each.result.manifest.server for each in entries]
    if not (error := result.manifest.server.simulator_error) or candidate.remark:
        return candidate
    hardware = {tuple((each.simulator or {}).get(key) for key in _HARDWARE) for each in servers}
    share = 0 if len(hardware) == 1 else 0.5 if all(each.simulator_error for each in servers) else 1
    if result.kind == "run":
        own = np.array(candidate.p99_interval_ms or [candidate.p99_ms or 0] * 2)
        whole = own * [1 / error.tpot, error.tpot]
        candidate = replace(candidate, p99_interval_ms=(four_digits(whole[0]), four_digits(whole[1])))
    else:
        whole = np.array(candidate.interval or (0, 0))
        own = whole * np.divide(result.search_interval or 1, result.capacity_interval or 1)
    low, high = own ** (1 - share) * whole**share
    return replace(candidate, tie_interval=(four_digits(low), four_digits(high)))
