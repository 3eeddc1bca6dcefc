"""python -m benchmarks.diagnosis: how often a simulated bottleneck is named."""

from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks.publish import publish, table
from tests.support.bottlenecks import bottlenecks, named

if __name__ == "__main__":
    cases = [(limit, keys, 10 * size) for size in (1, 2, 3) for limit, keys in bottlenecks(size)]
    with ProcessPoolExecutor() as pool:
        found = np.array(list(pool.map(named, *list(zip(*cases, strict=True))[1:])))
    built = np.array([case[0] for case in cases])
    print(*(f"{case[::2]} {pair}" for case, pair in zip(cases, found, strict=True) if set(pair) - {case[0], "unknown"}))
    rows = []
    for name in [*dict.fromkeys(built.tolist()), "All"]:
        own = (built == name) | (name == "All")
        full, blind = found[own].T
        counts = own, full == built[own], blind == built[own], blind == "unknown"
        rows.append([name, *(str(each.sum()) for each in counts)])
    head = ["Built", "Searches", "Named rightly", "Rightly, from the client's times alone", "Cannot tell, likewise"]
    publish("diagnosis", table(head, rows))
