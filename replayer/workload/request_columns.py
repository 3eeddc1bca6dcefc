"""What each column of a file of requests is for, by its name."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from replayer.traces.layouts import USUAL
from replayer.traces.roles import key

# The columns for each role, the best first.
_WHOLE = "body payload request_body request proxy_server_request raw_request"
_CHATS = "messages conversations conversation turns payloads chat dialog dialogue"
LISTS = frozenset((*_CHATS.split(), "input"))
_TEXTS = "instruction text prompt text_input texts question input query problem prompt_text input_text inputs"
_REPLIES = f"{USUAL['output_text']} response_body solution"
STATED = "output_tokens output_length output_len"  # as benchmarks' files ask for a length
_COUNTS = (
    f"{USUAL['output_tokens']} response_body.usage.completion_tokens response.body.usage.completion_tokens "
    "gen_ai.usage.output_tokens usage_details.output usage.output"
)
_MEDIA = {"image": "image_url", "audio": "audio_url", "video": "video_url"}
_MORE_FIELDS = ("extra", "extra_body", "model_parameters", "modelParameters")
# These make a row a request's body, and are sent even from a data set.
_API_FIELDS = """
max_tokens max_completion_tokens max_output_tokens temperature top_p top_k min_p stop stop_sequences seed tools
tool_choice parallel_tool_calls response_format frequency_penalty presence_penalty repetition_penalty logit_bias
top_logprobs reasoning_effort chat_template_kwargs continue_final_message add_generation_prompt guided_json guided_regex
guided_choice guided_grammar structured_outputs ignore_eos min_tokens stream stream_options instructions
"""
SENT = frozenset(_API_FIELDS.split())
# These say something about a row, and are no part of its request.
_ABOUT = """
id uuid idx index custom_id question_id prompt_id session_id conversation_id request_id category subcategory source
dataset split subset language lang topic domain task tag tags label labels difficulty license reference expected score
type delay think_s tenant scenario region usage response answer output completion hash_ids url method timestamp
"""
_NOT_SENT = frozenset(map(key, f"{_ABOUT} {STATED} input_tokens input_length prompt_tokens completion_tokens".split()))
# What a gateway adds to the body that it logs, which may hold keys.
OF_GATEWAYS = re.compile(r"api_key|api_base|secret_fields|proxy_server_request|(extra_)?headers|litellm_.*")
_SPELLINGS = {key(name): name for name in (*SENT, "model")}


class RowLayout(NamedTuple):
    """What each key is for, in rows that have the same keys."""

    whole: tuple[str, ...]  # may hold a whole body
    prompts: tuple[str, ...]
    context: str | None  # goes with an instruction
    system: str | None
    counts: tuple[tuple[str, str], ...]  # each a column and a path within it
    replies: tuple[str, ...]
    media: tuple[tuple[str, str], ...]
    fields: tuple[tuple[str, str], ...]  # that are sent, each with its column
    more: tuple[str, ...]  # objects of further fields
    is_body: bool
    unsent: tuple[str, ...]
    session: str | None


def layout_of(names: tuple[str, ...], chosen: Mapping[str, str], *, is_table: bool) -> RowLayout:
    """`chosen` has the columns that the user named."""
    keys = {key(name): name for name in names}

    def among(choices: str, role: str = "") -> tuple[str, ...]:
        wanted = [chosen[role]] if role in chosen else choices.split()
        return tuple(dict.fromkeys(keys[key(name)] for name in wanted if key(name) in keys))

    def paths(choices: list[str]) -> Iterator[tuple[str, str]]:
        for head, dot, rest in (name.partition(".") for name in choices):
            if key(head + dot + rest) in keys:
                yield keys[key(head + dot + rest)], ""
            elif key(head) in keys:
                yield keys[key(head)], rest

    stated = chosen.get("input_text", "")
    whole, prompts = among(f"{_WHOLE} input", "input_text"), among(f"{_CHATS} {_TEXTS}", "input_text")
    if stated and not prompts and key(stated.partition(".")[0]) in keys:
        whole = prompts = (stated,)
    if is_responses := not stated and {"model", "input"}.issubset(names) and prompts[0] in ("text", "input"):
        prompts = ("input",)  # whose `text` is the answer's format
    first = key(prompts[0]) if prompts else ""
    context = next(iter(among("input context")), None) if first in ("instruction", "question") else None
    counts = [chosen["output_tokens"]] if "output_tokens" in chosen else _COUNTS.split()
    counts = [] if "output_text" in chosen and "output_tokens" not in chosen else counts
    is_body = not is_table and (
        first == "messages"
        or is_responses
        or (first in ("prompt", "input") and not SENT.isdisjoint(map(_field, names)))
    )
    system = None if is_body else next(iter(among("system system_prompt")), None)
    media = tuple((name, part) for kind, part in _MEDIA.items() for name in among(f"{kind} {kind}s"))
    replies, more = among(_REPLIES, "output_text"), tuple(name for name in _MORE_FIELDS if name in names)
    found = tuple(dict.fromkeys(paths(counts)))
    used = {*prompts[:1], context, system, *replies[:1], *more, *dict(media), *dict(found)}
    rest = [name for name in names if name not in used]
    others = [n for n in rest if not (key(n) in _NOT_SENT or n in (*replies, *prompts) or OF_GATEWAYS.fullmatch(n))]
    fields = [name for name in rest if _field(name) in SENT or (is_body and name in others)]
    session = next(iter(among("session_id", "session")), None)
    unsent = tuple(name for name in rest if name not in (*fields, *whole, session, "delay", "think_s"))
    sent = tuple((_field(name), name) for name in fields)
    return RowLayout(whole, prompts, context, system, found, replies, media, sent, more, is_body, unsent, session)


def _field(name: str) -> str:
    """A spreadsheet's `Max Tokens` is `max_tokens`."""
    return _SPELLINGS.get(key(name), name)
