"""Finds media files by their suffixes."""

import os
from collections import Counter
from pathlib import Path
from typing import Literal

from replayer.core.errors import InputError

Kind = Literal["images", "audio"]

MAX_HELD_BYTES = 256 * 2**20  # of each kind, in each worker
# Formats that cannot be read are listed too, so that they are refused by name and not passed over.
_SUFFIXES: dict[Kind, str] = {
    "images": ".jpg .jpeg .jfif .png .webp .gif .bmp .tif .tiff .avif .heic .heif .svg .jxl .psd .dng .cr2 .nef",
    "audio": ".wav .flac .ogg .oga .opus .mp3 .aif .aiff .au .caf .m4a .aac .wma .amr .webm",
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_SIDECARS = {".txt", ".json", ".xml", ".xmp", ".aae", ".md", ".srt", ".vtt", ".lab", ".db", ".ini", ""}


def media_kind(path: Path) -> Kind | None:
    """What at least half of the files are. A tie goes to media, as for one clip beside its metadata.csv."""
    counts = Counter(_kind(file) for file in _files(path) if file.suffix.lower() not in _SIDECARS)
    kind = max(_SUFFIXES, key=counts.__getitem__)
    return kind if 0 < counts.total() <= 2 * counts[kind] else None


def media_files(path: Path, kind: Kind) -> list[Path]:
    """A file that is named outright is taken whatever its suffix."""
    if not os.path.isdir(path):  # noqa: PTH112, see _files
        return [path]
    if found := [file for file in _files(path) if _kind(file) == kind]:
        return found
    raise InputError(f"The folder {path} holds no {kind}.")


def checked_size(path: Path, max_bytes: int) -> int:
    try:
        size = path.stat().st_size
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device. Save it to a file first.")
    if not size:
        raise InputError(f"{path} is empty. Remove or replace it.")
    if size > max_bytes:
        raise InputError(f"{path} has {size / 2**20:,.0f} MiB, and the limit for a file is {max_bytes >> 20:,} MiB.")
    return size


def require_room(held_bytes: float, kind: Kind, last: object) -> None:
    if held_bytes > MAX_HELD_BYTES:
        raise InputError(
            f"The {kind} up to {last} would take more than {MAX_HELD_BYTES >> 20} MiB once encoded, "
            "which is the most that is held in memory. Use fewer or smaller ones."
        )


def _kind(file: Path) -> Kind | None:
    return _KINDS.get(file.suffix.lower())


def _files(path: Path) -> list[Path]:
    if not os.path.isdir(path):  # noqa: PTH112, since Path.is_dir raises for a name as long as a signed URL
        return [path]
    found = list[Path]()
    for folder, folders, names in os.walk(path):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(found)
