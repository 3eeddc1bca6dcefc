"""A JPEG whose pixels spell a serial number.

Restart intervals are coded independently. So a few of them are encoded in 16 ways each, and each hexadecimal digit
of the serial chooses one. A digit's four bits shade the four luma blocks of the interval's first MCU.
"""

import io
import re
from base64 import b64encode
from bisect import bisect_left
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, Self

import numpy as np

from replayer.core.pieces import Pieces

if TYPE_CHECKING:
    from PIL.Image import Image

_DIGITS = 17  # as in 2**64
_MCU = 16  # pixels on a side, at 4:2:0
# At least half of a block can move towards grey. That shifts its mean by 2, the DC step at the lowest quality.
_SHADE = 4
_QUALITIES = (50, 60, 68, 75, 80, 84, 87, 90, 92, 94, 95, 96, 97, 98, 99)
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_START_OF_SCAN, _SCAN_HEADER_BYTES = b"\xff\xda\x00\x0c\x03", 14


@dataclass(frozen=True)
class Jpeg:
    choices: list[list[bytes]]  # by the digit's place, then its value
    bulk: bytes

    @classmethod
    def of(cls, image: "Image", quality: int) -> Self | None:
        """None if the image has too few whole MCUs to hold a serial."""
        from PIL.Image import frombytes

        image = image.convert("YCbCr")
        across, down = -(-image.width // _MCU), -(-image.height // _MCU)
        # Long intervals save markers, and short ones save memory in the choices.
        mcus = min(max(across * down // 500, 1), 8)
        whole = (
            first
            for first in range(0, across * (image.height // _MCU) - mcus + 1, mcus)
            if first % across < image.width // _MCU
        )
        firsts = np.array(list(islice(whole, _DIGITS)))
        if len(firsts) < _DIGITS:
            return None

        # Each row of MCUs in the strip is one of the chosen intervals. Edges repeat, as the encoder's do.
        rows, columns = np.divmod(firsts[:, None] + np.arange(mcus), across)
        y = (rows[:, None, :, None] * _MCU + np.arange(_MCU)[:, None, None]).clip(max=image.height - 1)
        x = (columns[:, None, :, None] * _MCU + np.arange(_MCU)).clip(max=image.width - 1)
        top = np.asarray(image.crop((0, 0, image.width, int(y.max()) + 1)))
        strips = np.stack([top[y, x].reshape(_DIGITS, _MCU, mcus * _MCU, 3)] * 16).astype(np.int16)
        for bit, (row, column) in enumerate(((0, 0), (0, 8), (8, 0), (8, 8))):
            luma = strips[:, :, row : row + 8, column : column + 8, 0]
            shade = np.where(luma.mean(axis=(2, 3), keepdims=True) < 128, _SHADE, -_SHADE)
            luma += shade * (np.arange(16) >> bit & 1)[:, None, None, None]
        strip = frombytes("YCbCr", (mcus * _MCU, 16 * _DIGITS * _MCU), strips.clip(0, 255).astype(np.uint8).tobytes())
        shaded = _RESTART.split(_split(_encoded(strip, quality, mcus))[1][:-2])

        head, scan = _split(_encoded(image, quality, mcus))
        chosen = (firsts // mcus).tolist()
        ends = [marker.start() for marker in islice(_RESTART.finditer(scan), chosen[-1] + 1)] + [len(scan) - 2]
        choices = []
        for place, interval in enumerate(chosen):
            # A choice starts with a marker, since only there may the piece before it end in fill bytes.
            before = scan[ends[chosen[place - 1]] : ends[interval - 1] + 2] if place else head
            choices.append([_aligned(before + each) for each in shaded[place::_DIGITS]])
        return cls(choices, b64encode(scan[ends[chosen[-1]] :]))

    @property
    def held_bytes(self) -> int:
        return len(self.bulk) + sum(len(each) for choices in self.choices for each in choices)

    def data_url(self, serial: int) -> Pieces:
        chosen = [choices[serial >> 4 * place & 15] for place, choices in enumerate(self.choices)]
        return [b"".join([b"data:image/jpeg;base64,", *chosen]), memoryview(self.bulk)]


def quality_for(image: "Image", size_bytes: int) -> int:
    """The quality at which the image comes nearest to that size."""

    @cache
    def excess(quality: int) -> int:
        return len(_encoded(image, quality, 0)) - size_bytes

    above = bisect_left(_QUALITIES, 0, key=excess)
    return min(_QUALITIES[max(above - 1, 0) : above + 1], key=lambda quality: abs(excess(quality)))


def _encoded(image: "Image", quality: int, interval_mcus: int) -> bytes:
    """With the standard Huffman tables, so that intervals of one image fit into another."""
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality, subsampling="4:2:0", restart_marker_blocks=interval_mcus)
    return file.getvalue()


def _split(jpeg: bytes) -> tuple[bytes, bytes]:
    start = jpeg.index(_START_OF_SCAN) + _SCAN_HEADER_BYTES
    return jpeg[:start], jpeg[start:]


def _aligned(data: bytes) -> bytes:
    """Pieces of base64 can be joined only if each holds a multiple of three bytes."""
    return b64encode(data + b"\xff" * (-len(data) % 3))
