"""What every page is made with."""

from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from replayer.core.text import printable
from replayer.report.wording import labelled


@dataclass(frozen=True)
class Figure:
    """A key figure."""

    name: str
    value: str
    unit: str = ""
    remark: str = ""


def render(template: str, *, simulated: bool, **values: Any) -> str:
    """A page that extends `frame.html`."""
    templates = Environment(
        loader=PackageLoader("replayer.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["printable"] = printable
    templates.filters["labelled"] = lambda title: labelled(title, simulated=simulated)
    return templates.get_template(template).render(simulated=simulated, **values)
