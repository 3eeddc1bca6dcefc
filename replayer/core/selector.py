"""PromQL label matchers, as --selector takes them."""

import json
import re

from replayer.core.errors import InputError

_ESCAPE = r"\\(?:[abfnrtv\\]|[0-3][0-7]{2}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})"
_STRING = rf""""(?:{_ESCAPE}|\\"|[^"\\])*"|'(?:{_ESCAPE}|\\'|[^'\\])*'|`[^`]*`"""
# A value may come bare, since a shell takes the quotes from job="vllm".
_MATCHER = re.compile(
    rf""" *([a-zA-Z_]\w*|{_STRING}) *(=~|!~|!=|=(?![=~])) *(?:({_STRING})|([^ ,"'`{{}}]+)) *(?:,|$)""", re.ASCII
)


def quoted(text: str) -> str:
    """As a PromQL string, which a JSON string also is."""
    return json.dumps(text, ensure_ascii=False)


def parse_selector(text: str) -> list[tuple[str, str]]:
    """Each matcher's label, and the whole matcher as PromQL. Nothing but matchers can get into a query this way."""
    inner, found, at = re.sub(r"^\{(.*)\}$", r"\1", text.strip()).strip(), [], 0
    while at < len(inner):
        if not (form := _MATCHER.match(inner, at)) or not form[0].isprintable():
            raise InputError(
                f"""--selector takes label matchers, such as job=vllm or 'job="vllm",pod=~"llm-.*"', not {text!r}."""
            )
        label, operator, string, bare = form.groups()
        found.append((label.strip("\"'`"), f"{label}{operator}{string or quoted(bare)}"))
        at = form.end()
    return found
