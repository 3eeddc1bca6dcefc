"""Replay real traffic at an OpenAI-compatible LLM server and find its capacity."""

from typing import TYPE_CHECKING

from replayer.core.errors import InputError, NoAnswerError, ReplayerError
from replayer.core.version import __version__

if TYPE_CHECKING:
    from replayer.api import CapacityResult, Listener, Plan, RunResult, capacity, compose, fit, report, run, serve
else:

    def __getattr__(name: str) -> object:
        # Imported on first use, so that `replayer --help` does not wait for pandas.
        if name not in __all__:
            raise AttributeError(f"module 'replayer' has no attribute {name!r}")
        from replayer import api

        return getattr(api, name)


__all__ = [
    "CapacityResult",
    "InputError",
    "Listener",
    "NoAnswerError",
    "Plan",
    "ReplayerError",
    "RunResult",
    "__version__",
    "capacity",
    "compose",
    "fit",
    "report",
    "run",
    "serve",
]
