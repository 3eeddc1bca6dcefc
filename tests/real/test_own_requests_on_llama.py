"""A file of requests, by llama-server's own counts."""

import pandas as pd
import pytest

import replayer
from replayer.workload.words import WORDS
from tests.support.servers import TOKENIZER
from tests.workload.test_request_files import asks, lines, user

pytestmark = pytest.mark.real


def test_counts_agree_and_only_the_system_prompt_is_cached_on_reuse(llama, tmp_path):
    system = {"role": "system", "content": " ".join(WORDS[:60])}
    questions = [" ".join(WORDS[start : start + 60]) for start in (60, 70)]
    path = lines(tmp_path / "a", *({"messages": [system, user(text)], "output_tokens": 9} for text in questions))
    replayer.run(path, url=llama, tokenizer=TOKENIZER, concurrency=1, duration="8s", out=tmp_path / "out")
    rows = pd.read_parquet(tmp_path / "out" / "requests.parquet")
    assert rows["completion_tokens"].tolist() == [9] * 8
    assert rows["prompt_tokens"][:2].tolist() == rows["input_tokens"][:2].tolist()
    assert (rows["cached_tokens"] / rows["prompt_tokens"])[1:].between(0.4, 0.6).all()


def test_a_grammar_ends_its_answer_and_a_turn_carries_one(llama, tmp_path):
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["yes"]}}}
    talk = {"turns": [{"text": "Name a river.", "output_length": 20}, {"text": "Another?", "output_length": 5}]}
    path = lines(tmp_path / "a", asks("Is it?", output_length=200, response_format=schema, ignore_eos=True), talk)
    result = replayer.run(path, url=llama, concurrency=1, out=tmp_path / "out")
    rows = pd.read_parquet(tmp_path / "out" / "requests.parquet")
    assert result.requests.ok == 3 and rows["completion_tokens"][0] < 200
    assert rows["completion_tokens"][1:].tolist() == [20, 5]
    assert rows["prompt_tokens"][2] > rows["prompt_tokens"][1] + 15
