"""As a user gets it: built, installed outside the checkout, on the oldest and the newest Python."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest

import replayer
from tests.imitation import imitating
from tests.support.environments import CACHE, environment
from tests.terminal import check_completion

pytestmark = pytest.mark.real

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OLDEST, *_, NEWEST = re.findall(r"Python :: (3\.\d+)", "\n".join(PROJECT["classifiers"]))
COMPILED = "replayer/client/_token_chunks.abi3.so"
SHORT_SEARCH = "capacity quickstart --rates 20,40 --step-duration 1s --step-requests 30 --slo e2e:p50=20s"
USERS_PROGRAM = """
import replayer

scenario = replayer.init("mine.yaml", workload="quickstart")
try:
    found: replayer.CapacityResult = replayer.capacity(scenario, virtual=True, slo=["ttft:p99=1s"])
except replayer.ReplayerError as error:
    raise SystemExit(error.exit_code) from None
capacity_rps: float | None = found.capacity_rps
# Under --strict, an ignore that hides nothing is an error.
text: str = found.capacity_rps  # type: ignore[assignment]
replayer.capacty  # type: ignore[attr-defined]
"""


def call(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def uv(*words, **options):
    return call(environment("uv", "uv") / "uv", "--cache-dir", CACHE / "uv-cache", *words, **options)


def from_conda(name, *packages):
    folder = CACHE / name
    if not (folder / "installed").exists():
        call("micromamba", "create", "--yes", "--quiet", "--prefix", folder, "--channel", "conda-forge", *packages)
        (folder / "installed").touch()
    return folder / "bin"


def python(version):
    # Named by its build, since the newest versions also come free-threaded.
    return (
        from_conda(
            f"python-{version}", f"python={version}", f"python_abi={version}=*_cp{version.replace('.', '')}", "pip"
        )
        / "python"
    )


def install(folder, version, *what):
    uv("venv", "--python", python(version), folder, cwd=folder.parent)
    uv("pip", "install", "--python", folder, *what, cwd=folder.parent)
    return folder / "bin"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree as a repository of its own, with some of the litter that one gathers."""
    folder = tmp_path_factory.mktemp("source") / "replayer"
    ignored = [line.rstrip("/") for line in (ROOT / ".gitignore").read_text().splitlines()]
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".git", *ignored))
    git = "git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for words in "init", "add .", "commit --no-gpg-sign --no-verify --message all":
        call(*git, *words.split())
    for litter in "trace.csv", ".env", "replayer/__pycache__/old.pyc":
        (folder / litter).parent.mkdir(exist_ok=True)
        (folder / litter).touch()
    return folder


@pytest.fixture(scope="module")
def built(source, tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--python", sys.executable, "--out-dir", folder, source)
    return next(folder.glob("*.tar.gz")), next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def from_wheel(built, tmp_path_factory):
    return install(tmp_path_factory.mktemp("wheel") / "venv", NEWEST, built[1])


def check_search(programs, folder, env=os.environ):
    """Few requests and a lax SLO: this is about what is installed, not about the answer."""
    env = {name: value for name, value in env.items() if name != "REPLAYER_NO_CHARTS"}
    words = [programs / "replayer", *SHORT_SEARCH.split(), "--out", "out"]
    done = subprocess.run(words, capture_output=True, text=True, timeout=300, cwd=folder, env=env)
    assert "Traceback" not in done.stderr and "Could not" not in done.stderr, done.stderr
    steps = json.loads((folder / "out/result.json").read_bytes())["steps"]
    assert len(steps) >= 2 and all(step["requests"]["ok"] and not step["requests"]["failed"] for step in steps)
    assert "<svg" in (folder / "out/report.html").read_text("utf-8")
    assert (folder / "out/curve.png").read_bytes().startswith(b"\x89PNG")


def test_the_archives_hold_the_package_and_nothing_else(source, built):
    tracked = call("git", "-C", source, "ls-files", "replayer", "scenarios").stdout.split()
    with tarfile.open(built[0]) as sdist, zipfile.ZipFile(built[1]) as wheel:
        in_sdist = {name.partition("/")[2] for name in sdist.getnames()}
        in_wheel = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert in_sdist == {*tracked, "pyproject.toml", "hatch_build.py", "README.md", "LICENSE", "PKG-INFO", ".gitignore"}
    assert in_wheel ^ {COMPILED} == {re.sub("^scenarios/", "replayer/workload/builtin/", name) for name in tracked}


def test_the_wheel_finds_a_capacity_on_the_newest_python(from_wheel, tmp_path):
    call(from_wheel / "python", "-c", "import replayer.client._token_chunks", cwd=tmp_path)
    done = call(from_wheel / "replayer", "capacity", "quickstart", "--virtual", "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["capacity_rps"] > 0
    check_search(from_wheel, tmp_path)


def test_a_git_url_works_on_the_oldest_python_and_libraries_with_no_compiler(source, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert PROJECT["requires-python"] == f">={OLDEST}"
    lowest = "--resolution", "lowest-direct", "--requirements", source / "pyproject.toml"
    programs = install(tmp_path / "venv", OLDEST, *lowest, f"git+{source.as_uri()}")
    assert not list((tmp_path / "venv").rglob(COMPILED))
    assert "Example:" in call(programs / "replayer", "capacity", "--help", cwd=tmp_path).stdout
    check_search(programs, tmp_path)


def test_an_older_python_is_refused_by_name(built):
    older = python(f"3.{int(OLDEST[2:]) - 1}")
    words = [older, "-m", "pip", "install", "--dry-run", "--no-deps", built[0]]
    done = subprocess.run(words, capture_output=True, text=True, timeout=300)
    assert done.returncode and f"not in '>={OLDEST}'" in done.stderr


def test_neither_torch_nor_ray_comes_with_it(from_wheel):
    listed = json.loads(uv("pip", "list", "--format", "json", "--python", from_wheel / "python").stdout)
    names = {package["name"] for package in listed}
    assert "transformers" in names and not [name for name in names if re.match("torch|ray$|nvidia|triton", name)]


def test_a_users_program_is_checked_against_the_installed_types(from_wheel, tmp_path):
    every_name = "".join(f"replayer.{name}\n" for name in replayer.__all__)
    (tmp_path / "program.py").write_text(USERS_PROGRAM + every_name)
    mypy = sys.executable, "-m", "mypy", "--strict", "--python-executable", from_wheel / "python"
    call(*mypy, "--python-version", NEWEST, "program.py", cwd=tmp_path)


@pytest.mark.parametrize("system", ["linux", "darwin", "win32"])
def test_it_works_without_what_another_system_lacks(from_wheel, tmp_path, system):
    check_search(from_wheel, tmp_path, env=imitating(system))


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_complete_too(shell, tmp_path):
    check_completion(from_conda("shells", "zsh", "fish") / shell, tmp_path)
