"""SVG without Vega, for timelines and where its engine cannot run. It knows only the Vega-Lite that our charts use."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from itertools import groupby
from typing import Any

Spec = dict[str, Any]
Row = dict[str, Any]

_LEFT_PX, _RIGHT_PX, _CHAR_PX = 76, 36, 6.6
_KEYED = ("color", "stroke", "fill", "strokeDash", "shape")
_SHAPES = {
    "circle": "M-1,0a1,1 0 1,0 2,0a1,1 0 1,0 -2,0",
    "square": "M-1,-1h2v2h-2z",
    "diamond": "M0,-1.2l1.2,1.2l-1.2,1.2l-1.2,-1.2z",
    "triangle-up": "M0,-1.1l1.1,2h-2.2z",
    "cross": "M-.4,-1h.8v.6h.6v.8h-.6v.6h-.8v-.6h-.6v-.8h.6z",
}


@dataclass(frozen=True)
class _Layer:
    mark: Spec
    encoding: dict[str, Spec]
    rows: list[Row]

    def keyed(self, row: Row) -> Iterator[tuple[str, str, Any]]:
        """Each channel that shows a name, with the row's name and what stands for it."""
        for channel in filter(self.encoding.__contains__, _KEYED):
            given = self.encoding[channel]
            name = given.get("datum") or row[given["field"]]
            names = given["scale"].get("domain") or sorted({each[given["field"]] for each in self.rows})
            yield channel, name, given["scale"]["range"][names.index(name)]

    def style(self, row: Row) -> Spec:
        style = self.mark | {channel: value for channel, _, value in self.keyed(row)}
        if isinstance(style.get("color"), dict):
            style["color"] = row[style["color"]["expr"].removeprefix("datum.")]
        return style


@dataclass(frozen=True)
class _Scale:
    low: float
    high: float
    is_log: bool
    from_px: float
    to_px: float
    axis: Spec | None

    def px(self, value: float) -> float:
        at, low, high = min(max(value, self.low), self.high), self.low, self.high
        share = math.log(at / low) / math.log(high / low) if self.is_log else (at - low) / (high - low)
        return round(self.from_px + share * (self.to_px - self.from_px), 1)

    def ticks(self) -> list[tuple[float, str]]:
        assert self.axis is not None
        values, expression = self.axis.get("values") or self._round_values(), self.axis.get("labelExpr", "")
        if "[indexof(" in expression:
            labels = json.loads(expression.rpartition("[indexof(")[0])
        else:
            unit = "".join(re.findall(r"'(.*)'", expression))
            labels = [f"{v:.0%}" if self.axis.get("format") == "%" else f"{v:,.10g}{unit}" for v in values]
        return [(self.px(v), label) for v, label in zip(values, labels, strict=True) if self.low <= v <= self.high]

    def _round_values(self) -> list[float]:
        if self.is_log and self.high > 5 * self.low:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            return [m * 10.0**power for power in powers for m in ((1, 2, 5) if len(powers) < 4 else (1,))]
        least = (self.high - self.low) / max(abs(self.to_px - self.from_px) / (70 if self.from_px == 0 else 30), 2)
        step = next(s for m in (1, 2, 5, 10) if (s := m * 10.0 ** math.floor(math.log10(least))) >= least)
        return [step * n for n in range(math.ceil(self.low / step), math.floor(self.high / step + 1e-9) + 1)]


def _scale(layers: list[_Layer], channel: str, from_px: float, to_px: float) -> _Scale | None:
    channels = [layer.encoding[channel] for layer in layers if layer.encoding.get(channel, {}).get("field")]
    if not channels or (given := channels[0].get("scale", {})) is None:
        return None
    fields = (
        (layer, layer.encoding.get(name, {}).get("field")) for layer in layers for name in (channel, f"{channel}2")
    )
    is_log = given.get("type") == "log"
    values = [v for layer, field in fields for row in layer.rows if (v := row.get(field or "")) is not None]
    values = [v for v in values if math.isfinite(v) and (v > 0 or not is_log)] or [1]
    values += [0] if given.get("zero", not is_log) else []
    low, high = given.get("domain") or (min(values), max(values))
    if high <= low:
        low, high = (low / 2, high * 2) if is_log else (low, low + 1)
    elif channel == "y" and "domain" not in given:
        high += (high - low) / 20
    return _Scale(low, high, is_log, from_px, to_px, channels[0].get("axis", {}))


def _layers(spec: Spec, rows: list[Row], datasets: Spec) -> Iterator[_Layer]:
    if data := spec.get("data"):
        rows = datasets[data["name"]] if "name" in data else data["values"]
    for step in spec.get("transform", ()):
        rows = [row for row in rows if row.get(step["filter"].removeprefix("datum."))]
    if "mark" in spec:
        yield _Layer(spec["mark"], spec.get("encoding", {}), rows)
    for layer in spec.get("layer", ()):
        yield from _layers(layer, rows, datasets)


def _tag(name: str, text: str = "", **attributes: object) -> str:
    given = (f' {key.replace("_", "-")}="{escape(str(v))}"' for key, v in attributes.items() if v not in (None, ""))
    return f"<{name}{''.join(given)}>{text}</{name}>"


def _text(text: object, x: float, y: float, anchor: str = "start", /, **style: Any) -> str:
    """`y` is of its middle."""
    size = style.get("fontSize", 11)
    font = {"font_size": size, "font_weight": style.get("fontWeight"), "fill": style.get("color", "#566070")}
    return _tag("text", escape(str(text)), x=x, y=round(y + 0.35 * size, 1), text_anchor=anchor, **font)


def _stroke(path: str, style: Spec) -> str:
    return _tag(
        "path",
        d=path,
        fill="none",
        stroke=style.get("stroke") or style.get("color"),
        stroke_width=style.get("strokeWidth", 1),
        stroke_dasharray=" ".join(map(str, style.get("strokeDash", ()))),
        opacity=style.get("opacity"),
    )


def _symbol(x: float, y: float, style: Spec) -> str:
    radius, colour = math.sqrt(style.get("size", 30)) / 2, style.get("stroke") or style.get("color")
    return _tag(
        "path",
        d=_SHAPES[style.get("shape", "circle")],
        transform=f"translate({x},{y}) scale({radius:.2f})",
        fill=style.get("fill", colour),
        stroke=colour,
        stroke_width=f"{1.4 / radius:.2f}",
    )


def _marks(layer: _Layer, scales: dict[str, _Scale | None], width: float, height: float) -> Iterator[str]:
    def at(row: Row, channel: str, default: float) -> Any:
        """None where the row has no value."""
        if not (given := layer.encoding.get(channel)) or "value" in given:
            return (given or {}).get("value", layer.mark.get(channel, default))
        value, scale = row.get(given["field"]), scales[channel[0]]
        return None if value is None or math.isnan(value) else scale.px(value) if scale else value

    kind, series = layer.mark["type"], defaultdict(list)
    for row in layer.rows:
        x, y, style = at(row, "x", 0), at(row, "y", height / 2 if kind == "text" else 0), layer.style(row)
        if kind in ("line", "area"):
            detail = row.get(layer.encoding.get("detail", {}).get("field", ""))
            series[json.dumps(style), detail].append((x, y, at(row, "y2", height)))
        if x is None or y is None:
            continue
        if kind == "rect":
            size = {"width": round(at(row, "x2", width) - x, 1), "height": height}
            yield _tag("rect", x=x, fill=style.get("color"), opacity=style.get("opacity"), **size)
        elif kind == "rule":
            x2 = at(row, "x2", x if "x" in layer.encoding else width)
            yield _stroke(f"M{x},{y}L{x2},{at(row, 'y2', y if 'y' in layer.encoding else height)}", style)
        elif kind == "text":
            text = style.pop("text", None) or row[layer.encoding["text"]["field"]]
            yield _text(text, x, y + style.get("dy", 0), "start" if style.get("align") else "middle", **style)
        elif kind in ("point", "circle") or style.get("point"):
            yield _symbol(x, y, style)
    for (styled, _), points in series.items():
        style = json.loads(styled)
        for is_gap, group in groupby(sorted(points, key=lambda point: point[0]), lambda point: point[1] is None):
            if is_gap:
                continue
            run = list(group)
            step = "H{}V{}" if style.get("interpolate") == "step-after" else "L{},{}"
            path = f"M{run[0][0]},{run[0][1]}" + "".join(step.format(x, y) for x, y, _ in run[1:])
            back = "".join(f"L{x},{y2}" for x, _, y2 in reversed(run))
            area = _tag("path", d=f"{path}{back}z", fill=style.get("color"), opacity=style.get("opacity"))
            yield area if kind == "area" else _stroke(path, style)


def _panel(layers: list[_Layer], width: float, height: float) -> tuple[str, float]:
    """The drawing, and its height with the axis under it."""
    x, y = _scale(layers, "x", 0, width), _scale(layers, "y", height, 0)
    parts, below = list[str](), 0
    if y and y.axis is not None:
        for px, label in y.ticks():
            parts += [_stroke(f"M-4,{px}H{width}", {"color": "#e8eaed"}), _text(label, -7, px, "end")]
        title = _text(y.axis.get("title") or "", -height / 2, 10 - _LEFT_PX, "middle", fontSize=12)
        parts.append(_tag("g", title, transform="rotate(-90)"))
    if x and x.axis is not None:
        for px, label in x.ticks():
            parts += [_stroke(f"M{px},{height}v5", {"color": "#c5cad3"}), _text(label, px, height + 13, "middle")]
        parts.append(_text(x.axis.get("title") or "", width / 2, height + 32, "middle", fontSize=12))
        below = 42 if x.axis.get("title") else 22
    parts += [mark for layer in layers for mark in _marks(layer, {"x": x, "y": y}, width, height)]
    return "".join(parts), height + below


def _panels(spec: Spec) -> Iterator[tuple[str, Spec, list[_Layer]]]:
    """Each with its heading."""
    datasets = spec.get("datasets", {})
    data = spec.get("data", {"values": []})
    rows = datasets[data["name"]] if "name" in data else data["values"]
    if facet := spec.get("facet"):
        for name in facet["sort"]:
            own = [row for row in rows if row[facet["field"]] == name]
            yield name, spec["spec"], list(_layers(spec["spec"], own, datasets))
    else:
        yield from (("", panel, list(_layers(panel, rows, datasets))) for panel in spec.get("vconcat", [spec]))


def _legend(layers: list[_Layer]) -> dict[str, Spec]:
    entries: dict[str, Spec] = defaultdict(dict)
    for layer in layers:
        for row in layer.rows:
            for channel, name, value in layer.keyed(row):
                if layer.encoding[channel].get("legend", {}) is not None:
                    entries[name] |= {channel: value} | ({"line": True} if layer.mark["type"] == "line" else {})
    return entries


def to_svg(spec: Spec) -> str:
    panels, parts, y = list(_panels(spec)), list[str](), 12.0
    width = max(panel["width"] for _, panel, _ in panels)
    title = spec["title"] if isinstance(spec.get("title"), dict) else {"text": spec.get("title", [])}
    heading = {"fontSize": title.get("fontSize", 14), "fontWeight": "bold", "color": spec["config"]["title"]["color"]}
    for key, style in ("text", heading), ("subtitle", {"fontSize": 12}):
        for line in [title[key]] if isinstance(title.get(key), str) else title.get(key, ()):
            parts.append(_text(line, 6 - _LEFT_PX, y, **style))
            y += style["fontSize"] + 4
    y += 8
    for name, panel, layers in panels:
        if name:
            parts.append(_text(name, 0, y))
            y += 12
        drawing, height = _panel(layers, panel["width"], panel["height"])
        parts.append(_tag("g", drawing, transform=f"translate(0,{y})"))
        y += height + min(spec.get("spacing", 16), 16)
    x, y = 0.0, y + 10
    for name, style in _legend([layer for _, _, layers in panels for layer in layers]).items():
        if x and x + 22 + _CHAR_PX * len(name) > width:
            x, y = 0, y + 17
        is_line = style.get("line") and "shape" not in style
        key = (
            _stroke(f"M{x},{y}h16", style | {"strokeWidth": 2}) if is_line else _symbol(x + 8, y, style | {"size": 70})
        )
        parts += [key, _text(name, x + 22, y, fontSize=12)]
        x = round(x + 40 + _CHAR_PX * len(name))
    width, height = width + _LEFT_PX + _RIGHT_PX, y + 14
    body = _tag("g", "".join(parts), transform=f"translate({_LEFT_PX},0)", font_family=spec["config"]["font"])
    sheet = _tag("rect", width=width, height=height, fill="white")
    size = {"width": width, "height": height, "viewBox": f"0 0 {width} {height}"}
    return _tag("svg", sheet + body, xmlns="http://www.w3.org/2000/svg", **size)
