"""What all charts share: colours, the latency axis, titles and rendering."""

import json
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any, ParamSpec

import altair as alt
from altair.utils.schemapi import debug_mode

from replayer.core.text import printable
from replayer.report.charts import plain, vega
from replayer.report.document import Spec as Spec
from replayer.report.wording import latency

_Arguments = ParamSpec("_Arguments")

# Okabe and Ito's colours, which stay apart under every common colour blindness.
BLUE, SKY, ORANGE, RED = "#0072b2", "#56b4e9", "#e69f00", "#d55e00"
INK, GREY, FAINT = "#1c2430", "#566070", "#c5cad3"
FLOOR_MS = 0.1  # a log axis has no zero, so this tick stands for everything below it too
_ROUND_MS = (
    *(FLOOR_MS, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500),
    *(1e3 * seconds for seconds in (1, 2, 5, 10, 20, 60, 120, 300, 600, 1200, 3600, 7200, 18000, 36000)),
)
_CONFIG = {
    "font": "Helvetica, Arial, Liberation Sans, sans-serif",
    "aria": False,  # the page describes each picture and has its figures in tables
    "padding": 4,
    "view": {"stroke": None},
    "axis": {
        "labelColor": GREY,
        "labelFontSize": 11,
        "titleColor": INK,
        "titleFontSize": 12,
        "titlePadding": 8,
        "domain": False,
        "tickColor": FAINT,
        "gridColor": INK,
        "gridOpacity": 0.08,
    },
    "legend": {
        "orient": "bottom",
        "title": None,
        "labelFontSize": 12,
        "labelColor": INK,
        "labelLimit": 0,
        "symbolOpacity": 1,
        "columnPadding": 22,  # room for a browser whose font is wider than ours
        "padding": 6,
    },
    "title": {"anchor": "start", "color": INK, "fontSize": 14, "subtitleColor": GREY, "subtitleFontSize": 12},
}


def drawn(build: Callable[_Arguments, alt.TopLevelMixin]) -> Callable[_Arguments, Spec]:
    """Makes a chart's builder return its Vega-Lite spec. Validation costs more than drawing, so only tests do it."""

    @wraps(build)
    def spec(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Spec:
        with debug_mode(False):
            return build(*args, **kwargs).to_dict(validate=False) | {"config": _CONFIG}

    return spec


def chart(rows: Iterable[dict[str, Any]]) -> alt.Chart:
    """Give its `encode` channel objects: for a string or a dict, Altair loads and walks its whole schema."""
    return alt.Chart({"values": list(rows)})


def layered(layers: Sequence[alt.Chart], width_px: int, height_px: int) -> alt.LayerSpec:
    """Not `alt.layer`, whose result is deep-copied many times over wherever it is used."""
    return alt.LayerSpec(layer=layers, width=width_px, height=height_px)


def lines(text: str, width_px: float, font_px: float) -> list[str]:
    """Vega does not wrap text."""
    return textwrap.wrap(printable(text), int(width_px / (0.48 * font_px)))


def latency_y(field: str, values_ms: Sequence[float], height_px: int, title: str | None) -> alt.Y:
    """A log axis that holds these values, with ticks at round durations."""
    low, high = max(min(values_ms, default=10), FLOOR_MS), max(*values_ms, FLOOR_MS) if values_ms else 1000
    low = max(tick for tick in _ROUND_MS if tick <= max(low / 1.1, FLOOR_MS))
    high = min((tick for tick in _ROUND_MS if tick >= 1.3 * high), default=1.3 * high)
    ticks = [tick for tick in _ROUND_MS if low <= tick <= high]
    if len(ticks) > height_px / 17:
        ticks = [tick for tick in ticks if tick in (FLOOR_MS, 1, 10, 100, 1e3, 1e4, 6e4, 6e5, 36e5, 36e6)]
    ticks = ticks[:: 1 + int(len(ticks) * 13 / height_px)]
    labels = [f"≤ {latency(tick)}" if tick == FLOOR_MS else latency(tick) for tick in ticks]
    return alt.Y(
        f"{field}:Q",
        scale=alt.Scale(type="log", domain=[low, high], nice=False, clamp=True),
        axis=alt.Axis(
            values=ticks,
            tickCount=100,  # or Vega drops some of the values
            labelExpr=f"{json.dumps(labels)}[indexof({ticks}, datum.value)]",
            labelOverlap=False,
            minExtent=44,
            title=title,
        ),
    )


def _rendered(spec: Spec) -> str:
    return vega.to_svg(spec) or plain.to_svg(spec)


def svg(spec: Spec) -> str:
    """For use inside a page. Vega has escaped its text; what only Vega's own viewer needs is taken out."""
    drawing = _rendered(spec)

    def trim(tag: re.Match[str]) -> str:
        if 'class="background"' in tag[0] or 'class="foreground"' in tag[0]:
            return ""
        kept = re.sub(r' (?:xmlns(?::xlink)?|class|role|aria-\w+|pointer-events|font-family)="[^"]*"', "", tag[0])
        return re.sub(r"(\.\d\d)\d+", r"\1", kept)

    return re.sub(r"<[^>]+>", trim, drawing)


def png(spec: Spec) -> bytes:
    return vega.to_png(_rendered(spec | {"padding": 22}))
