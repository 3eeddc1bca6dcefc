from typing import Annotated, Any

import typer

import replayer
from replayer.cli.options import SIMULATOR, decoded, flag, with_flags

_REPLICA = (
    flag("model", str, "NAME", "A preset, a config.json or a name on the hub. Default: llama-3.1-8b."),
    flag("gpu", str, "NAME", "A GPU preset. Default: h100."),
    flag("gpus", int, "N", "The tensor-parallel size."),
    flag("quantization", str, "bf16|fp8|int4", "Of the weights. Default: the model's own."),
    flag("kv_cache_dtype", str, "auto|fp8", "Default: auto, which is BF16."),
    flag("max_model_len", int, "N", "The context limit."),
    flag("max_num_seqs", int, "N", "The most requests in a batch."),
    flag("max_num_batched_tokens", int, "N", "The most tokens in a step."),
    flag("gpu_memory_utilization", float, "SHARE", "Of GPU memory, for weights and KV cache. Default: 1."),
    flag("kv_blocks", int, "N", "The size of the KV pool, in blocks of 16 tokens."),
    flag("no_enable_prefix_caching", bool, None, "Turn the prefix cache off."),
    flag("scheduling_policy", str, "fcfs|priority", "Default: fcfs."),
    flag("max_num_queued_reqs", int, "N", "Answer 503 while this many are waiting or running."),
)


@with_flags(_REPLICA, SIMULATOR)
def serve(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    **replica: Any,
) -> None:
    """Serve a simulated vLLM replica.

    Example: replayer serve --model qwen3-14b --gpu a100 --port 8000
    """
    from replayer.cli.display import Display

    replica["enable_prefix_caching"] = False if replica.pop("no_enable_prefix_caching") else None
    replayer.serve(host=host, port=port, listener=Display(), **decoded(replica))
