"""A chart's spec as a picture."""

import re

from replayer.report.charts import plain, vega
from replayer.report.document import Spec


def _rendered(spec: Spec) -> str:
    """Timelines, the only facets, are simple, which spares a run the second and the 150 MB that Vega's start takes."""
    return ("facet" not in spec and vega.to_svg(spec)) or plain.to_svg(spec)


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
