import io

from msgspec.structs import replace
from rich.console import Console

from replayer.analysis.results import Failure
from replayer.core.units import format_number
from replayer.report.document import describe
from replayer.report.terminal import print_document
from replayer.report.wording import latency, percent


def shown(result, encoding="utf-8"):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    print_document(describe(result), Console(file=stream, width=80, force_terminal=False))
    stream.seek(0)
    return stream.read()


def row(text, start):
    return " ".join(next(line for line in text.splitlines() if line.startswith(start)).split())


def test_a_run_shows_its_figures_and_ends_with_the_answer(ran):
    result, text = ran[0], shown(ran[0])
    assert latency(result.e2e_ms.p99) in row(text, "E2E")
    assert row(text, "timeout") == f"timeout {result.requests.failed} {result.failures[0].message}"
    assert row(text, "e2e:p99=1s").startswith("e2e:p99=1s fail a failure")
    assert percent(result.requests.failed / result.requests.planned) in row(text, "errors=1%")
    assert "Loop lag" not in text and "Latency (simulated)" in text
    assert text.splitlines()[-1] == result.answer


def test_capacity_shows_every_mark_in_requests_and_tokens(searched):
    result, text = searched[0], shown(searched[0])

    def figures(rate_rps):
        return [format_number(rate_rps * tokens) for tokens in (1, 100, 10)]

    for name in "capacity", "knee", "saturation", "watermark":
        assert row(text, name.capitalize()).split()[1:] == figures(getattr(result, f"{name}_rps"))
    assert len(text.splitlines()) <= 16 and text.splitlines()[-1] == result.answer
    assert row(shown(replace(result, knee_rps=None)), "Knee") == "Knee not found - -"


def test_a_servers_text_is_only_text(ran):
    message = "[/red] :smile: \x1b[2J é"
    result = replace(ran[0], failures=[Failure(outcome="http_500", count=1, message=message)], warnings=[message])
    assert shown(result).count("[/red] :smile: ?[2J é") == 2
    assert "[2J ?" in shown(result, "ascii")


def test_a_share_is_not_rounded_to_none_or_all():
    assert [percent(share) for share in (0, 1e-6, 0.5, 0.99999, 1, None)] == [
        "0%",
        "<0.01%",
        "50%",
        ">99.9%",
        "100%",
        "-",
    ]
