"""The file that rows go to while a run lasts. Whatever stops the writer, every whole record can be read."""

import struct
from collections.abc import Iterator
from pathlib import Path

import msgspec

_LENGTH = struct.Struct("<I")
_BATCH_BYTES = 1 << 20


class Row(msgspec.Struct, array_like=True, gc=False):
    """OBSERVED for one request. Stored by position, so new fields go at the end, with a default."""

    request_id: int
    url_index: int
    sent_s: float | None
    first_token_s: float | None
    first_answer_s: float | None
    end_s: float
    prompt_tokens: int | None
    completion_tokens: int | None
    cached_tokens: int | None
    chunks: int
    status: int | None
    outcome: str
    error: str | None
    queue_s: float | None
    max_gap_s: float | None
    connect_s: float
    read_lag_s: float
    stall_s: float
    stalls: int
    gaps_us: bytes  # little-endian uint32


class Journal:
    def __init__(self, path: Path) -> None:
        self.error: OSError | None = None
        self._file = path.open("xb", buffering=0)
        self._pending = bytearray()
        self._encode = msgspec.msgpack.Encoder().encode

    def append(self, row: Row) -> None:
        record = self._encode(row)
        self._pending += _LENGTH.pack(len(record)) + record

    def flush(self) -> bool:
        """False if the disk would not take it all. The rest is kept for the next try."""
        try:
            while self._pending:
                del self._pending[: self._file.write(self._pending)]
        except OSError as error:
            self.error = error
        return not self._pending

    def close(self) -> bool:
        with self._file:
            return self.flush()


def read_journal(path: Path) -> Iterator[list[Row]]:
    """The rows in batches, up to the first record that was cut short."""
    decode = msgspec.msgpack.Decoder(Row).decode
    batch: list[Row] = []
    size = 0
    with path.open("rb") as file:
        while len(head := file.read(_LENGTH.size)) == _LENGTH.size:
            record = file.read(_LENGTH.unpack(head)[0])
            try:
                batch.append(decode(record))
            except msgspec.DecodeError:
                break
            if (size := size + len(record)) > _BATCH_BYTES:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch
