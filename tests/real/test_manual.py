"""Runs what README.md and docs/ show, in each page's order.

A page's walk-through runs exactly as written, in an empty folder. Its other examples get stand-in files, this test's
servers in place of the addresses that they show, and short steps where a search runs in real time.
"""

import ast
import functools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import typer.main
import yaml

import replayer
from replayer.cli import app
from replayer.workload.load import load_scenario
from tests.real.manual import (
    PAGES,
    ROOT,
    anchors,
    examples,
    files_named_in_walk_through,
    links,
    prose,
    replayer_arguments,
    text_of,
)
from tests.real.manual_stand_ins import write_stand_ins
from tests.real.test_prometheus import prometheus as prometheus

pytestmark = pytest.mark.real

# Examples that are not run: a pattern for how one starts, and why. A replayer command among them is still parsed.
NOT_RUN = {
    r"make (demo|test)\b": "it installs packages, and runs this suite",
    r"pip install ": "it installs packages",
    r"vllm serve ": "it needs a GPU",
    r"replayer capacity (passages\.txt|calls/|trace\.csv .*--images) ": "it needs a model of its kind",
    r"(?s)replayer .*--start 'vllm serve ": "it needs a GPU",
    r"docker ": "it needs a Docker engine",
    r"(printenv \w+ \| )?kubectl ": "it needs a Kubernetes cluster",
}

# What a command that is run may start with.
PROGRAMS = {"replayer", "cat", "export", "mkdir"}

# Blocks in these languages are shown, and do nothing.
ILLUSTRATIONS = {"text"}

# The file that a page's first block of a language is, for the commands on that page.
SAVED_AS = {("docs/scenarios.md", "yaml"): "traffic.yaml", ("docs/traffic.md", "csv"): "launches.csv"}

# What stands in for things outside the machine. The servers' addresses are added when they have started.
STAND_INS = {"Qwen/Qwen2.5-7B-Instruct": "tokenizer", "job_model:llm_requests:rate5m": "gateway:requests:rate"}

# Added to commands that would otherwise send load for minutes. The last of a repeated flag counts.
_STEPS = "--warm-up 0 --step-duration 1s --step-requests 100"
HASTE = {
    "capacity": f"{_STEPS} --budget 8s --max-rate 100",
    "gate": f"{_STEPS} --budget 8s --rate 100",
    "stress": f"{_STEPS} --repeats 1",
}

# Flags of other programs that the prose names, outside the peers' columns of docs/other-tools.md.
FOREIGN_FLAGS = {
    "vLLM": "--enable-per-request-metrics --enable-force-include-usage --save-result --save-detailed "
    "--max-num-seqs --max-num-batched-tokens --num-gpu-blocks-override --enable-prefix-caching --enforce-eager",
    "SGLang": "--enable-metrics --output-details --max-running-requests --chunked-prefill-size",
    "llama.cpp": "--metrics --cache-ram --parallel --batch-size",
    "pip": "--no-deps",
    "Docker": "--build-arg --profile",
}

CLI = typer.main.get_command(app)
# A page's walk-through, and the rest of its examples, are each a part that runs in a folder of its own.
PARTS = sorted({(page, example.walk_through) for page in PAGES for example in examples(page)})
_TIMEOUT_S = 600


def is_listed(example):
    return any(re.match(pattern, example.text) for pattern in NOT_RUN)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def started(words, folder, charts=False):
    """A process, with everything that it starts, which ends with the block. Its output goes to `folder/.log`."""
    hidden = ("REPLAYER_", "OPENAI_", "RAY_ADDRESS")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    environment |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
    environment |= {"HOME": str(folder), "no_proxy": "127.0.0.1"} | ({} if charts else {"REPLAYER_NO_CHARTS": "1"})
    with (folder / ".log").open("w") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        with subprocess.Popen(words, cwd=folder, env=environment, start_new_session=True, **streams) as child:
            try:
                yield child
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)


@contextmanager
def serving(arguments, folder):
    with started(["replayer", *arguments, "--port", "0"], folder) as child:
        deadline = time.monotonic() + _TIMEOUT_S
        while not (url := re.search(r"http://127\.0\.0\.1:\d+(?=\D)", said := (folder / ".log").read_text())):
            assert child.poll() is None and time.monotonic() < deadline, said
            time.sleep(0.1)
        yield url[0]


def run(example, folder, stand_ins):
    text, shell = example.text, example.language == "sh"
    arguments = (shell and replayer_arguments(text)) or [""]
    assert not shell or text.split()[0] in PROGRAMS, f"{text}\nAdd its program to PROGRAMS, or list it in NOT_RUN."
    if arguments[0] == "serve":
        with serving(arguments, folder):
            return ""
    real_time = "--virtual" not in arguments and (arguments[0] in ("run", "capacity", "stress") or "--workload" in text)
    if example.walk_through:
        assert not real_time, "a walk-through must give the same answer on any machine"
    else:
        for shown, stand_in in stand_ins.items():
            text = text.replace(shown, stand_in)
        text = re.sub(r"--serve-metrics \S+", f"--serve-metrics {free_port()}", text)
        if real_time:
            text = f"{text.split(' #')[0]} {HASTE.get(arguments[0], '')}"
    strange = set(re.findall(r"\w+://[^\s/\"']+|--ray (?!local)\S+", text)) - set(stand_ins.values())
    assert not strange, f"{example.text}\nwould reach {strange}. Give that a stand-in, or list the example in NOT_RUN."

    if shell:
        words = ["bash", "-e", "-o", "pipefail", "-c", text]
    else:
        (folder / "example.py").write_text(text)
        words = [sys.executable, *(["-m", "pytest"] if "def test_" in text else []), "example.py"]
    with started(words, folder, charts=example.walk_through) as child:
        code = child.wait(_TIMEOUT_S)
    said = (folder / ".log").read_text()
    # A busy machine can spoil a verdict. That must not be confused with a server that was never reached.
    expected = (0, 1, 3) if real_time and re.search("Saved in|own lag spoiled", said) else (example.exit_code,)
    assert code in expected and "Traceback" not in said, f"{text}\nexited with {code}:\n{said[-3000:]}"
    return said


def load(example, folder):
    """A block that has only some of a scenario's keys, or of a client's, is completed first."""
    keys = yaml.safe_load(example.text)
    client = {"name": "client", "rate": 1, "input_tokens": 10, "output_tokens": 10}
    (folder / "example.yaml").write_text(yaml.safe_dump({"duration": "1m", "clients": [client]} | keys))
    load_scenario(folder / "example.yaml")


def follow(page, walk_through, folder, files, stand_ins):
    if not walk_through:
        shutil.copytree(files, folder, dirs_exist_ok=True)
    shown = [example for example in examples(page) if example.walk_through == walk_through and not is_listed(example)]
    for example in reversed(shown):
        if name := SAVED_AS.get((page, example.language)):
            (folder / name).write_text(example.text)
    printed = ""
    for example in shown:
        if example.language in ("sh", "python"):
            printed += run(example, folder, stand_ins)
        elif example.language == "yaml":
            load(example, folder)
        elif example.language == "json":
            json.loads(example.text)
        elif example.language == "text" and walk_through:
            # Figures move with the simulator and with NumPy's generators. The words that the page explains must not.
            assert without_figures(example.text) in without_figures(printed), f"{example.text}\nis not in:\n{printed}"
        else:
            assert example.language in ILLUSTRATIONS or (page, example.language) in SAVED_AS, f"unchecked: {example}"
    if walk_through:
        assert [name for name in files_named_in_walk_through(page) if not (folder / name).is_file()] == []


def without_figures(text):
    return " ".join(re.sub(r"\d[\d,.]*", "0", text).split())


@pytest.fixture(scope="module")
def followed(request, tmp_path_factory, prometheus):
    """For each part that is to be tested, a future. Most of a part's time is one core's, so several go at once."""
    asked = [item.callspec.params["part"] for item in request.session.items if "followed" in item.fixturenames]
    files, folders = tmp_path_factory.mktemp("stand-ins"), {part: tmp_path_factory.mktemp("page") for part in asked}
    site = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=files))
    threading.Thread(target=site.serve_forever, daemon=True).start()
    with (
        site,
        serving(["serve", "--model", "llama-3.2-1b"], tmp_path_factory.mktemp("server")) as server,
        ThreadPoolExecutor(3) as pool,
    ):
        stand_ins = STAND_INS | {f"http://{host}:8000": server for host in ("localhost", "old", "new")}
        stand_ins |= {
            "http://localhost:9090": prometheus,
            "https://example.com": f"http://127.0.0.1:{site.server_port}",
        }

        def begin(parts):
            return {part: pool.submit(follow, *part, folders[part], files, stand_ins) for part in parts}

        futures = begin((page, walk_through) for page, walk_through in asked if walk_through)
        write_stand_ins(files)
        yield futures | begin(part for part in asked if part not in futures)
        pool.shutdown(cancel_futures=True)
        site.shutdown()


@pytest.mark.parametrize("part", PARTS, ids=lambda part: f"{part[0]}-try-it" if part[1] else part[0])
def test_the_examples_work(part, followed):
    followed[part].result()


def test_commands_that_are_not_run_are_parsed():
    listed = [example for page in PAGES for example in examples(page) if is_listed(example)]
    unused = [pattern for pattern in NOT_RUN if not any(re.match(pattern, example.text) for example in listed)]
    assert not unused, "NOT_RUN excuses what the manual no longer shows"
    for example in listed:
        if example.language == "python":
            ast.parse(example.text)
        elif example.language == "sh" and (arguments := replayer_arguments(example.text)):
            command = CLI.commands.get(arguments[0], CLI)
            # Only the parser, since a flag such as --install-completion acts as soon as its value is taken.
            parser = command.make_parser(command.context_class(command))
            _, extra, _ = parser.parse_args(arguments[command is not CLI :])
            assert not extra or (command is CLI and extra[0] in ("bash", "zsh", "fish")), example.text


def test_no_code_hides_outside_a_fence():
    assert [page for page in PAGES if re.search(r"\n\n {4,}\S|```|~~~", prose(page))] == []


def flags_of(*commands):
    return {flag for command in commands for each in command.params for flag in (*each.opts, *each.secondary_opts)}


@pytest.mark.parametrize("page", PAGES)
def test_every_flag_named_exists(page):
    text = prose(page)
    if page == "docs/other-tools.md":
        flags, rest = text.split("\n## Import")
        text = re.sub(r"(\|[^|\n]*){3}\|$", "", flags, flags=re.MULTILINE) + rest  # without the peers' columns
    foreign = {"--help", *" ".join(FOREIGN_FLAGS.values()).split()}
    unknown = set()
    for code in re.findall(r"`([^`]+)`", text):
        named = CLI.commands.get(code.removeprefix("replayer ").split()[0])
        known = flags_of(named) if named else flags_of(CLI, *CLI.commands.values())
        unknown |= set(re.findall(r"(?<![\w-])--[a-z][\w-]*", code)) - known - foreign
    assert not unknown


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    broken = []
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = ((ROOT / page).parent / name).resolve() if name else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - set(links("README.md")) == {"README.md"}


def test_the_api_page_has_every_public_name():
    named = set(re.findall(r"`(?:replayer\.)?(\w+)[`(]", prose("docs/python.md")))
    assert not set(replayer.__all__) - named


def test_the_architecture_page_has_the_tree():
    packages = {path.parent.name for path in (ROOT / "replayer").glob("*/__init__.py")}
    assert set(re.findall(r"^\| `([a-z]+)` \|", text_of("docs/architecture.md"), re.MULTILINE)) == packages
