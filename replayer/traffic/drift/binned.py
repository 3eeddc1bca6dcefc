"""A trace or a history as rates at equal steps, and the series that can be read from those."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from replayer.core.errors import InputError, suggest
from replayer.core.history import History, Series
from replayer.core.tables import Flags, Floats, Trace
from replayer.core.units import DAY_S, format_duration

# What `--value` may name in traffic: its title, and the columns to add up above and below the line.
VALUES = {
    "rate": ("requests/s", ["requests"], []),
    "tokens": ("tokens/s", ["input_tokens", "output_tokens"], []),
    "input-length": ("mean prompt length", ["input_tokens"], ["requests"]),
    "output-length": ("mean answer length", ["output_tokens"], ["requests"]),
    "long-share": ("share of long requests", ["long"], ["requests"]),
    "tenant-share": ("share of requests", ["tenant_requests"], ["requests"]),
}
_STEPS_S = (1, 5, 10, 30, 60, 300, 900, 3600, 6 * 3600, 86_400)
_MOST_STEPS = 2_000_000


@dataclass(frozen=True)
class Binned:
    rates: pd.DataFrame  # each column is per second
    start_s: float  # Unix time, if `dated`
    step_s: float
    dated: bool
    tenant: str | None
    notes: tuple[str, ...]
    long_prompt: int | None = None

    @property
    def times_s(self) -> Floats:
        return self.start_s + self.step_s * np.arange(len(self.rates), dtype=float)

    def series(self, value: str) -> Series:
        title, above, below = VALUES[value]
        if value == "tenant-share" and not self.tenant:
            raise InputError("--value tenant-share needs --tenant NAME.")
        if not set(above) <= set(self.rates):
            advice = "Choose another --value, name one --dialect if there are several, or use a trace."
            raise InputError(f"This history cannot give {value}: it lacks the counters for it. {advice}")
        values = self.rates[above].sum(axis=1, skipna=False)
        if below:
            values /= self.rates[below[0]].where(self.rates[below[0]] > 0)
        title += {"tenant-share": f" from {self.tenant}", "long-share": f" (over {self.long_prompt} tokens)"}.get(
            value, ""
        )
        if self.dated:
            time_form = " %H:%M:%S" if self.step_s < 60 else " %H:%M"
            form = "%Y-%m-%d" if self.step_s >= DAY_S else f"%Y-%m-%d{time_form}"
            labels = tuple(pd.to_datetime(self.times_s, unit="s").strftime(form))
        else:
            labels = tuple(format_duration(seconds) if seconds else "0 s" for seconds in self.times_s)
        return Series(title, values.to_numpy(float), self.times_s, labels, self.notes)


def of_tenant(trace: Trace, tenant: str) -> Flags:
    known = trace.rows["tenant"].cat.categories.tolist() if "tenant" in trace.rows else []
    if tenant not in known:
        advice = suggest(tenant, known[:50]) if known else "It has no tenant column: name one with --column."
        raise InputError(f"{trace.source} has no tenant {tenant!r}. {advice}")
    return (trace.rows["tenant"] == tenant).to_numpy()


def bin_trace(trace: Trace, step_s: float | None, tenant: str | None, long_prompt: int | None = None) -> Binned:
    """Only whole steps, since part of one would look like a fall in traffic."""
    rows, zero_s = trace.rows, trace.start_unix_s or 0.0
    fitting = (
        s for s in _STEPS_S if s * len(rows) >= 10 * trace.duration_s and (s >= 3600 or trace.duration_s <= 700 * s)
    )
    step_s = step_s or next(fitting, _STEPS_S[-1])
    start_s = np.ceil(zero_s / step_s - 0.02) * step_s
    count = int((zero_s + trace.duration_s - start_s) / step_s + 0.02)
    if not 1 <= count <= _MOST_STEPS:
        raise InputError(
            f"{trace.source} lasts {format_duration(trace.duration_s)}, which is {max(count, 0):,} steps of "
            f"{format_duration(step_s)}. Choose another --step, or a longer trace."
        )
    inputs, outputs = rows["input_tokens"].to_numpy(), rows["output_tokens"].to_numpy()
    long_prompt = long_prompt or int(np.percentile(inputs, 90))
    weights = {"requests": None, "input_tokens": inputs, "output_tokens": outputs, "long": inputs > long_prompt}
    if tenant:
        own = of_tenant(trace, tenant)
        weights |= {"tenant_requests": own, "tenant_tokens": own * (inputs + outputs)}
    bins = (np.floor((rows["arrival_s"].to_numpy() + (zero_s - start_s)) / step_s).astype(np.int64) + 1).clip(min=0)
    rates = {name: np.bincount(bins, each, count + 1)[1 : count + 1] / step_s for name, each in weights.items()}
    dated = trace.start_unix_s is not None
    return Binned(pd.DataFrame(rates), float(start_s), step_s, dated, tenant, trace.notes, long_prompt)


def bin_history(history: History, tenant: str | None) -> Binned:
    rates = {name: frame.sum(axis=1, min_count=1) for name, frame in history.rates.items()}
    if tenant:
        known = [str(name) for name in history.rates["requests"].columns]
        if tenant not in known:
            advice = suggest(tenant, known[:50]) if history.label else "Name the label that holds tenants with --by."
            raise InputError(f"The history has no {history.label or 'tenant'} {tenant!r}. {advice}")
        # A tenant has no series until its first request.
        own = {
            name: frame.get(tenant, 0 * rates[name]).fillna(0 * rates[name]) for name, frame in history.rates.items()
        }
        rates["tenant_requests"] = own["requests"]
        if "input_tokens" in own and "output_tokens" in own:
            rates["tenant_tokens"] = own["input_tokens"] + own["output_tokens"]
    frame = pd.DataFrame(rates).reset_index(drop=True)
    return Binned(frame, history.start_unix_s - history.step_s, history.step_s, True, tenant, history.notes)
