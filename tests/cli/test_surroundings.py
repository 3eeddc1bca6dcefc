"""A limit on memory, a reader that leaves, labels that could steer a terminal, and absurd numbers."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import replayer
from tests.helpers import command, write_trace

STORED = Path(__file__).parents[1] / "stored" / "format-1"
RUN = ["run", STORED / "scenario.yaml", "--virtual", "--slo"]
posix = pytest.mark.skipif(sys.platform != "linux", reason="it needs a shell, and a limit that is enforced")


def in_shell(script, *words, **options):
    words = ["bash", "-c", script, "-", sys.executable, "-m", "replayer", *map(str, words)]
    return subprocess.run(words, text=True, timeout=240, **{"capture_output": True} | options)


@posix
@pytest.mark.parametrize(
    "words",
    [
        [*RUN, "e2e:p50=9s"],
        ["capacity", STORED / "scenario.yaml", "--virtual", "--rates", "2,4,400"],
        ["profile", STORED / "trace.csv"],
        ["drift", STORED / "series.csv"],
        ["compare", STORED / "capacity", STORED / "capacity"],
    ],
    ids=lambda words: words[0],
)
@pytest.mark.slow
def test_charts_are_drawn_under_a_limit_on_addresses(tmp_path, charts, words):
    done = in_shell('ulimit -v 4000000; "$@"', *words, "--out", tmp_path / "out", "--json", cwd=tmp_path)
    assert done.returncode in ((0, 1) if words[0] == "drift" else (0,)), done.stderr
    assert "Could not" not in done.stderr
    assert json.loads(done.stdout)["answer"] == json.loads((tmp_path / "out/result.json").read_text())["answer"]
    page = (tmp_path / "out/report.html").read_text()
    drawing = ElementTree.fromstring(page[page.index("<svg") : page.index("</svg>") + 6])
    assert len(drawing.findall(".//path")) > 5
    assert words[0] != "capacity" or (tmp_path / "out/curve.png").read_bytes().startswith(b"\x89PNG")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@posix
@pytest.mark.parametrize(
    ("script", "flags", "code"),
    [
        ('"$@"', ["e2e:p50=9s"], 0),
        ('"$@" 2>&1', ["e2e:p50=9s", "--json"], 0),
        ('"$@" 2>&1', ["e2e:p50=1ms"], 1),
        ('"$@" 2>&1', ["nonsense"], 2),
        ('"$@" >&-', ["e2e:p50=9s", "--json"], 0),
        ('"$@" <&- >&- 2>&-', ["e2e:p50=9s"], 0),
        ('"$@" >/dev/null 2>/dev/full', ["e2e:p50=9s"], 0),
        ('"$@" >/dev/full', ["e2e:p50=9s", "--json"], 3),
    ],
)
def test_the_exit_code_does_not_need_a_reader(tmp_path, script, flags, code):
    reader, writer = os.pipe()
    os.close(reader)
    pipes = {"capture_output": False, "stdout": writer, "stderr": subprocess.PIPE}
    done = in_shell(script, *RUN, *flags, "--out", tmp_path / "out", **pipes)
    os.close(writer)
    assert done.returncode == code
    assert "Traceback" not in done.stderr and "Exception" not in done.stderr
    assert (tmp_path / "out/result.json").exists() == (code != 2)


def test_exports_cannot_steer_a_terminal(tmp_path):
    labels = ["a\x1b]0;title\x07\x9b2J", "a\x1b[2J\u202e\x08"]
    trace = write_trace(tmp_path / "t.jsonl", [(100 * i, 9, 3, {"tenant": labels[i % 2]}) for i in range(6)])
    command("run", trace, "--virtual", "--label", f"name={labels[0]}", "--out", tmp_path / "out")
    command("compose", trace, "--out", tmp_path / "plan.csv")
    texts = {
        kind: command("export", tmp_path / "out", "--format", kind).stdout for kind in ("csv", "prometheus", "hdr")
    }
    texts["plan"] = (tmp_path / "plan.csv").read_text()
    for text in texts.values():
        assert text and text.replace("\n", "").isprintable()
    for kind in "csv", "plan":
        tenants = {row["tenant"] for row in csv.DictReader(texts[kind].splitlines())}
        assert tenants == {r"a\x1b]0;title\x07\x9b2J", r"a\x1b[2J\u202e\x08"}


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        (replayer.capacity, "max_rate", 1e-300),
        (replayer.capacity, "max_rate", 1e-9),
        (replayer.capacity, "rates", [1, 1e300]),
        (replayer.capacity, "step_requests", 10**9),
        (replayer.capacity, "budget", "9" * 25 + "s"),
        (replayer.stress, "step_requests", 10**9),
        (replayer.stress, "step_duration", "30000d"),
        (replayer.stress, "warm_up", "30000d"),
        (replayer.stress, "low_factor", 1e-9),
        (replayer.stress, "peak_factor", 1e9),
        (replayer.run, "input_scale", 1e9),
        (replayer.run, "context_tokens", 10**25),
    ],
)
def test_a_number_that_cannot_be_meant_is_refused_before_anything_is_played(tmp_path, function, name, value):
    with pytest.raises(replayer.InputError, match=f"--{name.replace('_', '-')}"):
        function(STORED / "scenario.yaml", virtual=True, out=tmp_path / "out", **{name: value})
    assert not (tmp_path / "out").exists()
