"""Several files, folders, standard input and addresses; and skipping bad rows."""

import gzip
import http.server
import io
import json
import ssl
import threading

import pyarrow as pa
import pytest
import trustme

import replayer
from replayer.core.errors import InputError
from replayer.traffic.inputs import load_trace
from replayer.workload.load import load_scenario
from tests.inputs import load_series

HEADER = "timestamp_ms,input_tokens,output_tokens\n"
CSV = f"{HEADER}0,1,1\n1000,2,1\n"


def folder(path, **files):
    for name, text in files.items():
        (path / name.replace("_", ".")).write_text(text)
    return path


def test_files_join_in_order_of_time(tmp_path):
    other = '{"timestamp_ms": 500, "input_tokens": 3, "output_tokens": 1, "tenant": "b", "stream": false}'
    folder(tmp_path, a_csv=CSV, b_jsonl=other, c_csv=HEADER, README_md="Hello")
    for sources in (tmp_path, [tmp_path / "b.jsonl", tmp_path / "a.csv"]):
        rows = load_trace(sources).rows
        assert rows["input_tokens"].tolist() == [1, 3, 2]
        assert rows["stream"].tolist() == [True, False, True]
        assert rows["tenant"].isna().tolist() == [True, False, True]
    with pytest.raises(InputError, match="named twice"):
        load_trace([tmp_path, tmp_path / "a.csv"])
    with pytest.raises(InputError, match="times cannot be lined up"):
        load_trace(folder(tmp_path, d_csv=f"{HEADER}1730000000000,1,1\n"))


def test_one_file_tells_the_others_day_from_month(tmp_path):
    folder(tmp_path, a_csv="time,in,out\n12/01/2024 00:00:00,1,1\n", b_csv="time,in,out\n13/01/2024 00:00:00,1,1\n")
    assert load_trace(tmp_path).duration_s == 86400


@pytest.mark.parametrize(("later_ms", "shared"), [(9000, True), (0, False)])
def test_block_ids_hold_only_across_pieces_of_one_recording(tmp_path, later_ms, shared):
    def record(time):
        return json.dumps({"timestamp": time, "input_length": 512, "output_length": 1, "hash_ids": [7]})

    assert bool(load_trace(folder(tmp_path, a_jsonl=record(0), b_jsonl=record(later_ms))).prefixes) == shared


def test_standard_input_can_be_read_twice(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(CSV.encode()))))
    assert len(replayer.compose("-").rows) == 2
    assert load_series("-", "input_tokens").values.tolist() == [1, 2]


def test_zstd_that_is_cut_short(refusal):
    assert "zstd file that is damaged" in refusal(pa.compress(CSV.encode() * 50, "zstd", asbytes=True)[:-5])


@pytest.fixture
def site(tmp_path, monkeypatch):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response({"/gone": 404, "/plain": 302}.get(self.path, 200))
            self.send_header("Location", f"http://127.0.0.1:{server.server_port}/")
            self.send_header("Content-Length", str(len(CSV) + (self.path == "/cut")))
            self.end_headers()
            self.wfile.write(CSV.encode())

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"https://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_each_call_fetches_an_address_afresh_and_leaves_no_copy(site, monkeypatch, tmp_path):
    root, asked = site
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert len(load_trace(f"{root}/day.csv").rows) == 2
    monkeypatch.setitem(globals(), "CSV", f"{CSV}2000,3,1\n")
    assert len(load_trace(f"{root}/day.csv").rows) == len(replayer.compose(f"{root}/day.csv").rows) == 3
    monkeypatch.setitem(globals(), "CSV", "value\n" + "1\n2\n" * 10)
    assert replayer.drift(f"{root}/day.csv").points == 20  # tried as a trace first
    assert len(asked) == 4
    assert not list(tmp_path.glob("replayer-*"))


def test_the_key_of_an_address_is_not_kept(site):
    root, asked = site
    address = f"{root}/day.csv?signature=secret"
    trace, plan = load_trace(address), replayer.compose(address)
    assert (len(trace.rows), len(plan.rows), asked) == (2, 2, ["/day.csv?signature=secret"] * 2)
    assert "secret" not in repr((trace, plan, load_scenario(address)))
    for path, expected in {"gone": "HTTP 404", "plain": "not https", "cut": "cannot be downloaded"}.items():
        with pytest.raises(InputError, match=expected):
            load_trace(f"{root}/{path}")


@pytest.mark.usefixtures("any_block_size")
def test_bad_rows_are_skipped_counted_and_named(read, refusal):
    good = "".join(f"{n},{n},1\n" for n in range(5))
    content = f'{HEADER}x,1,1\n1,2\n1,"secret,1\n{good}1,-1,1\n1730000000000,1,1\n'
    assert "--skip-bad-rows" in refusal(content)
    trace = read(content, skip_bad_rows=True)
    assert trace.rows["input_tokens"].tolist() == list(range(5))
    assert "Skipped 5 bad rows" in trace.notes[1]
    assert all(f"line {n}" in trace.notes[1] for n in (2, 3, 4, 10, 11))
    assert "secret" not in trace.notes[1]
    record = '{"timestamp_ms": 0, "input_tokens": 1, "output_tokens": 1}\n'
    assert "line 1." in read(record[:20] + "\n" + record * 2, skip_bad_rows=True).notes[1]


def test_doubt_is_not_skipped(refusal):
    assert "too many to skip" in refusal(f"{HEADER}0,1,1\n1,x,1\n2,x,1\n", skip_bad_rows=True)
    assert "ambiguous" in refusal(f"{HEADER}0,12,1\n0,13,1\n0,1.000,1\n", skip_bad_rows=True)


def test_a_scenario_s_client_takes_the_same_settings(tmp_path):
    folder(tmp_path, a_csv="w,q,a\n0,1,1\n1,x,1\n", b_csv="w,q,a\n2,5,1\n")
    client = "name: c, trace: [a.csv, b.csv], time_unit: s, skip_bad_rows: yes, columns: {time: w, input: q}"
    scenario = folder(tmp_path, s_yaml=f"clients:\n- {{{client}}}\n") / "s.yaml"
    rows = replayer.compose(scenario, column="output=a").rows
    assert rows[["due_s", "input_tokens"]].to_numpy().tolist() == [[0, 1], [2, 5]]
