"""The text that generated prompts are cut from: this Python's own documentation or library, or the user's files."""

import hashlib
import os
import re
import sysconfig
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from replayer.core.errors import InputError
from replayer.core.text import printable
from replayer.traces.text import as_text, open_bytes

KINDS = ("prose", "code", "random")

_LEAST_BYTES, _LEAST_OWN_BYTES, _MOST_BYTES = 2**17, 2**20, 2**22
_BYTES_A_TOKEN = 12  # over twice the usual, which leaves a prompt room to start anywhere
_MODULE_CHARS = 2**14
_WORD_CHARS = 48
# A server may read these as its own marks, and then ends the turn or looks for an image. A space makes them text.
_SPECIAL = re.compile(
    r"(<(?=[|\uff5c]|(?:/?s|unk|pad|mask|bos|eos|image|video|audio|__media__|(?:start|end)_of_\w+)>)"
    r"|\[(?=(?:/?INST|CLS|SEP|MASK|PAD|UNK|IMG)\]))"
)
_CLAUSE_END = re.compile(r"([\u3001\u3002\uff01\uff0c\uff1b\uff1f])(?=\w)")  # of Chinese and Japanese
_WORD = re.compile(r" \s*\S+(?:[^\S ]\s*\S+)*")


@dataclass(frozen=True)
class Corpus:
    """Each word opens with a space and ends in none. Tokenizers split there, so the words' counts add up."""

    name: str  # prose, code, or a hash of the user's text
    words: tuple[str, ...] = field(repr=False)
    notes: tuple[str, ...] = ()


def require_text(text: str) -> None:
    if text not in KINDS and not os.path.exists(text):  # noqa: PTH110
        raise InputError(f"--text takes prose, code, random, a file or a folder, and {text!r} is none of them.")


def read_corpus(text: str, longest_tokens: int) -> Corpus:
    """Enough of `text` for prompts of that length, since all of it has to be counted before the first request."""
    require_text(text)
    wanted = min(_BYTES_A_TOKEN * longest_tokens, _MOST_BYTES)
    if text in KINDS:
        return _of_python(text, max(wanted, _LEAST_BYTES))
    most = max(wanted, _LEAST_OWN_BYTES)
    skipped: list[Path] = []
    content, clipped = _joined(_own(Path(text), most, skipped), most)
    if not content:
        raise InputError(f"--text {text} holds no text.")
    notes = [f"Prompts are cut from the first {most / 2**20:.2g} MiB of --text."] if clipped else []
    if skipped:
        names = ", ".join(printable(file.name, 60) for file in skipped[:3]) + (" and others" if skipped[3:] else "")
        notes.append(f"--text leaves out what it cannot read as UTF-8, UTF-16 or Windows-1252 text: {names}.")
    return Corpus(f"own {hashlib.sha256(content.encode()).hexdigest()[:12]}", _words(content), tuple(notes))


@lru_cache(2)
def _of_python(kind: str, most_bytes: int) -> Corpus:
    content, _ = _joined(_prose() if kind == "prose" else _code(), most_bytes)
    if not content:
        raise InputError(
            f"This Python was installed without its library's source, which --text {kind} is read from. "
            "Name a file or a folder with --text, or use --text random."
        )
    return Corpus(kind, _words(content))


def _joined(pieces: Iterable[str], most_bytes: int) -> tuple[str, bool]:
    """The pieces as paragraphs, with none twice, and whether some text was left over."""
    kept, size = dict[bytes, None](), 0
    for piece in pieces:
        if (data := piece.strip().encode()) and data not in kept:
            kept[data] = None
            if (size := size + len(data) + 2) > most_bytes + 2:
                break
    return b"\n\n".join(kept)[:most_bytes].decode(errors="ignore"), size > most_bytes + 2


def _words(content: str) -> tuple[str, ...]:
    words = []
    for word in _WORD.findall(" " + _CLAUSE_END.sub(r"\1 ", _SPECIAL.sub(r"\1 ", content)).rstrip()):
        if len(word) <= (3 * _WORD_CHARS if word.isascii() else _WORD_CHARS):
            words.append(word)
        else:  # a prompt can only end between words, so text without spaces is given some
            words += [" " + part for part in re.findall(rf"(?s).{{0,{_WORD_CHARS // 2}}}\S", word[1:])]
    return tuple(words)


def _modules() -> Iterator[str]:
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        with suppress(OSError, UnicodeDecodeError):
            yield path.read_text("utf-8")


def _code() -> Iterator[str]:
    for source in _modules():
        if first := re.search(r"\n(?:def|class) ", source):
            yield source[first.start() : first.start() + _MODULE_CHARS].rpartition("\n\n")[0]


def _prose() -> Iterator[str]:
    """Paragraphs of sentences, without the headings, tables and examples between them."""
    for page in _pages():
        for paragraph in re.split(r"\n\s*\n", page):
            line = " ".join(paragraph.split())
            if len(line) > 60 and line[0].isupper() and line[-1] == "." and not re.search(r">>>|--|==|\*\*|\\", line):
                yield line


def _pages() -> Iterator[str]:
    with suppress(ImportError):  # small installations leave it out
        from pydoc_data.topics import topics

        yield from topics.values()
    for source in _modules():
        yield from re.findall(r'(?sm)^ *r?"""(.*?)"""', source)


def _own(path: Path, most_chars: int, skipped: list[Path]) -> Iterator[str]:
    def read(file: Path) -> str:
        with open_bytes(file) as content:
            text = as_text(content, file, newline=None).read(2 * most_chars)
        # What differs only by how it was saved is the same text.
        return "\n".join(map(str.rstrip, unicodedata.normalize("NFC", text).replace("\xa0", " ").split("\n")))

    if not path.is_dir():
        yield read(path)
    for folder, folders, names in os.walk(path):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if not name.startswith(".") and (file := Path(folder, name)).is_file():
                try:
                    yield read(file)
                except InputError:  # folders hold images and the like
                    skipped.append(file)
