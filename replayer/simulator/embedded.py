"""The simulated replica in a child process, so that it and the load generator never wait for each other's Python."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from replayer.core.child import start_child
from replayer.core.errors import NoAnswerError
from replayer.core.settings import Replica
from replayer.simulator.hardware import configure

_START_TIMEOUT_S = 60


@contextmanager
def embedded(replica: Replica) -> Iterator[str]:
    """Serve `replica` on loopback for the length of the block, and give its URL."""
    configure(replica)  # a bad setting is an InputError here, rather than a dead child
    with start_child("replayer.simulator", msgspec.json.encode(replica).decode()) as child:
        watchdog = threading.Timer(_START_TIMEOUT_S, child.kill)
        try:
            watchdog.start()
            assert child.stdout
            url = child.stdout.readline().decode().strip()
            watchdog.cancel()
            if not url:
                raise NoAnswerError(
                    "The simulated server did not start. Run `replayer serve` to see why, or use --virtual."
                )
            yield url
        finally:
            watchdog.cancel()
            child.kill()
