"""A Document as one HTML page that needs nothing outside itself."""

from collections.abc import Sequence
from functools import partial

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from replayer.core.records import Result
from replayer.core.text import printable
from replayer.report.document import NARROW_PX, WIDE_PX, Block, Chart, ChartRow, Document, Table, describe
from replayer.report.wording import labelled

_NOTEBOOK_PX = 760


def to_html(document: Document, blocks: Sequence[Block] | None = None) -> str:
    templates = Environment(
        loader=PackageLoader("replayer.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"printable": printable, "labelled": partial(labelled, simulated=document.simulated)}
    blocks = document.shown("page") if blocks is None else blocks
    page = templates.get_template("page.html")
    return page.render(document=document, blocks=blocks, svg=_svg, wide_px=WIDE_PX, narrow_px=NARROW_PX)


def notebook_html(result: Result) -> str:
    """The answer, the key figures and the first chart. A frame keeps the page's styles out of the notebook."""
    document = describe(result)
    blocks = document.shown("page")
    charts = [each for each in blocks if isinstance(each, Chart | ChartRow)]
    page = to_html(document, charts[:1] or [each for each in blocks if isinstance(each, Table)][:1])
    frame = Markup('<iframe sandbox srcdoc="{}" style="width: 100%; height: {}px; border: 0"></iframe>')
    return str(frame.format(page, _NOTEBOOK_PX))


def _svg(chart: Chart, width_px: int) -> Markup:
    from replayer.report.charts.render import svg

    return Markup(svg(chart.draw(width_px)))
