"""Pictures to send, generated or from files. Servers cache by pixels, so each serial gets pixels of its own."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from replayer.core.errors import InputError
from replayer.core.pieces import Pieces
from replayer.media.extra import require
from replayer.media.files import checked_size, media_files, require_room
from replayer.media.jpeg import Jpeg, quality_for
from replayer.media.png import Png

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_FILE_BYTES = 64 * 2**20
MAX_PIXELS = 64 * 2**20
MAX_SIDE = 32_768
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_KEEP_THEIR_SIZE = {".jpg", ".jpeg", ".png"}
_BASE64_GROWTH = 4 / 3
_PHOTO_QUALITY, _PHOTO_BYTES_PER_PIXEL = 90, 0.25
_LIMITS = f"An image may have {MAX_PIXELS:,} pixels, and from 1 to {MAX_SIDE:,} on a side."


class ImageFile(NamedTuple):
    path: Path
    width: int  # as it is shown, after any EXIF rotation
    height: int


def survey_images(path: Path) -> list[ImageFile]:
    require("PIL", "sending images")
    paths, held_bytes = media_files(path, "images"), 0.0
    for file in paths:
        held_bytes += checked_size(file, MAX_FILE_BYTES) * _BASE64_GROWTH * (file.suffix.lower() in _KEEP_THEIR_SIZE)
        require_room(held_bytes, "images", file)
    return [_surveyed(file) for file in paths]


@dataclass(frozen=True, repr=False)
class Images:
    _pictures: list[Jpeg | Png]

    @classmethod
    def generated(cls, sizes: Sequence[tuple[int, int]], seed: int) -> Self:
        require("PIL", "sending images")
        names, least_bytes = [f"generated picture {number + 1:,}" for number in range(len(sizes))], 0.0
        for name, (width, height) in zip(names, sizes, strict=True):
            _require_within_limits(f"The {name}", width, height)
            least_bytes += width * height * _PHOTO_BYTES_PER_PIXEL * _BASE64_GROWTH
            require_room(least_bytes, "images", name)
        photos = (_photo(size, np.random.default_rng([seed % 2**64, number])) for number, size in enumerate(sizes))
        return cls._holding(names, (Jpeg.of(photo, _PHOTO_QUALITY) or Png.of(photo) for photo in photos))

    @classmethod
    def of_files(cls, files: Sequence[ImageFile]) -> Self:
        require("PIL", "sending images")
        return cls._holding([str(file.path) for file in files], (_encoded(file.path) for file in files))

    @classmethod
    def _holding(cls, names: list[str], pictures: Iterator[Jpeg | Png]) -> Self:
        held, held_bytes = [], 0
        for name, picture in zip(names, pictures, strict=True):
            held.append(picture)
            held_bytes += picture.held_bytes
            require_room(held_bytes, "images", name)
        return cls(held)

    def data_url(self, picture: int, serial: int) -> Pieces:
        """Serials up to 2**64 differ in their pixels, in any picture of three pixels or more."""
        return self._pictures[picture].data_url(int(serial))


def _require_within_limits(name: object, width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE or min(width, height) < 1:
        raise InputError(f"{name} is {width}x{height}. {_LIMITS}")


@contextmanager
def _opened(path: Path) -> Iterator["Image"]:
    from PIL import Image, UnidentifiedImageError

    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        # Pillow warns of odd metadata, which is not sent, and of sizes that are refused here.
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=formats) as image:
            _require_within_limits(path, *image.size)
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"{path} has too many pixels. {_LIMITS}") from None
    except UnidentifiedImageError:
        raise InputError(
            f"{path} is corrupt, or is in none of these formats: {', '.join(formats)}. Convert or remove it."
        ) from None
    except PermissionError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise InputError(f"{path} is corrupt or truncated ({error}). Remove or replace it.") from None


def _surveyed(path: Path) -> ImageFile:
    from PIL.ImageOps import exif_transpose

    with _opened(path) as image:
        if image.format not in ("JPEG", "MPO"):
            return ImageFile(path, *exif_transpose(image).size)
        width, height = image.size
        image.draft(None, (1, 1))  # at an eighth of the size, which finds the same faults sooner
        image.load()
        is_sideways = image.getexif().get(0x0112) in (5, 6, 7, 8)  # the tag Orientation
        return ImageFile(path, height, width) if is_sideways else ImageFile(path, width, height)


def _encoded(path: Path) -> Jpeg | Png:
    size_bytes = checked_size(path, MAX_FILE_BYTES)
    with _opened(path) as original:
        is_png, image = original.format == "PNG", _as_shown(original)
    if is_png:
        return Png.of(image)
    colours = image.convert("RGB")
    return Jpeg.of(colours, quality_for(colours, size_bytes)) or Png.of(image)


def _as_shown(image: "Image") -> "Image":
    """Upright, opaque, in mode L or RGB, and without metadata. A server would drop changes to transparent pixels."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if image.mode in ("1", "L") else "RGB")
    image.info = {}
    return image


def _photo(size: tuple[int, int], random: np.random.Generator) -> "Image":
    """Broad shapes, finer texture and grain, which cost a JPEG decoder what a photo does."""
    from PIL import Image

    def noise(feature_pixels: int) -> Image.Image:
        width, height = (side // feature_pixels + 2 for side in size)
        coarse = Image.frombytes("RGB", (width, height), random.bytes(3 * width * height))
        return coarse.resize(size, Image.Resampling.BILINEAR)

    grain = Image.frombytes("L", size, random.bytes(size[0] * size[1])).convert("RGB")
    return Image.blend(Image.blend(noise(max(size) // 4 + 1), noise(12), 0.25), grain, 0.08)
