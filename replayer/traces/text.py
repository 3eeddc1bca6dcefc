"""From the bytes of a file to its text, however it was compressed or encoded."""

import codecs
import gzip
import io
import math
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa

from replayer.core.errors import InputError
from replayer.traces.sources import Source

MAX_TEXT_BYTES = 16 * 2**20
BLOCK_CHARS = 4 * 2**20
MAX_LINE_BYTES = 32 * 2**20
MAX_JSON_LINE_BYTES = 512 * 2**20  # programs write a whole document on one line
# Logs shrink by 3 to 50 times. One row repeated shrinks by hundreds with gzip, and by thousands with the others.
MAX_RATIOS = {"gzip": 100, "zip": 100, "zstd": 1000, "Parquet": 1000}
ANY_RATIO_BYTES = 256 * 2**20

_UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_PACKED = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel workbook. Save it as xlsx or CSV",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
    b"BZh9": "compressed with bzip2. Unpack it first",
}
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
# Any bytes decode as cp1252, so other code pages are told by what Western text lacks: long runs
# of non-ASCII bytes, unassigned bytes, and a symbol or a capital in the middle of a word.
_NOT_WESTERN = re.compile(
    rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]|[a-z][\x82-\x8c\x8e\xa1-\xac\xaf-\xb3\xb8-\xde][a-z]"
)
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd opens with a frame to skip


class _Zstd(io.RawIOBase):
    """Arrow unpacks only forwards, so going back starts over."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._start()

    def _start(self) -> None:
        self.packed, self.at = pa.OSFile(bytes(self.path)), 0
        self.stream = pa.CompressedInputStream(self.packed, "zstd")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count: int = self.stream.readinto(buffer)
        except OSError:
            raise EOFError from None
        self.at += count
        return count

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        goal = offset + self.at if whence == io.SEEK_CUR else offset
        if goal < self.at:
            self._start()
        while self.at < goal and self.read(min(goal - self.at, BLOCK_CHARS)):
            pass
        return self.at


def read_text(path: str | Path) -> str:
    """The text of a file of at most MAX_TEXT_BYTES once unpacked, with every line end as a newline."""
    with open_bytes(Path(path)) as file:
        data = file.read(MAX_TEXT_BYTES + 1)
        if len(data) > MAX_TEXT_BYTES:
            raise InputError(f"{path} is over {MAX_TEXT_BYTES // 2**20} MiB, the limit for a file that is read whole.")
        with as_text(io.BytesIO(data), Path(path), newline=None) as text:
            return text.read()


@contextmanager
def open_bytes(source: Path | Source, *, head_only: bool = False) -> Iterator[io.BufferedIOBase]:
    """The file's content, unpacked if it is gzip or zstd. A failure to read or decode it becomes an InputError."""
    path, packing = str(source), "gzip"
    place = source.path if isinstance(source, Source) else source
    try:
        if place.is_dir():
            raise InputError(f"{path} is a folder. Name one file in it.")
        with place.open("rb") as file:
            content: io.BufferedIOBase = file
            packed_bytes = file.tell
            if (magic := file.peek(4)).startswith(_ZSTD):
                packing, zstd = "zstd", _Zstd(place)
                content, packed_bytes = io.BufferedReader(zstd, 2**16), zstd.packed.tell
            elif magic.startswith(b"\x1f\x8b"):
                content = gzip.GzipFile(fileobj=file)
            if place.is_file() and not head_only and not magic.startswith((b"PAR1", b"PK\x03\x04")):
                _require_bounded(content, packed_bytes, packing, path)
            yield content
    except MemoryError:
        raise InputError(f"{path} does not fit in memory. Use a part of it, or give the program more memory.") from None
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path} is a {packing} file that is damaged or cut short. Copy it again.") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not valid {error.encoding} ({error.reason}). Save it again as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None


def _require_bounded(content: io.BufferedIOBase, packed_bytes: Callable[[], int], packing: str, path: str) -> None:
    """One pass that keeps nothing, before any parser holds the file or a line of it."""
    size = line_start = most = 0
    while block := content.read(2**20):
        if not most:
            is_json = block.lstrip(b" \t\r\n\0\xef\xbb\xbf\xff\xfe").startswith((b"{", b"["))
            most = MAX_JSON_LINE_BYTES if is_json else MAX_LINE_BYTES
        if (end := block.rfind(b"\n")) >= 0 or (end := block.rfind(b"\r")) >= 0:
            line_start = size + end
        size += len(block)
        require_likely_ratio(path, size, packed_bytes(), packing)
        if size - line_start > most:
            raise InputError(
                f"{path} has a line of over {most // 2**20} MiB, the limit for one line. "
                "Check that it is the right file, and write one record per line."
            )
    content.seek(0)


def require_likely_ratio(source: str | Source, unpacked_bytes: int, packed_bytes: int, packing: str) -> None:
    if unpacked_bytes > max(ANY_RATIO_BYTES, MAX_RATIOS[packing] * packed_bytes):
        raise InputError(
            f"{source} unpacks to over {ANY_RATIO_BYTES // 2**20} MiB and over {MAX_RATIOS[packing]:,} times its size, "
            f"the limit for {packing}. If it really is that large, save it as uncompressed text first."
        )


def as_text(file: io.BufferedIOBase, path: Path | Source, newline: str | None = "") -> io.TextIOWrapper:
    file.seek(0)
    encoding = _encoding(file, path)
    file.seek(0)
    return io.TextIOWrapper(file, encoding, newline=newline)  # type: ignore[arg-type]  # it needs no `name`


def blocks(file: TextIO) -> Iterator[str]:
    """The rest of the file in runs of whole lines, so that one untidy line slows only its own block."""
    while block := file.read(BLOCK_CHARS):
        yield block + file.readline()


def count_line_ends(data: bytes) -> int:
    """LF, CRLF and lone CR. NumPy counts several times faster than bytes.count."""
    codes = np.frombuffer(data, np.uint8)
    ends = codes == ord("\n")
    if b"\r" in data:
        ends |= (codes == ord("\r")) & ~np.append(ends[1:], False)
    return int(np.count_nonzero(ends))


def _encoding(file: io.BufferedIOBase, path: Path | Source) -> str:
    head = file.read(4096)
    for magic, kind in _PACKED.items():
        if head.startswith(magic):
            raise InputError(f"{path} is {kind}.")
    if not head.startswith((codecs.BOM_LE, codecs.BOM_BE)) and not _is_binary(head):
        return _utf8_or_cp1252(file, path)
    from charset_normalizer import from_bytes

    # It is UTF-16, UTF-32 or binary. The sample ends at a zero byte, so as not to split a character.
    sample = head[: head.rfind(b"\0") // 2 * 2 + 2] or head
    match = from_bytes(sample, cp_isolation=_UNICODE, threshold=math.inf).best()  # tables fail its test for prose
    if not match or _is_binary(match.output()):
        raise InputError(f"{path} holds binary data, not text. Check that it is the right file.")
    return match.encoding.replace("_", "-")


def _is_binary(data: bytes) -> bool:
    return len(_CONTROL.findall(data)) > len(data) / 20


def _utf8_or_cp1252(file: io.BufferedIOBase, path: Path | Source) -> str:
    """A trace has too few words to guess a code page from, and its only accent may be in its last row."""

    def chunks() -> Iterator[bytes]:
        file.seek(0)
        return iter(partial(file.read, BLOCK_CHARS), b"")

    try:
        for _ in codecs.iterdecode(chunks(), "utf-8"):
            pass
    except UnicodeDecodeError as error:
        offset = file.tell() - len(error.object) + error.start
        accented = (chunk for chunk in chunks() if not chunk.isascii())
        # What is partly UTF-8 would be garbled as cp1252.
        if not any(_NOT_WESTERN.search(chunk) or not chunk.decode(errors="ignore").isascii() for chunk in accented):
            return "cp1252"
        file.seek(0)
        raise InputError(
            f"{path}, line {count_line_ends(file.read(offset)) + 1}: the file's encoding is not UTF-8, UTF-16 or "
            "Windows-1252 throughout. Save it again as UTF-8."
        ) from None
    return "utf-8-sig"
