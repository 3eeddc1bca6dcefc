"""Trace files: reading recorded requests, and writing planned ones."""

from replayer.traces.read import read_lengths, read_trace
from replayer.traces.reading import Reading
from replayer.traces.series import read_series
from replayer.traces.text import read_text
from replayer.traces.write import write_footprints

__all__ = ["Reading", "read_lengths", "read_series", "read_text", "read_trace", "write_footprints"]
