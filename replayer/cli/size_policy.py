"""The flags of `size` that shape its scaling policy."""

from replayer.cli.options import flag

AUTOSCALE = (
    flag("cold_start", str, "DURATION", "From asking for a replica until it serves. Default: as measured, or 5m."),
    flag("cool_down", str, "DURATION", "How long load must stay low before replicas go. Default: 10m to 30m."),
    flag("warm_pool", int, "N", "Replicas kept running ahead of the load. Default: from how fast demand rises."),
    flag("min_replicas", int, "N", "The fewest replicas. Default: one, the spare and the warm pool."),
    flag("max_replicas", int, "N", "The most replicas. Default: the fixed fleet's."),
    flag("deployment", str, "NAME", "The Deployment to scale. Default: llm."),
    flag("namespace", str, "NAME", "Its Kubernetes namespace. Default: default."),
    flag("prometheus_address", str, "URL", "Where KEDA finds Prometheus. It is only written into KEDA's file."),
    flag("selector", str, "MATCHERS", "The labels of the fleet's series, such as job=vllm. Default: its pods'."),
    flag("dialect", str, "vllm|sglang|tgi|llamacpp", "Whose metrics to use. Default: the measured server's."),
    flag("ray_app", str, "MODULE:APP", "The import path in Ray Serve's file. Default: serve_llm:app."),
)
