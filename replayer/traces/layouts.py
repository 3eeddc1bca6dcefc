"""The known layouts: which columns hold what. Any layout may come in any container.

A name with dots is a column of that name, or else a path into a column that holds objects.
"""

from collections.abc import Mapping
from itertools import product
from types import MappingProxyType
from typing import NamedTuple

Names = Mapping[str, str]  # for each role, the columns that may fill it: the best first, with spaces between
COUNTS = ("input_tokens", "output_tokens")
REQUIRED = ("time", *COUNTS)
# What `replayer compose` writes besides, which plan_columns.py reads.
PLAN_COLUMNS = ("prefix_path", "prefix_tokens", "cancel_tokens", "waits_for_answer", "carries_history")
# What kinds.py reads besides `kind`. The images come before what describes them.
SIZES = ("items", "audio_s", "images", "image_width", "image_height", "media_tokens")
OF_TASKS = ("task", "call", "after")
TEXT_OF = {"input_tokens": "input_text", "output_tokens": "output_text"}


class Layout(NamedTuple):
    name: str
    required: str  # its own names for REQUIRED, with bars between the names that one of them has had
    marks: str = ""  # columns of which it has at least one, where another layout has the same three
    unit: str | None = None  # of numeric times, where the layout fixes it
    others: Names = MappingProxyType({})
    gateway: bool = False  # it logs other things besides calls of a model, and leaves fields empty
    streams: bool = True  # what a file that says nothing of streaming means

    @property
    def names(self) -> Names:
        own = {role: names.replace("|", " ") for role, names in zip(REQUIRED, self.required.split(), strict=True)}
        return {**USUAL, **own, **self.others}


def _combined(*choices: str) -> str:
    """Every name made of one word from each group, where `-` is no word."""
    return " ".join("_".join(word for word in words if word != "-") for words in product(*map(str.split, choices)))


def _counts(sides: str) -> str:
    nouns = "tokens toks tok token token_count tokens_count token_len token_length len length"
    return f"{_combined('- num n total', sides, nouns)} {_combined('- num n', 'tokens toks tok', sides)}"


_UNITS = "s sec secs seconds ms msec millis us micros ns nano nanos"
_ARRIVALS = (
    "arrival_time arrival_timestamp arrival_ts arrival arrived_at start_time start_timestamp start_ts start started_at "
    "request_start request_start_time request_timestamp request_ts received_at sent_at send_time submit_time "
    "submitted_at timestamp ts created_at event_time"
)
USUAL: Names = {
    "time": "timestamp_ms arrival_time arrival_s arrival_ms arrival arrived_at start_time start_time_ms start_ms "
    "start_s started_at start_timestamp request_start_time request_created_at request_timestamp received_at "
    "timestamp_start_unix_ms start_time_unix_nano timestamp timestamp_s timestamp_sec timestamp_us timestamp_ns "
    "timestamp_utc time_ms time_s time_sec time_seconds time_us time_ns time_utc ts ts_ms unix_time unix_ms epoch "
    "epoch_ms offset_s offset_ms due_s created_at created datetime event_time "
    f"{_combined(_ARRIVALS, '- unix epoch', _UNITS)} request_time start time t "
    f"{_combined(_ARRIVALS, '- unix epoch utc')} "
    f"{_combined('unix_time unix epoch offset time time_unix t', _UNITS)} date",
    "input_tokens": "input_tokens prompt_tokens input_length prompt_length input_len prompt_len context_tokens "
    "request_tokens num_prefill_tokens prefill_tokens tokens_in in_tokens input_token_count prompt_token_count "
    "num_input_tokens num_prompt_tokens input_sequence_length isl in "
    f"{_counts('input in prompt prefill context request req')} "
    "usage.prompt_tokens usage.input_tokens response.usage.prompt_tokens response.usage.input_tokens",
    "output_tokens": "output_tokens completion_tokens output_length completion_length response_length output_len "
    "completion_len generated_tokens response_tokens num_decode_tokens decode_tokens tokens_out out_tokens "
    "output_token_count completion_token_count candidates_token_count num_output_tokens num_completion_tokens "
    "num_generated_tokens output_sequence_length osl out "
    f"{_counts('output out completion decode generated generation gen response resp')} "
    "usage.completion_tokens usage.output_tokens response.usage.completion_tokens response.usage.output_tokens",
    "input_text": "messages prompt text_input input_text prompt_text text texts input question payload request",
    "output_text": "completion output_text response_text completion_text generated_text response output answer",
    "stream": "stream streamed streaming is_stream is_streamed is_streaming was_streamed stream_enabled "
    "request.stream body.stream request_body.stream",
    "tenant": "tenant tenant_id tenant_name customer customer_id team team_id organization organization_id org org_id "
    "client client_id account_id user_id request_user_id",
    "scenario": "scenario use_case",
    "model": "model model_name request_model model_id",
    "priority": "priority",
    "region": "region",
    "session": "session session_id conversation_id provided_session_id",
    "turn_id": "chat_id",
    "parent_id": "parent_chat_id",
    "think_s": "think_s",
    "blocks": "hash_ids total_hashes",
    **{role: role for role in OF_TASKS},
    "kind": "kind api",
    "items": "items batch_size num_items item_count num_documents document_count num_docs documents",
    "audio_s": "audio_s audio_seconds audio_secs audio_sec audio_duration audio_duration_s audio_duration_seconds "
    "audio_length_s",
    "images": "images num_images image_count n_images",
    "image_width": "image_width",
    "image_height": "image_height",
    "media_tokens": "media_tokens image_tokens",
}
_GEN_AI = {
    "model": "gen_ai.request.model gen_ai.response.model",
    "stream": "gen_ai.request.stream llm.is_streaming gen_ai.is_streaming gen_ai.response.streaming stream",
    "session": "gen_ai.conversation.id session.id",
    "tenant": "tenant tenant.id x-tenant-id user.id enduser.id",
    "region": "region cloud.region",
    "kind": "gen_ai.operation.name",
}
SPAN_TEXTS = {
    "span_system": "gen_ai.system_instructions",
    "span_tools": "gen_ai.tool.definitions",
    "span_messages": "gen_ai.input.messages",
}
# What spans.py reads of every span, be it a call or not.
OF_SPANS = {
    "span_trace": "trace_id",
    "span_id": "span_id",
    "span_parent": "parent_span_id parent_id",
    "span_end": "endTimeUnixNano end_time",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens gen_ai.usage.cached_tokens "
    "gen_ai.usage.cached_input_tokens gen_ai.usage.input_tokens.cached",
    "cache_written_tokens": "gen_ai.usage.cache_creation.input_tokens",
    **SPAN_TEXTS,
}
_GEN_AI_COUNTS = (
    "gen_ai.usage.input_tokens|gen_ai.usage.prompt_tokens gen_ai.usage.output_tokens|gen_ai.usage.completion_tokens"
)
_LITELLM = {
    # Never `api_key` or its hash: a label reaches every report.
    "tenant": "tenant team_id metadata.user_api_key_team_alias metadata.user_api_key_team_id organization_id "
    "metadata.user_api_key_org_id user metadata.user_api_key_user_id end_user metadata.user_api_key_alias",
    "model": "model model_group",
    "kind": "call_type",
    "cached": "cache_hit",
    "first_token": "completionStartTime",
    "end": "endTime",
}
_LANGFUSE = {
    "kind": "type",
    "model": "provided_model_name model",
    "tenant": "tenant user_id",
    "trace_id": "trace_id",
    "usage": "usage_details",
    "first_token": "completion_start_time",
    "end": "end_time",
}
_WEKA = {"session": "id session", "scope": "hash_scope id", "think_s": "think_time", "kind": "type"}
_WEKA |= {"conversation": "conversation_key", "agent": "agent_path", "took_s": "api_time"}  # for weka.py
_MOONCAKE = "timestamp input_length output_length"

LAYOUTS = (
    Layout("footprint", "timestamp_ms input_tokens output_tokens", unit="ms", others={n: n for n in PLAN_COLUMNS}),
    Layout("azure", "TIMESTAMP ContextTokens GeneratedTokens"),
    Layout("burstgpt", "Timestamp Request_tokens Response_tokens", unit="s", others={"scenario": "scenario log_type"}),
    Layout("bailian", _MOONCAKE, "chat_id", "s", {"scenario": "scenario type"}),
    Layout("aiperf", _MOONCAKE, "delay text_input payload", "ms", {"delay_ms": "delay"}),
    Layout("mooncake", _MOONCAKE),  # also GuideLLM's and vLLM's, in seconds
    Layout("vidur", "arrived_at num_prefill_tokens num_decode_tokens", unit="s"),
    Layout("weka", "t in out", unit="s", others=_WEKA),
    Layout(
        "litellm",
        "startTime prompt_tokens completion_tokens",
        "call_type spend response_cost completionStartTime custom_llm_provider model_group end_user",
        others=_LITELLM,
        gateway=True,
        streams=False,
    ),
    Layout(
        "otel",
        f"startTimeUnixNano|start_time {_GEN_AI_COUNTS}",
        "span_id startTimeUnixNano",
        others=_GEN_AI | OF_SPANS | {"tenant": f"{_GEN_AI['tenant']} service.name"},
        gateway=True,
        streams=False,
    ),
    Layout("envoy", f"start_time {_GEN_AI_COUNTS}", others=_GEN_AI, gateway=True),
    Layout("langfuse", "start_time usage_details.input usage_details.output", others=_LANGFUSE, gateway=True),
    Layout("aiperf", "timestamp text_input|text|texts|messages|payload output_length", unit="ms"),
)
TABLE = Layout("table", " ".join(USUAL[role].replace(" ", "|") for role in REQUIRED))
