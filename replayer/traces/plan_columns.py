"""The columns in which a written plan says what its prompts share, which turns wait, and which streams are left."""

import re
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from replayer.core.errors import InputError
from replayer.core.prefixes import ENDLESS, Prefixes
from replayer.core.tables import Ints
from replayer.core.text import printable

_STEP = re.compile(r"([pc])(\d{1,40})(?::(\d{1,9}))?")


def prefix_paths(rows: pd.DataFrame, tree: Prefixes) -> "pd.Categorical[str]":
    """Such as `c0:500 p7:812`: each stretch's id and its end in tokens. A `c` is common to all copies and laps."""

    @cache
    def path(node: int, copy: int) -> str:
        steps = []
        for key, end in tree.path(node, ENDLESS, copy):
            common = tree.is_common[key % len(tree)]
            steps.append(f"{'c' if common else 'p'}{key}" + ("" if end == ENDLESS else f":{end}"))
        return " ".join(steps)

    nodes = rows["prefix"].to_numpy()
    copies, numbers = pd.factorize(rows["copy"].to_numpy() if "copy" in rows else np.zeros_like(nodes))
    codes, pairs = pd.factorize(copies * (len(tree) + 1) + nodes + 1)
    places = (divmod(pair, len(tree) + 1) for pair in pairs.tolist())
    paths = pd.Categorical([path(node - 1, int(numbers[copy])) or None for copy, node in places])
    return pd.Categorical.from_codes(paths.codes[codes], paths.categories)


def read_plan_columns(values: dict[str, Any]) -> Prefixes | None:
    """Converts those among `values`, which were read as labels. Gives the tree of their `prefix`, if there is one."""
    for name in "waits_for_answer", "carries_history":
        if name in values:
            values[name] = np.asarray(pd.Series(values[name]).astype(str).str.lower().isin(("true", "1", "1.0")))
    if "cancel_tokens" in values:
        values["cancel_tokens"] = _counts(values["cancel_tokens"], "cancel_tokens")
    paths, tokens = values.pop("prefix_path", None), values.pop("prefix_tokens", None)
    if paths is None or not len(paths.categories):
        return None
    nodes: dict[tuple[int, str], int] = {}
    ends, common, deepest = list[int](), list[bool](), list[int]()
    for path in paths.categories.tolist():
        node = -1
        for text in path.split():
            step = _STEP.fullmatch(text)
            if not step or (end := int(step[3] or ENDLESS)) < (ends[node] if node >= 0 else 0):
                raise InputError(f"The prefix_path {printable(path, 60)!r} is not one that `replayer compose` writes.")
            if (node := nodes.setdefault((node, text), len(nodes))) == len(ends):
                ends.append(end)
                common.append(step[1] == "c")
        deepest.append(node)
    values["prefix"] = np.append(deepest, -1)[paths.codes]
    most = np.append(ends, 0).astype(np.int64)[values["prefix"]]
    values["prefix_tokens"] = most if tokens is None else np.minimum(most, _counts(tokens, "prefix_tokens"))
    return Prefixes(np.array([parent for parent, _ in nodes], np.int64), np.array(ends, np.int64), np.array(common))


def _counts(labels: "pd.Categorical[str]", name: str) -> Ints:
    texts = labels.categories.tolist()
    for text in texts:
        if not re.fullmatch(r"\d{1,9}(\.0*)?", text):
            raise InputError(f"Column {name} has {printable(text, 40)!r}, which is not a count of tokens.")
    counts: Ints = np.array([*(int(float(text)) for text in texts), 0])[labels.codes]
    return counts
