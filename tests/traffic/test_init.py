import re
from pathlib import Path

import pytest

import replayer
from replayer.cli import app
from replayer.workload.load import builtin_scenarios, load_scenario
from tests.helpers import command, write_trace

COMMENTED_KEY = re.compile(r"(?m)^( *)# (?=[a-z_]+: )")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_trace(tmp_path / "trace.jsonl", [(500 * i, 100, 5) for i in range(80)])


def uncommented(path, chosen):
    """A copy in which the commented-out keys at these places in the text are in use."""
    copy = path.with_name("uncommented.yaml")
    copy.write_text(COMMENTED_KEY.sub(lambda key: key[1] if key.start() in chosen else key[0], path.read_text()))
    return copy


def places(path):
    return [key.start() for key in COMMENTED_KEY.finditer(path.read_text())]


def test_the_scenario_runs_and_passes_as_it_is():
    done = command("init")
    assert (done.returncode, done.stderr) == (0, "Saved in scenario.yaml. Next: replayer run scenario.yaml\n")
    assert replayer.run("scenario.yaml", virtual=True).verdict == "pass"


@pytest.mark.parametrize("workload", [None, "trace.jsonl"])
def test_commented_out_keys_are_valid_alone_and_together(workload):
    path = replayer.init(workload=workload)
    keys = places(path)
    assert len(keys) >= 9
    for chosen in (*([key] for key in keys), keys):
        assert len(replayer.compose(uncommented(path, chosen)).rows)


@pytest.mark.parametrize("name", builtin_scenarios())
def test_a_built_in_scenario_is_copied(name):
    path = replayer.init("mine.yaml", workload=name)
    assert load_scenario(path) == load_scenario(name) and "$schema" not in path.read_text()
    assert load_scenario(uncommented(path, places(path))) != load_scenario(name)


@pytest.mark.parametrize("name", ["trace.jsonl", 'no: #1 "é" {x}.jsonl', "~.jsonl"])
@pytest.mark.parametrize("out", ["mine.yaml", "deep/er/mine.yaml", "link/mine.yaml"])
def test_a_trace_is_found_from_wherever_the_scenario_is(name, out, monkeypatch):
    Path("trace.jsonl").rename(name)
    Path("deep/er").mkdir(parents=True)
    Path("link").symlink_to("deep/er")
    path = replayer.init(out, workload=name).absolute()
    monkeypatch.chdir("deep")
    assert len(replayer.compose(path).rows) == 80


def test_the_file_is_named_by_an_argument_or_by_out_but_not_both():
    app(["init", "--out", "a.yaml"], standalone_mode=False)
    for words, cause in ("a.yaml --workload coding", "a.yaml exists"), ("b.yaml --out c.yaml", "both name the file"):
        with pytest.raises(replayer.InputError, match=cause):
            app(["init", *words.split()], standalone_mode=False)
    assert [path.name for path in Path().glob("*.yaml")] == ["a.yaml"] and load_scenario("a.yaml").name == "a"


@pytest.mark.parametrize(
    ("out", "workload", "cause"),
    [
        ("quickstart", None, "name it with --workload"),
        ("missing/a.yaml", None, "there is no folder missing"),
        ("a.yaml", "quikstart", "Did you mean 'quickstart'"),
        ("a.yaml", "", "no such file"),
        ("a.yaml", builtin_scenarios()["coding"], "is not a trace"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(out, workload, cause):
    with pytest.raises(replayer.InputError, match=cause):
        replayer.init(out, workload=workload)
    assert not Path(out).exists()
