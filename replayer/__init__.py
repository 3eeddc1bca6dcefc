"""Replay real traffic at an OpenAI-compatible LLM server and find its capacity."""

from importlib import import_module
from typing import TYPE_CHECKING

from replayer.core.errors import (
    InputError as InputError,
    NoAnswerError as NoAnswerError,
    ReplayerError as ReplayerError,
)
from replayer.core.version import __version__ as __version__

# Each is imported on first use, so that a command waits only for the libraries that it needs.
_HOMES = {
    "analysis.calibration": "Calibration",
    "analysis.gate.result": "GateResult",
    "analysis.ranking": "CompareResult",
    "analysis.restate": "Restated",
    "analysis.results": "CapacityResult RunResult StressResult",
    "api.compare": "compare",
    "api.drift": "drift",
    "api.exchange": "export import_result",
    "api.gate": "assert_gate gate",
    "api.init": "init",
    "api.measure": "calibrate capacity compose fit run serve stress",
    "api.profile": "profile",
    "api.reading": "load_trace",
    "api.report": "report",
    "api.size": "check_plan size",
    "core.tables": "Plan",
    "experiments.bench": "Listener",
    "fleet.plan": "PlanCheck SizeResult",
    "traffic.drift": "DriftResult",
    "traffic.profile.result": "Profile",
}

if TYPE_CHECKING:
    from replayer.analysis.calibration import Calibration as Calibration
    from replayer.analysis.gate.result import GateResult as GateResult
    from replayer.analysis.ranking import CompareResult as CompareResult
    from replayer.analysis.restate import Restated as Restated
    from replayer.analysis.results import (
        CapacityResult as CapacityResult,
        RunResult as RunResult,
        StressResult as StressResult,
    )
    from replayer.api.compare import compare as compare
    from replayer.api.drift import drift as drift
    from replayer.api.exchange import export as export, import_result as import_result
    from replayer.api.gate import assert_gate as assert_gate, gate as gate
    from replayer.api.init import init as init
    from replayer.api.measure import (
        calibrate as calibrate,
        capacity as capacity,
        compose as compose,
        fit as fit,
        run as run,
        serve as serve,
        stress as stress,
    )
    from replayer.api.profile import profile as profile
    from replayer.api.reading import load_trace as load_trace
    from replayer.api.report import report as report
    from replayer.api.size import check_plan as check_plan, size as size
    from replayer.core.tables import Plan as Plan
    from replayer.experiments.bench import Listener as Listener
    from replayer.fleet.plan import PlanCheck as PlanCheck, SizeResult as SizeResult
    from replayer.traffic.drift import DriftResult as DriftResult
    from replayer.traffic.profile.result import Profile as Profile
else:
    __all__ = ["InputError", "NoAnswerError", "ReplayerError", "__version__", *" ".join(_HOMES.values()).split()]

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names.split():
                return getattr(import_module(f"replayer.{home}"), name)
        raise AttributeError(f"module 'replayer' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
