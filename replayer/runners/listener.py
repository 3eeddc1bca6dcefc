"""How a caller hears of the work as it goes."""

from pathlib import Path

from replayer.analysis.results import Step
from replayer.core.records import Progress


class Listener:
    """Hears of an experiment as it goes. `progress` is called between requests, so it must be quick."""

    def note(self, text: str) -> None:
        pass

    def progress(self, progress: Progress) -> None:
        pass

    def step_begins(self, number: int, role: str, level: float) -> None:
        pass

    def step_ends(self, step: Step) -> None:
        pass

    def saved(self, folder: Path) -> None:
        pass

    def serving(self, url: str) -> None:
        pass
