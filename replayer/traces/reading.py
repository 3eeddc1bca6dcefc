"""What the user may say about a file, where the file cannot tell."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from replayer.core.errors import InputError, suggest

PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
DATE_ORDERS = ("dmy", "mdy")
ITEM_KINDS = ("embeddings", "rerank")
AUDIO_KINDS = ("transcriptions", "realtime")
KINDS = (*ITEM_KINDS, *AUDIO_KINDS)  # of requests, besides text generation


@dataclass(frozen=True)
class Reading:
    time_unit: str | None = None
    date_order: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)  # the column for a role
    sheet: str | None = None
    skip_bad_rows: bool = False
    tokenizer: str | None = None  # counts the rows that have text and no counts
    allow_strays: bool = False  # rows far from the rest do no harm where long silences are cut out
    kind: str | None = None  # of every row; or, where the file gives kinds, of the rows to keep

    def __post_init__(self) -> None:
        if self.time_unit is not None and self.time_unit not in PER_SECOND:
            raise InputError(f"Unknown time unit {self.time_unit!r}. {suggest(self.time_unit, PER_SECOND)}")
        if self.date_order is not None and self.date_order not in DATE_ORDERS:
            raise InputError(f"Unknown date order {self.date_order!r}. {suggest(self.date_order, DATE_ORDERS)}")
        if self.kind is not None and self.kind not in KINDS:
            raise InputError(f"Unknown kind of request {self.kind!r}. {suggest(self.kind, KINDS)}")
