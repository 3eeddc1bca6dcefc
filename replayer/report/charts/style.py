"""What all charts share: colours, fonts and the latency axis."""

import json
from collections.abc import Sequence

from replayer.report.document import Spec
from replayer.report.wording import latency

# Okabe and Ito's colours, which stay apart under every common colour blindness.
BLUE, SKY, ORANGE, RED = "#0072b2", "#56b4e9", "#e69f00", "#d55e00"
INK, GREY, FAINT = "#1c2430", "#566070", "#c5cad3"
FLOOR_MS = 0.1  # a log axis has no zero, so this tick stands for everything below it too
_ROUND_MS = (
    *(FLOOR_MS, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500),
    *(1e3 * seconds for seconds in (1, 2, 5, 10, 20, 60, 120, 300, 600, 1200, 3600, 7200, 18000, 36000)),
)
CONFIG = {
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


def latency_axis(values_ms: Sequence[float], height_px: int, title: str | None) -> Spec:
    """The scale and the axis of a channel that holds these values: logarithmic, with ticks at round durations."""
    low, high = max(min(values_ms, default=10), FLOOR_MS), max(*values_ms, FLOOR_MS) if values_ms else 1000
    low = max(tick for tick in _ROUND_MS if tick <= max(low / 1.1, FLOOR_MS))
    high = min((tick for tick in _ROUND_MS if tick >= 1.3 * high), default=1.3 * high)
    ticks = [tick for tick in _ROUND_MS if low <= tick <= high]
    if len(ticks) > height_px / 17:
        ticks = [tick for tick in ticks if tick in (FLOOR_MS, 1, 10, 100, 1e3, 1e4, 6e4, 6e5, 36e5, 36e6)]
    ticks = ticks[:: 1 + int(len(ticks) * 13 / height_px)]
    labels = [f"≤ {latency(tick)}" if tick == FLOOR_MS else latency(tick) for tick in ticks]
    return {
        "scale": {"type": "log", "domain": [low, high], "nice": False, "clamp": True},
        "axis": {
            "values": ticks,
            "tickCount": 100,  # or Vega drops some of the values
            "labelExpr": f"{json.dumps(labels)}[indexof({ticks}, datum.value)]",
            "labelOverlap": False,
            "minExtent": 44,
            "title": title,
        },
    }
