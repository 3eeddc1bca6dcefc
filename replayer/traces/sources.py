"""From what the user named (files, folders, `-`, addresses, DataFrames) to sources that can be read more than once."""

import atexit
import hashlib
import os
import re
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeGuard
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary, WeakValueDictionary

import pandas as pd

from replayer.core.errors import InputError
from replayer.core.tables import Trace
from replayer.core.text import printable
from replayer.traces.hub import hub_files, is_on_hub

InMemory: TypeAlias = pd.DataFrame | pd.Series | Trace
Sources = str | Path | InMemory | Sequence[str | Path | pd.DataFrame]
MAX_SPOOL_BYTES = 16 * 2**30
_TABLES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".pq", ".xlsx", ".log"}
_PACKINGS = (".gz", ".zst", ".zstd")
_ADDRESSES: dict[str, str] = {}
# A scenario names its traces by text, so data in memory gets a name that lasts while the caller holds the data.
_IN_MEMORY: "WeakValueDictionary[str, InMemory]" = WeakValueDictionary()
_IN_MEMORY_NAME = re.compile(r"<(\w+) in memory #[0-9a-f]{8}>")
_STANDARD_INPUT: "WeakKeyDictionary[object, Path]" = WeakKeyDictionary()
_AHEAD: dict[str, Path] = {}
_DOWNLOADS: ContextVar[dict[str, Path]] = ContextVar("downloads")


class Source(NamedTuple):
    path: Path
    name: str  # for messages and results

    def __str__(self) -> str:
        return self.name


def is_address(source: str | Path) -> bool:
    return str(source).lower().startswith(("https://", "http://"))


def is_stream(source: str | Path) -> bool:
    """Whether it is fetched or in memory, and so has no path on this machine."""
    return str(source) == "-" or is_address(source) or is_on_hub(source) or bool(_IN_MEMORY_NAME.fullmatch(str(source)))


def in_memory(source: str | Path) -> InMemory | None:
    """The data, if this is a name that `listed` gave to some."""
    if not (named := _IN_MEMORY_NAME.fullmatch(str(source))):
        return None
    if (data := _IN_MEMORY.get(named[0])) is None:
        raise InputError(f"The trace was a {named[1]} that is no longer in memory. Pass it again, or name a file.")
    return data


def public_name(source: str | Path) -> str:
    """An address loses its password and its query, where signed links keep their key."""
    if (data := in_memory(source)) is not None:
        return data.source if isinstance(data, Trace) else type(data).__name__
    if not is_address(source):
        return "standard input" if str(source) == "-" else str(source)
    scheme, _, rest = str(source).partition("://")
    host, slash, path = rest.split("#")[0].split("?")[0].partition("/")
    return printable(f"{scheme}://{host.rpartition('@')[2]}{slash}{path}")


def without_key(source: str) -> str:
    """What a scenario may store in an address's place, and still be read by in this process."""
    if not is_address(source) or (name := public_name(source)) == source:
        return source
    name += f"#{hashlib.sha256(source.encode(errors='replace')).hexdigest()[:8]}"
    _ADDRESSES[name] = source
    return name


def stem(source: str | Path) -> str:
    """A short name for the traffic in it."""
    path = Path("stdin" if str(source) == "-" else public_name(source))
    path = path if path.name not in ("", "..") else path.resolve()
    return (path.with_suffix("") if path.suffix.lower() in _PACKINGS else path).stem or "trace"


def is_given(sources: Sources | None) -> TypeGuard[Sources]:
    """A DataFrame has no truth value, and an argument that was left out may be None or empty."""
    return isinstance(sources, InMemory) or bool(sources)


def listed(sources: Sources) -> list[str | Path]:
    """Each source by its name."""
    several = isinstance(sources, Iterable) and not isinstance(sources, str | InMemory)
    given: Any = sources if several else [sources]
    names = list(map(_name, given))
    if not names or not all(map(str, names)):
        raise InputError("No file was named. Give a file, a folder, an https address, or - for standard input.")
    return names


def _name(source: object) -> str | Path:
    if isinstance(source, str | Path):
        return source
    kind = type(source).__name__
    if not isinstance(source, InMemory):
        raise InputError(f"A trace must be a path, an address, a pandas DataFrame or a Trace, not a {kind}.")
    name = next((name for name, data in _IN_MEMORY.items() if data is source), None)
    name = name or f"<{kind} in memory #{secrets.token_hex(4)}>"
    _IN_MEMORY[name] = source
    return name


@contextmanager
def one_download(*, ahead: bool = False) -> Iterator[None]:
    """Reads within it share one download of each address, which is removed at its end. It may be nested.

    What is downloaded `ahead` is left for the next read of that address.
    """
    if _DOWNLOADS.get(None) is not None:
        yield
        return
    while ahead and _AHEAD:  # never read, and perhaps out of date by now
        shutil.rmtree(_AHEAD.popitem()[1].parent, ignore_errors=True)
    token = _DOWNLOADS.set(downloads := dict[str, Path]())
    try:
        yield
    finally:
        _DOWNLOADS.reset(token)
        for address, path in downloads.items():
            if ahead:
                _AHEAD[address] = path
            else:
                shutil.rmtree(path.parent, ignore_errors=True)


def find_sources(sources: Sources) -> tuple[list[Source], list[str]]:
    """The files, and notes on what a folder held besides. Call it within `one_download`."""
    found: dict[str, Source] = {}
    notes: list[str] = []
    for given in listed(sources):
        if is_on_hub(given):
            files = [Source(path, name) for name, path in hub_files(str(given), _TABLES).items()]
        else:
            files = _in_folder(Path(given), notes) if os.path.isdir(given) else [local(given)]  # noqa: PTH112
        for source in files:
            if found.setdefault(os.path.realpath(source.path), source) is not source:
                raise InputError(f"{source} is named twice, which would double its requests. Name it once.")
    return list(found.values()), notes


def local(given: str | Path) -> Source:
    """Standard input, a pipe or a download is copied to a file. Only a download can be made again."""
    name = public_name(given)
    if is_address(given):
        address, downloads = _ADDRESSES.get(str(given), str(given)), _DOWNLOADS.get()
        if address not in downloads:
            downloads[address] = _AHEAD.pop(address) if address in _AHEAD else _download(address)
        return Source(downloads[address], name)
    if str(given) == "-":
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("- stands for standard input, but nothing is piped in. Pipe a file in, or name one.")
        if sys.stdin not in _STANDARD_INPUT:
            _STANDARD_INPUT[sys.stdin] = _spool(iter(partial(sys.stdin.buffer.read, 2**20), b""), name)
        return Source(_STANDARD_INPUT[sys.stdin], name)
    with suppress(OSError, ValueError):  # whoever opens it reports these
        if Path(given).is_fifo():
            return Source(_drain(Path(given), Path(given).stat().st_ino), name)
    return Source(Path(given), name)


def _in_folder(folder: Path, notes: list[str]) -> list[Source]:
    # Spark and its like keep their bookkeeping under names that start with a dot or an underscore; Excel uses ~.
    paths = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not any(part.startswith((".", "_", "~")) for part in path.relative_to(folder).parts)
    ]
    others = [path for path in paths if not _TABLES & {suffix.lower() for suffix in path.suffixes}]
    if len(others) == len(paths):
        raise InputError(f"{folder} is a folder with no file that ends in {', '.join(sorted(_TABLES))}. Name the file.")
    if others:
        notes.append(f"Left out {len(others):,} files of {folder} with other extensions, such as {others[0].name!r}.")
    return [Source(path, str(path)) for path in sorted(set(paths) - set(others))]


@cache
def _drain(pipe: Path, _inode: int) -> Path:
    with pipe.open("rb") as file:
        return _spool(iter(partial(file.read, 2**20), b""), str(pipe))


def _download(address: str) -> Path:
    import httpx

    name = public_name(address)

    def stay_private(request: httpx.Request) -> None:
        if urlsplit(address).scheme == "https" and request.url.scheme != "https":
            raise InputError(f"{name} redirects to an address that is not https. Download the file yourself.")

    try:
        with (
            httpx.Client(follow_redirects=True, timeout=30, event_hooks={"request": [stay_private]}) as client,
            client.stream("GET", address, headers={"Accept-Encoding": "identity"}) as reply,
        ):
            if reply.status_code != 200:
                raise InputError(f"{name} answered HTTP {reply.status_code}. Check the address, or download the file.")
            if reply.headers.get("content-type", "").startswith("text/html"):
                raise InputError(f"{name} is a web page. Give the address of the raw file.")
            return _spool(reply.iter_raw(), name)  # still packed, so that the limits on unpacking hold
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, OSError) as error:
        cause = printable(str(error) or type(error).__name__, 200).rstrip(".")
        advice = "Name your certificate authority in SSL_CERT_FILE" if "CERTIFICATE" in cause else "Check the address"
        raise InputError(f"{name} cannot be downloaded: {cause}. {advice}, or download the file.") from None


def _spool(chunks: Iterable[bytes], name: str) -> Path:
    folder = tempfile.mkdtemp(prefix="replayer-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = Path(folder) / "source"
    try:
        with path.open("wb") as file:
            for chunk in chunks:
                file.write(chunk)
                if file.tell() > MAX_SPOOL_BYTES:
                    raise InputError(f"{name} is over {MAX_SPOOL_BYTES // 2**30} GiB. Save it to a file first.")
    except OSError as error:
        raise InputError(
            f"{name} cannot be copied to {folder}: {error.strerror}. Set TMPDIR, or name a file."
        ) from None
    return path
