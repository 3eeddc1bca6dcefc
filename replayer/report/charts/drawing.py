"""Building charts with Altair."""

import textwrap
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any, ParamSpec

import altair as alt
from altair.utils.schemapi import debug_mode

from replayer.core.text import printable
from replayer.report.charts.style import CONFIG, latency_axis
from replayer.report.document import Spec as Spec

_Arguments = ParamSpec("_Arguments")


def drawn(build: Callable[_Arguments, alt.TopLevelMixin]) -> Callable[_Arguments, Spec]:
    """Makes a chart's builder return its Vega-Lite spec. Validation costs more than drawing, so only tests do it."""

    @wraps(build)
    def spec(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Spec:
        with debug_mode(False):
            return build(*args, **kwargs).to_dict(validate=False) | {"config": CONFIG}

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
    given = latency_axis(values_ms, height_px, title)
    return alt.Y(f"{field}:Q", scale=alt.Scale(**given["scale"]), axis=alt.Axis(**given["axis"]))
