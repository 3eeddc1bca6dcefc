"""A run's figures by tenant, client, model, scenario, replica and size of request."""

import numpy as np
import pandas as pd

from replayer.analysis.kinds import image_tokens
from replayer.analysis.replicas import placement
from replayer.analysis.results import Breakdown, Group
from replayer.analysis.samples import Columns
from replayer.core.tables import UNLABELLED, Flags, Floats
from replayer.traces.buckets import token_buckets

MOST_GROUPS = 20
_BY_SIZE = ("tenant", "client", "model", "scenario")  # the others have an order of their own
OTHERS = "(others)"
INPUT_BUCKETS = pd.Index(["up to 256", "256 to 1K", "1K to 4K", "4K to 16K", "16K to 64K", "over 64K"])
_INPUT_EDGES = 256 * 4 ** np.arange(5)


def input_buckets(columns: Columns) -> "pd.Categorical[str]":
    return pd.Categorical.from_codes(np.searchsorted(_INPUT_EDGES, columns["input_tokens"]), INPUT_BUCKETS)


def _by_content(columns: Columns) -> "dict[str, pd.Categorical[str]]":
    found, rows = {}, columns.rows
    for label, name, unit in ("items", "items", ""), ("audio", "audio_s", " s"):
        if name in rows:
            powers = np.where(columns[name] > 0, np.ceil(np.log2(columns[name].clip(min=1))), -1).astype(int)
            names = [f"up to {2**each:,}{unit}" for each in range(powers.max(initial=0) + 1)]
            found[label] = pd.Categorical.from_codes(powers, pd.Index(names))
    if "images" in rows:
        codes, keys = pd.MultiIndex.from_frame(rows[["images", "image_width", "image_height"]]).factorize(sort=True)
        if len(keys) > MOST_GROUPS:
            codes, keys = pd.MultiIndex.from_frame(rows[["images"]]).factorize(sort=True)
        names = [f"{count} of {size[0]}x{size[1]}" if count and size else str(count) for count, *size in keys]
        found["images"] = pd.Categorical.from_codes(codes, pd.Index(names))
    return found


def breakdown(columns: Columns, good: Flags, counted: Flags) -> dict[str, Breakdown]:
    """`good` requests met every bound, out of those `counted`."""
    rows = columns.rows
    labels = {name: pd.Categorical(rows[name]) for name in ("tenant", "client", "model", "scenario") if name in rows}
    if np.array_equal(labels["client"].codes, labels["tenant"].codes):
        del labels["client"]
    if (replicas := placement(columns)) is not None:
        labels["replica"] = replicas
    if columns.of_kind("").all():
        labels["tokens"] = token_buckets(rows["input_tokens"].to_numpy(), rows["output_tokens"].to_numpy())
    if not (columns["audio_s"] > 0).any():
        labels["input"] = input_buckets(columns)
    labels |= _by_content(columns)
    tokens = columns["input_tokens"] + columns["output_tokens"]
    waits_s = {metric: np.where(columns.ok, columns.measured(metric), np.nan) for metric in ("ttft", "tpot", "e2e")}

    def group(name: str, members: Flags) -> Group:
        ttft, tpot, e2e = (_percentiles_ms(seconds[members]) for seconds in waits_s.values())
        judged = int(counted[members].sum())
        return Group(
            name=name,
            requests=int(members.sum()),
            failed=int(columns.failed[members].sum()),
            token_share=round(float(tokens[members].sum() / tokens.sum()), 6),
            attainment=round(int(good[members].sum()) / judged, 6) if judged else None,
            ttft_p50_ms=ttft[0],
            ttft_p99_ms=ttft[1],
            tpot_p99_ms=tpot[1],
            e2e_p50_ms=e2e[0],
            e2e_p99_ms=e2e[1],
            image_tokens=image_tokens(columns.where(members)) if "images" in rows and members.any() else None,
        )

    found = {}
    for label, values in labels.items():
        codes, names = values.codes.astype(np.int32) + 1, [UNLABELLED, *values.categories]
        sizes = np.bincount(codes, minlength=len(names))
        used = np.flatnonzero(sizes)
        if len(used) < 2:
            continue
        if label in _BY_SIZE or len(used) > MOST_GROUPS:
            used = used[np.argsort(-sizes[used], kind="stable")]
        groups = [group(names[code], codes == code) for code in used[:MOST_GROUPS]]
        if len(used) > MOST_GROUPS:
            groups.append(group(OTHERS, ~np.isin(codes, used[:MOST_GROUPS])))
        judged = np.bincount(codes, counted)
        found[label] = Breakdown(
            fairness=_jain(np.bincount(codes, good)[judged > 0] / judged[judged > 0]), groups=groups
        )
    return found


def _percentiles_ms(seconds: Floats) -> list[float | None]:
    known = seconds[~np.isnan(seconds)]
    return (np.percentile(known, (50, 99)) * 1000).round(4).tolist() if len(known) else [None, None]


def _jain(shares: Floats) -> float | None:
    return round(float(shares.sum() ** 2 / (len(shares) * (shares**2).sum())), 6) if shares.any() else None
