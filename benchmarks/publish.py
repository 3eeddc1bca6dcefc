"""Put a benchmark's table into docs/benchmarks.md, between its markers."""

import re
from collections.abc import Sequence
from pathlib import Path

_PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"


def table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(head) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, rule, *rows))


def publish(name: str, text: str) -> None:
    print(text, flush=True)
    begin, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    page_text, found = re.subn(
        f"{begin}.*?{end}", lambda _: f"{begin}\n{text}\n{end}", _PAGE.read_text(), flags=re.DOTALL
    )
    if not found:
        raise LookupError(f"{_PAGE} has no {begin}")
    _PAGE.write_text(page_text)
