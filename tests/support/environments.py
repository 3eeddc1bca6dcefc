"""Other programs, each installed from its own package in .cache/, outside our environment."""

import subprocess
import sys
import zipfile
from pathlib import Path

CACHE = Path(__file__).parents[2] / ".cache"
VLLM = "0.35.0"
TORCH = "torch==2.13.0"  # installed first, or a package that needs it pulls in a CUDA build


def _pip(python: Path | str, *words: object) -> None:
    subprocess.run([python, "-m", "pip", "--quiet", *map(str, words)], check=True)


def environment(name: str, *requirements: str) -> Path:
    """The bin folder of an environment that has these packages, installed one after another."""
    folder = CACHE / name
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for requirement in requirements:
            _pip(folder / "bin/python", "install", requirement)
        (folder / "installed").touch()
    return folder / "bin"


def vllm_rs() -> Path:
    """vLLM's wheel needs CUDA, but the Rust program inside it runs alone."""
    binary = CACHE / f"vllm-rs-{VLLM}"
    if not binary.exists():
        _pip(sys.executable, "download", "--no-deps", "--dest", CACHE, f"vllm=={VLLM}")
        wheel = next(CACHE.glob(f"vllm-{VLLM}*.whl"))
        with zipfile.ZipFile(wheel) as archive:
            binary.write_bytes(archive.read("vllm/vllm-rs"))
        binary.chmod(0o755)
        wheel.unlink()
    return binary
