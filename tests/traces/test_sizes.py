"""Small files that unpack to gigabytes, and lines without an end."""

import gzip
import resource
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from replayer.core.errors import InputError
from replayer.traces.peers import read_benchmark
from replayer.traffic.inputs import load_trace
from replayer.traffic.profile.inputs import read_events
from replayer.workload.request_files import read_texts
from tests.helpers import command
from tests.inputs import load_series

HEADER = b"timestamp_ms,input_tokens,output_tokens\n"
READERS = [load_trace, load_series, read_events, read_texts, read_benchmark]


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("codec", ["gzip", "zstd"])
def test_every_reader_stops_unpacking(tmp_path, monkeypatch, read, codec):
    monkeypatch.setattr("replayer.traces.text.ANY_RATIO_BYTES", 2**20)
    (tmp_path / "file").write_bytes(pa.compress(b'{"text": "a"}\n' * 2**20, codec, asbytes=True) * 100)
    with pytest.raises(InputError, match="times its size"):
        read(tmp_path / "file")


@pytest.mark.parametrize("read", READERS)
def test_every_reader_stops_at_a_long_line(tmp_path, read):
    (tmp_path / "file").write_bytes(HEADER + b"1," * 17 * 2**20)
    with pytest.raises(InputError, match="a line of over 32 MiB"):
        read(tmp_path / "file")


def test_a_real_trace_may_unpack_to_any_size(tmp_path, monkeypatch):
    monkeypatch.setattr("replayer.traces.text.ANY_RATIO_BYTES", 1000)
    row = '{{"timestamp_ms": {}, "input_tokens": 1000, "output_tokens": 100, "model": "one-model"}}\n'
    for codec in "gzip", "zstd":
        (tmp_path / codec).write_bytes(
            pa.compress("".join(map(row.format, range(50_000))).encode(), codec, asbytes=True)
        )
        assert len(load_trace(tmp_path / codec).rows) == 50_000


def test_parquet_of_one_row_repeated(tmp_path, monkeypatch):
    monkeypatch.setattr("replayer.traces.text.ANY_RATIO_BYTES", 2**20)
    pq.write_table(pa.table(dict.fromkeys(("t", "in", "out"), np.ones(10**6, np.int8))), tmp_path / "file")
    with pytest.raises(InputError, match="times its size"):
        load_trace(tmp_path / "file")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_gigabytes_are_refused_under_a_cap_on_memory(tmp_path):
    (tmp_path / "day.gz").write_bytes(gzip.compress(HEADER) + gzip.compress(b"0,1,1\n" * 2**20) * 1000)
    done = command(
        "profile", tmp_path / "day.gz", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**31,) * 2)
    )
    assert (done.returncode, "unpacks to over 256 MiB" in done.stderr) == (2, True), done.stderr
