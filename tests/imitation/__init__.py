import os
from pathlib import Path


def imitating(system):
    """The environment of that system, with ASCII for its console and files. Our Linux is one without uvloop."""
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": "ascii"}
    return os.environ | ascii_only | {"IMITATE": system, "PYTHONPATH": str(Path(__file__).parent)}
