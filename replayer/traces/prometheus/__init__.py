"""Traffic as Prometheus recorded it."""
