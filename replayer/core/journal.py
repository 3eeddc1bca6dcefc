"""The file that rows go to while a run lasts. Whatever stops the writer, every whole record can be read."""

import math
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from replayer.core.outcome import Outcome
from replayer.core.tables import RunInfo

_LENGTH = struct.Struct("<I")
_INFO_BYTES = 1024  # kept free at the start, so that a run can say how it ended even on a full disk
_MOST_RECORD_BYTES = 1 << 26
_BATCH_BYTES = 1 << 20
_encode = msgspec.msgpack.Encoder().encode


class Row(msgspec.Struct, array_like=True, gc=False):
    """OBSERVED for one request. Stored by position, so new fields go at the end."""

    request_id: int
    url_index: int | None = None
    sent_s: float | None = None
    first_token_s: float | None = None
    first_answer_s: float | None = None
    end_s: float = math.nan
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    chunks: int | None = None
    status: int | None = None
    outcome: str = Outcome.UNFINISHED.value
    error: str | None = None
    queue_s: float | None = None
    max_gap_s: float | None = None
    connect_s: float | None = None
    read_lag_s: float | None = None
    stall_s: float | None = None
    stalls: int | None = None
    gaps_us: bytes = b""  # little-endian uint32
    due_s: float | None = None  # for a request that waited on another
    attempts: int | None = 1
    prefill_s: float | None = None
    decode_s: float | None = None
    worker: int = 0
    tokens_at_first: int | None = None
    draft_tokens: int | None = None
    accepted_tokens: int | None = None
    replica: str | None = None
    lag_s: float | None = None


def packed(row: Row) -> bytes:
    record = _encode(row)
    return _LENGTH.pack(len(record)) + record


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("xb", buffering=0)
        self._pending = bytearray(b" " * _INFO_BYTES)

    def append(self, records: bytes) -> None:
        """Any number of rows, each `packed`."""
        self._pending += records

    def flush(self) -> bool:
        """False if the disk would not take it all. The rest is kept for the next try."""
        with suppress(OSError):
            while self._pending:
                del self._pending[: self._file.write(self._pending)]
        return not self._pending

    def seal(self, info: RunInfo) -> None:
        """Record how the run ended. No row can follow."""
        self._pending.clear()
        self.close()
        if len(msgspec.json.encode(info)) > _INFO_BYTES:
            info = msgspec.structs.replace(info, workers=(), urls=())
        with suppress(OSError), self._path.open("r+b") as file:  # failing that, the run reads back as killed
            file.write(msgspec.json.encode(info).ljust(_INFO_BYTES))

    def close(self) -> None:
        self.flush()
        self._file.close()


def read_info(path: Path) -> RunInfo | None:
    """None unless the journal was sealed."""
    with path.open("rb") as file, suppress(msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(file.read(_INFO_BYTES), type=RunInfo)
    return None


def read_journal(path: Path) -> Iterator[list[Row]]:
    """The rows in batches, up to the first record that was cut short."""
    decode = msgspec.msgpack.Decoder(Row).decode
    batch: list[Row] = []
    size = 0
    with path.open("rb") as file:
        file.seek(_INFO_BYTES)
        while len(head := file.read(_LENGTH.size)) == _LENGTH.size:
            record = file.read(min(_LENGTH.unpack(head)[0], _MOST_RECORD_BYTES))
            try:
                batch.append(decode(record))
            except (msgspec.DecodeError, UnicodeDecodeError):
                break
            if (size := size + len(record)) > _BATCH_BYTES:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch
