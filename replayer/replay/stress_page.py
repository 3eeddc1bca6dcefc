"""A stress matrix, as people read it."""

from collections.abc import Callable

from msgspec.structs import replace

from replayer.analysis.results import Diagnosis, Range, StressResult
from replayer.core.units import format_duration, format_number
from replayer.report import tables
from replayer.report.document import EXIT_CODES, Document, Figure, Only, Table, compact
from replayer.report.measurement import document, explanation, timeline_section
from replayer.report.wording import NOT_FOUND, first_name, latency, percent

CASES = {
    "baseline": "One user at a time, for 20 requests. It passes if none misses a bound.",
    "low": "A share of the mean rate.",
    "normal": "The mean rate.",
    "peak": "The peak rate, held.",
    "growth": "The peak rate after growth, held.",
    "spike": "The mean rate, multiplied for a tenth of the time.",
    "long-tail": "The mean rate, with 5% of requests at four times the p95 prompt and twice the p95 answer.",
    "mixed": "The workload's busiest part as it is, with every client at its own times.",
    "soak": "The mean rate, for a long time.",
    "usual": "In a gate: the load at which latencies are compared.",
    "knee": "In a gate: just under the baseline's knee.",
    "under": "In a gate: just under the baseline's capacity.",
    "over": "In a gate: just over it.",
    "overload": "In a gate: well past what the baseline can complete.",
}


def describe_stress(result: StressResult) -> Document:
    steps = {step.number: step for step in result.steps}
    worst = {c.name: min((steps[n] for n in c.steps), key=lambda step: step.attainment or 0) for c in result.cases}
    passed = [case for case in result.cases if case.verdict == "pass"]
    held_rps = [c.offered_rps[0] for c in passed if c.offered_rps and c.name in ("low", "normal", "peak", "growth")]
    figures = [
        Figure("Verdict", result.verdict, remark="Of the worst case"),
        Figure("Cases passed", f"{len(passed)} of {len(result.cases)}"),
        Figure("Highest rate held", format_number(max(held_rps)), "requests/s", "In every repeat")
        if held_rps
        else Figure("Highest rate held", NOT_FOUND),
        Figure("Runs", str(sum(len(case.steps) for case in result.cases))),
    ]
    named = {f"{name}: step {step.number}": step for name, step in worst.items()}
    blocks = [
        cases(result),
        tenants(result),
        drift(result),
        *(explanation(f"Why ({names})", found) for names, found in diagnoses(result).items()),
        timeline_section("The worst repeat of each case", named, simulated=result.simulated),
        Only("page", [tables.steps(result), tables.by_step(result.steps, tables.failures, "Failures")]),
    ]
    terms = {case.name: CASES[case.name] for case in result.cases}
    code = EXIT_CODES[result.verdict]
    return document(result, blocks, exit_code=code, terms=terms, outcome=result.verdict, figures=figures)


def _range(values: Range | None, show: Callable[[float], str]) -> str:
    if values is None:
        return "-"
    low, high = map(show, values)
    low_unit, unit = (text.lstrip("-<>0123456789.,") for text in (low, high))
    return high if low == high else f"{low.removesuffix(unit) if low_unit == unit else low}..{high}"


def cases(result: StressResult) -> Table:
    rows = [
        [
            case.name,
            case.verdict,
            format_number(case.offered_rps and case.offered_rps[1]),
            _range(case.ttft_p99_ms, latency),
            _range(case.e2e_p99_ms, latency),
            _range(case.failed_share, percent),
            _range(case.attainment, percent),
            _range(case.slo_margin, lambda share: f"{share:.0%}" if share >= 0 else "none"),
        ]
        for case in result.cases
    ]
    columns = ["Case", "Verdict", "Req/s", f"p99 {first_name(result.steps)}", "p99 E2E", "Failed", "Good", "Margin"]
    note = "Ranges are over the repeats, and the verdict is the worst. Margin is what was left of the tightest bound."
    for case in result.cases:
        if case.name == "spike":
            back = f"{_range(case.recovery_s, format_duration)} after it" if case.recovery_s else "not seen"
            note += f" Recovery from the spike: {back}."
    return compact(Table("Cases", columns, rows, (0, 1), note))


def tenants(result: StressResult) -> Table:
    """The worst repeat, since ranges would not fit."""
    names = dict.fromkeys(name for case in result.cases for name in case.tenants)
    rows = [[name, *(percent((case.tenants.get(name) or [None])[0]) for case in result.cases)] for name in names]
    return Table("Good requests by tenant, in the worst repeat", ["", *(case.name for case in result.cases)], rows)


def drift(result: StressResult) -> Table:
    rows = []
    for trend in result.drift:
        ends = (f"{format_number(v)}/s" if trend.metric == "failures" else latency(v) for v in (trend.start, trend.end))
        rows.append([trend.metric, *ends, "drifts" if trend.drifts else "steady"])
    return Table("Soak", ["", "At the start", "At the end", ""], rows, (0, 3))


def diagnoses(result: StressResult) -> dict[str, Diagnosis]:
    """By the cases that share a limit."""
    found = [(case.name, case.diagnosis) for case in result.cases if case.diagnosis]
    alike = {d.limit: [(name, each) for name, each in found if each.limit == d.limit] for _, d in found}
    joined = {}
    for (name, first), *others in alike.values():
        evidence = [f"In the {name} case:", *first.evidence] if others else first.evidence
        joined[", ".join([name, *(other for other, _ in others)])] = replace(first, evidence=evidence)
    return joined
