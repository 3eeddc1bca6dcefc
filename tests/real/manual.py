"""The manual as data: its pages, their code blocks, and the commands in those."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    "CHANGELOG.md",
    *sorted(path.relative_to(ROOT).as_posix() for path in (ROOT / "docs").rglob("*.md")),
]

_WALK_THROUGH = "Try it\n"
_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)
_COMMAND = re.compile(r"^[^\n]*<<'?(\w+)'?\n.*?^\1$|^[^#\s](?:[^\n]*\\\n)*[^\n]*", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Example:
    """One command of a shell block, or the whole of any other block."""

    language: str
    text: str
    walk_through: bool  # it stands in a "Try it" section, and so must work exactly as written

    @property
    def exit_code(self):
        """A command that fails on purpose says so in a comment."""
        said = re.search(r"# .*exits with (\d+)", self.text)
        return int(said[1]) if said else 0


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def prose(page):
    return _FENCE.sub("", text_of(page))


def examples(page):
    for section in text_of(page).split("\n## "):
        for _, language, block in _FENCE.findall(section):
            block = textwrap.dedent(block)
            texts = [found[0] for found in _COMMAND.finditer(block)] if language == "sh" else [block]
            yield from (Example(language, text, section.startswith(_WALK_THROUGH)) for text in texts)


def files_named_in_walk_through(page):
    section = prose(page).partition(f"\n## {_WALK_THROUGH}")[2].partition("\n## ")[0]
    return re.findall(r"`([\w-]+/[\w/-]+\.(?:html|md|xml|yaml))`", section)


def replayer_arguments(command):
    """What a shell command passes to replayer, or None if it does not call it."""
    lexer = shlex.shlex(command.split("<<")[0].replace("\\\n", " "), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words = [*lexer, ";"]
    for at, word in enumerate(words):
        before = words[at - 1]
        called = Path(word).name == "replayer" and (before in (";", "|", "&&", "-m") or re.match(r"[A-Z_]+=", before))
        if called or (words[:2] == ["docker", "run"] and word == "replayer:local"):
            end = next(i for i in range(at, len(words)) if set(words[i]) <= set(lexer.punctuation_chars))
            return words[at + 1 : end]
    return None


def links(page):
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in target]


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
