"""The clients' requests, merged into the rows of a plan."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from replayer.core.prefixes import Prefixes, joined
from replayer.core.tables import EXTRAS, LABELS, TEXT_EXTRAS, Ints
from replayer.workload.clients import ClientSource
from replayer.workload.columns import GROUPS, ClientRequests


def merge(
    clients: Mapping[str, ClientRequests], sources: Mapping[str, ClientSource], heads: Mapping[str, str]
) -> dict[str, Any]:
    """A plan's `rows`, `prefixes`, `texts` and `contents`. Requests due together keep the order of the clients.

    `heads` has the first client of the pipeline that each is in, if any.
    """
    parts, origins = list(clients.values()), [sources[name] for name in clients]
    none, leaders = np.empty(0, np.int64), [list(clients).index(heads.get(name, name)) for name in clients]
    due_s = np.concatenate([requests.due_s for requests in parts])
    order = np.argsort(due_s, kind="stable")
    if heads:  # the calls of a task stand together
        places = np.concatenate([np.arange(len(part)) for part in parts])
        order = np.lexsort((places, np.repeat(leaders, list(map(len, parts))), due_s))
    columns: dict[str, Any] = {
        column: np.concatenate([getattr(requests, column) for requests in parts])[order]
        for column in ("due_s", "input_tokens", "output_tokens", "stream")
    }
    for label in ("client", *LABELS):
        columns[label] = _label(label, parts, origins, order)
    tree, first_nodes = joined([source.prefixes or Prefixes(none, none) for source in origins])
    # Each client numbers these from 0.
    firsts = {
        "prefix": first_nodes,
        "text": np.cumsum([0, *(len(source.texts) for source in origins)]).tolist(),
    }
    for name in GROUPS:
        firsts[name] = np.cumsum([0, *(part.extras.get(name, none).max(initial=-1) + 1 for part in parts)]).tolist()
    firsts["task"] = [firsts["task"][leader] for leader in leaders]
    for name in EXTRAS:
        if any(name in requests.extras for requests in parts):
            values = [requests.extra(name) for requests in parts]
            columns[name] = np.concatenate(_renumbered(values, firsts[name]) if name in firsts else values)[order]
    columns |= {name: pd.Series(columns[name], dtype="category") for name in TEXT_EXTRAS if name in columns}
    own = [source.texts for source in origins if source.texts]
    texts = own[0] if len(own) == 1 else [text for each in own for text in each]
    contents = {source.client.name: source.content for source in origins if source.content is not None}
    rows = pd.DataFrame(columns, copy=False)
    return {"rows": rows, "prefixes": tree if len(tree) else None, "texts": texts, "contents": contents}


def _renumbered(parts: Sequence[NDArray[Any]], firsts: Sequence[int]) -> list[NDArray[Any]]:
    return [np.where(part < 0, -1, part + first) for part, first in zip(parts, firsts, strict=False)]


def _label(label: str, parts: Sequence[ClientRequests], sources: Sequence[ClientSource], order: Ints) -> object:
    # The categories do not depend on which rows were drawn, so the laps of a scenario concatenate as categoricals.
    known: dict[str, int] = {}
    codes = []
    for requests, source in zip(parts, sources, strict=True):
        stated = source.client.name if label == "client" else getattr(source.client, label, None)
        recorded = source.labels.get(label) if source.labels is not None and stated is None else None
        if label == "tenant" and (recorded is None or recorded.hasnans):
            stated = source.client.name
        fallback = -1 if stated is None else known.setdefault(stated, len(known))
        if recorded is None:
            codes.append(np.full(len(requests), fallback, np.int32))
            continue
        # A null has the code -1, which picks the fallback at the end.
        recode = [*(known.setdefault(str(value), len(known)) for value in recorded.cat.categories), fallback]
        codes.append(np.array(recode, np.int32)[recorded.cat.codes.to_numpy()[requests.source_row]])
    merged = np.concatenate(codes)
    return pd.Categorical.from_codes(merged[order] if known else merged, pd.Index(list(known), dtype="str"))
