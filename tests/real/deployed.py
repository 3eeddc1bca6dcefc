"""What the files in docker/ say."""

import json
import os
import subprocess

import yaml

from tests.support.environments import CACHE

DOCKER = CACHE.parent / "docker"
DASHBOARD = json.loads((DOCKER / "grafana/dashboards/replayer.json").read_text())
MANIFESTS = {path.stem: yaml.safe_load(path.read_text()) for path in (DOCKER / "kubernetes").glob("*.yaml")}


def compose(*words, text=None, **env):
    """Only `env` is passed on, so that a developer's keys stay out of the output."""
    file = DOCKER / "compose.yaml" if text is None else "-"
    program = [CACHE / "compose/bin/docker-compose", "--project-directory", DOCKER, "--env-file", os.devnull]
    return subprocess.run([*program, "-f", file, *words], input=text, env=env, capture_output=True, text=True)


def services(profile="*", **env):
    done = compose("--profile", profile, "config", "--format", "json", **env)
    assert done.returncode == 0 and not done.stderr, done.stderr
    return json.loads(done.stdout)["services"]


def pods():
    ray = MANIFESTS["rayjob"]["spec"]
    (workers,) = ray["rayClusterSpec"]["workerGroupSpecs"]
    return {
        "job": MANIFESTS["job"]["spec"]["template"]["spec"],
        "reader": MANIFESTS["reader"]["spec"],
        "head": ray["rayClusterSpec"]["headGroupSpec"]["template"]["spec"],
        "worker": workers["template"]["spec"],
        "submitter": ray["submitterPodTemplate"]["spec"],
    }
