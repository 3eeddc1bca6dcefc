"""The optional columns: labels, which stay text, and the stream flag."""

import re
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa

from replayer.core.tables import Flags
from replayer.traces.cells import Column, by_value, shown

_FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", ""), 1),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), 0),
}
# What a spreadsheet would run as a formula or we would trim, also behind apostrophes of its own.
_UNSAFE_IN_CSV = re.compile(r"\A'*[=+\-@\s]|\s\Z")


def guard(label: str) -> str:
    """The label as a CSV cell. A leading apostrophe keeps it text in a spreadsheet."""
    return f"'{label}" if _UNSAFE_IN_CSV.search(label) else label


def _unguard(cell: str) -> str:
    return cell[1:] if guard(cell[1:]) == cell else cell.strip()


def read_labels(column: Column) -> "pd.Categorical[str]":
    coded = column.cells.dictionary_encode().unify_dictionaries().combine_chunks()
    texts = coded.dictionary.to_pylist()
    if column.origin.delimiter:
        texts = [_unguard(text) for text in texts]
    # An accent may be stored with its letter or after it; both are the same text.
    texts = [unicodedata.normalize("NFC", text) for text in texts]
    categories = sorted(set(texts) - {""})
    places = {text: place for place, text in enumerate(categories)}
    codes = pa.array([places.get(text) for text in texts], pa.int32()).take(coded.indices).fill_null(-1)
    return pd.Categorical.from_codes(np.asarray(codes), pd.Index(categories, dtype=str))


def lookalike_notes(name: str, labels: "pd.Categorical[str]") -> list[str]:
    """Labels are never merged, so a likely typing slip is pointed out."""
    seen: dict[str, str] = {}
    for label in labels.categories.tolist():
        twin = seen.setdefault(unicodedata.normalize("NFKC", label).casefold().strip().rstrip("."), label)
        if twin != label:
            return [f"Column {shown(name)} has both {shown(twin)} and {shown(label)}; they count as different labels."]
    return []


def read_flags(column: Column) -> Flags:
    """True where the value is missing."""

    def convert(texts: pa.Array) -> pa.Array:
        return pa.array([_FLAGS.get(text.strip().lower(), -1) for text in texts.to_pylist()], pa.int8())

    flags = np.asarray(by_value(column.cells, convert).fill_null(1))
    column.require(flags >= 0, "is neither true nor false. Write one of them, or leave it empty for true.")
    return flags.astype(np.bool_)
