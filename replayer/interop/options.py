"""The commands that read other tools' results, and write ours for them."""

from typing import Annotated

from replayer.core.options import Argument, Command, Option, Settings, option, options_of
from replayer.runners.options import LABEL, OUT, RESULT, SLO


class ImportOptions(Settings, frozen=True, kw_only=True):
    benchmark: Annotated[int | None, option("N", "Which benchmark to read, from 1, if the file has several.")] = None
    from_sent: Annotated[
        bool, option(None, "Count latencies from when a request was sent, as the tool does, not from when it was due.")
    ] = False


IMPORT = Command(
    "import",
    """Read a result of vllm bench, SGLang, GuideLLM or AIPerf.

    Example: replayer import benchmarks.json --out results/baseline
    """,
    (Argument("file", "The tool's JSON or JSON Lines, or a folder of its results."),),
    (SLO, LABEL, *options_of(ImportOptions), OUT),
    "interop.command:import_result",
)
EXPORT = Command(
    "export",
    """Write a result as CSV, Prometheus text or an HdrHistogram log.

    Example: replayer export results/nightly --out requests.csv
    """,
    (RESULT,),
    (
        Option("csv|prometheus|hdr", "Default: what the suffix of --out says.", "format"),
        Option("FILE", "Such as a .csv, .prom or .hlog file. Default: stdout.", "out"),
    ),
    "interop.command:export",
    has_result=False,
)
