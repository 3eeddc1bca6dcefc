"""A PNG whose pixels spell a serial number.

Its last samples are in a stored deflate block, in a chunk of their own. Only that chunk, of about 100 bytes,
is written for each serial.
"""

import io
import struct
import zlib
from base64 import b64encode
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from replayer.core.pieces import Pieces

if TYPE_CHECKING:
    from PIL.Image import Image

_SERIAL_BITS = 65  # as in 2**64
_SIGNATURE_BYTES, _HEADER_BYTES = 8, 33


@dataclass(frozen=True)
class Png:
    bulk: bytes
    adler: int  # of the scanlines in the bulk
    tail: bytes
    places: list[int]  # of the tail's samples, among its filter bytes

    @classmethod
    def of(cls, image: "Image") -> Self:
        """Of an image in mode L or RGB."""
        if image.width * image.height < _SERIAL_BITS:
            image = image.convert("RGB")
        file = io.BytesIO()
        image.save(file, "PNG", compress_level=0)  # for Pillow's choice of filters
        lines = np.frombuffer(bytearray(zlib.decompress(b"".join(_image_data(file.getvalue())))), np.uint8)
        lines = lines.reshape(image.height, -1)
        stride = lines.shape[1]
        # Without a filter, a change to one sample does not spread.
        rows = min(-(-_SERIAL_BITS // (stride - 1)), image.height)
        last = image.crop((0, image.height - rows, image.width, image.height))
        lines[-rows:, 0], lines[-rows:, 1:] = 0, np.asarray(last).reshape(rows, -1)
        places = [at for at in range(lines.size - rows * stride, lines.size) if at % stride][-_SERIAL_BITS:]
        fixed, tail = np.split(lines.ravel(), places[:1])

        deflate = zlib.compressobj()
        data = _chunk(b"IDAT", deflate.compress(fixed.data) + deflate.flush(zlib.Z_FULL_FLUSH))
        # Pieces of base64 can be joined only if each holds a multiple of three bytes, as a chunk's frame does.
        padding = _chunk(b"tEXt", b"Comment\0 " + b" " * (-len(data) % 3))
        bulk = b"data:image/png;base64," + b64encode(file.getvalue()[:_HEADER_BYTES] + padding + data)
        return cls(bulk, zlib.adler32(fixed.data), tail.tobytes(), [at - places[0] for at in places])

    @property
    def held_bytes(self) -> int:
        return len(self.bulk)

    def data_url(self, serial: int) -> Pieces:
        tail, bits = bytearray(self.tail), min(-(-_SERIAL_BITS // len(self.places)), 8)
        for at in self.places:
            serial, digit = divmod(serial, 1 << bits)
            tail[at] ^= digit
        final_block = struct.pack("<BHH", 1, len(tail), len(tail) ^ 0xFFFF) + tail
        data = _chunk(b"IDAT", final_block + struct.pack(">I", zlib.adler32(tail, self.adler)))
        return [memoryview(self.bulk), b64encode(data + _chunk(b"IEND", b""))]


def _chunk(name: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(data, zlib.crc32(name)))


def _image_data(png: bytes) -> Iterator[bytes]:
    at = _SIGNATURE_BYTES
    while at < len(png):
        length, name = struct.unpack_from(">I4s", png, at)
        if name == b"IDAT":
            yield png[at + 8 : at + 8 + length]
        at += length + 12
