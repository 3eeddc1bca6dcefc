"""The flags that read traffic from Prometheus in place of a file."""

from replayer.cli.options import flag

HISTORY = (
    flag("prometheus", str, "URL", "Read rates from this Prometheus, in place of a file."),
    flag("query", str, "PROMQL", "A counter of requests, or any rate. Default: vLLM's, TGI's or SGLang's counters."),
    flag("by", str, "LABEL", "Split the rates by this label, such as model_name."),
    flag("start", str, "TIME", "2026-03-01, 2026-03-01T09:00+01:00, Unix seconds, or 30d (ago). Default: 7 days."),
    flag("end", str, "TIME", "Written as --start is. Default: now."),
    flag("step", str, "DURATION", "The time between points, such as 5m. Default: from the data."),
    flag("selector", str, "MATCHERS", "Only the counters with these labels, such as namespace=prod."),
    flag("dialect", str, "vllm|tgi|sglang", "Whose counters to read. Default: all that are there."),
    flag("prometheus_key_env", str, "NAME", "The variable with a bearer token, or the password of the URL's user."),
    flag("prometheus_header", list[str], "'NAME: VALUE'", "Sent with every query, such as X-Scope-OrgID. Repeatable."),
    flag("prometheus_ca_file", str, "FILE", "A private certificate authority to trust."),
)
