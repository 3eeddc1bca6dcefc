"""Play a plan against the simulated engine in virtual time, and record what a client would have seen."""

import math
from array import array

import numpy as np

from replayer.core.tables import Plan, Run
from replayer.runners.clients import GAUGE_SAMPLES, Clients
from replayer.simulator.engine import StepSpan
from replayer.simulator.hardware import EngineConfig
from replayer.simulator.speculative import SpeculativeEngine, new_engine


def play_virtual(plan: Plan, config: EngineConfig, timeout_s: float) -> Run:
    """The clients and the engine take turns, in the order of time."""
    engine, spans = new_engine(config), array("d")
    totals = engine.totals if isinstance(engine, SpeculativeEngine) else {}
    counted: list[tuple[int, ...]] = []
    clients = Clients(plan, config, timeout_s, engine.add, engine.abort)
    agenda, gauge_s, gauge_at = clients.agenda, max(plan.duration_s / GAUGE_SAMPLES, 0.05), 0.0
    while clients.open or agenda.next_s < math.inf:
        alarm_s, arrival_s = clients.next_alarm_s(), agenda.next_s + config.front_end_s
        until_s = min(alarm_s, arrival_s)
        if engine.next_step_s < until_s:
            spans.extend(engine.step(until_s))
            for request in engine.finished:
                clients.finished(request)
            if engine.now_s >= gauge_at:
                gauge_at = engine.now_s + gauge_s
                load = engine.waiting, engine.running + len(engine.finished), 1 - engine.free_blocks / config.kv_blocks
                clients.gauges.append(
                    (engine.now_s, *load, engine.preemptions, engine.cache_hits, engine.cache_queries)
                )
                counted.append(tuple(totals.values()))
        elif arrival_s <= alarm_s:
            clients.send()
        else:
            clients.alarm()
    if totals and clients.gauges:  # so that the counters also hold the last requests
        clients.gauges.append((engine.now_s, 0, 0, 0, engine.preemptions, engine.cache_hits, engine.cache_queries))
        counted.append(tuple(totals.values()))
    run = clients.run(np.array(spans).reshape(-1, len(StepSpan._fields)))
    if totals and run.metrics is not None:
        run.metrics[list(totals)] = np.array(counted).reshape(-1, len(totals))
    return run
