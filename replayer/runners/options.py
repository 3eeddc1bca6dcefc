"""The options that several commands share."""

from replayer.core.options import Argument, Option, options_of, pick, without
from replayer.core.server_command import parse_command
from replayer.core.settings import Search, Target
from replayer.core.units import parse_currency
from replayer.workload.scenario import Client, Scenario, Shaping

_TRACE = "A trace: files, a folder, an https address, or - for standard input."
TRACE = Argument("trace", _TRACE, several=True)
WORKLOAD = Argument(
    "workload", f"{_TRACE} Or a file of requests, a scenario file, or a built-in scenario.", several=True
)
RESULT = Argument("result", "A folder that run, capacity or stress wrote.")

OUT = Option("DIR", "Where the result goes. Default: a new folder in results/.", "out")
CURRENCY = Option("CODE", "The currency that prices are given in. Default: USD.", "currency", parse=parse_currency)
(SLO,), (SIMULATOR,), (WINDOW,) = (pick(Scenario, name) for name in ("slo", "simulator", "window"))
(LABEL,), (CONTEXT,) = (pick(Target, name) for name in ("label", "context_tokens"))
READING = without(options_of(Client), *Shaping.__struct_fields__)
LOAD = (*without(options_of(Scenario), "slo", "simulator"), *READING, CONTEXT)
TARGET = (*without(options_of(Target), "context_tokens"), SIMULATOR)
STARTS = pick(Target, "start")[0]._replace(
    repeatable=True, parse=lambda texts, flag: [parse_command(text, flag) for text in texts]
)
SEARCH = options_of(Search)
STEPS = pick(Search, "warm_up", "step_duration", "step_requests", "whole")
