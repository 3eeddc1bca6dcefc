import numpy as np
import pandas as pd

from replayer.core.settings import Replica, Timing
from replayer.core.tables import LABELS, Plan
from replayer.simulator.hardware import configure


def clockwork(step_ms=10, **replica):
    """A replica whose every step takes the same time, whatever is in it."""
    timing = Timing(**dict.fromkeys(Timing.__struct_fields__, 1e-6) | {"overhead_ms": step_ms})
    return configure(Replica(timing=timing, **replica))


def plan_of(due_s, input_tokens, output_tokens, tenant="a", duration_s=None, **fields):
    rows = pd.DataFrame(
        {"due_s": np.asarray(due_s, float), "input_tokens": input_tokens, "output_tokens": output_tokens}
    )
    rows = rows.assign(stream=True, **dict.fromkeys(("client", *LABELS), tenant))
    rows = rows.astype(dict.fromkeys(("client", *LABELS), "category"))
    return Plan(rows, duration_s or float(max(due_s)), **fields)
