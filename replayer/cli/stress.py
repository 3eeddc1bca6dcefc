from typing import Any

import replayer
from replayer.cli.options import LOAD, SLO, STEPS, TARGET, AsJson, Out, Workload, decoded, flag, with_flags, without

_MATRIX = (
    flag("case", list[str], "NAME", "Only baseline, low, normal, peak, growth, spike, long-tail or mixed. Repeatable."),
    flag("repeats", int, "N", "Of each case. Default: 3."),
    flag("low_factor", float, "F", "Times the mean rate. Default: 0.3."),
    flag("peak_factor", float, "F", "Times the mean rate. Default: the workload's own peak, or 2 if it is steady."),
    flag("growth_factor", float, "F", "Times the peak. Default: 1.5."),
    flag("spike_factor", float, "F", "Times the mean rate, for a tenth of the case. Default: 5."),
    flag("soak", str, "DURATION", "Hold the normal load this long and look for drift; add --case for others too."),
)


@with_flags(SLO, _MATRIX, STEPS, without(LOAD, ["concurrency"]), TARGET)
def stress(workload: Workload, out: Out = None, as_json: AsJson = False, **options: Any) -> None:
    """Does it hold at low, normal, peak, spike, long-tail and mixed load?

    The workload's mean rate, or --rate, is the normal load.

    Example: replayer stress trace.csv --url http://localhost:8000 --rate 8 --slo ttft:p99=800ms
    """
    from replayer.cli.display import Display

    display = Display()
    display.finish(replayer.stress(workload, out=out, listener=display, **decoded(options)), as_json=as_json)
