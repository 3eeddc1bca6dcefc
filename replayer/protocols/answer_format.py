"""What a request demands of its answer, in the words of any API or server. A user's body may hold any types."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

# The fields in which servers take a grammar of their own: vLLM's, llama.cpp's and TGI's, and SGLang's.
GRAMMAR_FIELDS = (
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag", "structured_outputs"),
    *("grammar", "json_schema"),
    *("regex", "ebnf"),
)


class AnswerFormat(NamedTuple):
    json_schema: Any = None  # {} for any JSON, and None for free text
    tools: Mapping[str, Any] = {}  # of each that may be called, the schema of its arguments by its name
    needs_tool: bool = False
    has_grammar: bool = False  # or tools that may be called. Either way the length cannot be forced


def read_format(body: Mapping[str, Any]) -> AnswerFormat:
    formats = [
        body.get("response_format"),
        body.get("output_format"),
        _at(body, "text", "format"),
        _at(body, "output_config", "format"),
    ]
    formats = [each for each in formats if isinstance(each, dict) and each.get("type") not in (None, "text")]
    grammars = [body[name] for name in GRAMMAR_FIELDS if body.get(name) not in (None, "", [])]
    schemas = [
        *map(_schema_in, [*formats, body.get("grammar")]),
        body.get("guided_json"),
        body.get("json_schema"),
        _at(body, "structured_outputs", "json"),
        {} if _at(body, "structured_outputs", "json_object") is True else None,
    ]
    schema = next((each for each in map(_as_object, schemas) if each is not None), None)
    choice = body.get("tool_choice") or body.get("function_call")
    mode = _at(choice, "allowed_tools", "mode") or _at(choice, "mode") or _at(choice, "type") or choice
    offered = [] if mode == "none" else [*_as_list(body.get("tools")), *_as_list(body.get("functions"))]
    tools = {
        name: _as_object(_at(tool, "parameters") or _at(tool, "input_schema")) or {}
        for tool in (_at(each, "function") or each for each in offered)
        if isinstance(name := _at(tool, "name"), str)
    }
    named = _at(choice, "function", "name") or _at(choice, "name")
    if isinstance(named, str) and named in tools:
        tools = {named: tools[named]}
    needs_tool = bool(tools) and (bool(named) or mode in ("required", "any"))
    return AnswerFormat(schema, tools, needs_tool, bool(formats or grammars or offered))


def schema_of(response_format: Mapping[str, Any]) -> dict[str, Any] | None:
    """Of chat's `response_format`. None for free text, and ValueError for a kind that no schema expresses."""
    if response_format["type"] == "text":
        return None
    if (schema := _as_object(_schema_in(response_format))) is None:
        raise ValueError
    return schema or {"type": "object"}


def _schema_in(form: object) -> object:
    if _at(form, "type") not in ("json", "json_object", "json_schema"):
        return None
    holder = _at(form, "json_schema") or form
    return _at(holder, "schema") or _at(holder, "value", "schema") or _at(holder, "value") or {}


def _at(holder: object, *path: str) -> Any:
    for key in path:
        holder = holder.get(key) if isinstance(holder, Mapping) else None
    return holder


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _as_object(value: object) -> dict[str, Any] | None:
    """vLLM and SGLang also take a schema as its JSON text."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(value, type=dict[str, Any])
    return value if isinstance(value, dict) else None
