"""The `compare` command."""

from collections.abc import Mapping, Sequence
from typing import Any

from replayer.core.errors import InputError, suggest
from replayer.core.options import Argument, Command, Option
from replayer.core.settings import Replica
from replayer.runners.options import CURRENCY, LOAD, OUT, SEARCH, SLO, TARGET

LOAD_NAMES = tuple(each.name for each in LOAD)


def _varied(given: list[Any], flag: str) -> dict[str, Sequence[Any]]:
    varied, known = {}, [*LOAD_NAMES, *Replica.__struct_fields__]
    for each in given:
        name, _, texts = str(each).partition("=")
        for written, values in each.items() if isinstance(each, Mapping) else [(name, texts.split(","))]:
            key = written.strip().replace("-", "_")
            if key not in known:
                raise InputError(f"{flag} {key}: this is not a workload flag or simulator key. {suggest(key, known)}")
            if isinstance(values, str) or not hasattr(values, "__len__") or len(values) < 2:
                raise InputError(f"{flag} {key} needs two values or more, as in {flag} hit_rate=60%,30%.")
            varied[key] = values
    return varied


VARY = Option(
    "KEY=A,B", "Search once for each value, such as hit_rate=60%,30% or gpu=a100,h100.", "vary", True, parse=_varied
)
SEARCH_ONLY = (VARY, *LOAD, *TARGET, *SEARCH)
COMPARE = Command(
    "compare",
    """Which accelerator or configuration gives the most for its price?

    Example: replayer compare results/h100 results/l40s

    Or, with no hardware: replayer compare bake-off
    """,
    (Argument("results", "Saved results to rank; or one workload, which lists candidates or has --vary.", True),),
    (SLO, CURRENCY, *SEARCH_ONLY, OUT),
    "compare.command:compare",
)
