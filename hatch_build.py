"""Compiles the client's inner loop on Linux. Without a compiler the package installs all the same, and uses Python."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_SOURCE = Path("replayer/client/_token_chunks.c")
_LIBRARY = _SOURCE.with_suffix(".abi3.so")


class CompileHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = TemporaryDirectory()
        if sys.platform != "linux" or sysconfig.get_config_var("Py_GIL_DISABLED"):
            return
        library = Path(self.root, _LIBRARY) if version == "editable" else Path(self._scratch.name, _LIBRARY.name)
        library.unlink(missing_ok=True)
        flags = "-O2", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "-o", library, Path(self.root, _SOURCE)
        try:
            subprocess.run([*shlex.split(os.environ.get("CC", "cc")), *flags], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"replayer is installed without its compiled inner loop: {error}")
            return
        if version != "editable":
            build_data["force_include"][str(library)] = str(_LIBRARY)
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"cp311-abi3-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
