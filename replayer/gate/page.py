"""A gate's result: as tables, Markdown, JUnit XML and a page."""

import re
from xml.etree import ElementTree

from replayer.compare.page import both_widths, differences, p99_bound_ms
from replayer.core.text import printable
from replayer.core.units import format_number
from replayer.gate.result import GateResult
from replayer.gate.rules import GateCheck
from replayer.report.document import Figure, Table
from replayer.report.html import render
from replayer.report.wording import METRICS, labelled, latency, percent

_LOWER_IS_WORSE = ("capacity", "knee", "tokens")


def _cells(check: GateCheck) -> list[str]:
    told = latency if check.unit == "ms" else percent if check.unit == "share" else format_number
    ratio, interval, limit = "-" if check.ratio is None else f"{check.ratio:.2f}", "-", "-"
    if check.interval:
        form = "{:+.1%} to {:+.1%}" if check.unit == "share" else "{:.2f} to {:.2f}"
        interval = form.format(*check.interval)
    if check.tolerance is not None and check.name != "slo":
        most = 1 - check.tolerance if check.name in _LOWER_IS_WORSE else 1 + check.tolerance
        limit = f"{check.tolerance:+.1%}" if check.unit == "share" else f"{most:.2f}"
    return [check.title, check.verdict, told(check.baseline), told(check.candidate), ratio, interval, limit]


def _loads(result: GateResult) -> str:
    spans = [check.offered_rps for check in result.checks if check.offered_rps and check.verdict != "skipped"]
    if not spans:
        return ""
    low, high = format_number(min(span[0] for span in spans)), format_number(max(span[1] for span in spans))
    if low == high:
        return f" Latencies and SLOs are at {low} requests/s."
    at = {check.offered_rps for check in result.checks if check.unit == "ms" and check.offered_rps}
    if len(at) == 1 and (only := at.pop())[0] == only[1]:
        return f" Latencies are at {format_number(only[0])} requests/s, and SLOs are from runs at {low} to {high}."
    return (
        f" Latencies and SLOs are from runs at {low} to {high} requests/s. A latency is an average of those runs' "
        "p99s, so it can be under the bound of an SLO that the hardest runs missed."
    )


def gate_tables(result: GateResult) -> list[Table]:
    done = [check for check in result.checks if check.verdict != "skipped"]
    columns = ["Check", "Verdict", "Baseline", "Candidate", "Ratio", "90% interval", "Limit"]
    note = "For shares, the interval and the limit are of the difference. An SLO's figure is the share that missed it."
    note += _loads(result)
    remarks = [
        [c.title, c.verdict, c.detail] for c in result.checks if c.verdict != "pass" and c.detail and not c.interval
    ]
    return [
        Table("Checks", columns, list(map(_cells, done)), (0, 1), note),
        Table("Remarks", ["", "", ""], remarks, (0, 1, 2)),
        differences(result.differences),
    ]


def gate_markdown(result: GateResult) -> bytes:
    def text(words: str) -> str:
        """No markup, and no mention of anybody."""
        return re.sub(r"([\\`*_\[\]<>|#&~$])", r"\\\1", printable(words)).replace("@", "@\u200b")

    lines = [f"## Gate: {result.verdict}", "", text(result.answer), *(f"\n> {text(each)}" for each in result.warnings)]
    for table in (table for table in gate_tables(result) if table.rows):
        rule = [":--" if i in table.words else "--:" for i in range(len(table.columns))]
        rows = [[f"**{cell}**" if cell == "fail" else text(cell) for cell in row] for row in table.rows]
        lines += ["", f"### {labelled(table.title, simulated=result.simulated)}", ""]
        lines += [f"| {' | '.join(cells)} |" for cells in (table.columns, rule, *rows)] + ["", table.note] * bool(
            table.note
        )
    return "\n".join([*lines, ""]).encode()


def gate_junit(result: GateResult) -> bytes:
    """An inconclusive check is an error, so that it cannot pass for a success."""
    tags = {"fail": "failure", "inconclusive": "error", "skipped": "skipped"}
    verdicts: list[str] = [check.verdict for check in result.checks]
    counts = {
        key: str(verdicts.count(v))
        for key, v in (("failures", "fail"), ("errors", "inconclusive"), ("skipped", "skipped"))
    }
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", counts, name=labelled("gate", simulated=result.simulated), tests=str(len(verdicts))
    )
    for check in result.checks:
        case = ElementTree.SubElement(suite, "testcase", classname=f"gate.{check.name}", name=printable(check.title))
        figures = "baseline {2}, candidate {3}, ratio {4}, interval {5}, limit {6}. ".format(*_cells(check))
        message = printable(figures * (check.candidate is not None) + check.detail)
        if check.verdict in tags:
            ElementTree.SubElement(case, tags[check.verdict], message=message)
        else:
            ElementTree.SubElement(case, "system-out").text = message
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def gate_page(result: GateResult) -> bytes:
    sides, axis = {"Baseline": result.baseline, "Candidate": result.candidate}, result.baseline.manifest.axis
    by_load, charts = result.curves_by == "load", []
    for metric in "ttft", "e2e":
        title = f"p99 {METRICS[metric]} against load" if by_load else f"{METRICS[metric]} at each percentile"
        curves = {name: side.curves[metric] for name, side in sides.items()}
        x_title = f"{axis.title} ({axis.unit})" if by_load else "Percentile"
        charts.append(
            both_widths(
                labelled(title, simulated=result.simulated), curves, x_title, bound_ms=p99_bound_ms(result.slo, metric)
            )
        )
    verdicts: list[str] = [check.verdict for check in result.checks]
    counted = {"Checks passed": "pass", "Failed": "fail", "Inconclusive": "inconclusive"}
    return render(
        "gate.html",
        simulated=result.simulated,
        result=result,
        subject=result.baseline.manifest.workload.name,
        figures=[
            Figure("Verdict", result.verdict),
            *(Figure(name, str(verdicts.count(v))) for name, v in counted.items()),
        ],
        tables=gate_tables(result),
        charts=charts,
    ).encode()
