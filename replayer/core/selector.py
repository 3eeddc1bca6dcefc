"""PromQL label matchers, as --selector takes them."""

import json
import re

import promql_parser
from promql_parser import Matcher, MatchOp, VectorSelector

from replayer.core.errors import InputError

_OPERATORS = {str(MatchOp.Equal): "=", str(MatchOp.NotEqual): "!=", str(MatchOp.Re): "=~", str(MatchOp.NotRe): "!~"}
# The parser needs two kinds of value quoted: raw strings, which it would unescape, and those that have no quotes
# because a shell took them from job="vllm". Quoted strings are matched only so as to pass over them.
_VALUE = re.compile(
    r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|`(?P<raw>[^`]*)`"""
    r"""|(?P<operator>=~|!~|=(?![=~])) *(?P<unquoted>[^ ,"'`{}]+)"""
)


def quoted(text: str) -> str:
    """As a PromQL string, which a JSON string also is."""
    return json.dumps(text, ensure_ascii=False)


def parse_selector(text: str) -> list[tuple[str, str]]:
    """Each matcher's label, and the whole matcher as PromQL. Nothing but matchers can get into a query this way."""
    inner = re.sub(r"^\{(.*)\}$", r"\1", text.strip())
    try:
        # PromQL wants one matcher that the empty value fails, which the user's need not include.
        found = promql_parser.parse(f'{{_="_", {_VALUE.sub(_quote_value, inner)}}}')
    except ValueError:
        found = None
    if not isinstance(found, VectorSelector) or found.matchers.or_matchers or not inner.isprintable():
        raise InputError(
            f"""--selector takes label matchers, such as job=vllm or 'job="vllm",pod=~"llm-.*"', not {text!r}."""
        )
    return [(matcher.name, format_matcher(matcher)) for matcher in found.matchers.matchers[1:]]


def format_matcher(matcher: Matcher) -> str:
    """The parser's own `str` does not escape a value."""
    name = matcher.name if matcher.name.isascii() and matcher.name.isidentifier() else quoted(matcher.name)
    return f"{name}{_OPERATORS[str(matcher.op)]}{quoted(matcher.value)}"


def _quote_value(found: re.Match[str]) -> str:
    if found["unquoted"]:
        return found["operator"] + quoted(found["unquoted"])
    return found[0] if found["raw"] is None else quoted(found["raw"])
