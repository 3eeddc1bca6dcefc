"""The `compare` command."""

from collections.abc import Mapping, Sequence
from typing import Any

from replayer.core.errors import InputError
from replayer.core.options import Argument, Command, Option, without
from replayer.runners.options import CURRENCY, LOAD, OUT, SEARCH, SLO, STARTS, TARGET

LOAD_NAMES = tuple(each.name for each in LOAD)


def _varied(given: list[Any], flag: str) -> dict[str, Sequence[Any]]:
    varied = {}
    for each in given:
        name, _, texts = str(each).partition("=")
        for written, values in each.items() if isinstance(each, Mapping) else [(name, texts.split(","))]:
            key = written.strip().replace("-", "_")
            if isinstance(values, str) or not hasattr(values, "__len__") or len(values) < 2:
                raise InputError(f"{flag} {key} needs two values or more, as in {flag} hit_rate=60%,30%.")
            varied[key] = values
    return varied


VARY = Option(
    "KEY=A,B",
    "The values of a {KEY} in --start, a workload flag or a simulator key, such as seqs=64,128 or gpu=a100,h100.",
    "vary",
    True,
    parse=_varied,
)
SEARCH_ONLY = (VARY, STARTS, *LOAD, *without(TARGET, "start"), *SEARCH)
COMPARE = Command(
    "compare",
    """Which accelerator or configuration gives the most for its price?

    Example: replayer compare results/h100 results/l40s

    Example: replayer compare trace.csv --start 'vllm serve MODEL --port {port} --max-num-seqs {n}' --vary n=64,256

    Or, with no hardware: replayer compare bake-off
    """,
    (Argument("results", "Saved results to rank; or one workload, which lists candidates or has --vary.", True),),
    (SLO, CURRENCY, *SEARCH_ONLY, Option(None, "Go on with the comparison in --out.", "resume"), OUT),
    "compare.command:compare",
)
