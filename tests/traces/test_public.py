"""The reference figures of the public traces."""

import numpy as np
import pytest

from replayer.traces import read_trace

REFERENCE = {
    "azure-2023/AzureLLMInferenceTrace_code.csv": (
        ("azure", 8819, 3435.948, 2.5667, 13.1513), (569.018, 723),
        [1469, 7303.3, 7436], [13, 90, 251.46], (18_059_974, 245_896),
    ),
    "azure-2023/AzureLLMInferenceTrace_conv.csv": (
        ("azure", 19366, 3501.722, 5.5304, 1.0942), (1842.878, 522),
        [1020, 4083, 4142], [129, 451, 601], (22_361_870, 4_088_665),
    ),
    "mooncake/conversation_trace.jsonl": (
        ("mooncake", 12031, 3536.999, 3.4015, 3.0337), (2472.0, 260),
        [6909, 39550.5, 85400.4], [350, 698, 1118.5], (144_793_823, None),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", REFERENCE)
def test_reference_figures(public_traces, name):
    overall, busiest, inputs, outputs, (input_sum, output_sum) = REFERENCE[name]
    trace = read_trace(public_traces / name)
    rows = trace.rows
    arrival_us = np.rint(rows["arrival_s"].to_numpy() * 1e6)
    gaps = np.diff(arrival_us)
    rate_rps, gap_cv = len(rows) / trace.duration_s, gaps.std() / gaps.mean()
    assert (trace.format, len(rows), round(trace.duration_s, 3), round(rate_rps, 4), round(gap_cv, 4)) == overall
    in_minute = np.searchsorted(arrival_us, arrival_us + 60e6) - np.arange(len(rows))
    assert (round(arrival_us[in_minute.argmax()] / 1e6, 3), in_minute.max()) == busiest
    assert np.percentile(rows["input_tokens"], [50, 95, 99]).round(2).tolist() == inputs
    assert np.percentile(rows["output_tokens"], [50, 95, 99]).round(2).tolist() == outputs
    assert rows["input_tokens"].sum() == input_sum
    assert output_sum in (None, rows["output_tokens"].sum())
    assert list(rows)[:3] == ["arrival_s", "input_tokens", "output_tokens"]


def test_bailian_shares_mooncakes_names_but_counts_in_seconds(public_traces):
    trace = read_trace(public_traces / "qwen-bailian/qwen_traceA_blksz_16_light_stratified.head24.jsonl")
    assert (len(trace.rows), trace.duration_s) == (24, 28.019)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("burstgpt/burstgpt3_slice.head58.csv", ("burstgpt", 57, 14736)),
        ("burstgpt/burstgpt_slice.head103.csv", ("burstgpt", 102, 28824)),
        ("weka-agentic/trace_0014.json", ("weka", 121 + 2, 17671)),  # two are a sub-agent's
        ("weka-agentic", ("weka", 33 + 14 + 123 + 48 + 66, 17671)),
    ],
)
def test_rows_and_duration(public_traces, name, expected):
    trace = read_trace(public_traces / name)
    assert (trace.format, len(trace.rows), trace.duration_s) == expected
