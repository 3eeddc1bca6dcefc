"""The commands that replay a workload at given loads, or read such a result again."""

from replayer.core.options import Command, Option, options_of, without
from replayer.core.settings import Stress
from replayer.runners.options import LABEL, LOAD, OUT, RESULT, SLO, STEPS, TARGET, WORKLOAD

RUN = Command(
    "run",
    """What happens at this one load?

    Example: replayer run trace.csv --url http://localhost:8000 --window busiest:5m --slo ttft:p99=800ms
    """,
    (WORKLOAD,),
    (SLO, *LOAD, *TARGET, OUT),
    "replay.command:run",
)
STRESS = Command(
    "stress",
    """Does it hold at low, normal, peak, spike, long-tail and mixed load?

    The workload's mean rate, or --rate, is the normal load.

    Example: replayer stress trace.csv --url http://localhost:8000 --rate 8 --slo ttft:p99=800ms
    """,
    (WORKLOAD,),
    (SLO, *options_of(Stress), *STEPS, *without(LOAD, "concurrency"), *TARGET, OUT),
    "replay.command:stress",
)
REPORT = Command(
    "report",
    """Rebuild every report from the saved rows.

    A --label stays with the result, and KEY= removes one.

    Example: replayer report results/nightly --slo ttft:p95=300ms
    """,
    (RESULT,),
    (
        SLO,
        LABEL,
        Option("vllm|guidellm|aiperf", "Restate the result in that tool's terms.", "definitions"),
        OUT._replace(help="Where the reports go. Default: the result's own folder."),
    ),
    "replay.report:report",
)
