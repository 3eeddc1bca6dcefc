"""Where a key may go, and where requests may go."""

import html
import json
import re
import select
import socket
from urllib.parse import quote

import pandas as pd
import pytest
import trustme

from replayer import InputError, ReplayerError
from replayer.client.echo import without_echo
from replayer.client.link import make_link
from replayer.core.settings import Target
from replayer.workload.words import WORDS
from tests.helpers import command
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


def test_openais_key_goes_only_where_its_owner_sends_it(serve, play, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    own, other = serve(), serve()

    def sent(urls, **options):
        for server in own, other:
            server.calls.clear()
        play(urls, **options)
        return {KEY in json.dumps(call.headers) for call in (*own.calls, *other.calls)}

    assert sent(own.url) == {False}
    assert sent(own.url, api_key_env="OPENAI_API_KEY") == {True}
    monkeypatch.setenv("OPENAI_BASE_URL", f"{own.url}/v1")
    assert sent(own.url) == {True}
    assert sent(other.url) == sent([own.url, other.url]) == {False}
    with pytest.raises(InputError, match=r"No key was sent.* --api-key-env OPENAI_API_KEY"):
        play(serve(routes={"/v1/models": lambda call: call.respond(401)}).url)


@pytest.mark.parametrize(
    ("url", "sent"),
    [
        ("https://api.openai.com/v1", True),
        ("https://eu.api.openai.com", True),
        ("http://api.openai.com", False),
        ("https://api.openai.com.example", False),
        ("https://notapi.openai.com", False),
    ],
)
def test_which_hosts_are_openais(monkeypatch, url, sent):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert ("authorization" in make_link(Target(urls=(url,)), {}).headers) == sent


PRIVATE = 'Patient Zbigniew Kowalczyk, case "77-4410":\nthe hidden growth is getting larger. 患者的病历'
QUOTES = [
    lambda call: call.respond(422, {"detail": [{"msg": "Input invalid", "input": call.json["messages"]}]}),
    lambda call: call.respond(400, {"error": {"message": f"Input invalid: {call.json!r}"}}),
    lambda call: call.respond(400, f"Input invalid: {json.dumps(json.dumps(call.json))}".encode()),
    lambda call: call.respond(400, f"Input invalid: '{PRIVATE[:14]}...{PRIVATE[-22:]}'".encode()),
    lambda call: call.respond(400, f"Input invalid: <p>{html.escape(PRIVATE.upper())}</p>".encode()),
    lambda call: call.respond(400, f"Input invalid: {quote(PRIVATE)}".encode()),
    lambda call: call.respond(429, b"Input invalid: the word Kowalczyk is blocked"),
    lambda call: call.stream(delta(content="a"), {"error": f"Input invalid: {PRIVATE}"}),
    lambda call: call.respond(200, {"Input invalid": PRIVATE}),
]


def test_a_prompt_that_an_error_quotes_is_never_kept_or_shown(serve, transport, tmp_path):
    lines = [{"text": PRIVATE, "max_tokens": 2 + i} for i in range(len(QUOTES))]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, lines)))
    client = {"name": "c", "rate": 40, "arrivals": "constant", "prompts": "p.jsonl"}
    (tmp_path / "s.yaml").write_text(json.dumps({"duration": "450ms", "clients": [client]}))
    url, out = serve(by_tokens(dict(enumerate(QUOTES, 2)))).url, tmp_path / "out"
    done = command("run", tmp_path / "s.yaml", "--url", url, "--transport", transport, "--out", out)
    rows = pd.read_parquet(out / "requests.parquet")
    assert rows["output_tokens"].nunique() == len(QUOTES) and rows["error"].str.contains("Input invalid").all()
    kept = (done.stdout + done.stderr + rows.to_csv() + (out / "result.json").read_text()).lower()
    assert not re.findall("patient|zbign|kowal|77-|hidden|growth is|getting|larger|患|病|u60a3|%e6", kept)


def test_a_message_that_quotes_nothing_is_kept_whole():
    body = json.dumps({"model": "maximum", "prompt": " ".join(WORDS)}).encode()
    for message in "HTTP 400: This model's maximum context length is 4096 tokens.", r"HTTP 500: no file C:\tmp 5%20":
        assert without_echo(message, body) == message
    assert without_echo(f"Bad: {' '.join(WORDS[5:30])}; sorry", body) == "Bad: [prompt]; sorry"
    assert without_echo("Bad: 'big cat'", b'{"prompt": "big cat"}') == "Bad: '[prompt]'"


def test_no_redirect_is_followed(serve, play, transport, monkeypatch):
    monkeypatch.setenv("REPLAYER_API_KEY", KEY)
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
