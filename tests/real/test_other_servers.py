"""vLLM's front end, a server that rejects extra fields, and tokenizers of other families."""

import json
from functools import partial

import pandas as pd
import pytest
from transformers import AutoTokenizer

import replayer
from replayer.client.passages import with_text
from replayer.client.tokenizer import local_counting, local_ids
from replayer.workload.corpus import read_corpus
from replayer.workload.prompts import Prompts
from tests.helpers import common_start, write_trace
from tests.support.servers import TOKENIZER, transformers_server

pytestmark = pytest.mark.real


@pytest.mark.parametrize("api", ["chat", "completions"])
@pytest.mark.parametrize("tokenizer", [None, TOKENIZER])
def test_vllm_takes_our_bodies_and_counts_the_planned_tokens(rendering, tmp_path, api, tokenizer):
    server, rendered = rendering
    planned = [(5 * i, 40 + 37 * i, 2 + i) for i in range(100)]
    replayer.run(
        write_trace(tmp_path / "t.jsonl", planned), url=server.url, api=api, tokenizer=tokenizer, out=tmp_path / "o"
    )
    seen = {body["sampling_params"]["max_tokens"]: body for body in rendered}
    assert [len(seen[output]["token_ids"]) for _, _, output in planned] == [row[1] for row in planned]
    assert all(seen[n]["sampling_params"]["min_tokens"] == n for _, _, n in planned)
    assert all(seen[n]["sampling_params"]["ignore_eos"] for _, _, n in planned)


def test_transformers_serve_is_served_without_the_field_that_it_rejects(tmp_path):
    trace = write_trace(tmp_path / "t.jsonl", [(0, 50, 3), (1500, 60, 3)])
    with transformers_server(tmp_path) as url:
        result = replayer.run(trace, url=url, model=TOKENIZER, out=tmp_path / "o")
    assert "rejects ignore_eos" in " ".join(result.manifest.notes)
    assert result.requests.ok == 2
    assert pd.read_parquet(tmp_path / "o" / "requests.parquet")["prompt_tokens"].tolist() == [50, 60]


@pytest.mark.parametrize(
    "name",
    ["google-t5/t5-small", "FacebookAI/xlm-roberta-base", "google-bert/bert-base-uncased", "openai-community/gpt2"],
)
def test_prompts_are_exact_in_sentencepiece_wordpiece_and_bpe(name):
    words, tokenizer, lengths = (
        local_counting(name),
        AutoTokenizer.from_pretrained(name),
        range(5, 5000, 97),
    )
    counters = partial(local_ids, name), None, lambda _: None
    for text in "random", "prose", "code":
        counting = words
        if text != "random":
            counting, _ = with_text(words, read_corpus(text, 5000), *counters, longest_tokens=5000, is_slow=False)
        prompts = Prompts(counting, 5000, 1)
        sent = [json.loads(b'"%b"' % prompts.text(n, n)) for n in lengths]
        assert counting.text == text and [len(ids) for ids in tokenizer(sent)["input_ids"]] == list(lengths)


def test_another_models_tokenizer_is_noticed_and_lengths_stay_exact(rendering, tmp_path):
    trace, wrong = write_trace(tmp_path / "t.jsonl", [(i, 300 + 37 * i, 2) for i in range(20)]), "google-t5/t5-small"
    result = replayer.run(trace, url=rendering[0].url, tokenizer=wrong, out=tmp_path / "o")
    assert "Check that --tokenizer" in " ".join(result.manifest.notes) and result.lengths.exact_share.input == 1


def test_vllm_sees_the_sharing_of_a_public_trace(rendering, public_traces, tmp_path):
    server, rendered = rendering
    trace = public_traces / "qwen-bailian/qwen_traceA_blksz_16_light_stratified.head24.jsonl"
    result = replayer.run(trace, url=server.url, api="completions", time_scale=0.05, amplify=2, out=tmp_path / "o")
    prompts = [body["token_ids"] for body in rendered if body["sampling_params"]["max_tokens"] > 1]
    shared = [max(common_start(p, q) for q in [[], *prompts[:i]]) for i, p in enumerate(prompts)]
    assert sum(shared) / sum(map(len, prompts)) == pytest.approx(5040 / 35_220, abs=0.002)
    assert result.prefix_hits.planned == pytest.approx(5040 / 35_220, abs=1e-6)
