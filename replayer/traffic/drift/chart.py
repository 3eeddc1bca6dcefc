"""A series, with the levels that it held and when they changed."""

import json

import altair as alt
import numpy as np
import pandas as pd

from replayer.core.history import Series
from replayer.core.text import printable
from replayer.report.charts.drawing import chart, drawn, layered
from replayer.report.charts.style import BLUE, FAINT, ORANGE, RED
from replayer.traffic.drift.changes import Segmentation

_MOST_POINTS = 1500


@drawn
def series_chart(series: Series, found: Segmentation | None, width_px: int) -> alt.VConcatChart:
    size = len(series.values)
    lines = {"Measured": series.values}
    if found and found.cycle:
        lines["Without its cycle"] = np.full(size, np.nan)
        lines["Without its cycle"][found.rows] = found.adjusted
    colours = dict(zip(lines, [FAINT, BLUE][-len(lines) :], strict=True)) | {"Level": RED}
    group = np.arange(size) // -(-size // _MOST_POINTS)
    rows = [
        {"x": float(x), "y": None if np.isnan(y) else float(y), "line": name, "part": 0}
        for name, values in lines.items()
        for x, y in pd.DataFrame({"x": np.arange(size), "y": values}).groupby(group).mean().to_numpy()
    ]
    changes = found.changes if found else []
    edges = [0, *(change.index for change in changes), size]
    for part, start in enumerate(edges[:-1] if found else []):
        level = float(found.level[np.searchsorted(found.rows, start)]) if found else 0
        ends = max(start - 0.5, 0), min(edges[part + 1] - 0.5, size - 1)
        rows += [{"x": x, "y": level, "line": "Level", "part": part} for x in ends]
    ticks = np.unique(np.linspace(0, size - 1, max(2, width_px // 170)).round().astype(int)).tolist()
    labels = [printable(series.labels[i], 20) if series.labels else str(i) for i in ticks]
    axis = alt.Axis(
        values=ticks, labelExpr=f"{json.dumps(labels)}[indexof({ticks}, datum.value)]", title=None, grid=False
    )
    x = alt.X("x:Q", scale=alt.Scale(domain=[0, max(size - 1, 1)], nice=False), axis=axis)
    y = alt.Y("y:Q", scale=alt.Scale(zero=False), axis=alt.Axis(title=None, tickCount=5))
    colour = alt.Color(
        "line:N",
        scale=alt.Scale(domain=list(colours), range=list(colours.values())),
        legend=alt.Legend(symbolType="stroke"),
    )
    bands = chart({"x": max(c.interval[0] - 1, 0), "to": c.interval[1]} for c in changes).mark_rect(
        color=ORANGE, opacity=0.3
    )
    layers = [
        bands.encode(x=x, x2=alt.X2("to:Q")),
        *(
            chart(row for row in rows if row["line"] == name)
            .mark_line(strokeWidth=3 if name == "Level" else 1)
            .encode(x=x, y=y, color=colour, detail=alt.Detail("part:N"))
            for name in colours
        ),
    ]
    title = alt.TitleParams(
        printable(series.name, width_px // 8),
        subtitle=["Each band is the 95% interval for when a shift began."] if changes else [],
    )
    return alt.VConcatChart(vconcat=[layered(layers, width_px, 220)], title=title)
