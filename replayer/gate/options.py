"""The `gate` command, and the rules by which it judges."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, NamedTuple

from replayer.core.errors import InputError, suggest
from replayer.core.metrics import LATENCIES, TIMES
from replayer.core.options import Argument, Command, Option, Settings, option, options_of, without
from replayer.core.units import parse_share
from replayer.runners.options import LOAD, OUT, SEARCH, SLO, STARTS, TARGET

# Shares of the baseline's figure; for errors, slo, cache and answers, percentage points.
_TOLERANCES = {
    "capacity": 0.06,
    "knee": 0.2,
    **dict.fromkeys(TIMES, 0.15),
    "errors": 0.005,
    "slo": 0.0,
    "squeeze": 0.2,
    "tokens": 0.02,
    "answers": 0.05,
    "cache": 0.05,
    "cold_start": 0.25,
    "overload": 0.25,
}


class Tolerance(NamedTuple):
    checks: tuple[str, ...]
    share: float


def _checks(texts: Iterable[Any], flag: str) -> tuple[str, ...]:
    names, known = list[str](), (*_TOLERANCES, "latency")
    for name in (part.strip().lower().replace("-", "_") for text in texts for part in str(text).split(",")):
        if name not in known:
            raise InputError(f"{flag}: there is no check {name!r}. {suggest(name, known)}")
        names += (LATENCIES if flag == "--require" else TIMES) if name == "latency" else [name]
    return tuple(names)


def _tolerances(values: list[Any], flag: str) -> tuple[Tolerance, ...]:
    found = []
    for each in values:
        for key, share in each.items() if isinstance(each, Mapping) else [str(each).partition("=")[::2]]:
            if share == "":
                raise InputError(f"{flag} takes a check and a percentage, such as ttft=10%, not {key!r}.")
            found.append(Tolerance(_checks([key], flag), parse_share(share, f"{flag} {key}")))
    return tuple(found)


class Rules(Settings, frozen=True, kw_only=True):
    tolerances: Annotated[
        tuple[Tolerance, ...],
        option(
            "CHECK=SHARE",
            "How much worse the candidate may be, such as capacity=5%, ttft=10% or latency=20%.",
            name="tolerance",
            repeatable=True,
            parse=_tolerances,
        ),
    ] = ()
    require: Annotated[
        tuple[str, ...],
        option("CHECK", "Do not pass unless this check could be made.", repeatable=True, parse=_checks),
    ] = ()
    skip: Annotated[tuple[str, ...], option("CHECK", "Leave this check out.", repeatable=True, parse=_checks)] = ()
    noise: Annotated[
        float,
        option("SHARE", "The least that a server's speed varies from run to run. Default: 1%.", parse=parse_share),
    ] = 0.01

    def tolerance(self, check: str) -> float:
        return next((each.share for each in reversed(self.tolerances) if check in each.checks), _TOLERANCES[check])

    def requires(self, check: str) -> bool:
        """Whoever gives a check a tolerance of its own expects it to be made."""
        return check in self.require or any(each.checks == (check,) for each in self.tolerances)


SIDES = STARTS._replace(help="With --workload: the command that starts the baseline, and then the candidate's.")
# A gate of two servers sets the others itself, or has no use for them.
LIVE_ONLY = (
    Option("NAME", "With --workload: the candidate's model, if it is not --model.", "candidate_model"),
    SIDES,
    *LOAD,
    *without(TARGET, "url", "start", "virtual", "simulator", "metrics_url", "dcgm_url", "label"),
    *without(SEARCH, "effort", "rates"),
)
GATE = Command(
    "gate",
    """May this release go out?

    Checks that a candidate is no worse than its baseline. Exits with 0 if it passes, 1 if it fails, and 3 if the
    measurements are too few to tell.

    Example: replayer gate http://old:8000 http://new:8000 --workload trace.csv
    """,
    (
        Argument(
            "baseline",
            "The known good release: a saved result or, with --workload, a server's URL or a command with {port}.",
            required=False,
        ),
        Argument("candidate", "The release to judge, given in the same way.", required=False),
    ),
    (
        *options_of(Rules),
        SLO,
        Option("WORKLOAD", "Play this at both URLs in turn. With --rate, play it only at that load.", "workload"),
        *LIVE_ONLY,
        OUT,
    ),
    "gate.command:gate",
)
