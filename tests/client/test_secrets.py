"""Where a key may go, and where requests may go."""

import json
import select
import socket
from urllib.parse import quote

import pandas as pd
import pytest
import trustme

from replayer import InputError, ReplayerError
from tests.scripted import answer, by_tokens, delta

KEY = "made-up/key+Zq81xTr5Lm0Wv3Hb7Nc2Yd9"
TELLTALE = "Zq81xTr5Lm0W"
ECHOES = [
    lambda call: call.respond(401, {"error": {"message": f"bad key {call.headers['authorization']}"}}),
    lambda call: call.respond(500, {"headers": call.headers}),
    lambda call: call.respond(500, f"{'x' * 265} {KEY}".encode()),
    lambda call: call.respond(500, f"key {KEY[:-5]}...".encode()),
    lambda call: call.respond(500, f"key={quote(KEY, safe='')}".encode()),
    lambda call: call.respond(500, json.dumps({"key": KEY}).replace("/", "\\/")[:-1].encode()),
    lambda call: call.stream({"error": KEY}),
    lambda call: call.stream(delta(KEY)),
    lambda call: (call.sock.sendall(f"{KEY}\r\n\r\n".encode()), call.close()),
]


def test_a_key_is_sent_and_never_kept_or_shown(serve, launch, transport, monkeypatch, tmp_path):
    monkeypatch.setenv("REPLAYER_API_KEY", KEY)
    routes = {"/v1/models": {"data": [{"id": "m", "owned_by": "vllm"}]}, "/version": {"version": KEY}}
    server = serve(by_tokens(dict(enumerate(ECHOES, 2))), routes)
    rows = [(i, 20, 2 + i) for i in range(len(ECHOES) + 1)]
    flags = "--transport", transport, "--header", f"X-Key: {TELLTALE}-other"
    out, err = launch(f"{server.url}?key={TELLTALE}-third", rows, *flags, reports=transport == "fast").communicate(
        timeout=60
    )
    assert json.loads(out)["requests"]["failed"] == len(ECHOES)
    assert all(call.headers["authorization"] == f"Bearer {KEY}" for call in server.calls)
    assert TELLTALE not in out + err
    for path in (tmp_path / "out").iterdir():
        kept = pd.read_parquet(path).to_csv().encode() if path.suffix == ".parquet" else b""
        assert TELLTALE.encode() not in kept + path.read_bytes(), path


def test_a_refusal_before_the_run_hides_the_key(serve, play, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not-this-one")
    monkeypatch.setenv("MINE", KEY)
    with pytest.raises(InputError, match=r"bad key \*\*\*\)"):
        play(serve(routes={"/v1/models": ECHOES[0]}).url, api_key_env="MINE")
    with pytest.raises(InputError) as refusal:
        play(serve().url, api_key_env=KEY)
    assert TELLTALE not in str(refusal.value)


def test_no_redirect_is_followed(serve, play, transport, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    elsewhere = serve()

    def redirect(call):
        call.respond(307, location=elsewhere.url + call.path)

    for route in "/v1/models", "/completions":
        with pytest.raises(InputError, match="redirects"):
            play(serve(routes={route: redirect}).url, transport=transport)
    played = play(serve(by_tokens({2: redirect}), {"/info": redirect}).url, transport=transport)
    assert played.outcomes == ["http_error", "ok"]
    assert not elsewhere.calls


def test_a_proxy_is_never_used_or_ignored_silently(serve, play, transport, monkeypatch):
    server, proxy = serve(), serve(by_tokens({2: lambda call: call.respond(502, KEY[12:].encode())}))
    monkeypatch.setenv("http_proxy", f"http://me:{KEY[12:]}@127.0.0.1:{proxy.port}")
    played = play(server.url, transport=transport)
    if transport == "fast":
        assert "proxy, which is not used" in played.notes and not proxy.calls
    else:
        assert f"through the environment's proxy, 127.0.0.1:{proxy.port}" in played.notes and not server.calls
        assert {call.path for call in proxy.load} == {f"{server.url}/v1/chat/completions"}
    assert TELLTALE not in played.notes + played.rows.to_csv()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    proxy.calls.clear()
    assert "proxy" not in play(server.url, transport=transport).notes and not proxy.calls


def test_tls_through_a_proxy_keeps_the_key_from_it(serve, play, monkeypatch, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    server = serve(answer, authority=authority)

    def tunnel(call):
        with socket.create_connection(("127.0.0.1", server.port)) as far:
            call.start(200, {})
            while data := (ready := select.select([call.sock, far], [], [])[0][0]).recv(1 << 16):
                (far if ready is call.sock else call.sock).sendall(data)
        call.close()

    proxy = serve(routes={f":{server.port}": tunnel})
    monkeypatch.setenv("https_proxy", proxy.url)
    monkeypatch.setenv("REPLAYER_API_KEY", KEY)
    assert play(server.url, transport="httpx", ca_file=str(tmp_path / "ca.pem")).outcomes == ["ok", "ok"]
    assert {(call.method, "authorization" in call.headers) for call in proxy.calls} == {("CONNECT", False)}


def test_a_proxy_that_cannot_be_used_is_named(serve, play, monkeypatch):
    server, refusing = serve(), serve(routes={"/v1/models": lambda call: call.respond(407)})
    for proxy in refusing.url, "http://127.0.0.1:port", f"socks5://127.0.0.1:{refusing.port}":
        monkeypatch.setenv("http_proxy", proxy)
        with pytest.raises(ReplayerError, match="environment's proxy"):
            play(server.url, transport="httpx")
