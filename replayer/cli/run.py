from typing import Any

import replayer
from replayer.cli.options import LOAD, SLO, TARGET, AsJson, Out, Workload, decoded, with_flags


@with_flags(SLO, LOAD, TARGET)
def run(workload: Workload, out: Out = None, as_json: AsJson = False, **options: Any) -> None:
    """What happens at this one load?

    Example: replayer run trace.csv --url http://localhost:8000 --window busiest:5m --slo ttft:p99=800ms
    """
    from replayer.cli.display import Display

    display = Display()
    display.finish(replayer.run(workload, out=out, listener=display, **decoded(options)), as_json=as_json)
