"""What `profile` and `drift` read, from their keyword arguments."""

from replayer.traces import Reading, read_series
from replayer.traffic.inputs import query_history, reading_keys
from replayer.traffic.options import DRIFT, PrometheusOptions


def load_history(**options):
    return query_history(DRIFT.given(options).read(PrometheusOptions))


def load_series(file, value=None, **options):
    return read_series(file, value, Reading(**reading_keys(DRIFT.given(options))))
