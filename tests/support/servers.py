"""Real servers on loopback. `make test-real` installs them in .cache/."""

import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import httpx

from tests.support.environments import CACHE, TORCH, environment, vllm_rs

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BESIDE = Path(__file__).parents[3] / "shared"
TIMED_VLLM = Path(os.environ.get("REPLAYER_TIMED_VLLM", _BESIDE / "timed-vllm"))
TRACES = Path(os.environ.get("REPLAYER_TRACES", _BESIDE / "traces"))
GPU_DATA = Path(os.environ.get("REPLAYER_GPU_DATA", _BESIDE / "gpu-data"))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return int(sock.getsockname()[1])


@contextmanager
def serving(command: Sequence[object], folder: Path, ready_route: str = "/health") -> Iterator[str]:
    port = free_port()
    url, log = f"http://127.0.0.1:{port}", folder / "server.log"
    with log.open("w") as out:
        server = subprocess.Popen(
            [*map(str, command), "--host", "127.0.0.1", "--port", str(port)], stdout=out, stderr=out, process_group=0
        )
    try:
        deadline = time.monotonic() + 300
        while True:
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            with suppress(httpx.HTTPError):
                if httpx.get(url + ready_route, trust_env=False).status_code == 200:
                    break
            time.sleep(0.1)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # vLLM's engine is a process of its own
        server.wait()


def vllm_render_server(folder: Path) -> AbstractContextManager[str]:
    """vLLM's own front end. It validates and tokenises a request, and generates nothing."""
    return serving([vllm_rs(), "render", TOKENIZER], folder, "/v1/models")


def transformers_server(folder: Path) -> AbstractContextManager[str]:
    program = environment("transformers", TORCH, "transformers[serving]") / "transformers"
    return serving([program, "serve", TOKENIZER, "--device", "cpu"], folder)


def llama_server(folder: Path, *flags: object, model: Path = CACHE / "tiny.gguf") -> AbstractContextManager[str]:
    usual = ["-m", model, "--alias", "tiny", "--threads", 1, "--metrics", "--parallel", 4, "-c", 8192]
    return serving([CACHE / "llama/bin/llama-server", *usual, *flags], folder)


def timed_vllm_environment() -> Path:
    folder = CACHE / "vllm"
    if not (folder / "installed").exists():
        # pip builds in the source folder, which may be read-only.
        with tempfile.TemporaryDirectory() as scratch:
            source = shutil.copytree(TIMED_VLLM, Path(scratch, "source"))
            subprocess.run(["chmod", "-R", "u+w", source], check=True)
            subprocess.run([source / "install", folder], check=True)
        (folder / "installed").touch()
    return folder


def timed_vllm_server(folder: Path, *flags: object) -> AbstractContextManager[str]:
    """vLLM's own server, scheduler and KV cache, on a device that computes nothing and takes a stated time a step."""
    return serving([TIMED_VLLM / "serve", timed_vllm_environment(), *flags], folder)


@contextmanager
def timed_vllm_replicas(folder: Path, devices: Sequence[Mapping[str, float]]) -> Iterator[list[str]]:
    """Started side by side. Each names itself in the reply header x-replica."""

    def start(number: int) -> str:
        (own := folder / f"replica-{number}").mkdir(parents=True, exist_ok=True)
        flags = "--max-model-len", 32_768, "--middleware", "replica_header.ReplicaHeader"
        serve = "env", f"PYTHONPATH={folder}", TIMED_VLLM / "serve", installed
        return stack.enter_context(serving([*serve, *flags, "--additional-config", json.dumps(devices[number])], own))

    installed = timed_vllm_environment()
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(__file__).with_name("replica_header.py"), folder)
    with ExitStack() as stack, ThreadPoolExecutor(len(devices)) as pool:
        yield list(pool.map(start, range(len(devices))))


def vllm_router(folder: Path, policy: str, urls: Sequence[str]) -> AbstractContextManager[str]:
    program = environment("router", "vllm-router==0.1.17") / "vllm-router"
    return serving([program, "--policy", policy, "--prometheus-port", free_port(), "--worker-urls", *urls], folder)
