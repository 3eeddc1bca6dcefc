"""What a scenario may say. The docstrings and descriptions here are published in its JSON Schema."""

import json
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from replayer.core.settings import Positive, Replica, Search, Settings

FORMAT = 1
MAX_TOKENS = 10_000_000

Text = Annotated[str, Meta(min_length=1)]
Tokens = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
Share = Annotated[float, Meta(ge=0, le=1)]
TooLong = Literal["skip", "clip", "send", "error"]


class LogNormal(Settings, frozen=True, kw_only=True, tag_field="distribution", tag="lognormal"):
    """Lengths whose logarithm is normal with deviation `sigma`. A draw beyond `min` or `max` becomes that bound."""

    median: Annotated[float, Meta(ge=1, le=MAX_TOKENS)]
    sigma: Annotated[float, Meta(gt=0, le=10)]
    min: Tokens = 1
    max: Tokens = MAX_TOKENS


class Uniform(Settings, frozen=True, kw_only=True, tag_field="distribution", tag="uniform"):
    """Every length from `min` to `max` is equally likely, both included."""

    min: Tokens
    max: Tokens


Lengths = Tokens | LogNormal | Uniform


# One struct for both kinds, so that nobody has to write a tag and a key can come to apply to both.
class Client(Settings, frozen=True, kw_only=True, omit_defaults=True):
    """A source of requests: recorded if it has `trace`, and otherwise generated at `rate`."""

    name: Annotated[Text, Meta(description="Its tenant, unless the trace names one. Also seeds its random draws.")]
    trace: Annotated[Text | None, Meta(description="A trace file, relative to the scenario file.")] = None
    time_unit: Annotated[Literal["s", "ms", "us", "ns"] | None, Meta(description="Of the trace's times.")] = None
    rate: Annotated[Positive | None, Meta(description="Mean requests a second.")] = None
    arrivals: Annotated[Literal["constant", "poisson", "gamma"] | None, Meta(description="Default: poisson.")] = None
    cv: Annotated[
        Annotated[float, Meta(ge=0.01, le=100)] | None,
        Meta(description="For gamma arrivals: the gaps' deviation over their mean. Above 1 is bursty."),
    ] = None
    input_tokens: Lengths | None = None
    output_tokens: Lengths | None = None
    stream: Annotated[bool | Share | None, Meta(description="The share that is streamed. Default: all.")] = None


class Scenario(Settings, frozen=True, kw_only=True):
    """The traffic to send, and how to judge the answers."""

    format: Literal[1] = 1
    name: str = ""
    description: str = ""
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    duration: Annotated[str | None, Meta(description="Of generated clients, as 10m. Default: longest trace.")] = None
    window: Annotated[str | None, Meta(description="The part to use, as 5m..15m or busiest:10m.")] = None
    time_scale: Annotated[Positive | None, Meta(description="Multiplies intervals: 0.5 is twice as fast.")] = None
    rate: Annotated[Positive | None, Meta(description="Scales time to this mean of requests a second.")] = None
    amplify: Annotated[Positive, Meta(description="This many times the requests in the same time.")] = 1.0
    slo: Annotated[tuple[str, ...], Meta(description="Objectives, as ttft:p99=800ms or errors=1%.")] = ()
    too_long: Annotated[TooLong, Meta(description="For requests that exceed the server's context.")] = "skip"
    simulator: Replica = Replica()
    search: Search = Search()
    clients: Annotated[tuple[Client, ...], Meta(min_length=1)]


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Scenario)}


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=2))
