"""A Run, to its Summary."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from replayer.analysis import kinds
from replayer.analysis.answers import check_answers, describe_breakage
from replayer.analysis.diagnosis import diagnose, named
from replayer.analysis.flow import backlog_growing, offered_rps, recovery, throughput_rps, timeline, window_s
from replayer.analysis.groups import breakdown
from replayer.analysis.inside import occupancy, server_load, slowest, split
from replayer.analysis.judge import judge
from replayer.analysis.priorities import priorities_ignored
from replayer.analysis.replicas import MOST_REPLICAS
from replayer.analysis.results import Distribution, Failure, Lengths, PrefixHits, Requests, ServerLoad, Summary, Tokens
from replayer.analysis.routing import routing
from replayer.analysis.samples import Columns, Samples, count_gaps, distribution, tidy
from replayer.analysis.speculation import draft_counts
from replayer.analysis.task_summary import task_figures
from replayer.analysis.validity import MATERIAL_LAG_S, remedy
from replayer.core.slo import Slo
from replayer.core.tables import PLANNED_ENDINGS, Flags, Floats, Run
from replayer.core.units import format_duration
from replayer.workload.served import has_estimates

ENDINGS = {
    "gave_up": "it had already failed, and was stopped",
    "deadline": "its time was up",
    "interrupted": "it was interrupted",
    "server_lost": "the server stopped taking connections",
    "worker_lost": "a worker died or was cut off",
    "disk_full": "rows could no longer be written to the disk",
    "killed": "it is still going, or its process was killed",
}
_COUNTS = {"input": "prompt_tokens", "output": "completion_tokens"}
_STRAY = 0.01
EXACT_SHARE = 0.9  # of answers, from a server that holds them to a length


@dataclass(frozen=True)
class Analysis:
    summary: Summary
    samples: dict[str, Samples]  # what a search pools over runs


def analyse(run: Run, slos: Sequence[Slo]) -> Analysis:
    measured = run.rows["measured"].to_numpy(bool)
    columns = Columns(run, measured)
    everything = columns if measured.all() else Columns(run, np.ones_like(measured))
    gaps = count_gaps(columns, [slo.bound_s for slo in slos if slo.metric == "itl"])
    judgement = judge(columns, gaps, slos)

    info, ok = run.info, columns.ok
    start_s, end_s = window_s(columns)
    due_rps = offered_rps(columns, everything)
    growing = not info.concurrency and backlog_growing(columns)
    done_rps = throughput_rps(everything, (start_s, end_s), overloaded=growing or info.ending == "gave_up")
    # In a step that was given up, those still waiting are the evidence. Otherwise they were only cut short.
    counted = ok | columns.failed | (columns.unfinished & (info.ending == "gave_up"))
    good = int(judgement.good.sum())
    attainment = good / int(counted.sum()) if counted.any() else None
    if due_rps and attainment is not None and any(slo.metric != "errors" for slo in slos):
        goodput_rps: float | None = min(due_rps * attainment * (1 - columns.cancelled.mean()), done_rps or 0.0)
    else:
        goodput_rps = done_rps and done_rps * good / max(1, ok.sum())
    lengths = _lengths(columns)
    # A whole run is followed to its last answer; a step's window ends while the load is still on.
    followed_s = start_s, end_s if info.measured_s else np.nanmax(columns["end_s"], initial=end_s)
    server = server_load(run, *followed_s)
    answers, answer_warnings = check_answers(run, tidy(due_rps))
    diagnosis = None
    if answers and answers.breakage:  # no lag of the generator can have caused this
        why = describe_breakage(answers.breakage)
        judgement = replace(judgement, verdict="fail", reasons=[why, *judgement.reasons])
        diagnosis = named("answers", [why])
    elif judgement.verdict == "invalid":
        diagnosis = None if info.ending == "worker_lost" else named("generator", judgement.reasons[:1], remedy(run))
    elif judgement.verdict == "fail" or growing:
        missed = counted & ~judgement.good
        diagnosis = diagnose(columns, everything, missed, judgement.checks, server, gaps.distribution)

    def figures(seconds: Floats) -> Distribution:
        return distribution(seconds[ok])

    summary = Summary(
        verdict=judgement.verdict,
        reasons=judgement.reasons,
        warnings=[*_warnings(columns, lengths, gaps.distribution.p50, server), *answer_warnings],
        checks=judgement.checks,
        partial=info.ending != "complete",
        ending=info.ending,
        requests=Requests(
            planned=columns.size,
            ok=int(ok.sum()),
            failed=int(columns.failed.sum()),
            unfinished=int(columns.unfinished.sum()),
            not_sent=int(columns.not_sent.sum()),
            cancelled=int(columns.cancelled.sum()),
        ),
        failures=_failures(columns),
        duration_s=float(end_s - start_s),
        measured_s=info.measured_s and (start_s, end_s),
        offered_rps=tidy(due_rps),
        throughput_rps=tidy(done_rps),
        goodput_rps=tidy(goodput_rps),
        attainment=tidy(attainment),
        tokens_per_s=_token_rates(columns, done_rps),
        backlog_growing=growing,
        ttft_ms=figures(columns.measured("ttft")),
        itl_ms=gaps.distribution,
        tpot_ms=figures(columns.measured("tpot")),
        e2e_ms=figures(columns.measured("e2e")),
        queue_ms=figures(columns.measured("queue")),
        first_answer_ms=figures(columns.since_due("first_answer_s")),
        ttft_from_sent_ms=figures(columns["first_token_s"] - columns["sent_s"]),
        e2e_from_sent_ms=figures(columns["end_s"] - columns["sent_s"]),
        send_lag_ms=distribution(columns.since_due("sent_s")),
        loop_lag_ms=Distribution(**info.loop_lag_ms or {}),
        timestamps=info.timestamps,
        lengths=lengths,
        timeline=timeline(everything),
        concurrency=info.concurrency,
        attempts_per_success=tidy(np.fmax(columns["attempts"], 1)[counted].sum() / ok.sum()) if ok.any() else None,
        prefix_hits=_prefix_hits(columns),
        recovery=recovery(columns),
        breakdown=breakdown(columns, judgement.good, counted),
        server=server,
        split=split(columns, server),
        occupancy=occupancy(columns, everything, start_s, end_s),
        slowest=slowest(columns),
        diagnosis=diagnosis,
        kinds=kinds.by_kind(columns, done_rps),
        items_per_s=kinds.per_second(columns, columns["items"], done_rps),
        audio_s_per_s=kinds.per_second(columns, columns["audio_s"], done_rps),
        real_time_factor=kinds.real_time_factor(columns),
        final_ms=figures(columns.measured("final")),
        lag_ms=figures(columns.measured("lag")),
        image_tokens=kinds.image_tokens(columns),
        routing=routing(everything),
        tasks=task_figures(columns, (start_s, end_s), server),
        task_ms=distribution(columns.measured("task")[columns.succeeded("task")]),
        answers=answers,
        speculation=draft_counts(columns, *followed_s).figures,
        workers=info.workers,
    )
    # Taken last, so that they are not held while the summary's memory peaks.
    samples = {metric: columns.samples(metric) for metric in ("ttft", "e2e")} | {"itl": gaps.samples}
    return Analysis(summary, samples | judgement.samples)


def _failures(columns: Columns) -> list[Failure]:
    failures: list[Failure] = []
    if not columns.failed.any():
        return failures
    for outcome, rows in columns.rows.loc[columns.failed, ["outcome", "error"]].groupby("outcome", observed=True):
        message = next(iter(rows["error"].mode()), None)
        failures.append(Failure(outcome=str(outcome), count=len(rows), message=message))
    return sorted(failures, key=lambda failure: -failure.count)


def _estimated(columns: Columns, side: str) -> Flags:
    """A user's own texts, media, and answers that are not pinned."""
    if not has_estimates(columns.rows):
        return np.zeros(columns.size, bool)
    return (columns["text"] >= 0) | (columns["content"] >= 0) if side == "input" else columns["natural_end"] > 0


def _planned(columns: Columns, side: str) -> Floats:
    """The server's count takes the place of an estimate."""
    planned, counted, estimated = columns[f"{side}_tokens"], columns[_COUNTS[side]], _estimated(columns, side)
    if not (known := estimated & columns.ok & ~np.isnan(counted)).any():
        return planned
    return np.where(known, counted, np.where(estimated, planned * counted[known].sum() / planned[known].sum(), planned))


def _counted(columns: Columns, side: str) -> tuple[Floats, Flags]:
    """The server's counts, and the requests that have one."""
    counted = columns[_COUNTS[side]]
    known = columns.ok & ~np.isnan(counted)
    return counted[known], known


def _lengths(columns: Columns) -> Lengths:
    exact, ratio, mean, tail = {}, {}, {}, {}
    for side in _COUNTS:
        counted, known = _counted(columns, side)
        every = _planned(columns, side)
        planned = every[known]
        stated = ~_estimated(columns, side)[known]
        exact[side] = tidy((counted == planned)[stated].mean()) if stated.any() else None
        ratio[side] = tidy(counted.sum() / planned.sum()) if planned.sum() else None
        mean[side] = tidy(every.mean() * (ratio[side] or 1))
        tail[side] = tidy(np.percentile(every, 95)) if columns.size else None
    return Lengths(exact_share=Tokens(**exact), ratio=Tokens(**ratio), mean=Tokens(**mean), p95=Tokens(**tail))


def _token_rates(columns: Columns, done_rps: float | None) -> Tokens:
    counts = {side: _counted(columns, side)[0] for side in _COUNTS}
    return Tokens(**{side: tidy(c.mean() * done_rps) if len(c) and done_rps else None for side, c in counts.items()})


def _prefix_hits(columns: Columns) -> PrefixHits | None:
    if "shared_tokens" not in columns.rows or not columns.ok.any():
        return None
    planned = columns["shared_tokens"][columns.ok].sum() / columns["input_tokens"][columns.ok].sum()
    # Servers leave the count out where it is zero.
    reported = columns.ok & ~np.isnan(columns["prompt_tokens"]) & ~np.isnan(columns["cached_tokens"]).all()
    observed = (
        np.nansum(columns["cached_tokens"][reported]) / columns["prompt_tokens"][reported].sum()
        if reported.any()
        else None
    )
    return PrefixHits(planned=round(float(planned), 6), observed=tidy(observed))


def _warnings(columns: Columns, lengths: Lengths, itl_ms: float | None, server: ServerLoad | None) -> Iterator[str]:
    if server and server.restarts:
        yield "The server's counters fell during the run: it, or one of its engines, restarted."
    if (ending := columns.run.info.ending) not in PLANNED_ENDINGS:
        yield f"This run is partial: {ENDINGS[ending]}."
    if (error_s := max((w.clock_error_ms or 0 for w in columns.run.info.workers), default=0) / 1000) > MATERIAL_LAG_S:
        yield (
            f"The workers' clocks agree only to {format_duration(error_s)}, so arrivals may have shifted that much "
            "against each other. Each latency is from one clock, and stands."
        )
    advice = {
        "input": "Prompts cannot be shorter than the chat template; otherwise, name the model's --tokenizer.",
        "output": "The server does not hold answers to a length, so the load was not the planned one.",
    }
    for side in _COUNTS:
        ratio, exact = getattr(lengths.ratio, side), getattr(lengths.exact_share, side)
        if (
            exact is not None
            and ratio is not None
            and (abs(ratio - 1) > _STRAY or (side == "output" and exact < EXACT_SHARE))
        ):
            yield f"The server's {side} token counts stray to {ratio:.1%} of the plan. {advice[side]}"
    if (columns.ok & columns.of_kind("")).any() and lengths.ratio.output is None:
        yield "The server sent no usage, so token counts, token rates and TPOT are not measured."
    if (columns.of_kind("realtime") & columns.ok & np.isnan(columns["first_token_s"])).mean() > 0.5:
        yield "Most live sessions gave no text before their end, so they have no lag. Does the audio hold speech?"
    several = columns.ok & columns.stream & (np.fmin(columns["completion_tokens"], columns["output_tokens"]) > 8)
    if several.any() and (columns["chunks"][several] == 1).mean() > 0.5:
        yield "Streamed answers came in one piece, so TTFT is the whole wait. Is a proxy buffering them?"
    if itl_ms and np.mean(columns["stall_s"] * 1000 > max(2 * itl_ms, 10)) > 0.2:
        yield f"The generator often read tokens late, which blurs ITL but not TPOT. {remedy(columns.run)}."
    if (names := columns.rows["replica"].nunique()) > MOST_REPLICAS:
        yield f"The header of --replica-header had {names:,} values, so it names no replica. Name another."
    if priorities_ignored(columns):
        yield (
            "The server ignored priorities: urgent requests waited behind the others. vLLM needs "
            "--scheduling-policy priority, and SGLang needs --enable-priority-scheduling."
        )
    if (waited := int((columns["connect_s"] > 0.5).sum())) and columns.ok.any():
        yield f"{waited:,} requests waited over 500 ms for a connection. The server's listen backlog may be full."
