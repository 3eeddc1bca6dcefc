"""python -m benchmarks.drift: false alarms and power on seeded series."""

from typing import Any

import numpy as np

from benchmarks.publish import publish, table
from replayer.core.history import Series
from replayer.traffic.drift import watch
from replayer.traffic.drift.changes import find_changes
from tests.support.series import WEEK, traffic

SERIES = 200


def offline(name: str, weeks: int, noise: float, **options: Any) -> list[str]:
    dated, alarms, found, held = options.pop("dated", True), 0, 0, 0
    for seed in range(SERIES):
        alarms += bool(find_changes(traffic(seed, weeks, noise, dated=dated), **options).changes)
        start = int(np.random.default_rng(seed).integers(WEEK, (weeks - 1) * WEEK + 1))
        shifted = traffic(seed + SERIES, weeks, noise, range(start, start + WEEK), dated=dated)
        rises = [
            c for c in find_changes(shifted, **options).changes if c.after > c.before and abs(c.index - start) <= 48
        ]
        found, held = found + bool(rises), held + any(c.interval[0] <= start <= c.interval[1] for c in rises)
    nominal = 1 - options.get("confidence", 0.9)
    return [name, *(f"{share:.1%}" for share in (nominal, alarms / SERIES, found / SERIES, held / max(found, 1)))]


def online(kind: watch.Kind) -> list[str]:
    alarms, delays = 0, []
    for seed in range(SERIES):
        calm, shifted = (traffic(seed, 12, shifted=hours) for hours in (range(0), range(8 * WEEK, 12 * WEEK)))
        assert calm.unix_s is not None
        began = watch.begin(Series(calm.name, calm.values[: 8 * WEEK], calm.unix_s[: 8 * WEEK]), kind, 720, 0.1)
        alarms += len(watch.update(began, calm)[2])
        delays.append(next((alarm.index - 8 * WEEK + 1 for alarm in watch.update(began, shifted)[2]), 4 * WEEK))
    return [
        kind,
        f"{SERIES * 28 / max(alarms, 1):.0f} days",
        f"{np.median(delays):.0f} h",
        f"{np.percentile(delays, 90):.0f} h",
    ]


if __name__ == "__main__":
    rows = [
        offline("8 weeks, 5% noise", 8, 0.05),
        offline("The same at `--confidence 0.95`", 8, 0.05, confidence=0.95),
        offline("The same with no dates", 8, 0.05, dated=False),
        offline("4 weeks, 5% noise", 4, 0.05),
        offline("8 weeks, 4% noise", 8, 0.04),
        offline("8 weeks, 10% noise", 8, 0.1),
    ]
    publish("offline", table(["Series", "Nominal", "False alarms", "Shift found", "Interval holds its start"], rows))
    head = ["`--method`", "Between false alarms", "Median delay", "90th percentile"]
    publish("online", table(head, [online("online"), online("window")]))
