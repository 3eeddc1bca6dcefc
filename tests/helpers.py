import json
import subprocess
import sys


def command(*words, **options):
    """Run the real command."""
    return subprocess.run(
        [sys.executable, "-m", "replayer", *map(str, words)], capture_output=True, text=True, timeout=240, **options
    )


def write_trace(path, rows):
    """`rows` are (milliseconds, input tokens, output tokens), each optionally followed by a dict of other fields."""
    records = ({"timestamp_ms": t, "input_tokens": i, "output_tokens": o, **dict(*more)} for t, i, o, *more in rows)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def common_start(one, other):
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
