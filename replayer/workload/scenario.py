"""What a scenario may say. The docstrings and descriptions here are published in its JSON Schema."""

import json
import os
import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from replayer.core.errors import InputError
from replayer.core.kinds import AUDIO, KINDS, POOLING, ApiName
from replayer.core.options import Settings, option, pairs, setting, verbatim
from replayer.core.settings import Candidate, LatencyBudget, Positive, Replica, Search, Stress

FORMAT = 1
MAX_TOKENS = 10_000_000

Text = Annotated[str, Meta(min_length=1)]
Tokens = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
Share = Annotated[float, Meta(ge=0, le=1)]
Rank = Annotated[int, Meta(ge=-1_000_000, le=1_000_000)]
READING_KEYS = ("time_unit", "date_order", "columns", "sheet", "skip_bad_rows", "tokenizer")
TooLong = Literal["skip", "clip", "send", "error"]


class _Distribution(Settings, frozen=True, kw_only=True, tag_field="distribution"):
    min: Tokens = 1
    max: Tokens = MAX_TOKENS


class LogNormal(_Distribution, frozen=True, kw_only=True, tag="lognormal"):
    """Lengths whose logarithm is normal with deviation `sigma`. A draw beyond `min` or `max` becomes that bound."""

    median: Annotated[float, Meta(ge=1, le=MAX_TOKENS)]
    sigma: Annotated[float, Meta(gt=0, le=10)]


class Normal(_Distribution, frozen=True, kw_only=True, tag="normal"):
    """A draw beyond `min` or `max` becomes that bound."""

    mean: Annotated[float, Meta(ge=1, le=MAX_TOKENS)]
    sigma: Annotated[float, Meta(gt=0, le=MAX_TOKENS)]


class ParetoLogNormal(_Distribution, frozen=True, kw_only=True, tag="pareto-lognormal"):
    """A log-normal body, and a share of Pareto lengths that start at `tail_from`. A lower `alpha` is a longer tail."""

    median: Annotated[float, Meta(ge=1, le=MAX_TOKENS)]
    sigma: Annotated[float, Meta(gt=0, le=10)]
    tail_share: Share
    tail_from: Tokens
    alpha: Annotated[float, Meta(ge=0.1, le=1000)]


class Uniform(Settings, frozen=True, kw_only=True, tag_field="distribution", tag="uniform"):
    """Every length from `min` to `max` is equally likely, both included."""

    min: Tokens
    max: Tokens


class Zipf(Settings, frozen=True, kw_only=True, tag_field="distribution", tag="zipf"):
    """The k-th length from `min` up has a chance in proportion to 1 / k ** `exponent`."""

    exponent: Annotated[float, Meta(gt=0, le=20)]
    min: Tokens = 1
    max: Tokens


Lengths = Tokens | LogNormal | Normal | ParetoLogNormal | Uniform | Zipf
Times = Annotated[float, Meta(ge=0, le=1e6)]


class Ramp(Settings, frozen=True, kw_only=True, tag_field="shape", tag="ramp"):
    """A straight line from `start` to `end` times the rate."""

    start: Times = 0
    end: Times = 1


class Steps(Settings, frozen=True, kw_only=True, tag_field="shape", tag="steps"):
    """Each of `times` the rate in turn, for an equal part of the duration."""

    times: Annotated[tuple[Times, ...], Meta(min_length=1)]


class Daily(Settings, frozen=True, kw_only=True, tag_field="shape", tag="daily"):
    """A sine about the rate, which reaches `peak` times it at `peak_at`."""

    peak: Annotated[float, Meta(ge=1, le=2)] = 1.5
    peak_at: str = "14h"
    period: str = "24h"


class Conversation(Settings, frozen=True, kw_only=True):
    """Each arrival opens a conversation. A turn waits for the last answer, thinks, and adds to the history."""

    turns: Lengths
    think_time: str = "0"
    think_cv: Annotated[float, Meta(ge=0, le=100, description="The think times' deviation over their mean.")] = 0
    first_input_tokens: Annotated[Lengths | None, Meta(description="Default: as in the other turns.")] = None


class SubAgents(Settings, frozen=True, kw_only=True):
    """Agents that a step starts in parallel. The next step waits for them all, and reads their last answers."""

    chance: Annotated[Share, Meta(description="That a step starts them. The last step never does.")] = 1
    fan_out: Annotated[Lengths, Meta(description="How many it starts.")]
    steps: Lengths
    context: Annotated[
        Literal["own", "shared"], Meta(description="A shared context opens with the parent's whole history.")
    ] = "own"
    first_input_tokens: Annotated[
        Lengths | None, Meta(description="Default: as the parent's first step or, if shared, as any later step.")
    ] = None


class Agent(Settings, frozen=True, kw_only=True):
    """Each arrival starts a task. A step waits for the last answer and a tool, and adds `input_tokens` of results."""

    steps: Lengths
    tool_time: str = "0"
    tool_cv: Annotated[float, Meta(ge=0, le=100, description="The tool times' deviation over their mean.")] = 0
    first_input_tokens: Annotated[Lengths | None, Meta(description="Default: as in the other steps.")] = None
    sub_agents: SubAgents | None = None
    compact_at_tokens: Annotated[
        Tokens | None, Meta(description="A prompt that would be longer is replaced by a summary, which is not cached.")
    ] = None
    compact_to_tokens: Annotated[Tokens | None, Meta(description="Default: as long as the task's first prompt.")] = None


class Retries(Settings, frozen=True, kw_only=True):
    """After a 429, a 5xx, a broken stream or running out of patience, the client tries again."""

    attempts: Annotated[int, Meta(ge=1, le=100, description="In all.")] = 3
    patience: Annotated[str | None, Meta(description="How long it waits for the first token.")] = None
    backoff: Annotated[str, Meta(description="The mean first wait. Each is twice the last.")] = "1s"


class Peak(Settings, frozen=True, kw_only=True):
    """`factor` times the requests for `hold`, reached over `ramp` and left over `decay`."""

    factor: Annotated[float, Meta(ge=1, le=10_000)]
    start: Annotated[str | None, Meta(description="Of the ramp. Default: so that it holds the busiest stretch.")] = None
    ramp: str = "0"
    hold: Annotated[str | None, Meta(description="Default: a tenth of the workload, and at most 5m.")] = None
    decay: str = "0"
    clients: Annotated[tuple[str, ...], Meta(description="Clients or tenants. Default: all.")] = ()


class LabelFilter(Settings, frozen=True, kw_only=True, omit_defaults=True):
    """Keeps the rows of a trace that have one of the listed values, for each label that has a list."""

    tenant: tuple[str, ...] = ()
    model: tuple[str, ...] = ()
    scenario: tuple[str, ...] = ()
    region: tuple[str, ...] = ()


class ChatImages(Settings, frozen=True, kw_only=True, omit_defaults=True):
    """Images in chat requests. Their pixels are new in each request, unless it reuses them."""

    count: Annotated[Lengths, Meta(description="In a request that has any.")] = 1
    share: Annotated[Share, Meta(description="Of the requests, those that have images.")] = 1
    size: Annotated[
        tuple[str, ...], Meta(description="Such as 1024x768; or a list to draw from. Default: 512x512.")
    ] = ()
    folder: Annotated[Text | None, Meta(description="Of images to send, in place of generated ones.")] = None
    reuse: Annotated[Share, Meta(description="Of the requests with images, those that take them from the pool.")] = 0
    pool: Annotated[int, Meta(ge=1, le=1_000_000)] = 100
    skew: Annotated[float, Meta(ge=0, le=20, description="The pool's k-th has a chance of 1 / k ** skew.")] = 1


class AudioClips(Settings, frozen=True, kw_only=True, omit_defaults=True):
    """The speech of transcriptions and live sessions."""

    folder: Annotated[Text | None, Meta(description="Of audio, or one file. Default: speech from espeak-ng.")] = None
    seconds: Annotated[Lengths | None, Meta(description="Cut clips to this. Default: a trace's, or whole files.")] = (
        None
    )


def image_size(text: str, place: str) -> tuple[int, int]:
    sides = re.fullmatch(r"(\d{1,5}) ?[x\u00d7] ?(\d{1,5})", text.strip().lower())
    if not sides or not all(16 <= int(side) <= 8192 for side in sides.groups()):
        raise InputError(f"{place}: {text!r} is not an image size. Write 1024x768, with sides from 16 to 8192.")
    return int(sides[1]), int(sides[2])


def _media(value: Any, flag: str) -> Any:
    """A count of images, a folder, or keys with values."""
    if not isinstance(value, str | int | os.PathLike):
        return value
    if re.match(r"\w+=", text := str(value)):
        return dict(setting(part, flag, "folder=media") for part in text.split(","))
    return {"count" if flag == "--images" and text.isdecimal() else "folder": text}


def _peak(value: Any, flag: str) -> Any:
    if isinstance(value, str) and "=" in value:
        return dict(setting(part, flag, "hold=1m") for part in value.split(","))
    return value


def _replica_parts(values: list[Any], flag: str) -> list[Any]:
    """Each is some keys with values, or the name of a file that has them."""
    return [
        dict([setting(each, flag, "gpu=a100")]) if isinstance(each, str) and "=" in each else each for each in values
    ]


class Shaping(Settings, frozen=True, kw_only=True):
    """What a scenario may say for all of its clients, and a client for itself."""

    input_scale: Annotated[Positive | None, option("F", "Multiply prompt lengths.")] = None
    output_scale: Annotated[Positive | None, option("F", "Multiply answer lengths.")] = None
    hit_rate: Annotated[
        Share | None, option("SHARE", "Make this much of each prompt a shared prefix, such as 60%.")
    ] = None
    max_gap: Annotated[str | None, option("DURATION", "Shorten a trace's longer silences and think times to this.")] = (
        None
    )
    spread: Annotated[
        str | None,
        option("auto|DURATION", "Spread out the requests that share a time, in a trace whose clock is coarse."),
    ] = None
    loop: Annotated[str | None, option("DURATION", "Repeat a trace until it lasts this long.")] = None
    batch: Annotated[Lengths | None, option("N", "Texts to embed, or documents to rerank, in each request.")] = None
    images: Annotated[
        ChatImages | None,
        option(
            "N|FOLDER|KEY=VALUE,...", "Images in each chat request, or such as count=2,size=1024x768.", parse=_media
        ),
    ] = None
    audio: Annotated[
        AudioClips | None,
        option("FOLDER|KEY=VALUE,...", "The speech to send, or such as folder=calls,seconds=30.", parse=_media),
    ] = None


# One struct for every kind, so that nobody has to write a tag and a key can come to apply to several.
class Client(Shaping, frozen=True, kw_only=True, omit_defaults=True):
    """A source of requests: generated if it has a `rate`, and otherwise recorded."""

    name: Annotated[Text, Meta(description="Its tenant, unless the trace names one. Also seeds its random draws.")]
    trace: Annotated[
        Text | Annotated[tuple[Text, ...], Meta(min_length=1)] | None,
        Meta(description="A file or folder relative to the scenario file, an https address, `-`, or a list of them."),
    ] = None
    time_unit: Annotated[
        Literal["s", "ms", "us", "ns"] | None,
        option("s|ms|us|ns", "The unit of a trace's times, where the file cannot tell."),
    ] = None
    date_order: Annotated[
        Literal["dmy", "mdy"] | None,
        option("dmy|mdy", "Whether the day or the month comes first, where the file cannot tell."),
    ] = None
    columns: Annotated[
        dict[str, Text] | None,
        option(
            "ROLE=NAME",
            "The column for a role, such as time, input_tokens, prompt or tenant.",
            name="column",
            repeatable=True,
            parse=pairs,
        ),
    ] = None
    sheet: Annotated[Text | None, option("NAME", "The sheet of a workbook, where several could be meant.")] = None
    skip_bad_rows: Annotated[bool, option(None, "Leave out rows that cannot be read, and name them.")] = False
    tokenizer: Annotated[
        Text | None,
        option(
            "NAME",
            "A hub name or a folder. It counts a file's text, and prompts in the server's place.",
            parse=verbatim,
        ),
    ] = None
    only: LabelFilter | None = None
    wait_for_answers: Annotated[
        bool | None, Meta(description="A trace's turns wait for earlier answers. Default: only in task graphs.")
    ] = None
    servegen: Annotated[Text | None, Meta(description="A ServeGen chunk-N-trace.csv, or a folder of them.")] = None
    rate: Annotated[Positive | None, Meta(description="Mean arrivals a second. With a `trace`, of its tasks.")] = None
    arrivals: Annotated[
        Literal["constant", "poisson", "gamma", "weibull"] | None, Meta(description="Default: poisson.")
    ] = None
    cv: Annotated[
        Annotated[float, Meta(ge=0.01, le=100)] | None,
        Meta(description="For gamma and weibull: the gaps' deviation over their mean. Above 1 is bursty."),
    ] = None
    burst_limit: Annotated[
        Annotated[float, Meta(ge=1)] | None,
        Meta(description="Arrivals that would come faster than this many times the rate are put off."),
    ] = None
    curve: Ramp | Steps | Daily | None = None
    input_tokens: Lengths | None = None
    output_tokens: Lengths | None = None
    lengths_from: Annotated[Text | None, Meta(description="A trace to draw pairs of lengths from.")] = None
    requests: Annotated[
        Text | Annotated[tuple[Text, ...], Meta(min_length=1)] | None,
        Meta(description="Files of requests, sent as they are: `rate` of them a second, or else at their own times."),
    ] = None
    prompts: Annotated[
        Text | None,
        Meta(description="A file of requests whose `max_tokens` are pinned, or that give a `trace` its prompts."),
    ] = None
    api: Annotated[ApiName | None, Meta(description="Default: as --api.")] = None
    url: Annotated[Text | None, Meta(description="A server of its own. It gets no key but those in `headers`.")] = None
    after: Annotated[tuple[Text, ...], Meta(description="It sends a request when these clients' have ended.")] = ()
    think_time: Annotated[str | None, Meta(description="How long it waits after those.")] = None
    query_tokens: Annotated[Lengths | None, Meta(description="For rerank. Default: 16.")] = None
    session: Conversation | None = None
    agent: Agent | None = None
    system_prompt_tokens: Annotated[Tokens | None, Meta(description="Prompts open with this many shared ones.")] = None
    prefix_groups: Annotated[int, Meta(ge=1, le=1_000_000, description="How many shared prefixes there are.")] = 1
    window: Annotated[str | None, Meta(description="The part to use, as 5m..15m or busiest:10m.")] = None
    offset: Annotated[str | None, Meta(description="When it starts.")] = None
    time_scale: Positive | None = None
    amplify: Positive = 1.0
    fixed: Annotated[bool, Meta(description="A search grows only the other clients.")] = False
    scenario: Text | None = None
    model: Text | None = None
    priority: Text | None = None
    stream: Annotated[bool | Share | None, Meta(description="The share that is streamed.")] = None
    cancel: Annotated[Share, Meta(description="The share of streams that it leaves part-way.")] = 0
    retry: Retries | None = None
    headers: Annotated[dict[str, str], Meta(description="${NAME} is read from the environment.")] = msgspec.field(
        default_factory=dict
    )
    slo: tuple[str, ...] = ()

    @property
    def recorded(self) -> bool:
        return bool(self.servegen or ((self.trace or self.requests) and not (self.rate or self.after)))


class Scenario(Shaping, frozen=True, kw_only=True):
    """The traffic to send, and how to judge the answers."""

    format: Literal[1] = 1
    name: str = ""
    description: str = ""
    assumptions: Annotated[tuple[str, ...], Meta(description="Repeated in every report.")] = ()
    seed: Annotated[
        Annotated[int, Meta(ge=0, le=2**63 - 1)], option("N", "Seeds everything in the plan that is random.")
    ] = 0
    duration: Annotated[
        str | None,
        option(
            "DURATION", "How long generated clients last, before any scaling of time. Default: as the longest trace."
        ),
    ] = None
    window: Annotated[str | None, option("WINDOW", "Use only a part, such as 5m..15m or busiest:10m.")] = None
    time_scale: Annotated[Positive | None, option("S", "Multiply every interval: 0.5 is twice as fast.")] = None
    rate: Annotated[Positive | None, option("R", "Scale time to a mean of R requests/s.")] = None
    amplify: Annotated[Positive, option("F", "Send F times the requests in the same time.")] = 1.0
    peak: Annotated[
        Peak | None,
        option(
            "F|KEY=VALUE,...",
            "Multiply only the peak: 10, or factor=10,start=5m,ramp=30s,hold=1m,decay=1m.",
            parse=_peak,
        ),
    ] = None
    text: Annotated[
        Text,
        option("prose|code|random|PATH", "What generated prompts are made of. Default: prose.", parse=verbatim),
    ] = "prose"
    prompts: Annotated[
        Text | None,
        option("FILE", "Send a trace with the prompts of this file of requests, matched by length.", parse=verbatim),
    ] = None
    concurrency: Annotated[
        Annotated[int, Meta(ge=1, le=100_000)] | None,
        option("N", "A closed loop of N users, in place of the arrival times."),
    ] = None
    models: Annotated[dict[str, Text], Meta(description="The server's name for each `model` label.")] = msgspec.field(
        default_factory=dict
    )
    priorities: Annotated[dict[str, Rank], Meta(description="A rank for each `priority` label, lowest first.")] = (
        msgspec.field(default_factory=dict)
    )
    slo: Annotated[
        tuple[str, ...],
        option(
            "SLO",
            "Such as ttft:p99=800ms (or itl, tpot, e2e, queue, task) or errors=1%; add @NAME for one tenant.",
            repeatable=True,
        ),
    ] = ()
    too_long: Annotated[
        TooLong, option("skip|clip|send|error", "What to do with requests past the context limit. Default: skip.")
    ] = "skip"
    simulator: Annotated[
        Replica,
        option(
            "KEY=VALUE|FILE",
            "A setting of the simulated replica, such as gpu=a100, or a replica's file.",
            repeatable=True,
            parse=_replica_parts,
        ),
    ] = Replica()
    search: Search = Search()
    stress: Stress = Stress()
    candidates: Annotated[tuple[Candidate, ...], Meta(description="For `replayer compare`.")] = ()
    latency_budget: LatencyBudget | None = None
    clients: Annotated[tuple[Client, ...], Meta(min_length=1)]

    def shaped(self, client: Client) -> Client:
        """The client, with the scenario's shaping wherever it has none of its own."""
        fits = {"batch": client.api in POOLING, "images": client.api not in KINDS, "audio": client.api in AUDIO}
        unset = (
            key
            for key in Shaping.__struct_fields__
            if getattr(client, key) is None and (fits.get(key, True) or (client.trace and not client.api))
        )
        return msgspec.structs.replace(client, **{key: getattr(self, key) for key in unset})

    @property
    def slo_texts(self) -> tuple[str, ...]:
        return (*self.slo, *(f"{slo}@{client.name}" for client in self.clients for slo in client.slo))


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Scenario)}


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=2))
