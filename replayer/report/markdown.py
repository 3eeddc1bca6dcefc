"""A Document as Markdown, such as for a pull request."""

import re

from replayer.core.text import printable
from replayer.report.document import Document, Table, as_lines
from replayer.report.wording import labelled


def to_markdown(document: Document) -> str:
    title = f"{document.kind}: {document.outcome}" if document.outcome else document.kind
    parts = [f"## {title}", _escaped(document.answer), *(f"> {_escaped(each)}" for each in document.warnings)]
    for block in document.shown("text"):
        if isinstance(block, Table):
            parts += [f"### {_escaped(labelled(block.title, simulated=document.simulated))}", _table(block)]
            parts.append(_escaped(block.note))
        else:
            parts += map(_escaped, as_lines(block))
    return "\n\n".join(filter(None, parts)) + "\n"


def _escaped(text: str) -> str:
    """No markup, and no mention of anybody."""
    return re.sub(r"([\\`*_\[\]<>|#&~$])", r"\\\1", printable(text)).replace("@", "@\u200b")


def _table(table: Table) -> str:
    rule = [":--" if i in table.words else "--:" for i in range(len(table.columns))]
    rows = [[f"**{cell}**" if cell == "fail" else _escaped(cell) for cell in row] for row in table.rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (map(_escaped, table.columns), rule, *rows))
