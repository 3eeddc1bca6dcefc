"""A scaling policy as configuration for Kubernetes, KEDA, Ray Serve and Prometheus."""

import math
import re
from datetime import UTC, datetime
from typing import Any

import yaml

from replayer.core.units import DAY_S
from replayer.fleet.autoscale.hpa import STEP_PODS
from replayer.fleet.autoscale.policy import SYNC_S, WINDOW_S, Policy
from replayer.fleet.autoscale.queries import number, recorded, rule_groups, scaling_query

Config = dict[str, Any]


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _text(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    """Go reads y, 1e3 and 0o7 as a flag and numbers, which PyYAML would leave unquoted."""
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, None if re.match("[a-zA-Z].", text) else "'")


_Dumper.add_representer(str, _text)


def policy_files(policy: Policy) -> dict[str, bytes]:
    """By file name."""
    documents = {
        "hpa.yaml": (
            "Apply this or keda.yaml, not both. Load prometheus-rules.yaml, which records these metrics,\n"
            "and serve them as external metrics with an adapter such as prometheus-adapter.",
            _hpa(policy),
        ),
        "keda.yaml": ("Apply this or hpa.yaml, not both.", _keda(policy)),
        "prometheus-rules.yaml": (
            "Scrape the replicas every 15 s. The first group is needed only by hpa.yaml.",
            {"groups": rule_groups(policy)},
        ),
    }
    if "ongoing" in policy.targets:
        documents["ray-serve.yaml"] = (
            "Ray Serve scales on ongoing requests alone, and has no pre-warming. To keep the reserve at the peak,\n"
            f"the target is the threshold of {number(policy.targets['ongoing'])} less the reserve's share.",
            _ray(policy),
        )
    return {
        name: (
            "".join(f"# {line}\n" for line in remark.split("\n"))
            + yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=math.inf)
        ).encode()
        for name, (remark, document) in documents.items()
    }


def _resource(policy: Policy, version: str, kind: str, spec: Config) -> Config:
    target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": policy.deployment}
    metadata = {"name": policy.deployment, "namespace": policy.namespace}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": {"scaleTargetRef": target} | spec}


def _behavior(policy: Policy) -> Config:
    by_percent = {"type": "Percent", "value": 100, "periodSeconds": SYNC_S}
    by_pods = {"type": "Pods", "value": STEP_PODS, "periodSeconds": SYNC_S}
    return {
        "scaleUp": {"stabilizationWindowSeconds": 0, "selectPolicy": "Max", "policies": [by_percent, by_pods]},
        "scaleDown": {"stabilizationWindowSeconds": policy.cool_down_s, "policies": [by_percent]},
    }


def _hpa(policy: Policy) -> Config:
    targets: list[tuple[str, float]] = [*policy.targets.items()]
    if policy.prewarm:
        targets.append(("prewarm", 1))
    metrics = [
        {
            "type": "External",
            "external": {
                "metric": {"name": recorded(name), "selector": {"matchLabels": {"deployment": policy.deployment}}},
                "target": {"type": "AverageValue", "averageValue": number(target)},
            },
        }
        for name, target in targets
    ]
    spec = {"minReplicas": policy.min_replicas, "maxReplicas": policy.max_replicas, "metrics": metrics}
    return _resource(policy, "autoscaling/v2", "HorizontalPodAutoscaler", spec | {"behavior": _behavior(policy)})


def _cron(at_s: int, period_s: int) -> str:
    when = datetime.fromtimestamp(at_s, UTC)
    return f"{when.minute} {when.hour} * * {'*' if period_s == DAY_S else when.isoweekday() % 7}"


def _keda(policy: Policy) -> Config:
    triggers: list[Config] = [
        {
            "type": "prometheus",
            "name": signal.replace("_", "-"),
            "metricType": "AverageValue",
            "metadata": {
                "serverAddress": policy.prometheus_address,
                "query": scaling_query(policy, signal),
                "threshold": number(target),
                "ignoreNullValues": "false",  # or lost metrics would read as no load
            },
        }
        for signal, target in policy.targets.items()
    ]
    triggers += [
        {
            "type": "cron",
            "metadata": {
                "timezone": "Etc/UTC",
                "start": _cron(peak.start_s, peak.period_s),
                "end": _cron(peak.start_s + peak.duration_s, peak.period_s),
                "desiredReplicas": str(peak.replicas),
            },
        }
        for peak in policy.prewarm
    ]
    spec = {
        "minReplicaCount": policy.min_replicas,
        "maxReplicaCount": policy.max_replicas,
        # KEDA's own cooldownPeriod applies only to the last step, down to zero.
        "advanced": {"horizontalPodAutoscalerConfig": {"behavior": _behavior(policy)}},
        "triggers": triggers,
    }
    return _resource(policy, "keda.sh/v1alpha1", "ScaledObject", spec)


def _ray(policy: Policy) -> Config:
    ongoing = policy.targets["ongoing"]
    working = max(policy.max_replicas - policy.reserve, 1) / policy.max_replicas
    deployment = {
        "name": policy.deployment,
        # Ray holds back what is past this, and its default of 5 would starve the batch.
        "max_ongoing_requests": max(5, math.ceil(3 * ongoing)),
        "autoscaling_config": {
            "min_replicas": policy.min_replicas,
            "max_replicas": policy.max_replicas,
            "target_ongoing_requests": float(f"{ongoing * working:.4g}"),
            "look_back_period_s": WINDOW_S,
            "upscale_delay_s": SYNC_S,
            "downscale_delay_s": policy.cool_down_s,
        },
    }
    return {"applications": [{"name": policy.deployment, "import_path": policy.ray_app, "deployments": [deployment]}]}
