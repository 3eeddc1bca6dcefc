"""Bytes held as parts of shared buffers, so that a large body is sent without being copied."""

Pieces = list[bytes | memoryview]
