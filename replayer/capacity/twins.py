"""Which twin a server gets."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import structs

from replayer.capacity.fit import FEWEST_TO_FIT, fit_twin
from replayer.capacity.live_twin import LiveTwin, fit_live
from replayer.capacity.queue_twin import QueueTwin
from replayer.capacity.recording import Recording
from replayer.capacity.routing import ONE_REPLICA, layout_of
from replayer.capacity.split_twin import SplitTwin
from replayer.capacity.twin import EngineTwin, Twin
from replayer.core.kinds import Endpoint
from replayer.core.settings import Replica


@dataclass
class KnownServer:
    """What is known beforehand of the main endpoint's server."""

    known: Replica
    timeout_s: float
    replicas: int = 1
    needs_warming: bool = True
    urls: int | None = None  # if fewer than the replicas, which are then behind a router


def has_queue(twin: Twin) -> bool:
    """Whether it draws any service times at random from those that were measured."""
    parts = twin.parts.values() if isinstance(twin, SplitTwin) else [twin]
    return any(isinstance(each, QueueTwin | LiveTwin) for each in parts)


def rerouted(twin: Twin, recordings: Sequence[Recording], server: KnownServer) -> bool:
    """Whether the steps now show another router. A twin that is told each request's replica fits them all the same."""
    if not isinstance(twin, EngineTwin) or twin.layout.replicas == 1:
        return False
    now, before = layout_of(recordings, server.urls or server.replicas, server.replicas), twin.layout
    return (now.router, now.slow_names, bool(now.shares)) != (before.router, before.slow_names, bool(before.shares))


def fit_servers(
    recordings: Sequence[Recording],
    endpoints: Sequence[Endpoint],
    server: KnownServer,
    requests: int,
    last: Twin | None,
) -> Twin | None:
    """None until every endpoint has answered enough. `last` is an earlier fit to start from."""
    parts, weights = {}, []
    for number, endpoint in enumerate(endpoints):
        own = [each.of_endpoint(endpoint) for each in recordings] if endpoints[1:] else recordings
        if sum(each.columns.ok.sum() for each in own) < FEWEST_TO_FIT:
            return None
        own, known = [each for each in own if each.columns.ok.any()], Replica() if number else server.known
        if endpoint.kind:  # a server's slots and context are for one text, not for a request
            known = structs.replace(known, max_num_seqs=None, max_model_len=None, kv_blocks=None)
        layout = ONE_REPLICA if number else layout_of(own, server.urls or server.replicas, server.replicas)
        weights.append(sum(float(each.columns.measured("e2e")[each.columns.ok].sum()) for each in own))
        start = last.parts[endpoint] if isinstance(last, SplitTwin) else last
        parts[endpoint] = (
            fit_live(own, known, server.timeout_s)
            if endpoint.kind == "realtime"
            else fit_twin(own, known, server.timeout_s, layout, requests // len(endpoints), start)
        )
    return SplitTwin(parts, weights) if endpoints[1:] else parts[endpoints[0]]
