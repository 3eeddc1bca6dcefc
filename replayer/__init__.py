"""Replay real traffic at an OpenAI-compatible LLM server and find its capacity."""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from replayer.core.errors import (
    InputError as InputError,
    NoAnswerError as NoAnswerError,
    ReplayerError as ReplayerError,
)
from replayer.core.version import __version__ as __version__

# Each is imported on first use, so that a command waits only for the libraries that it needs.
_HOMES = {
    "capacity.calibrate": "CalibrateResult",
    "gate.result": "GateResult",
    "compare.result": "CompareResult",
    "replay.restate": "RestatedResult",
    "analysis.results": "CapacityResult RunResult Step StressResult",
    "interop.summaries": "SummaryResult",
    "compare.command": "compare",
    "traffic.drift.command": "drift",
    "interop.command": "export import_result",
    "gate.command": "assert_gate gate",
    "capacity.command": "capacity",
    "replay.command": "run stress",
    "traffic.profile.command": "profile",
    "traffic.inputs": "load_trace",
    "replay.report": "report",
    "capacity.simulator_commands": "calibrate serve",
    "fleet.command": "check_size size",
    "traffic.workloads": "ComposeResult FitResult compose fit init",
    "core.records": "Progress",
    "core.tables": "Trace",
    "runners.listener": "Listener",
    "fleet.result": "SizeCheckResult SizeResult",
    "traffic.drift.result": "DriftResult",
    "traffic.profile.result": "ProfileResult",
}

if TYPE_CHECKING:
    from replayer.analysis.results import (
        CapacityResult as CapacityResult,
        RunResult as RunResult,
        Step as Step,
        StressResult as StressResult,
    )
    from replayer.capacity.calibrate import CalibrateResult as CalibrateResult
    from replayer.capacity.command import capacity as capacity
    from replayer.capacity.simulator_commands import calibrate as calibrate, serve as serve
    from replayer.compare.command import compare as compare
    from replayer.compare.result import CompareResult as CompareResult
    from replayer.core.records import Progress as Progress
    from replayer.core.tables import Trace as Trace
    from replayer.fleet.command import check_size as check_size, size as size
    from replayer.fleet.result import SizeCheckResult as SizeCheckResult, SizeResult as SizeResult
    from replayer.gate.command import assert_gate as assert_gate, gate as gate
    from replayer.gate.result import GateResult as GateResult
    from replayer.interop.command import export as export, import_result as import_result
    from replayer.interop.summaries import SummaryResult as SummaryResult
    from replayer.replay.command import run as run, stress as stress
    from replayer.replay.report import report as report
    from replayer.replay.restate import RestatedResult as RestatedResult
    from replayer.runners.listener import Listener as Listener
    from replayer.traffic.drift.command import drift as drift
    from replayer.traffic.drift.result import DriftResult as DriftResult
    from replayer.traffic.inputs import load_trace as load_trace
    from replayer.traffic.profile.command import profile as profile
    from replayer.traffic.profile.result import ProfileResult as ProfileResult
    from replayer.traffic.workloads import (
        ComposeResult as ComposeResult,
        FitResult as FitResult,
        compose as compose,
        fit as fit,
        init as init,
    )
else:
    __all__ = ["InputError", "NoAnswerError", "ReplayerError", "__version__", *" ".join(_HOMES.values()).split()]

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names.split():
                return getattr(import_module(f"replayer.{home}"), name)
        raise AttributeError(f"module 'replayer' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__

    class _Package(ModuleType):
        def __setattr__(self, name: str, value: object) -> None:
            # Importing the package `capacity` or `gate` would otherwise hide the function of that name.
            if not (isinstance(value, ModuleType) and name in __all__):
                super().__setattr__(name, value)

    sys.modules[__name__].__class__ = _Package
