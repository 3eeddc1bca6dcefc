"""The figures of requests that hold batches, images or audio."""

import numpy as np

from replayer.analysis.results import Distribution, KindFigures
from replayer.analysis.samples import Columns, distribution, tidy
from replayer.core.kinds import KINDS
from replayer.core.tables import Floats


def per_second(columns: Columns, amounts: Floats, done_rps: float | None) -> float | None:
    """Of what the successes held. None if they held none."""
    total = np.nansum(amounts[columns.ok])
    return tidy(total / columns.ok.sum() * done_rps) if total and done_rps else None


def by_kind(columns: Columns, done_rps: float | None) -> dict[str, KindFigures]:
    found: dict[str, KindFigures] = {}
    for kind in KINDS:
        if (own := columns.of_kind(kind)).any():
            found[kind] = KindFigures(
                requests=int(own.sum()),
                throughput_rps=per_second(columns, own.astype(float), done_rps),
                items_per_s=per_second(columns, own * columns["items"], done_rps),
                tokens_per_s=per_second(columns, own * columns["prompt_tokens"], done_rps),
                audio_s_per_s=per_second(columns, own * columns["audio_s"], done_rps),
                e2e_ms=distribution(columns.measured("e2e")[own & columns.ok]),
            )
    return found


def real_time_factor(columns: Columns) -> Distribution:
    """Latency over the audio's duration."""
    own = columns.of_kind("transcriptions") & columns.ok
    return distribution(columns.measured("e2e")[own] / columns["audio_s"][own] / 1000)


def image_tokens(columns: Columns) -> float | None:
    """For each image: what the server counted beyond the text, whose length is exact."""
    known = columns.ok & (columns["images"] > 0) & ~np.isnan(columns["prompt_tokens"])
    beyond = columns["prompt_tokens"] - columns["input_tokens"] + columns["media_tokens"]
    return tidy(beyond[known].sum() / columns["images"][known].sum()) if known.any() else None
