"""A gate's result, as people read it and as JUnit XML."""

from collections import Counter
from xml.etree import ElementTree

from replayer.compare.page import differences_table, latency_chart
from replayer.core.text import printable
from replayer.core.units import format_number
from replayer.gate.result import GateResult
from replayer.gate.verdicts import LOWER_IS_WORSE, GateCheck
from replayer.report.document import EXIT_CODES, Chart, Document, Figure, Table
from replayer.report.markdown import to_markdown
from replayer.report.wording import METRICS, labelled, latency, percent

# An inconclusive check is an error, so that it cannot pass for a success.
_JUNIT_TAGS = {"fail": "failure", "inconclusive": "error", "skipped": "skipped"}


def describe_gate(result: GateResult) -> Document:
    lead, counts = f"Baseline: {result.baseline.name}. Candidate: {result.candidate.name}.", _counts(result)
    document = Document(
        kind="Gate",
        subject=result.baseline.manifest.workload.name,
        answer=result.answer,
        outcome=result.verdict,
        exit_code=EXIT_CODES[result.verdict],
        simulated=result.simulated,
        lead=f"{lead} SLO: {', '.join(result.slo)}." if result.slo else lead,
        warnings=result.warnings,
        figures=[
            Figure("Verdict", result.verdict),
            Figure("Checks passed", counts["pass"]),
            Figure("Failed", counts["fail"]),
            Figure("Inconclusive", counts["inconclusive"]),
        ],
        blocks=[
            checks_table(result),
            *(_chart(result, metric) for metric in result.baseline.curves),
            remarks_table(result),
            differences_table(result.differences),
        ],
        footer="A check passes if its whole interval is within its limit. It fails if its ratio is beyond the limit "
        "and the candidate is worse than the baseline with 99.5% confidence. Otherwise it is inconclusive.",
        files={"junit.xml": lambda: _junit(result), "gate.md": lambda: to_markdown(document).encode()},
    )
    return document


def _counts(result: GateResult) -> dict[str, str]:
    counts = Counter[str](check.verdict for check in result.checks)
    return {verdict: str(counts[verdict]) for verdict in ("pass", *_JUNIT_TAGS)}


def checks_table(result: GateResult) -> Table:
    made = [check for check in result.checks if check.verdict != "skipped"]
    note = (
        "The ratio is the candidate's figure over the baseline's. For percentages, the interval and the limit are of "
        "their difference. An SLO's figure is the share of samples that missed it, and that of Answers the share "
        f"with the worst fault. {_loads_note(made)}"
    )
    if unit := next((check.unit for check in made if check.name == "capacity"), ""):
        note = f"Capacity and knee are in {unit}. {note}"
    columns = ["Check", "Verdict", "Baseline", "Candidate", "Ratio", "90% interval", "Limit"]
    return Table("Checks", columns, list(map(_cells, made)), (0, 1), note.strip())


def remarks_table(result: GateResult) -> Table:
    unexplained = (check for check in result.checks if check.verdict != "pass" and not check.interval)
    rows = [[check.title, check.verdict, check.detail] for check in unexplained if check.detail]
    return Table("Remarks", ["Check", "Verdict", "Why"], rows, (0, 1, 2))


def _cells(check: GateCheck) -> list[str]:
    is_share, interval, limit = check.unit == "share", "-", "-"
    shown = latency if check.unit == "ms" else percent if is_share else format_number
    if check.interval:
        interval = ("{:+.1%} to {:+.1%}" if is_share else "{:.2f} to {:.2f}").format(*check.interval)
    if check.tolerance is not None and check.name != "slo":
        most = 1 - check.tolerance if check.name in LOWER_IS_WORSE else 1 + check.tolerance
        limit = f"{check.tolerance:+.1%}" if is_share else f"{most:.2f}"
    ratio = "-" if check.ratio is None else f"{check.ratio:.2f}"
    return [check.title, check.verdict, shown(check.baseline), shown(check.candidate), ratio, interval, limit]


def _loads_note(checks: list[GateCheck]) -> str:
    if not (rates := [rate for check in checks for rate in check.offered_rps or ()]):
        return ""
    low, high = format_number(min(rates)), format_number(max(rates))
    if low == high:
        return f"Latencies and SLOs were measured at {low} requests/s."
    of_latencies = {rate for check in checks if check.unit == "ms" for rate in check.offered_rps or ()}
    if len(of_latencies) == 1:
        return f"Latencies are compared at {format_number(*of_latencies)} requests/s, and SLOs at {low} to {high}."
    return (
        f"Latencies and SLOs come from runs at {low} to {high} requests/s. A latency is an average of those runs' "
        "p99s, so it can be within an SLO that the hardest runs missed."
    )


def _chart(result: GateResult, metric: str) -> Chart | None:
    curves = {"Baseline": result.baseline.curves[metric], "Candidate": result.candidate.curves[metric]}
    name = METRICS[metric] if metric != "ttft" or "e2e" in result.baseline.curves else "First text"
    title, x_title = f"{name} at each percentile", "Percentile"
    if result.curves_by == "load":
        axis = result.baseline.manifest.axis
        title, x_title = f"p99 {name if name.isupper() else name.lower()} against load", f"{axis.title} ({axis.unit})"
    return latency_chart(labelled(title, simulated=result.simulated), x_title, curves, result.slo, metric)


def _junit(result: GateResult) -> bytes:
    counts, root = _counts(result), ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        failures=counts["fail"],
        errors=counts["inconclusive"],
        skipped=counts["skipped"],
        name=labelled("gate", simulated=result.simulated),
        tests=str(len(result.checks)),
    )
    for check in result.checks:
        case = ElementTree.SubElement(suite, "testcase", classname=f"gate.{check.name}", name=printable(check.title))
        figures = "baseline {2}, candidate {3}, ratio {4}, interval {5}, limit {6}. ".format(*_cells(check))
        message = printable(check.detail if check.candidate is None else figures + check.detail)
        if check.verdict in _JUNIT_TAGS:
            ElementTree.SubElement(case, _JUNIT_TAGS[check.verdict], message=message)
        else:
            ElementTree.SubElement(case, "system-out").text = message
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True)) + b"\n"
