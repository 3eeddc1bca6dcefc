"""Whether the generator's own lag leaves a run worth believing."""

import numpy as np

from replayer.analysis.samples import Columns
from replayer.core.outcome import Outcome
from replayer.core.tables import Flags, Floats, Run
from replayer.core.units import format_duration

MATERIAL_LAG_S = 0.025
REMEDY = "Free a core, add workers (--workers N, or --ray for more machines), or lower the load"
# Requests that were held up reach the server together, and their queue outlasts the stall. It is taken to clear as
# that of a server with a quarter of its time to spare.
_CLEARING = 0.25
_MOST_IDLE = 0.05


def remedy(run: Run) -> str:
    if run.info.imported:  # our workers cannot mend another tool's lag
        return "The lag is the other tool's: play this result's trace.jsonl with `replayer run`"
    return REMEDY


def _idle_share(columns: Columns) -> float:
    """Of the users' time. Each worker has a fixed share of a closed loop, and its last answer ends its users' work."""
    info, ok = columns.run.info, columns.ok
    if not info.concurrency or len(info.workers) < 2 or info.ending != "complete" or not ok.any():
        return 0.0
    rows = columns.run.rows  # with the tail, which keeps a worker's users busy past its measured requests
    ends_s = rows["end_s"].groupby(rows["worker"]).max()
    shares = np.array([info.workers[number].requests for number in ends_s.index]) / len(rows)
    last_s = float(columns.due_s[columns.played].max())
    return float((last_s - ends_s.to_numpy()).clip(min=0) @ shares / last_s) if last_s > 0 else 0.0


class Lag:
    """Seconds for each request. Waiting for a connection is the network's or the server's doing, and is left out."""

    def __init__(self, columns: Columns) -> None:
        self._columns, self.remedy = columns, remedy(columns.run)
        self.send_s: Floats = np.nan_to_num(columns.since_due("sent_s") - columns["connect_s"]).clip(min=0)
        self.read_s: Floats = np.nan_to_num(columns["read_lag_s"])

    def may_have_added_s(self, metric: str) -> Floats:
        """The most that the generator can have added to each request's figure."""
        columns = self._columns
        if metric == "tpot":
            return self.read_s / np.fmax(columns.tokens_after_first, 1)
        fading = _CLEARING * columns.due_s
        bunching_s: Floats = np.maximum.accumulate(self.send_s + fading) - fading
        return bunching_s if metric == "queue" else bunching_s + self.read_s

    def may_have_failed(self) -> Flags:
        """The timeouts that our lag shortened, and the refusals of requests that it sent in a bunch."""
        columns = self._columns
        if not columns.failed.any():
            return columns.failed
        lagged = self.may_have_added_s("e2e") > np.fmax(4 * MATERIAL_LAG_S, columns.since_due("end_s") / 10)
        return lagged & (columns.ended_as(Outcome.TIMEOUT) | columns.refused())

    def spoils_figures(self) -> str | None:
        """The rule for a run with no SLO."""
        columns = self._columns
        lags_s = np.sort((self.send_s + self.read_s)[~columns.not_sent])
        if len(lags_s) < 2:
            return None
        lag_s = min(float(np.percentile(lags_s, 99)), lags_s[-2])  # one late request never voids a run
        waits_s = columns.measured("ttft" if columns.stream.any() else "e2e")[columns.ok]
        waits_s = waits_s[~np.isnan(waits_s)]
        if lag_s > MATERIAL_LAG_S and (not len(waits_s) or lag_s > np.percentile(waits_s, 99) / 10):
            return f"The generator's own p99 lag of {format_duration(lag_s)} distorts the latencies. {self.remedy}."
        return None

    def spoils_load(self) -> str | None:
        """Faults after which the server was not given the planned load, so that no verdict stands."""
        columns = self._columns
        if columns.run.info.ending == "worker_lost":
            workers = enumerate(columns.run.info.workers)
            lost = [f"Worker {number} ({each.host}) was lost: {each.lost}." for number, each in workers if each.lost]
            return f"{' '.join(lost[:3]) or 'A worker was lost.'} The run was stopped, and delivered rows are kept."
        if starved := int(columns.ended_as(Outcome.CLIENT_LIMIT).sum()):
            return (
                f"The generator ran out of file descriptors or ports for {starved:,} requests, which is no fault of "
                "the server. Raise the hard limit (ulimit -Hn) or widen net.ipv4.ip_local_port_range."
            )
        if stalled := int(columns.ended_as(Outcome.CLIENT_STALL).sum()):
            return (
                f"The generator was stalled until {stalled:,} requests had timed out, which is no fault of the server. "
                "Run it again on a machine that is neither busy nor suspended."
            )
        if (idle := _idle_share(columns)) > _MOST_IDLE:
            return (
                f"Some workers ran out of requests early, which left the closed loop {idle:.0%} short of its users. "
                "Use fewer workers, or more requests."
            )
        return None

    def eased_load(self) -> str | None:
        """A generator that is behind most of the time smooths the load, so a pass proves nothing."""
        sent = self.send_s[~self._columns.not_sent]
        if len(sent) and (lag_s := float(np.median(sent))) > 4 * MATERIAL_LAG_S:
            return f"The generator sent half of its requests over {format_duration(lag_s)} late. {self.remedy}."
        return None
