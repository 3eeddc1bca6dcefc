"""The times that an SLO or a gate can judge."""

LATENCIES = ("ttft", "itl", "tpot", "e2e", "queue")
LIVE = ("final", "lag")  # of live audio
TIMES = (*LATENCIES, "task", *LIVE)
