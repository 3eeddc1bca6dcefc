"""Settings that a scenario file and the command line share. Kept light, since `--help` imports this."""

from typing import Annotated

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


class Search(Settings, frozen=True, kw_only=True):
    """How `capacity` spends its time. What is left out follows from the SLOs."""

    step_duration: str | None = None
    step_requests: Count | None = None
    whole: bool = False
    max_rate: Positive | None = None
    headroom: Annotated[float, msgspec.Meta(ge=0)] = 0.2
