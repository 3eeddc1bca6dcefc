"""Whether a run's answers break under load: each fault's share then, against its share on the idle server."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from replayer.analysis.results import AnswerCheck, Breakage, FaultCounts
from replayer.analysis.samples import floats
from replayer.core.answers import FAULTS, Fault
from replayer.core.tables import Floats, Ints, Run
from replayer.core.units import format_number

EARLIER = -1  # the request id of an idle answer that an earlier step got
SURELY = 0.001  # a p-value
_FEWEST_FAULTS, _LEAST_SHARE = 3, 0.15  # a rarer fault would take too many idle requests to tell from chance
_BUSIEST = (0, 50, 75, 90)  # percentiles of the requests in flight


class Share(NamedTuple):
    faulty: int
    checked: int

    @classmethod
    def of(cls, flags: "pd.Series[bool]") -> "Share":
        return cls(int(flags.sum()), len(flags))

    @property
    def value(self) -> float:
        return self.faulty / max(self.checked, 1)

    def chance(self, other: "Share") -> float:
        """Fisher's exact test: of this many faults or more, if both came from one source."""
        faulty, checked = self.faulty + other.faulty, self.checked + other.checked
        ways = sum(
            math.comb(faulty, k) * math.comb(checked - faulty, self.checked - k)
            for k in range(self.faulty, min(faulty, self.checked) + 1)
        )
        return ways / math.comb(checked, self.checked)

    def far_above(self, other: "Share") -> bool:
        """At four times the odds. Healthy models, and lengths, differ by less in how often they loop."""
        return self.faulty * (other.checked - other.faulty) > 4 * other.faulty * (self.checked - self.faulty)


class Suspect(NamedTuple):
    """A fault that is common among the answers at some load."""

    fault: Fault
    request_ids: Ints  # of those answers
    loaded: Share
    idle: Share
    in_flight: int  # from which it appears
    state: Literal["under_load", "also_idle", "open"]


def _in_flight(run: Run, ids: Ints) -> tuple[Floats, Floats]:
    """For these requests: those in flight half-way through each, itself included, and all that overlapped it."""
    sent_s, end_s = floats(run.rows, "sent_s"), floats(run.rows, "end_s")
    known = ~np.isnan(sent_s + end_s)
    starts_s, ends_s = np.sort(sent_s[known]), np.sort(end_s[known])

    def open_within(from_s: Floats, to_s: Floats) -> Floats:
        return (np.searchsorted(starts_s, to_s, "right") - np.searchsorted(ends_s, from_s)).astype(float)

    middle_s = (sent_s[ids] + end_s[ids]) / 2
    return open_within(middle_s, middle_s), open_within(sent_s[ids], end_s[ids])


def suspects(run: Run) -> Iterator[Suspect]:
    if run.answers is None or not run.answers[list(FAULTS)].any(axis=None):
        return
    idle, loaded = run.answers[run.answers["idle"]], run.answers[~run.answers["idle"]]
    ids = loaded["request_id"].to_numpy()
    in_flight, overlapped = _in_flight(run, ids)
    groups = [(in_flight >= np.percentile(in_flight, each)) & (overlapped > 1) for each in _BUSIEST]
    for fault in FAULTS:
        flags = loaded[fault]
        group = max(groups, key=lambda group: _surely_at_least(Share.of(flags[group])))
        share, alone = Share.of(flags[group]), Share.of(flags[overlapped <= 1])
        if share.faulty < _FEWEST_FAULTS or share.value < _LEAST_SHARE:
            continue
        # Requests that happened to be alone are the short ones, which loop less. So they can only clear the load.
        again = Share.of(idle.loc[idle["request_id"].isin([*ids[group], EARLIER]), fault])
        any_idle = Share(alone.faulty + int(idle[fault].sum()), alone.checked + len(idle))
        state: Literal["under_load", "also_idle", "open"] = "open"
        if share.far_above(again) and share.chance(again) < SURELY:
            state = "under_load"
        elif any_idle.faulty >= 1.5 + 3 * share.value and any_idle.value > 0.75 * share.value - 0.1:
            state = "also_idle"
        onset = int(max(np.unique(in_flight), key=lambda least: (flags - share.value / 2)[in_flight >= least].sum()))
        yield Suspect(fault, ids[group], share, any_idle if state == "also_idle" else again, max(onset, 2), state)


def _surely_at_least(share: Share) -> float:
    return (share.faulty - 2 * math.sqrt(share.faulty * (1 - share.value) + 1)) / max(share.checked, 1)


def check_answers(run: Run, rate_rps: float | None) -> tuple[AnswerCheck | None, list[str]]:
    """With warnings."""
    if run.answers is None:
        return None, []

    def counts(rows: pd.DataFrame) -> FaultCounts:
        return FaultCounts(checked=len(rows), faults={name: n for name in FAULTS if (n := int(rows[name].sum()))})

    found, loaded = list(suspects(run)), counts(run.answers[~run.answers["idle"]])
    worst = max((s for s in found if s.state == "under_load"), key=lambda s: s.loaded.value, default=None)
    breakage = worst and Breakage(
        fault=worst.fault,
        rate_rps=rate_rps,
        in_flight=worst.in_flight,
        share=round(worst.loaded.value, 4),
        idle_share=round(worst.idle.value, 4),
    )
    warnings, states = [], {each.fault: each for each in found}
    for fault, count in loaded.faults.items():
        share, suspect = Share(count, loaded.checked), states.get(fault)
        said = f"{count:,} of {loaded.checked:,} checked answers {FAULTS[fault]}"
        if suspect and suspect.state == "open" and suspect.idle.checked and not suspect.idle.faulty:
            warnings.append(
                f"{said}, and none of {suspect.idle.checked} on the idle server. The load may be the cause."
            )
        elif (not suspect or suspect.state == "also_idle") and count >= _FEWEST_FAULTS and share.value >= 0.8:
            warnings.append(f"{said}, even on the idle server. To read them, add --keep-answers.")
    return AnswerCheck(loaded=loaded, idle=counts(run.answers[run.answers["idle"]]), breakage=breakage), warnings


def describe_breakage(found: Breakage) -> str:
    rate = f"at {format_number(found.rate_rps)} requests/s, " if found.rate_rps else ""
    return (
        f"Answers break under load: {rate}with {found.in_flight:,} or more requests in flight, {found.share:.0%} of "
        f"them {FAULTS[found.fault]}, against {found.idle_share:.0%} on the idle server."
    )
