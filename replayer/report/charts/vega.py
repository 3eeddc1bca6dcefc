"""Vega-Lite, in a process of its own. Its JavaScript engine aborts where it cannot reserve 64 GiB of addresses."""

import atexit
import json
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache
from typing import Any

from replayer.core.child import start_child

_TURN = threading.Lock()


@cache
def start() -> "subprocess.Popen[bytes]":
    """It takes a second or so to be ready, on another core."""
    child = start_child(__name__, quiet=True)
    atexit.register(_stop, child)
    return child


def _stop(child: "subprocess.Popen[bytes]") -> None:
    child.kill()
    with suppress(OSError, ValueError):
        child.communicate()


def to_svg(spec: dict[str, Any]) -> str | None:
    """None if the engine cannot run here."""
    with _TURN:
        child, answer = start(), b""
        assert child.stdin and child.stdout
        try:
            with suppress(OSError):
                child.stdin.write(json.dumps(spec).encode() + b"\n")
                child.stdin.flush()
                answer = child.stdout.readline()
        except KeyboardInterrupt:  # or the next chart would get this one's answer
            _stop(child)
            start.cache_clear()
            raise
    if not answer.endswith(b"\n"):
        return None
    drawing, problem = json.loads(answer)
    if problem:
        raise ValueError(problem)
    return str(drawing)


def to_png(drawing: str) -> bytes:
    """In a child that starts no engine. It too would abort if memory ran out."""
    picture = start_child(__name__, "png", quiet=True).communicate(drawing.encode())[0]
    if not picture:
        raise ValueError("the process that draws it ended early, perhaps for want of memory")
    return picture


def _serve() -> None:
    with suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # an abort is expected, and must leave no core file
    import vl_convert

    if sys.argv[1:] == ["png"]:
        sys.stdout.buffer.write(vl_convert.svg_to_png(sys.stdin.buffer.read().decode(), scale=2))
        return
    vl_convert.vegalite_to_svg({"mark": "point", "data": {"values": []}}, allowed_base_urls=[])
    for line in sys.stdin.buffer:
        try:
            answer = vl_convert.vegalite_to_svg(json.loads(line), allowed_base_urls=[]), ""
        except ValueError as error:
            answer = "", str(error)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()
