from typing import Any

import replayer
from replayer.cli.options import LOAD, SLO, STEPS, TARGET, AsJson, Out, Workload, decoded, flag, with_flags

SEARCH = (
    flag("scale_by", str, "AXIS", "What to raise: time (default), amplify, peak, input, output, length, concurrency."),
    flag("effort", str, "quick|standard|thorough", "Sets the default budget: 5m, 10m or 1h."),
    flag("budget", str, "DURATION", "End within this long, with the best answer so far. Default: 10m."),
    flag("rates", list[str], "R,R,...", "Try only these levels."),
    *STEPS,
    flag("max_rate", float, "R", "Never offer more than R requests/s."),
    flag("headroom", str, "SHARE", "What the watermark keeps spare. Default: 20%."),
)


@with_flags(SLO, LOAD, TARGET, SEARCH, (flag("resume", bool, None, "Go on with the interrupted search in --out."),))
def capacity(workload: Workload, out: Out = None, as_json: AsJson = False, **options: Any) -> None:
    """How much of this traffic can the server take?

    Finds the highest mean rate at which the whole workload, bursts included, meets every SLO. It probes the server,
    fits a simulated twin, and replays the busy periods that decide the SLO.

    Example: replayer capacity trace.csv --url http://localhost:8000 --slo ttft:p99=500ms
    """
    from replayer.cli.display import Display

    display = Display()
    display.finish(replayer.capacity(workload, out=out, listener=display, **decoded(options)), as_json=as_json)
