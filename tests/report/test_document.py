"""One description, shown in the terminal, on a page, as Markdown and in a notebook."""

import html
import io
import pickle
import re

from rich.console import Console

import replayer
from replayer.report.document import Bullets, Document, Explanation, Only, Pairs, Table, Text
from replayer.report.html import to_html
from replayer.report.markdown import to_markdown
from replayer.report.terminal import print_document

HOSTILE = "<b>*x*[red]\x1b[2J"


def rendered(**fields):
    document, stream = Document(**{"kind": "Test", "subject": "s", "answer": "a"} | fields), io.StringIO()
    print_document(document, Console(file=stream, width=200))
    return {"terminal": stream.getvalue(), "page": to_html(document), "markdown": to_markdown(document)}


def test_each_medium_shows_what_is_meant_for_it_and_nothing_empty():
    blocks = [Text("everywhere"), Only("page", [Text("in-detail")]), Only("text", [Text("in-brief")])]
    blocks += [None, Table("no-rows", ["a"], []), Bullets("no-items", []), Text("", "no-text")]
    for medium, text in rendered(blocks=blocks).items():
        found = re.findall(r"everywhere|in-detail|in-brief|no-rows|no-items|no-text", text)
        assert found == ["everywhere", "in-detail" if medium == "page" else "in-brief"]


def test_text_stays_text_in_every_block():
    blocks = [
        Table(HOSTILE, [HOSTILE], [[HOSTILE]], note=HOSTILE),
        Text(HOSTILE, HOSTILE),
        Bullets(HOSTILE, [HOSTILE]),
        Pairs(HOSTILE, {HOSTILE: HOSTILE}),
        Explanation(HOSTILE, "f", [HOSTILE], "a"),
    ]
    shown = rendered(blocks=blocks, answer=HOSTILE, warnings=[HOSTILE])
    assert all(text.count("2J") == 15 and "\x1b" not in text for text in shown.values())
    assert "<b>" not in shown["page"] and not re.search(r"(?<!\\)[<*]", shown["markdown"])
    assert shown["terminal"].count("<b>*x*[red]") == 15


def test_a_result_prints_in_a_few_lines_and_shows_its_chart_in_a_notebook(searched):
    result, folder = searched
    assert str(result).splitlines() == [f"CapacityResult: {result.answer}", f"Saved in {folder}."]
    frame = result._repr_html_()
    assert frame.count("<") == 2 and "<svg" in html.unescape(frame)
    assert pickle.loads(pickle.dumps(result)) == result


def test_a_result_stands_in_for_its_folder(ran, tmp_path):
    again = replayer.report(ran[0], out=tmp_path / "again")
    assert (again.e2e_ms, again.folder) == (ran[0].e2e_ms, ran[1])
