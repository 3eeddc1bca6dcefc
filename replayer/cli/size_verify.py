"""The flags of `size --verify`. Each is a field of `VerifySettings`."""

from replayer.cli.options import flag

VERIFY = (
    flag(
        "router",
        list[str],
        "NAME",
        "least-loaded (default), round-robin, prefix-aware, central-queue or all. Repeat it to compare with the first.",
    ),
    flag("pools", list[str], "KIND", "Compare pools: tenant, length, hybrid-tenant, hybrid-length or all. Repeatable."),
    flag("long_prompt", int, "TOKENS", "Where pools by length part. Default: the p90 prompt."),
    flag("disaggregate", bool, None, "Compare separate prefill and decode pools."),
    flag("transfer_gbps", float, "GBIT/S", "The speed of a KV transfer between those pools. Default: 100."),
    flag("transfer_latency", str, "DURATION", "Added to each KV transfer. Default: 5ms."),
    flag("kv_token_bytes", int, "N", "A token's keys and values, for that transfer. Default: the simulated model's."),
    flag("queue_limit", int, "N", "Compare refusing a request when this many wait at its replica."),
    flag("quota", list[str], "TENANT=RPS", "Compare refusing a tenant's requests past this rate. Repeatable."),
    flag("token_cap", int, "TOKENS", "Compare refusing requests whose prompt and answer are longer than this."),
    flag("lost_requests", str, "fail|retry", "What becomes of a lost replica's open requests. Default: fail."),
    flag("replace_after", str, "DURATION", "When the lost replica is back. Default: never."),
    flag("no_lost_replica", bool, None, "Do not replay the loss of a replica."),
    flag("timeout", str, "DURATION", "For each replayed request. Default: 10m."),
    flag("search_limit", int, "N", "The most replicas to try. Default: 8 times the formula's, and at least 64."),
)
