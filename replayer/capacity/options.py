"""The commands that find a replica's capacity, fit a simulated replica to it, and serve one."""

from replayer.core.options import Command, Option, options_of
from replayer.core.settings import Replica
from replayer.runners.options import LOAD, OUT, RESULT, SEARCH, SIMULATOR, SLO, TARGET, WORKLOAD

CAPACITY = Command(
    "capacity",
    """How much of this traffic can the server take?

    Finds the highest mean rate at which the whole workload, bursts included, meets every SLO. It probes the server,
    fits a simulated twin, and replays the busy periods that decide the SLO.

    Example: replayer capacity trace.csv --url http://localhost:8000 --slo ttft:p99=500ms
    """,
    (WORKLOAD,),
    (SLO, *LOAD, *TARGET, *SEARCH, Option(None, "Go on with the interrupted search in --out.", "resume"), OUT),
    "capacity.command:capacity",
)
CALIBRATE = Command(
    "calibrate",
    """Which simulated replica behaves like this measured server?

    --simulator states what you know, such as max_num_seqs=256, so that it need not be guessed.

    Example: replayer calibrate results/h100 --out h100.yaml
    """,
    (RESULT,),
    (SIMULATOR, Option("FILE", "Where the replica's file goes. Default: a new one in the result's folder.", "out")),
    "capacity.simulator_commands:calibrate_and_save",
)
SERVE = Command(
    "serve",
    """Serve a simulated vLLM replica.

    Example: replayer serve --model qwen3-14b --gpu a100 --port 8000
    """,
    (),
    (
        Option("PORT", "The port to listen on; 0 picks a free one. Default: 8000.", "port"),
        Option("HOST", "The address to listen on. Default: 127.0.0.1.", "host"),
        *options_of(Replica),
        Option(None, "Turn the prefix cache off.", "no_enable_prefix_caching"),
        SIMULATOR,
    ),
    "capacity.simulator_commands:serve",
    has_result=False,
)
