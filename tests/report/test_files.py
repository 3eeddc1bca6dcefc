import csv
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from msgspec.structs import replace

import replayer
from replayer.capacity import page
from replayer.capacity.conclusion import Conclusion
from replayer.capacity.result import capacity_result
from replayer.report import files

pytestmark = pytest.mark.usefixtures("charts")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def check_page(html, result):
    page = Page(html)
    assert not page.tags & {"script", "b", "link", "img", "image", "iframe"}
    assert not [value for name, value in page.attributes if name.endswith(("src", "href")) and value[0] != "#"]
    assert not re.search(r"https?:|url\(|@import|\x1b|\bNaN\b|\bnan\b|\bNone\b|undefined|\bnull\b", html)
    assert result.answer in page.text and "</script><b>x" in page.text
    assert all("simulated" in picture for picture in re.findall("<svg.*?</svg>", html, re.DOTALL))


def test_a_run_has_a_result_and_a_page(ran):
    result, out = ran
    assert not list(out.glob("curve.*"))
    html = (out / "report.html").read_text()
    check_page(html, result)
    assert result.failures[0].message in html and "<svg" in html


def test_a_search_has_a_curve_and_a_small_page(searched):
    result, out = searched
    html = (out / "report.html").read_text()
    check_page(html, result)
    assert all(f"Step {step.number}: " in html for step in result.steps)
    assert len(html.encode()) / len(result.steps) < 1.5e6 / 25
    assert (out / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_the_csv_is_the_curve(searched):
    result = searched[0]
    result = replace(result, curve=[replace(point, queue_p99_ms=None) for point in result.curve])
    rows = list(csv.DictReader(page.curve_csv(result).decode().splitlines()))
    assert [float(row["ttft_p99_ms"]) for row in rows] == [point.ttft_p99_ms for point in result.curve]
    assert {(row["queue_p99_ms"], row["simulated"]) for row in rows} == {("", "true")}
    zones = {float(row["rate_rps"]): row["zone"] for row in rows}
    assert (zones[min(zones)], zones[max(zones)]) == ("stable", "unstable")


@pytest.mark.parametrize(
    "options", [{"timeout": "1ms"}, {"max_rate": 4}], ids=["no successes", "one load, which passes"]
)
def test_a_search_that_finds_nothing_is_still_reported(scenario, tmp_path, options):
    result = replayer.capacity(scenario, virtual=True, out=tmp_path / "out", **options)
    html = (tmp_path / "out" / "report.html").read_text()
    check_page(html, result)
    assert "not found" in html and (tmp_path / "out" / "curve.png").exists()


def problems_saving(result, folder):
    notes, listener = [], replayer.Listener()
    listener.note = notes.append
    files.save_result(result, folder, listener)
    return notes


def test_a_search_with_no_steps_is_still_reported(searched, tmp_path):
    result = capacity_result(searched[0].manifest, (), [], Conclusion(), finished=False)
    assert problems_saving(result, tmp_path) == []
    html = (tmp_path / "report.html").read_text()
    check_page(html, result)
    assert result.warnings[0] in html and len((tmp_path / "curve.csv").read_text().splitlines()) == 1


def test_one_request_that_fails_is_still_reported(scenario, tmp_path):
    (tmp_path / "one.jsonl").write_text('{"timestamp_ms": 0, "input_tokens": 9, "output_tokens": 9}\n')
    result = replayer.run(tmp_path / "one.jsonl", virtual=True, timeout="1ms", out=tmp_path / "out")
    assert result.answer in (tmp_path / "out" / "report.html").read_text()


def test_a_report_that_fails_costs_no_other(searched, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "curve_png", lambda result: 1 / 0)
    monkeypatch.setattr(files, "_page", lambda result: b"page")
    (problem,) = problems_saving(searched[0], tmp_path)
    assert "curve.png" in problem
    assert {path.name for path in tmp_path.iterdir()} == {"result.json", "curve.csv", "report.html"}


def test_the_chart_libraries_stay_out_until_a_chart_is_drawn():
    code = "import sys, replayer.report.files, replayer.report.terminal; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"altair", "vl_convert"} & set(loaded)


@pytest.mark.real
def test_a_real_browser_shows_a_hostile_name_as_text(searched, tmp_path):
    result, out = searched
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    assert browser, "chromium is not on PATH"
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = ["--headless", "--no-first-run", f"--user-data-dir={tmp_path}", *(f"--disable-{name}" for name in quiet)]
    if os.geteuid() == 0:  # chromium's sandbox does not run as root
        flags.append("--no-sandbox")
    command = [browser, *flags, "--dump-dom", (out / "report.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=90).stdout
    check_page(dom, result)
    assert "<svg" in dom and '">=1+1</td>' in dom and '">&lt;/script&gt;&lt;b&gt;x</td>' in dom
