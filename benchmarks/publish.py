"""Put a benchmark's table into the docs, between its markers."""

import re
from collections.abc import Sequence
from pathlib import Path

_DOCS = Path(__file__).parents[1] / "docs"


def table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(head) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, rule, *rows))


def publish(page: str, name: str, text: str) -> None:
    print(text, flush=True)
    path, begin, end = _DOCS / page, f"<!-- {name} -->", f"<!-- /{name} -->"
    page_text, found = re.subn(
        f"{begin}.*?{end}", lambda _: f"{begin}\n{text}\n{end}", path.read_text(), flags=re.DOTALL
    )
    if not found:
        raise LookupError(f"{path} has no {begin}")
    path.write_text(page_text)
