"""Flags that several commands share, declared once. A flag that is not given is None."""

import inspect
import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from replayer.core.errors import InputError

_TRACE = "A trace: files, a folder, an https address, or - for standard input."
Traces = Annotated[list[str], typer.Argument(help=_TRACE, metavar="TRACE...")]
Workload = Annotated[
    list[str],
    typer.Argument(help=f"{_TRACE} Or a scenario file, or a built-in scenario's name.", metavar="WORKLOAD..."),
]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Where the result goes. Default: a new folder in results/.")
]
Saved = Annotated[Path, typer.Argument(help="A folder that run, capacity or stress wrote.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result object, and nothing else, on stdout.")]
Command = Callable[..., None]


def flag(name: str, kind: Any, metavar: str | None, help_text: str) -> inspect.Parameter:
    option = typer.Option(f"--{name.replace('_', '-')}", metavar=metavar, help=help_text, show_default=False)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


SLO = (
    flag(
        "slo",
        list[str],
        "SLO",
        "Such as ttft:p99=800ms (or itl, tpot, e2e, queue) or errors=1%; add @NAME for one tenant. Repeatable.",
    ),
)
WINDOW = flag("window", str, "WINDOW", "Use only 5m..15m, or busiest:10m.")
READING = (
    flag("column", list[str], "ROLE=NAME", "The column for time, input_tokens, output_tokens, tenant... Repeatable."),
    flag("time_unit", str, "s|ms|us|ns", "The unit of a trace's times, where the file cannot tell."),
    flag("date_order", str, "dmy|mdy", "Whether the day or the month comes first, where the file cannot tell."),
    flag("sheet", str, "NAME", "The sheet of a workbook, where several could be meant."),
    flag("skip_bad_rows", bool, None, "Leave out rows that cannot be read, and name them."),
    flag(
        "tokenizer", str, "NAME", "A hub name or a folder. It counts a trace's text, and prompts in the server's place."
    ),
)
LOAD = (
    flag("rate", float, "R", "Scale time to a mean of R requests/s."),
    flag("time_scale", str, "S", "Multiply every interval: 0.5 is twice as fast."),
    flag("amplify", str, "F", "F times the requests in the same time."),
    flag(
        "peak", str, "F|KEY=VALUE,...", "Multiply only the peak: 10, or factor=10,start=5m,ramp=30s,hold=1m,decay=1m."
    ),
    flag("input_scale", str, "F", "Multiply prompt lengths."),
    flag("output_scale", str, "F", "Multiply answer lengths."),
    flag("hit_rate", str, "SHARE", "Make this much of each prompt a shared prefix, such as 60%."),
    flag("max_gap", str, "DURATION", "Shorten a trace's longer silences to this."),
    flag("spread", str, "auto|DURATION", "Spread out the volleys of a trace whose clock is coarse."),
    flag("loop", str, "DURATION", "Repeat a trace until it lasts this long."),
    flag("duration", str, "DURATION", "How long generated clients last, before --rate or --time-scale."),
    flag("concurrency", int, "N", "A closed loop of N users, in place of the arrival times."),
    WINDOW,
    flag("seed", int, "N", "Seeds everything in the plan that is random."),
    *READING,
    flag("too_long", str, "skip|clip|send|error", "For requests past the context limit. Default: skip."),
    flag("context_tokens", int, "N", "The context limit. Default: what the server says."),
)
STEPS = (
    flag("warm_up", str, "DURATION", "Warm a real server up for at least this long; 0 for not at all."),
    flag("step_duration", str, "DURATION", "How long a step lasts. Default: from the budget or the SLO."),
    flag("step_requests", int, "N", "The fewest requests that a step measures."),
    flag("whole", bool, None, "Replay the whole workload in each step, where the budget allows."),
)
SIMULATOR = (
    flag(
        "simulator",
        list[str],
        "KEY=VALUE|FILE",
        "A setting of the simulated replica, such as gpu=a100, or a file from calibrate. Repeatable.",
    ),
)
TARGET = (
    flag("url", list[str], "URL", "The server; repeat it to take replicas in turn. Default: a simulated replica."),
    flag("model", str, "NAME", "Default: the server's only model. With no --url: the model to simulate."),
    flag("api", str, "chat|completions|generate", "Default: chat. generate is TGI's own route."),
    flag("timeout", str, "DURATION", "For each request, from when it is due. Default: 10m."),
    flag("wait", str, "DURATION", "How long to wait for the server to be ready."),
    flag("api_key_env", str, "NAME", "The environment variable that holds the key. Default: REPLAYER_API_KEY."),
    flag("header", list[str], "'NAME: VALUE'", "Sent with every request, and never stored. Repeatable."),
    flag("extra_body", str, "JSON", "Fields to add to every request; null leaves one out."),
    flag("ca_file", str, "FILE", "A private certificate authority to trust."),
    flag("dialect", str, "NAME", "vllm, tgi, sglang, llamacpp, ollama or openai. Default: found by itself."),
    flag("transport", str, "fast|httpx", "httpx is slower, but speaks HTTP/2 and uses the environment's proxy."),
    flag("traceparent", bool, None, "Send a W3C traceparent, whose trace id is the request's id."),
    flag("metrics_interval", str, "DURATION", "Between reads of the server's /metrics; 0 for none. Default: 1s."),
    flag("metrics_url", list[str], "URL", "The server's metrics, if they are at another address. Repeatable."),
    flag("dcgm_url", list[str], "URL", "A DCGM exporter, for the GPUs' power and activity. Repeatable."),
    flag("workers", str, "N|auto", "Processes that share the load. Default: auto, as many as it needs."),
    flag("ray", str, "ADDRESS|local", "Run the workers on this Ray cluster: auto, HOST:6379 or ray://HOST:10001."),
    flag("serve_metrics", str, "[HOST:]PORT", "Serve replayer's own live metrics for Prometheus while it runs."),
    flag("virtual", bool, None, "Drive the simulated replica in virtual time."),
    *SIMULATOR,
    flag("label", list[str], "KEY=VALUE", "For compare: name, hardware, gpus, price (an hour), watts. Repeatable."),
)


def without(flags: tuple[inspect.Parameter, ...], names: Collection[str]) -> tuple[inspect.Parameter, ...]:
    return tuple(each for each in flags if each.name not in names)


def with_flags(*groups: tuple[inspect.Parameter, ...]) -> Callable[[Command], Command]:
    """Gives these flags to a command that takes `**options`."""

    def extend(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        parameters = [
            own[0],
            *(p for group in groups for p in group),
            *(p.replace(kind=p.KEYWORD_ONLY) for p in own[1:]),
        ]
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in parameters}
        return command

    return extend


def decoded(options: dict[str, Any]) -> dict[str, Any]:
    """The options as the API takes them: some flags carry structure in their text."""
    structured: dict[str, Any] = {}
    if options.get("extra_body") is not None:
        try:
            structured["extra_body"] = json.loads(options["extra_body"])
        except ValueError as error:
            raise InputError(f"""--extra-body is not JSON ({error}). Write it as '{{"temperature": 0}}'.""") from None
    if options.get("simulator"):
        structured["simulator"] = [dict([_setting(text)]) if "=" in text else text for text in options["simulator"]]
    if "=" in (options.get("peak") or ""):
        structured["peak"] = dict(_setting(part, "--peak", "hold=1m") for part in options["peak"].split(","))
    if options.get("rates"):
        structured["rates"] = ",".join(options["rates"]).split(",")
    return options | structured


def _setting(text: str, name: str = "--simulator", example: str = "gpu=a100") -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"{name} takes KEY=VALUE, such as {example}, not {text!r}.")
    try:
        return key.replace("-", "_"), json.loads(value)
    except ValueError:
        return key.replace("-", "_"), value
