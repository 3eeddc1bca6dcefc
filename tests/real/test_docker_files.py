"""Each file in docker/, against its own tool or schema. Each checker must also refuse a spoilt file."""

import json
import shlex
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import typer.main
import yaml

from replayer.cli import app
from tests.real.checkers import EACH
from tests.real.deployed import DASHBOARD, DOCKER, MANIFESTS, compose, pods, services
from tests.support.environments import environment

pytestmark = pytest.mark.real

ALWAYS = {"simulator", "replayer", "prometheus", "grafana"}
KUBERNETES = "from kubernetes_validate import validate\ndef check(file): validate(file, '1.37', strict=True)"
# The models are generated from Grafana's schemas, and drop what they do not know.
GRAFANA = """import json
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard
register_default_plugins()
def kept(given, read):
    if isinstance(given, dict):
        return all(kept(value, read[key]) for key, value in given.items())
    return all(map(kept, given, read)) if isinstance(given, list) else given == read
def check(file): assert kept(file, json.loads(JSONEncoder().encode(Dashboard.from_json(file))))"""


@pytest.mark.parametrize("profile", ["", "vllm", "tgi"])
def test_compose_accepts_each_profile(profile):
    assert set(services(profile)) == ALWAYS | ({profile, f"replayer-{profile}"} if profile else set())


@pytest.mark.parametrize(
    ("right", "wrong"), [("read_only:", "readonly:"), ("[tgi, grafana]", "[tgj]"), ("  models:\n", "")]
)
def test_compose_refuses_a_spoilt_file(right, wrong):
    text = (DOCKER / "compose.yaml").read_text()
    checked = [compose("--profile", "*", "config", text=given) for given in (text, text.replace(right, wrong))]
    assert [done.returncode == 0 for done in checked] == [True, False]


def test_a_gpu_run_starts_its_server_and_the_dashboard_but_no_simulator():
    done = compose("config", "--format", "json", "replayer-vllm")
    assert set(json.loads(done.stdout)["services"]) == {"replayer-vllm", "vllm", "grafana", "prometheus"}


def test_images_are_pinned_ports_are_local_and_mounted_files_exist():
    for service in services().values():
        assert "build" in service or service["image"].rpartition(":")[2].count(".") == 2
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert all(Path(mount["source"]).is_dir() for mount in service.get("volumes", []) if mount["type"] == "bind")


def test_the_key_reaches_only_those_who_need_it_and_no_command_line():
    found = services(REPLAYER_API_KEY="made-up")
    given = {
        (name, key) for name, service in found.items() for key, value in service.items() if "made-up" in str(value)
    }
    assert given == {(name, "environment") for name in ("replayer", "replayer-vllm", "replayer-tgi", "vllm")}
    assert {name for name, pod in pods().items() if "secretKeyRef" in str(pod)} == {"job", "head"}


def options(words):
    """What the real command line makes of these words."""
    return typer.main.get_command(app).commands[words[0]].make_context(words[0], list(words[1:])).params


def test_replayer_accepts_every_command_line():
    lines = [service["command"] for service in services().values() if "build" in service]
    lines += [pods()["job"]["containers"][0]["args"], shlex.split(MANIFESTS["rayjob"]["spec"]["entrypoint"])[1:]]
    assert len(lines) == 6
    for words in lines:
        options(words)
        with pytest.raises(Exception, match="No such option"):
            options([word.replace("--", "--x") for word in words])


def test_prometheus_scrapes_each_run_and_its_server_where_they_listen():
    found, listening = services(), set()
    for name, service in found.items():
        if name.startswith("replayer"):
            words = service["command"]
            url = urlsplit(words[words.index("--url") + 1])
            assert f" 0.0.0.0 --port {url.port}" in shlex.join(found[url.hostname]["command"])
            listening |= {url.netloc, words[words.index("--serve-metrics") + 1].replace("0.0.0.0", name)}
    jobs = yaml.safe_load((DOCKER / "prometheus/prometheus.yml").read_text())["scrape_configs"]
    assert {target for job in jobs for group in job["static_configs"] for target in group["targets"]} == listening


@pytest.mark.parametrize(
    ("name", "right", "wrong"), [("prometheus.yml", "static_configs", "static"), ("rules.yml", "sum by", "sum of")]
)
def test_promtool_accepts_the_configuration_and_its_rules(tmp_path, name, right, wrong):
    folder = shutil.copytree(DOCKER / "prometheus", tmp_path / "prometheus")
    check = ["promtool", "check", "config", "prometheus.yml"]
    done = subprocess.run(check, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (folder / name).write_text((folder / name).read_text().replace(right, wrong))
    assert subprocess.run(check, cwd=folder, capture_output=True).returncode != 0


def fit_their_schema(checker, files, spoilers):
    packages = "kubernetes-validate==1.37.0", "grafana-foundation-sdk==1769699452!11.5.0"
    python = environment("deployment", *packages) / "python"
    spoilt = [json.loads(json.dumps(files[-1]).replace(right, wrong)) for right, wrong in spoilers]
    done = subprocess.run(
        [python, "-c", checker + EACH], input=json.dumps(files + spoilt), capture_output=True, text=True
    )
    lines = [line for line in done.stdout.splitlines() if line.startswith("checked:")]
    assert [line == "checked: ok" for line in lines] == [True] * len(files) + [False] * len(spoilt), (
        lines,
        done.stderr,
    )


def test_the_manifests_and_the_rayjobs_pods_fit_the_schemas_of_kubernetes():
    files = [file for file in MANIFESTS.values() if file["kind"] != "RayJob"]
    files += [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": n}, "spec": pod} for n, pod in pods().items()]
    fit_their_schema(KUBERNETES, files, [("runAsUser", "runAs"), ("10001", '"x"')])


def test_the_dashboard_fits_grafanas_models():
    fit_their_schema(GRAFANA, [DASHBOARD], [("legendFormat", "legend"), ("colorMode", "colour"), ("gridPos", "pos")])


def test_grafana_is_pointed_at_the_dashboard_and_its_source():
    grafana = services()["grafana"]
    mounted = {mount["target"]: Path(mount["source"]) for mount in grafana["volumes"]}

    def provisioned(kind, key):
        (file,) = mounted[f"/etc/grafana/provisioning/{kind}"].iterdir()
        return yaml.safe_load(file.read_text())[key][0]

    home = Path(grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert str(home.parent) == provisioned("dashboards", "providers")["options"]["path"]
    assert json.loads((mounted[str(home.parent)] / home.name).read_text()) == DASHBOARD
    source = provisioned("datasources", "datasources")
    assert {panel["datasource"]["uid"] for panel in DASHBOARD["panels"]} == {source["uid"]}
    assert source["url"] == f"http://prometheus:{services()['prometheus']['ports'][0]['target']}"
