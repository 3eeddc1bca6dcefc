"""python -m benchmarks.real_gpus: the twin beside LLMServingSim's runs, and the routers beside llm-d's tables."""

from benchmarks.publish import publish, table
from replayer.core.units import format_number as number
from tests.support import gpu_data


def twins() -> None:
    rows = []
    for name in gpu_data.REAL_RUNS:
        measured, predicted = gpu_data.predict_second_half(name)
        cells = [f"{predicted[key] / ms - 1:+.1%} of {number(ms)} ms" for key, ms in measured.items()]
        rows.append([", ".join(name.split("/")[::-1]), *cells])
    publish("real-twins", table(["Run", *measured], rows))


def routers() -> None:
    rows = []
    for name in gpu_data.LLM_D:
        published = gpu_data.llm_d_published(name)
        for policy, router in ((policy, router) for policy, router in gpu_data.POLICIES.items() if policy in published):
            sides = published[policy], gpu_data.llm_d_simulated(name, router)
            rates = [number(rate) if (rate := gpu_data.breaking_rate(each)) else "never" for each in sides]
            rows.append([name, f"{policy}, as `{router}`", *rates, *(f"{number(each[max(each)])} s" for each in sides)])
    head = ["Table", "Policy", "Breaks at, published", "Simulated", "Mean TTFT at the top rate, published", "Simulated"]
    publish("llm-d", table(head, rows))


if __name__ == "__main__":
    twins()
    routers()
