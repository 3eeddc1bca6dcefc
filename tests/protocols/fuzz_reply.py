"""Coverage-guided fuzzing of the reply parser: pip install atheris, then

python -m tests.protocols.fuzz_reply -max_total_time=60
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["replayer.protocols"]):
    import replayer.protocols  # noqa: F401

from tests.protocols.shapes import SHAPES
from tests.protocols.test_reply import facts, read


def check(data):
    size, body = 1 + (data or b"\0")[0] % 64, data[1:]
    whole = read([body])
    assert whole.outcome is not None
    assert facts(read([body[i : i + size] for i in range(0, len(body), size)])) == facts(whole)


if __name__ == "__main__":
    corpus = Path(tempfile.mkdtemp())
    for number, shape in enumerate(SHAPES.values()):
        (corpus / str(number)).write_bytes(b"\7" + shape.body[:2000])
    atheris.Setup([*sys.argv, str(corpus)], check)
    atheris.Fuzz()
