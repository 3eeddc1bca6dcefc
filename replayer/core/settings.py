"""Settings that a scenario file and the command line share. Kept light, since `--help` imports this."""

from typing import Annotated, Any, Literal

import msgspec

Count = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a user wrote. Unknown keys are errors."""


class Replica(Settings, frozen=True, kw_only=True):
    """The simulated replica. What is left out takes vLLM's default for that GPU."""

    model: str = "llama-3.1-8b"
    gpu: str = "h100"
    gpus: Count = 1
    max_model_len: Count | None = None
    max_num_seqs: Count | None = None
    max_num_batched_tokens: Count | None = None
    gpu_memory_utilization: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.92
    kv_blocks: Count | None = None
    enable_prefix_caching: bool = True
    scheduling_policy: Literal["fcfs", "priority"] = "fcfs"
    max_num_queued_reqs: Annotated[int, msgspec.Meta(ge=0)] | None = None


class Search(Settings, frozen=True, kw_only=True):
    """How `capacity` spends its time. What is left out follows from the SLOs."""

    scale_by: Literal["time", "amplify", "peak", "input", "output", "length", "concurrency"] = "time"
    effort: Literal["quick", "standard", "thorough"] = "standard"
    budget: str | None = None
    rates: tuple[Positive, ...] = ()
    step_duration: str | None = None
    step_requests: Count | None = None
    whole: bool = False
    max_rate: Positive | None = None
    headroom: Annotated[float, msgspec.Meta(ge=0)] = 0.2


class Target(Settings, frozen=True, kw_only=True):
    """The server, and how to talk to it. With no URL it is the simulated replica."""

    urls: tuple[str, ...] = ()
    virtual: bool = False
    model: str | None = None
    tokenizer: str | None = None
    api: Literal["chat", "completions", "generate"] = "chat"
    dialect: Literal["auto", "vllm", "tgi", "sglang", "llamacpp", "openai"] = "auto"
    transport: Literal["fast", "httpx"] = "fast"
    context_tokens: Count | None = None
    timeout: str = "10m"
    wait: str = "0"
    api_key_env: str | None = None
    headers: tuple[str, ...] = ()
    extra_body: dict[str, Any] = {}
    ca_file: str | None = None
    traceparent: bool = False
