"""`python -m replayer.core.lean MODULE`: a module as a program, without the parts of libraries that we never use."""

import runpy
import sys

# Each is imported with its library, which does without it: httpx's own command, and Arrow's cloud storage.
_UNUSED = ("httpx._main", "pyarrow._azurefs", "pyarrow._gcsfs", "pyarrow._hdfs", "pyarrow._s3fs")


def skip_unused_imports() -> None:
    """Only for a process that is all ours. It saves 15 MB and a tenth of the start."""
    for name in _UNUSED:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]


if __name__ == "__main__":
    skip_unused_imports()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
