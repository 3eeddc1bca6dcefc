"""The Dockerfile's steps on a minimal Debian, and in the result the commands of compose, the Job and the RayJob."""

import json
import os
import shlex

import pytest

from tests.real import containers
from tests.real.deployed import MANIFESTS, pods, services

pytestmark = pytest.mark.real

KEY = "made-up-key-4217"
RAY = MANIFESTS["rayjob"]["spec"]
SHORT_SEARCH = "--rates 10 --step-duration 1s --step-requests 10 --output-scale 0.1"
# A busy machine may send late. That is exit code 3, and the result is still written.
OR_LATE = "|| [ $? = 3 ]"


@pytest.fixture(scope="module")
def images():
    built = containers.build(), containers.build(RAY_VERSION=RAY["rayClusterSpec"]["rayVersion"])
    containers.drop_unused_layers()
    return built


def volume(folder, mode, group=0):
    folder.mkdir()
    os.chown(folder, 0, group)
    folder.chmod(mode)
    return folder


def in_pod(image, folder, name, script, **env):
    """Run beside compose's simulator, with the pod's user, volumes and key. Gives the folder of the result."""
    pod = pods()[name]
    user, (container,) = pod["securityContext"], pod["containers"]
    assert image.user == f"{user['runAsUser']}:{user['runAsGroup']}"
    # What fsGroup makes of a volume.
    mounts = {m["mountPath"]: volume(folder / m["name"], 0o2775, user["fsGroup"]) for m in container["volumeMounts"]}
    env |= {variable["name"]: KEY for variable in container["env"]}
    simulator = shlex.join([*image.entrypoint, *services()["simulator"]["command"]])
    output = containers.run(image, folder, f"exec 2>&1\n{simulator} &\n{script}", mounts, env, ["llm"])
    result = next(folder.glob("results/*/result.json"), None)
    assert result, output
    assert result.stat().st_uid == user["runAsUser"] != 0
    steps = json.loads(result.read_text())["steps"]
    assert steps and all(step["requests"]["ok"] == step["requests"]["planned"] > 0 for step in steps), output
    files = [path for mounted in mounts.values() for path in mounted.rglob("*") if path.is_file()]
    assert KEY not in output and not [path for path in files if KEY.encode() in path.read_bytes()]
    return result.parent


def test_the_plain_image_is_not_root_has_no_ray_and_owns_the_folder_that_compose_mounts(images, tmp_path):
    (results,) = services()["replayer"]["volumes"]
    script = f"id -u; stat -c %u {results['target']}; realpath results; command -v ray || echo none"
    assert containers.run(images[0], tmp_path, script, {}, {}, []).split() == ["10001"] * 2 + [
        results["target"],
        "none",
    ]


def test_the_job_leaves_its_result_and_charts_on_the_volume(images, tmp_path):
    words = shlex.join([*images[0].entrypoint, *pods()["job"]["containers"][0]["args"]])
    result = in_pod(images[0], tmp_path, "job", f"{words} {SHORT_SEARCH} {OR_LATE}")
    assert json.loads((result / "manifest.json").read_text())["client"]["text"] == "prose"
    assert (result / "curve.png").stat().st_size and (result / "report.html").stat().st_size


def test_the_rayjob_runs_as_kuberay_would_start_probe_and_submit_it(images, tmp_path):
    cluster = RAY["rayClusterSpec"]

    def start(group, *flags):
        params = (f"--{key}={value}" for key, value in group["rayStartParams"].items())
        return shlex.join(["ray", "start", "--block", "--object-store-memory=100000000", *flags, *params])

    def probe(url):
        check = (
            f"import urllib.request as r; assert b'success' in r.urlopen('http://localhost:{url}', timeout=5).read()"
        )
        return f"until python -c {shlex.quote(check)} 2>/dev/null; do ((SECONDS < 200)); sleep 1; done"

    # One node stands for both worker pods, and takes two workers of the four.
    # Ray calls exit code 3 a failure too, so the job is judged by its result.
    script = f"""
        {start(cluster["headGroupSpec"], "--head", "--dashboard-agent-listen-port=52365")} &
        {probe("8265/api/gcs_healthz")}
        ray health-check --address localhost:6379
        (unset REPLAYER_API_KEY
         {start(cluster["workerGroupSpecs"][0], "--address=localhost:6379", "--dashboard-agent-listen-port=52366")}) &
        {probe("52365/api/healthz")}
        {probe("52366/api/healthz")}
        env -u REPLAYER_API_KEY ray job submit --address http://localhost:8265 -- \\
            {RAY["entrypoint"]} --workers 2 {SHORT_SEARCH} || true
    """
    in_pod(images[1], tmp_path, "head", script, RAY_AUTH_MODE=cluster["authOptions"]["mode"], RAY_AUTH_TOKEN="made-up")
