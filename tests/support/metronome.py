"""Build and run `metronome.c`, an endpoint whose true timings are known."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import trustme


@contextmanager
def metronome(
    folder: Path, ttft_ms: float, itl_ms: float, slots: int = 0, *, like_vllm: bool = False, tls: bool = False
) -> Iterator[str]:
    """Yields its URL. Afterwards, `seen(folder)` is what it saw. With `tls`, its authority is `folder / "ca.pem"`."""
    binary, source = folder / "metronome", Path(__file__).with_suffix(".c")
    flags = ["-DLIKE_VLLM"] if like_vllm else []
    if tls:
        (authority := trustme.CA()).cert_pem.write_to_path(folder / "ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        flags += [f'-DTLS_PEM="{folder / "server.pem"}"', "-lssl", "-lcrypto"]
    subprocess.run([os.environ.get("CC", "cc"), "-O3", "-o", binary, source, *flags], check=True)
    command = [str(word) for word in (binary, 0, ttft_ms, itl_ms, slots, folder / "server.csv")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        try:
            yield server.stdout.readline().strip().replace("http", "https" if tls else "http")
        finally:
            server.terminate()


def seen(folder: Path) -> pd.DataFrame:
    """The log in order of arrival, without the one-token trials that come before a run."""
    log = pd.read_csv(folder / "server.csv")
    return log[log["max_tokens"] > 1].sort_values("arrived_us", ignore_index=True)
