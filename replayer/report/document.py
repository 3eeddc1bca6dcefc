"""A result as people read it. Each feature describes its result once, and a renderer for each medium shows that."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, Literal, NamedTuple

from replayer.core.records import Result

Row = Sequence[str]
Spec = dict[str, Any]  # of Vega-Lite
Medium = Literal["page", "text"]  # HTML; the terminal and Markdown
EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": 3, "invalid": 3}
INTERRUPTED = 130
WIDE_PX, NARROW_PX = 780, 290


class Figure(NamedTuple):
    """A key figure, for the top of a page."""

    name: str
    value: str
    unit: str = ""
    remark: str = ""


@dataclass(frozen=True)
class Table:
    title: str
    columns: Row
    rows: Sequence[Row]
    words: tuple[int, ...] = (0,)  # the columns that hold words, which align left; the rest hold figures
    note: str = ""
    shades: Sequence[Sequence[float]] = ()  # from 0 to 1 for each cell after the first, to draw it as a heat map


@dataclass(frozen=True)
class Text:
    text: str
    title: str = ""
    style: Literal["plain", "quiet", "code"] = "plain"


@dataclass(frozen=True)
class Bullets:
    title: str
    items: Sequence[str]
    label: str = ""  # in text, this opens each item in place of the title


@dataclass(frozen=True)
class Pairs:
    title: str
    values: Mapping[str, str]


@dataclass(frozen=True)
class Explanation:
    """Why an SLO is missed, and what to do about it."""

    title: str
    finding: str
    evidence: Sequence[str]
    advice: str


@dataclass(frozen=True)
class Chart:
    """Only pages show it. `draw` takes a width in pixels, and imports the chart libraries, which are large."""

    description: str
    draw: Callable[[int], Spec]
    resizes: bool = True  # whether it is worth drawing again for a narrow screen


@dataclass(frozen=True)
class ChartRow:
    """Small charts, side by side."""

    charts: Sequence[Chart]


@dataclass(frozen=True)
class Only:
    """What one medium alone shows. Most often it is detail that would not fit a screen of the terminal."""

    medium: Medium
    blocks: Sequence["Block | None"]


Block = Table | Text | Bullets | Pairs | Explanation | Chart | ChartRow | Only


@dataclass(frozen=True, kw_only=True)
class Document:
    """Blocks that are None or have nothing in them are not shown. Every string is plain text."""

    kind: str
    subject: str
    answer: str
    outcome: str = ""  # a verdict or a finding, which colours the answer
    exit_code: int = 0
    simulated: bool = False
    caveat: str = "Every figure here comes from a model of a server. No real hardware was measured."  # if simulated
    lead: str = ""  # such as the SLOs
    warnings: Sequence[str] = ()
    figures: Sequence[Figure] = ()
    blocks: Sequence[Block | None] = ()
    footer: str = ""
    closing: str = ""  # the terminal's last line, on stderr, such as what to run next
    files: Mapping[str, Callable[[], bytes]] = field(default_factory=dict)  # to save beside result.json and the page

    def shown(self, medium: Medium) -> list[Block]:
        return list(_shown(self.blocks, medium))


def _shown(blocks: Iterable[Block | None], medium: Medium) -> Iterator[Block]:
    for block in blocks:
        match block:
            case Only():
                yield from _shown(block.blocks if block.medium == medium else (), medium)
            case Chart() | ChartRow() if medium == "text":
                pass
            case None | Table(rows=[]) | Bullets(items=[]) | ChartRow(charts=[]) | Text(text=""):
                pass
            case _:
                yield block


def compact(table: Table, names: int = 0) -> Table:
    """Without the columns that have no figure. The first `names` only say whose row it is, and are no table alone."""
    kept = [i for i in range(len(table.columns)) if i < names or any(row[i] != "-" for row in table.rows)]
    return replace(
        table,
        columns=[table.columns[i] for i in kept],
        rows=[[row[i] for i in kept] for row in table.rows if len(kept) > names],
        words=tuple(place for place, i in enumerate(kept) if i in table.words),
    )


def as_lines(block: Block) -> list[str]:
    """Any block but a table, for a medium of text."""
    match block:
        case Text():
            return [f"{block.title}: {block.text}" if block.title else block.text]
        case Bullets(label=""):
            return [f"{block.title}:", *(f"- {item}" for item in block.items)]
        case Bullets():
            return [f"{block.label}: {item}" for item in block.items]
        case Pairs():
            return [f"{block.title}:", *(f"- {name}: {value}" for name, value in block.values.items())]
        case Explanation():
            return [f"{block.title}: {' '.join([block.finding, *block.evidence])}", f"Try: {block.advice}"]
    return []


def describe(result: Result) -> Document:
    """By the function that the result's class names, so that a page's code is imported only when it is shown."""
    module, _, name = result.described_by.partition(":")
    describer: Callable[[Result], Document] = getattr(import_module(f"replayer.{module}"), name)
    return describer(result)
