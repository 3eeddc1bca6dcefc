"""What a user's PromQL query reads, so that those series can be surveyed."""

from datetime import timedelta
from typing import NamedTuple

import promql_parser
from promql_parser import BinaryExpr, Expr, MatrixSelector, SubqueryExpr, VectorSelector

from replayer.core.selector import format_matcher

RATE_INTERVAL = "$__rate_interval"  # Grafana's variable, which is not PromQL


class QueryOutline(NamedTuple):
    selector: str | None = None  # the whole query, or else the first selector that has a range
    is_selector: bool = False
    range_s: float | None = None  # None for RATE_INTERVAL
    aligned: bool = False  # it has values just where the selector has samples: no offset, `@` or `or`


def outline(query: str) -> QueryOutline:
    """Empty if it cannot be parsed. The server may know another dialect, or else says what is wrong."""
    nodes: list[Expr] = []
    try:
        promql_parser.walk(promql_parser.parse(query.replace(RATE_INTERVAL, "1ms")), nodes.append)
    except ValueError:
        return QueryOutline()
    shifted = any(isinstance(node, VectorSelector | SubqueryExpr) and (node.offset or node.at) for node in nodes)
    if isinstance(nodes[0], VectorSelector) and not shifted:
        return QueryOutline(query, is_selector=True)
    if (first := next((node for node in nodes if isinstance(node, MatrixSelector)), None)) is None:
        return QueryOutline()
    vector = first.vector_selector
    matchers = ",".join(map(format_matcher, vector.matchers.matchers))
    has_fallback = any(isinstance(node, BinaryExpr) and str(node.op) == "or" for node in nodes)
    return QueryOutline(
        f"{vector.name or ''}{{{matchers}}}" if matchers else vector.name,
        range_s=None if first.range == timedelta(milliseconds=1) else first.range.total_seconds(),
        aligned=not (shifted or has_fallback),
    )
