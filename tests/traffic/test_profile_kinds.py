"""`profile` and `fit`, on traces that are more than text generation."""

import pandas as pd
import pytest
from msgspec.structs import astuple

import replayer
from replayer.traces import read_trace

KINDS = [
    {"kind": "embeddings", "input_tokens": 640, "items": 16},
    {"kind": "embeddings", "input_tokens": 160, "items": 4},
    {"input_tokens": 1500, "output_tokens": 200, "images": 2},
    {"kind": "transcriptions", "audio_s": 12.5},
]


def trace(kinds):
    return pd.DataFrame(kinds * 50).assign(time_s=lambda frame: frame.index * 0.5)


def test_the_mix_is_stated_and_lengths_are_of_text(tmp_path):
    found = replayer.profile(trace(KINDS), out=tmp_path / "p")
    assert list(map(astuple, found.kinds)) == [
        ("embeddings", 100, 0.5, 400, 10, None, None),
        ("text with images", 50, 0.25, 1500, None, 2, None),
        ("transcriptions", 50, 0.25, None, None, None, 12.5),
    ]
    assert (found.input_tokens.p50, found.output_tokens.p50) == (1500, 200)
    assert found.input_tokens_per_s == pytest.approx(50 * 2300 / 99.5)
    assert not any("no output tokens" in note for note in found.notes)
    assert read_trace(tmp_path / "p/scenario.parquet").rows["items"].sum() == 1000


def test_audio_alone_has_no_lengths_and_no_ttft(tmp_path):
    found = replayer.profile(trace(KINDS[3:]), out=tmp_path / "p")
    assert found.input_tokens.p50 is found.output_tokens_per_s is None and not found.token_buckets
    assert found.answer.endswith("They are transcriptions.") and "ttft" not in found.next_command


def test_fit_takes_only_text_generation():
    assert "Left out 150 requests that are not text generation." in replayer.fit(trace(KINDS)).notes
    with pytest.raises(replayer.InputError, match="has no text generation"):
        replayer.fit(trace(KINDS[3:]))
