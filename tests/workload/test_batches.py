import gzip
import json
import os
import pickle

import pandas as pd
import pytest

from replayer.core.errors import InputError
from replayer.traces.reading import Reading
from replayer.workload import batches
from replayer.workload.batches import holds_batches, read_batches

TEXTS = ["a cat, asleep", "naïve dog"]


def jsonl(tmp_path, *rows):
    (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_every_container_gives_the_same_requests(tmp_path):
    table = pd.DataFrame({"id": [1, 2], "Sentence": TEXTS})
    table.to_csv(tmp_path / "a.csv", index=False)
    table.to_parquet(tmp_path / "a.parquet")
    table.to_json(tmp_path / "a.json", orient="records", indent=1)
    table.to_json(tmp_path / "a.jsonl.gz", orient="records", lines=True)
    table.to_json(tmp_path / "jsonl.txt", orient="records", lines=True)
    (tmp_path / "list.json").write_text(json.dumps(TEXTS))
    (tmp_path / "a.txt").write_text("\r\n\r\n".join(TEXTS), "utf-16")
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress("\n".join(TEXTS).encode()))
    read = [read_batches(path, Reading(), "embeddings") for path in tmp_path.iterdir()]
    assert all(each.texts == [(text,) for text in TEXTS] and each.single for each in read)
    assert len({each.digest for each in read}) == 1
    assert [holds_batches(path) for path in tmp_path.iterdir()] == [None] * 8


def test_batch_lines_keep_their_fields_but_not_their_model(tmp_path):
    def lines(dimensions):
        body = {"model": "m", "dimensions": dimensions, "priority": 1}
        return [{"url": "/v1/embeddings", "body": body | {"input": said}} for said in (["x" * 40, "y" * 80], "z" * 8)]

    read = pickle.loads(pickle.dumps(read_batches(path := jsonl(tmp_path, *lines(64)), Reading(), "embeddings")))
    assert holds_batches(path) == holds_batches(tmp_path) == "embeddings"
    assert read.fields[0] == {"dimensions": 64, "priority": 1}
    assert read.fields[0] is read.fields[1]
    assert [list(each) for each in (read.items, read.input_tokens, read.longest_tokens)] == [[2, 1], [30, 2], [20, 2]]
    assert not read.single
    assert read.digest != read_batches(jsonl(tmp_path, *lines(32)), Reading(), "embeddings").digest
    with pytest.raises(InputError, match="line 1: its 'url' does not end in /rerank"):
        read_batches(path, Reading(), "rerank")


@pytest.mark.parametrize("name", ["documents", "texts", "passages"])
def test_a_query_counts_once_for_each_document(tmp_path, name):
    path = jsonl(tmp_path, {name: ["d" * 40, {"text": "e" * 80}], "query": "q" * 12, "top_n": 1, "label": 0})
    read = read_batches(path, Reading(), "rerank")
    assert (read.texts, read.fields) == ([("q" * 12, "d" * 40, "e" * 80)], [{"top_n": 1}])
    assert (read.items[0], read.input_tokens[0], read.longest_tokens[0]) == (2, 36, 23)
    assert "These fields are not sent: 'label'." in read.notes
    assert holds_batches(path) == ("rerank" if name == "documents" else None)


def test_cells_get_their_types_and_a_column_can_be_named(tmp_path):
    (path := tmp_path / "a.csv").write_text('ask,documents,Top N,truncate\nwhy,"[""a"", ""b""]",2,TRUE\n')
    read = read_batches(path, Reading(columns={"prompt": "ask"}), "rerank")
    assert (read.texts, read.fields) == ([("why", "a", "b")], [{"top_n": 2, "truncate": True}])


def test_a_tokenizer_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "load_tokenizer", lambda _: lambda text, **_: {"input_ids": list(text)})
    read = read_batches(jsonl(tmp_path, {"input": TEXTS}), Reading(tokenizer="letters"), "embeddings")
    assert (read.input_tokens[0], read.longest_tokens[0]) == (22, 13)


@pytest.mark.parametrize(
    "bad",
    [{"input": [1, 2]}, {"input": []}, {"input": ["secret", ""]}, {"title": "secret"}, {"input": "secret\ud800"},
     {"input": "a", "dimensions": "secret"}, None],
)  # fmt: skip
def test_a_bad_row_is_named_without_its_text_or_skipped(tmp_path, bad):
    path = jsonl(tmp_path, {"input": "a"}, bad, {"input": "b"})
    with pytest.raises(InputError, match=r"rows\.jsonl, line 2: ") as caught:
        read_batches(path, Reading(), "embeddings")
    assert "secret" not in str(caught.value)
    read = read_batches(path, Reading(skip_bad_rows=True), "embeddings")
    assert read.texts == [("a",), ("b",)]
    assert "line 2" in read.notes[0]


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_a_file_without_requests_is_refused(tmp_path, name):
    (path := tmp_path / name).write_text("\n")
    with pytest.raises(InputError, match="holds no request"):
        read_batches(path, Reading(), "embeddings")


def test_looking_never_raises_and_leaves_pipes_alone(tmp_path):
    os.mkfifo(tmp_path / "pipe")  # which would block whoever opened it
    (tmp_path / "binary").write_bytes(bytes(range(256)))
    (tmp_path / "empty").touch()
    chat = jsonl(tmp_path, {"url": "/v1/chat/completions", "body": {"messages": [], "query": "q", "documents": ["d"]}})
    sources = [*(tmp_path / name for name in ("pipe", "binary", "empty", "absent")), chat, "-", [], pd.DataFrame()]
    assert [holds_batches(each) for each in sources] == [None] * 8
