"""python -m benchmarks.silicon [fit]: the presets beside aiconfigurator's measurements of real GPUs.

`fit` prints the constants of `Efficiency`, from the rows of three models. Without it, every row is predicted.
"""

import sys
from collections.abc import Sequence

import numpy as np
from scipy.optimize import least_squares

from benchmarks.publish import publish, table
from replayer.core.settings import Replica
from replayer.core.tables import Floats
from replayer.simulator.hardware import configure
from replayer.simulator.roofline import Efficiency
from tests.support.gpu_data import FITTED_MODELS, SiliconRow, silicon_errors, silicon_rows

_ROWS_FOR_EACH_MODEL = 50
# The three are large. GPUStack's token gap for one user holds the constants to a small model too.
_SMALL, _SMALL_GAP_MS = Replica(model="qwen3-8b"), 7.23
_SHARES = ("memory", "kv_memory", "compute", "expert_compute", "attention_compute", "link", "blackwell_compute")


def ratios(rows: Sequence[SiliconRow], efficiency: Efficiency) -> Floats:
    return np.array([silicon_errors(row, efficiency) for row in rows])


def fit() -> Efficiency:
    """Each model weighs the same. A weak pull towards the present constants holds those that the rows say little of."""
    random, rows, start = np.random.default_rng(0), list[SiliconRow](), np.array(Efficiency())
    for model in FITTED_MODELS:
        own = [row for row in silicon_rows() if row.model == model and row.users <= 64]
        rows += [own[i] for i in random.choice(len(own), _ROWS_FOR_EACH_MODEL, replace=False)]

    def residuals(factors: Floats) -> Floats:
        efficiency = Efficiency(*(start * factors).tolist())
        logs, small = np.log(ratios(rows, efficiency)).clip(-2, 2), configure(_SMALL, efficiency).roofline
        gap = np.log(1000 * (small.batch_s(1, 1) + small.attention_s(1, 350)) / _SMALL_GAP_MS)
        return np.concatenate([(logs * [0.6, 1]).ravel(), [gap] * 25, 0.1 * np.log(factors)])

    highest = [1.001 / value if name in _SHARES else 10 for name, value in Efficiency()._asdict().items()]
    found = least_squares(
        residuals, np.ones(len(start)), bounds=(0.05, highest), diff_step=0.03, loss="soft_l1", f_scale=0.05, max_nfev=7
    )
    return Efficiency(*(float(f"{value:.2g}") for value in start * found.x))


def report() -> None:
    rows = silicon_rows()
    found, models = ratios(rows, Efficiency()), np.array([row.model for row in rows])
    errors = np.abs(found - 1)
    fitted, gpus = np.isin(models, FITTED_MODELS), np.array([row.replica.gpu for row in rows])
    groups = {"**The four models that were not fitted**": ~fitted}
    groups |= {model.partition("/")[2]: models == model for model in sorted(set(models[~fitted]))}
    groups |= {f"Those four, on `{gpu}`": ~fitted & (gpus == gpu) for gpu in sorted(set(gpus[~fitted]))}
    groups["The three models that were fitted"] = fitted
    lines = [
        [name, str(own.sum())]
        + [f"{np.percentile(errors[own, side], p, method='inverted_cdf'):.0%}" for side in (1, 0) for p in (50, 90)]
        for name, own in groups.items()
    ]
    print(
        "TTFT_FACTOR, TPOT_FACTOR:",
        np.percentile(np.fmax(found, 1 / found)[~fitted], 90, axis=0, method="inverted_cdf"),
    )
    publish(
        "silicon", table(["Error", "Rows", "TPOT, median", "90th percentile", "TTFT, median", "90th percentile"], lines)
    )


if __name__ == "__main__":
    print(fit()) if sys.argv[1:] else report()
