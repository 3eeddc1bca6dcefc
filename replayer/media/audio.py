"""Speech to send, as mono PCM16. Servers cache by content, so each serial gets samples of its own."""

import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from replayer.core.errors import InputError
from replayer.core.pieces import Pieces
from replayer.media.espeak import speech_files
from replayer.media.extra import require
from replayer.media.files import checked_size, media_files, require_room

if TYPE_CHECKING:
    from soundfile import SoundFile

SAMPLE_RATE = 16_000
MAX_FILE_BYTES = 2**31
MIN_DURATION_S = 0.1
_MAX_RATE = 768_000
_BYTES_PER_S = 2 * SAMPLE_RATE
_SERIAL_BITS = 65  # as in 2**64
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # of 2**64; its multiples are spread evenly
_BLOCK_S = 20
_MP3_SLACK = 0.02  # an MP3 may not state its length, which is then estimated
# libsndfile reads a truncated file as a shorter one, and says so only in its log.
_SHORT_CHUNK = re.compile(r"^ *(?:data|SSND|Data Size) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_SHORT_OGG = re.compile(r"lacks an end-of-stream|without an End-Of-Stream|Junk after the last page", re.IGNORECASE)
_UNKNOWN_LENGTH = 0x7FFF0000  # and above, as written to a pipe


class AudioFile(NamedTuple):
    path: Path
    duration_s: float


def survey_audio(path: Path) -> list[AudioFile]:
    require("soundfile", "sending audio")
    files, total_s = [], 0.0
    for file in media_files(path, "audio"):
        with _opened(file) as sound:
            files.append(AudioFile(file, sound.frames / sound.samplerate))
            total_s += files[-1].duration_s
            require_room(total_s * _BYTES_PER_S, "audio", file)
            sound.seek(_least_frames(sound) - 1)
            if not len(sound.read(1)):
                raise _truncated(file)
    return files


@dataclass(frozen=True, repr=False)
class Audio:
    _samples: bytearray  # every clip, end to end
    _bounds: list[int]  # in bytes

    @classmethod
    def of_files(cls, files: Sequence[AudioFile]) -> Self:
        require("soundfile", "sending audio")
        samples, bounds = bytearray(), [0]
        for file in files:
            for block in _decoded(file.path):
                samples += block
                require_room(len(samples), "audio", file.path)
            bounds.append(len(samples))
        return cls(samples, bounds)

    @classmethod
    def spoken(cls, seconds: float, seed: int) -> Self:
        """One clip, of at least a second."""
        require("soundfile", "sending audio")
        size, samples = 2 * round(max(seconds, 1) * SAMPLE_RATE), bytearray()
        require_room(size, "audio", f"{seconds:,.0f} seconds of speech")
        with TemporaryDirectory() as folder:
            files = speech_files(Path(folder), seed)
            while len(samples) < size:
                samples += b"".join(_decoded(next(files)))
        del samples[size:]
        return cls(samples, [0, size])

    def pcm(self, clip: int, seconds: float, serial: int) -> Pieces:
        """A clip from its start, or for -1 all the audio from a place that the serial chooses. Either wraps round."""
        source, serial, at = memoryview(self._samples).toreadonly(), int(serial), 0
        if clip >= 0:
            source = source[self._bounds[clip] : self._bounds[clip + 1]]
        else:
            at = 2 * ((serial * _GOLDEN_RATIO % 2**64) * (len(source) // 2) >> 64)
        left = 2 * round(seconds * SAMPLE_RATE)
        # The serial replaces the lowest bit of the first samples.
        stamp = bytearray(source[at : at + 2 * _SERIAL_BITS]) + source[: 2 * _SERIAL_BITS]
        del stamp[min(left, 2 * _SERIAL_BITS) :]
        stamp[::2] = bytes(low & 0xFE | serial >> bit & 1 for bit, low in enumerate(stamp[::2]))
        pieces: Pieces = [bytes(stamp)]
        while left := left - len(pieces[-1]):
            at = (at + len(pieces[-1])) % len(source)
            pieces.append(source[at : at + left])
        return pieces

    def wav(self, clip: int, seconds: float, serial: int) -> Pieces:
        pcm = self.pcm(clip, seconds, serial)
        size = sum(map(len, pcm))
        mono_pcm16 = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, SAMPLE_RATE, _BYTES_PER_S, 2, 16)
        return [struct.pack("<4sI4s24s4sI", b"RIFF", 36 + size, b"WAVE", mono_pcm16, b"data", size), *pcm]


def frames(pcm: Pieces, seconds: float) -> Iterator[bytes]:
    """Consecutive frames of that length. The last may be shorter."""
    size, frame = 2 * max(round(seconds * SAMPLE_RATE), 1), b""
    for piece in (memoryview(each) for each in pcm):
        while len(frame) + len(piece) >= size:
            missing = size - len(frame)
            yield frame + piece[:missing]
            frame, piece = b"", piece[missing:]
        frame += piece
    if frame:
        yield frame


def _truncated(path: Path) -> InputError:
    return InputError(f"{path} is truncated: it ends before its audio does. Remove or replace it.")


def _least_frames(sound: "SoundFile") -> int:
    return int(sound.frames * (1 - _MP3_SLACK if sound.format == "MP3" else 1))


@contextmanager
def _opened(path: Path) -> Iterator["SoundFile"]:
    from soundfile import LibsndfileError, SoundFile

    checked_size(path, MAX_FILE_BYTES)
    try:
        with path.open("rb") as file, SoundFile(file.fileno(), closefd=False) as sound:
            chunks = _SHORT_CHUNK.findall(sound.extra_info)
            if any(int(found) + 1 < int(stated) < _UNKNOWN_LENGTH for stated, found in chunks):
                raise _truncated(path)
            if _SHORT_OGG.search(sound.extra_info):
                raise _truncated(path)
            if sound.frames == 2**63 - 1:
                raise InputError(f"{path} does not state its length, and may be truncated. Convert it to WAV.")
            if sound.samplerate > _MAX_RATE:
                raise InputError(f"{path} has {sound.samplerate:,} samples a second, and the limit is {_MAX_RATE:,}.")
            if sound.frames < MIN_DURATION_S * sound.samplerate:
                raise InputError(f"{path} holds less than {MIN_DURATION_S} seconds of audio. Remove or replace it.")
            yield sound
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except LibsndfileError:
        raise InputError(
            f"{path} is corrupt or truncated, or is not WAV, FLAC, OGG, MP3 or AIFF audio. Convert or remove it."
        ) from None


def _decoded(path: Path) -> Iterator[bytes]:
    """In blocks, since an hour of stereo takes over a gigabyte as floats."""
    from scipy.signal import resample_poly

    with _opened(path) as sound:
        rate, decoded, before = sound.samplerate, 0, np.empty(0, np.float32)

        def blocks() -> Iterator[np.ndarray]:
            while len(block := sound.read(max(_BLOCK_S // sound.channels, 1) * rate, "float32", always_2d=True)):
                yield np.nan_to_num(block).clip(-1, 1).mean(axis=1)

        # The filter sees a second on each side of a block, so that no seam is heard.
        for block, after in pairwise(chain(blocks(), [before])):
            resampled = resample_poly(np.concatenate([before, block, after[:rate]]), SAMPLE_RATE, rate)
            kept = resampled[SAMPLE_RATE if len(before) else 0 :][: round(len(block) * SAMPLE_RATE / rate)]
            yield np.rint(kept * 32768).clip(-32768, 32767).astype("<i2").tobytes()
            decoded, before = decoded + len(block), block[-rate:]
        if decoded < _least_frames(sound):
            raise _truncated(path)
