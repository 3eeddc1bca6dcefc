"""When many of a run's answers look broken, the same requests go to the idle server, to learn if load is the cause."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from replayer.analysis.answers import EARLIER, suspects
from replayer.client.answers import Answer, ask_again
from replayer.client.server import Server
from replayer.core.answers import FAULTS
from replayer.core.tables import Run

_MOST_REQUESTS = 48


def answers_table(loaded: Sequence[Answer], idle: Sequence[Answer] = ()) -> pd.DataFrame | None:
    if not (every := [*loaded, *idle]):
        return None
    table = pd.DataFrame({"request_id": [each.request_id for each in every]})
    table["idle"] = table.index >= len(loaded)
    for fault in FAULTS:
        table[fault] = [fault in each.faults for each in every]
    texts = [each.text for each in every]
    return table if texts[0] is None else table.assign(text=pd.Series(texts))


class IdleAnswers:
    """Of one server. What one step learns spares the later ones their requests."""

    def __init__(self, server: Server, note: Callable[[str], None]) -> None:
        self._server, self._note = server, note
        self._earlier: list[Answer] = []
        self._load_breaks_answers = False

    def settle(self, run: Run, loaded: Sequence[Answer], most_s: float, drain: Callable[[float], None]) -> Run:
        """The run, with as many idle answers as it takes to explain its faults, or as fit in `most_s`."""
        until, idle = time.monotonic() + most_s, list[Answer]()

        def with_idle(answers: Sequence[Answer]) -> Run:
            return replace(run, answers=answers_table(loaded, answers))

        def unexplained() -> Iterator[Answer]:
            unsent = [loaded[i] for i in np.random.default_rng(0).permutation(len(loaded))]
            while len(idle) < _MOST_REQUESTS and (found := list(suspects(with_idle(idle)))):
                ids = {i for each in found if each.state == "open" for i in each.request_ids.tolist()}
                if not ids or any(each.state == "under_load" for each in found):
                    return
                answer = next(each for each in unsent if each.request_id in ids)
                unsent.append(unsent.pop(unsent.index(answer)))
                yield answer

        if most_s <= 0 or not next(unexplained(), None):
            return run
        # Other steps had other requests, so their answers may blame the load only once it has been proved.
        states = {each.state for each in suspects(with_idle(self._earlier))}
        if states == {"also_idle"} or (self._load_breaks_answers and "under_load" in states):
            return with_idle(self._earlier)
        self._note("Some answers look broken, so their requests are sent again to the idle server.")
        drain(most_s / 3)
        for answer in ask_again(self._server, unexplained(), until, keep_text=loaded[0].text is not None):
            idle.append(answer)  # one by one, since `unexplained` looks at them before it gives the next
        self._earlier += [replace(each, request_id=EARLIER, body=b"") for each in idle]
        self._load_breaks_answers |= any(each.state == "under_load" for each in suspects(with_idle(idle)))
        return with_idle(idle)
