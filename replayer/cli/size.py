from pathlib import Path
from typing import Annotated, Any

import typer

import replayer
from replayer.cli.options import LOAD, SIMULATOR, SLO, AsJson, Out, decoded, flag, with_flags, without
from replayer.cli.size_policy import AUTOSCALE
from replayer.cli.size_verify import VERIFY
from replayer.core.errors import InputError

_DEMAND = (
    flag("demand", list[str], "TRAFFIC", "A trace, a scenario, or a result of profile."),
    flag("peak_rps", float, "R", "In its place: the peak rate."),
    flag("mean_rps", float, "R", "The mean rate, for the cost."),
    flag("burst_rps", float, "R", "The rate in a burst."),
    flag("input_tokens", float, "N", "The mean prompt."),
    flag("output_tokens", float, "N", "The mean answer."),
    flag(
        "peak_window", str, "DURATION", "What the peak is a mean over. Default: as long as the capacity's runs, or 5m."
    ),
    flag("growth", str, "SHARE", "Of the demand in a month, such as 5%."),
    flag("lead_time", str, "DURATION", "How long it takes to get more. Default: 90d."),
    flag(
        "check", list[str], "TRAFFIC", "Test a saved plan against this fresh trace or profile. Exits with 1 if stale."
    ),
)
_REPLICA = (
    flag("capacity_rps", float, "R", "In place of a result: what one replica can take."),
    flag("utilization", str, "SHARE", "Of its capacity, at the peak. Default: the watermark's, which is 1 / 1.2."),
    flag("spare", int, "N", "Replicas to lose. Default: 1."),
    flag("mean_e2e", str, "DURATION", "The mean E2E, for Little's law. Default: as measured."),
    flag("slots", int, "N", "The most requests that a replica serves at once."),
    flag("model_config", str, "FILE", "The model's config.json, preset or hub name, for KV memory."),
    flag("kv_cache_dtype", str, "auto|fp8", "Default: auto, which is BF16."),
    flag("kv_memory_gib", float, "GIB", "What one replica has for its KV cache."),
    flag("safety", float, "F", "The token formula's factor. Default: 1.2."),
    flag("watts", float, "W", "What one replica draws. Default: its label."),
    flag("power_kw", float, "KW", "The most that the fleet may draw."),
)
_COST = (
    flag("price", float, "P", "Of one replica for an hour, on demand. Default: its label."),
    flag("price_reserved", float, "P", "Likewise, reserved."),
    flag("price_spot", float, "P", "Likewise, on the spot market."),
    flag("spot_share", str, "SHARE", "The most of the running replicas that may be spot. Default: 30%."),
    flag("attempts", float, "N", "Requests sent for each success. Default: as measured, or 1."),
    flag("revenue_per_million_tokens", float, "P", "What a million tokens earn."),
    flag("revenue_per_request", float, "P", "Or what a successful request earns."),
)


_REPLAYS = (
    flag("verify", bool, None, "Replay the demand on a simulated fleet, and find the fewest replicas that hold."),
    flag("autoscale", bool, None, "Replay the scaling policy on a simulated fleet, beside a fixed one."),
    *SLO,
    *SIMULATOR,
)


@with_flags(_DEMAND, _REPLICA, _COST, _REPLAYS, VERIFY, AUTOSCALE, without(LOAD, ["concurrency"]))
def size(
    result: Annotated[Path | None, typer.Argument(help="A result of capacity; with --check, a plan.")] = None,
    out: Out = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """How many replicas, at what cost, scaled how?

    Example: replayer size results/h100 --demand week.csv --price 6 --growth 5% --verify
    """
    from replayer.cli.display import Display
    from replayer.fleet.page import assumptions_table, size_tables
    from replayer.fleet.policy_page import policy_tables
    from replayer.report.terminal import print_answer

    display, given = Display(), {name: value for name, value in decoded(options).items() if value is not None}
    if fresh := given.pop("check", None):
        known = {"attempts", *(each.name for each in LOAD)}
        if result is None:
            raise InputError("--check takes a plan and traffic: replayer size PLAN --check TRACE")
        if extra := sorted(given.keys() - known) + ["out"] * bool(out):
            flag = extra[0].replace("_", "-")
            raise InputError(f"--check tests the plan as it was saved and writes nothing, so it takes no --{flag}.")
        checked = replayer.check_size(result, fresh, **given)
        display.conclude(
            checked,
            lambda: print_answer(
                [assumptions_table(checked.checks)], checked.notes, checked.answer, outcome=checked.verdict
            ),
            as_json=as_json,
            remarks=[checked.answer],
        )
        raise typer.Exit(int(checked.verdict == "fail"))
    plan = replayer.size(result, out=out, listener=display, **given)
    # The policy is long, so the terminal has it only when asked.
    shown = size_tables(plan) + (policy_tables(plan.policy, plan.policy_replay) if plan.policy_replay else [])
    warnings = [f"Warning: {text}" for text in plan.warnings]
    display.conclude(
        plan,
        lambda: print_answer(shown, warnings, plan.answer, simulated=plan.simulated),
        as_json=as_json,
        remarks=[*warnings, plan.answer],
    )
    raise typer.Exit(1 if plan.verification and plan.verification.replicas is None else 0)
