"""What differs between servers: one row for each. `--dialect` names a row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# Gives the JSON object at a route, or an empty one.
GetJson = Callable[[str], dict[str, Any]]


class ServerDescription(NamedTuple):
    """What a server says of itself. The values come straight from its JSON, so they can be of any type."""

    version: object = None
    context_tokens: object = None
    max_input_tokens: object = None
    slots: object = None
    priority_sign: int = 0  # 1 if the lowest priority is served first, -1 if the highest, 0 if it takes none
    priority_note: str | None = "This kind of server has no request priorities, so it treats every request alike."


class TokenizeRoute(NamedTuple):
    route: str
    body: Callable[[str, str], dict[str, str]]  # from the model and the text
    count: Callable[[Any], int]


class ApiDifference(NamedTuple):
    """How a server treats an API otherwise than chat."""

    fields: tuple[str, ...]  # to add in place of `length_pins`
    note: str | None = None


@dataclass(frozen=True, kw_only=True)
class ServerProfile:
    name: str
    # It is recognised by the `owned_by` of its models, by an API that no other has, or by its own routes.
    owner: str | None = None
    own_api: str | None = None
    recognise: Callable[[GetJson], bool] = lambda _: False
    describe: Callable[[GetJson], ServerDescription] = lambda _: ServerDescription()
    unlisted_model: Callable[[GetJson], object] = lambda _: None  # where /v1/models gives none
    lists_every_model: bool = True
    length_pins: tuple[str, ...] = ()  # the request fields that hold an answer to its planned length
    apis: Mapping[str, ApiDifference] = field(default_factory=dict)
    round_tokens: int = 0  # if it generates in rounds of this many tokens, and only ever stops at the end of one
    tokenize: TokenizeRoute | None = None
    # For each quantity, its Prometheus names, with `_` for `:`. Only the first that a page has is used, since some
    # versions export an old name beside its successor.
    metrics: Mapping[str, str] = field(default_factory=dict)

    def in_api(self, api: str) -> ApiDifference:
        return self.apis.get(api, ApiDifference(self.length_pins))


def _describe_vllm(get: GetJson) -> ServerDescription:
    note = "vLLM ignores priorities unless it was started with --scheduling-policy priority."
    return ServerDescription(get("/version").get("version"), priority_sign=1, priority_note=note)


def _describe_sglang(get: GetJson) -> ServerDescription:
    info = get("/server_info") or get("/get_server_info")
    # A request must also fit in the KV pool. Older versions give only the longest prompt, which is 5 tokens less.
    most_input = info.get("max_req_input_len")
    context_tokens = info.get("max_req_len") or (most_input + 5 if isinstance(most_input, int) else None)
    sign, note = 1 if info.get("schedule_low_priority_values_first") is True else -1, None
    if info.get("enable_priority_scheduling") is False:
        sign, note = 0, "SGLang ignores priorities, since it was started without --enable-priority-scheduling."
    return ServerDescription(info.get("version"), context_tokens, priority_sign=sign, priority_note=note)


def _describe_llamacpp(get: GetJson) -> ServerDescription:
    props = get("/props")
    defaults = props.get("default_generation_settings")
    context_tokens = defaults.get("n_ctx") if isinstance(defaults, dict) else None
    return ServerDescription(props.get("build_info"), context_tokens, slots=props.get("total_slots"))


def _describe_tgi(get: GetJson) -> ServerDescription:
    info = get("/info")
    most_input = info.get("max_input_tokens") or info.get("max_input_length")
    return ServerDescription(info.get("version"), info.get("max_total_tokens"), most_input)


# The first row that recognises a server is its own.
_PROFILES = (
    ServerProfile(
        name="vllm",
        owner="vllm",
        describe=_describe_vllm,
        # Without min_tokens, ignore_eos lets a model fill its answer with end tokens, which stream as nothing.
        length_pins=("ignore_eos", "min_tokens"),
        apis={
            "messages": ApiDifference(
                ("min_tokens",),
                "The Messages API cannot force an output length. vLLM's own min_tokens is sent, which older versions "
                "ignore, so their answers may be shorter than planned.",
            )
        },
        tokenize=TokenizeRoute("/tokenize", lambda model, text: {"prompt": text, "model": model}, lambda r: r["count"]),
        metrics={
            "waiting": "vllm_num_requests_waiting",
            "running": "vllm_num_requests_running",
            "kv_usage": "vllm_kv_cache_usage_perc vllm_gpu_cache_usage_perc",
            "preemptions": "vllm_num_preemptions_total",
            "cache_hits": "vllm_prefix_cache_hits_total vllm_gpu_prefix_cache_hits_total",
            "cache_queries": "vllm_prefix_cache_queries_total vllm_gpu_prefix_cache_queries_total",
            "queue_s": "vllm_request_queue_time_seconds_sum",
            "queued": "vllm_request_queue_time_seconds_count",
            "prefill_s": "vllm_request_prefill_time_seconds_sum",
            "prefilled": "vllm_request_prefill_time_seconds_count",
            "output_tokens": "vllm_generation_tokens_total",
            "first_tokens": "vllm_time_to_first_token_seconds_count",
            "ttft_s": "vllm_time_to_first_token_seconds_sum",
            "gaps": "vllm_inter_token_latency_seconds_count vllm_time_per_output_token_seconds_count",
            "gaps_s": "vllm_inter_token_latency_seconds_sum vllm_time_per_output_token_seconds_sum",
            "finished": "vllm_e2e_request_latency_seconds_count",
            "e2e_s": "vllm_e2e_request_latency_seconds_sum",
            "kv_tokens": "vllm_cache_config_info",
            "drafts": "vllm_spec_decode_num_drafts_total",
            "draft_tokens": "vllm_spec_decode_num_draft_tokens_total",
            "accepted_tokens": "vllm_spec_decode_num_accepted_tokens_total",
        },
    ),
    ServerProfile(
        name="sglang",
        owner="sglang",
        describe=_describe_sglang,
        length_pins=("ignore_eos", "min_tokens"),
        apis={
            "responses": ApiDifference((), "SGLang's Responses API allows 2 tokens fewer than each request asks for."),
            "messages": ApiDifference(()),
        },
        tokenize=TokenizeRoute(
            "/v1/tokenize", lambda model, text: {"prompt": text, "model": model}, lambda r: r["count"]
        ),
        metrics={
            "waiting": "sglang_num_queue_reqs",
            "running": "sglang_num_running_reqs",
            "kv_usage": "sglang_token_usage",
            "preemptions": "sglang_num_retracted_requests_total",
            "cache_hits": "sglang_cached_tokens_total",
            "cache_queries": "sglang_prompt_tokens_total",
            "queue_s": "sglang_queue_time_seconds_sum",
            "queued": "sglang_queue_time_seconds_count",
            "output_tokens": "sglang_generation_tokens_total",
            "first_tokens": "sglang_time_to_first_token_seconds_count",
            "ttft_s": "sglang_time_to_first_token_seconds_sum",
            "gaps": "sglang_inter_token_latency_seconds_count",
            "gaps_s": "sglang_inter_token_latency_seconds_sum",
            "finished": "sglang_e2e_request_latency_seconds_count",
            "e2e_s": "sglang_e2e_request_latency_seconds_sum",
            "accept_length": "sglang_spec_accept_length",
            "accept_rate": "sglang_spec_accept_rate",
        },
    ),
    ServerProfile(
        name="llamacpp",
        owner="llamacpp",
        describe=_describe_llamacpp,
        length_pins=("ignore_eos",),
        apis={
            "responses": ApiDifference(("ignore_eos", "response_format")),  # it reads a schema only where chat has it
            "messages": ApiDifference((), "llama.cpp's Messages API ignores JSON schemas. They need --api chat."),
        },
        tokenize=TokenizeRoute("/tokenize", lambda _, text: {"content": text}, lambda r: len(r["tokens"])),
        metrics={
            "waiting": "llamacpp_requests_deferred",
            "running": "llamacpp_requests_processing",
            "kv_usage": "llamacpp_kv_cache_usage_ratio",
            "output_tokens": "llamacpp_tokens_predicted_total",
            "drafts": "llamacpp_spec_decode_num_drafts_total",
            "draft_tokens": "llamacpp_spec_decode_num_draft_tokens_total",
            "accepted_tokens": "llamacpp_spec_decode_num_accepted_tokens_total",
        },
    ),
    ServerProfile(
        name="tgi",
        own_api="generate",
        recognise=lambda get: "router" in get("/info"),
        describe=_describe_tgi,
        unlisted_model=lambda get: get("/info").get("model_id"),
        round_tokens=1024,
        tokenize=TokenizeRoute("/tokenize", lambda _, text: {"inputs": text}, len),
        metrics={
            "waiting": "tgi_queue_size",
            "running": "tgi_batch_current_size",
            "kv_used_tokens": "tgi_batch_current_max_tokens",
            "kv_pool_tokens": "tgi_batch_max_total_tokens",
            "queue_s": "tgi_request_queue_duration_sum",
            "queued": "tgi_request_queue_duration_count",
            "output_tokens": "tgi_request_generated_tokens_sum",
        },
    ),
    ServerProfile(
        name="ollama",
        # Other programs have one of these routes.
        recognise=lambda get: "version" in get("/api/version") and "models" in get("/api/ps"),
        describe=lambda get: ServerDescription(get("/api/version").get("version")),
        lists_every_model=False,
    ),
    # An unknown server is often a gateway in front of one of the above.
    ServerProfile(
        name="openai",
        recognise=lambda _: True,
        unlisted_model=lambda get: get("/info").get("model_id"),
        lists_every_model=False,
        length_pins=("ignore_eos",),
    ),
)
SERVERS = {profile.name: profile for profile in _PROFILES}


def recognise(owner: object, api: str, get: GetJson) -> ServerProfile:
    return next(
        row for row in _PROFILES if (row.owner and row.owner == owner) or row.own_api == api or row.recognise(get)
    )
