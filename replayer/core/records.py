"""The base of everything that is stored as JSON."""

from msgspec import Struct


class Record(Struct, frozen=True, kw_only=True):
    pass
