"""The files that the reference pages take the reader to have."""

import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
from tokenizers import Tokenizer, models, pre_tokenizers

import replayer
from replayer.workload.words import WORDS
from tests.real.manual import ROOT

_START_MS = pd.Timestamp("2026-02-25", tz="UTC").value // 10**6
_DAY_MS = 86_400_000


def _footprints(requests, span_ms, start_ms=_START_MS):
    """Short answers, so that real time passes quickly."""
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "timestamp_ms": start_ms + np.sort(random.integers(0, span_ms, requests)),
            "tenant": random.choice(["acme", "globex"], requests),
            "input_tokens": random.integers(100, 600, requests),
            "output_tokens": random.integers(2, 8, requests),
        }
    )


def _json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write_stand_ins(folder):
    for name in "traces", "logs", "tokenizer":
        (folder / name).mkdir()
    trace = _footprints(400, 8000)
    for name in "trace.csv", "traces/monday.csv", "monday.csv.gz":
        trace.to_csv(folder / name, index=False)
    _footprints(400, 8000, _START_MS + _DAY_MS).to_parquet(folder / "tuesday.parquet")
    _footprints(5000, 7 * _DAY_MS).to_csv(folder / "week.csv", index=False)

    rows = trace.to_dict("records")
    texts = {
        "logs/footprints-2026-03-02.jsonl": _json_lines(rows),
        "gateway.log": _json_lines(rows) + "shutting down\n",
        "log.jsonl": _json_lines(
            {"received": row["timestamp_ms"], "stats": {"in": 9}, "output_tokens": 3, "tenant": "a"} for row in rows
        ),
        "chats.jsonl": _json_lines(
            {"timestamp_ms": row["timestamp_ms"], "prompt": "a b c", "response": "d e"} for row in rows
        ),
        "requests.jsonl": _json_lines({"prompt": " ".join(WORDS[i:]), "output_tokens": 8} for i in range(20)),
        "my_gateway.py": "async def app(scope, receive, send): ...\n",
        "tokenizer/tokenizer_config.json": '{"tokenizer_class": "PreTrainedTokenizerFast"}',
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
    with pa.output_stream(folder / "day.jsonl.zst") as file:
        file.write(_json_lines(rows).encode())
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["?", *WORDS])}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.save(str(folder / "tokenizer/tokenizer.json"))
    shutil.copy(ROOT / "tests/interop/files/vllm.json", folder)
    deficit = np.repeat([10, 14], 12) + np.random.default_rng(0).normal(size=24)
    pd.DataFrame({"deficit": deficit}).to_csv(folder / "series.csv", index=False)

    results = folder / "results"
    for gpu in "h100", "l40s":
        search = {"virtual": True, "effort": "quick", "step_duration": "5s", "slo": "ttft:p99=800ms"}
        replayer.capacity(folder / "trace.csv", simulator={"gpu": gpu}, out=results / gpu, **search)
    replayer.run(folder / "trace.csv", virtual=True, window="..2s", out=results / "nightly")
    for name in "v1", "v2":
        shutil.copytree(results / "h100", results / name)
