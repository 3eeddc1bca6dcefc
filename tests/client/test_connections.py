"""When requests leave, and on which connections."""

import asyncio
import random
import socket
import ssl
import threading
import time
from collections import Counter

import pytest
import trustme

from replayer import InputError, NoAnswerError
from replayer.client import kernel
from replayer.client.tls import Tls
from tests.protocols.shapes import ONE
from tests.scripted import answer, by_tokens


@pytest.fixture
def authority(tmp_path):
    authority = trustme.CA()
    authority.file = str(tmp_path / "ca.pem")
    authority.cert_pem.write_to_path(authority.file)
    return authority


def test_no_arrival_waits_for_an_answer_and_none_is_early(serve, play, transport):
    everyone = threading.Barrier(150, timeout=15)
    server = serve(lambda call: (call.tokens > 1 and everyone.wait(), answer(call)))
    played = play(server.url, [(2 * i, 20, 2 + i) for i in range(150)], transport=transport)
    assert played.outcomes == ["ok"] * 150
    assert (played.rows["sent_s"] >= played.rows["due_s"]).all()
    for call in server.load:
        assert call.at - played.started_at >= played.rows["sent_s"][call.tokens - 2] - 0.3


def test_connections_are_used_again_even_after_an_error(serve, play, transport):
    server = serve(by_tokens({3: lambda call: call.respond(429, b"later")}))
    played = play(server.url, [(5 * i, 20, 3) for i in range(200)], transport=transport)
    assert played.outcomes == ["rejected"] * 200
    assert len({call.connection for call in server.load}) < 200


def test_a_balancer_that_chooses_by_connection_starves_no_replica(serve, play, transport):
    server = serve()
    play(server.url, [(70 * i, 20, 2) for i in range(24)], transport=transport)
    shares = Counter(call.connection % 4 for call in server.load)
    assert all(3 <= shares[replica] <= 9 for replica in range(4)), shares


def test_idle_connections_that_the_server_closes_cost_nothing(serve, play, transport):
    server = serve(idle_s=0.25)
    played = play(server.url, [(0, 20, 2), (700, 20, 3)], transport=transport)
    assert played.outcomes == ["ok", "ok"]
    assert [call.tokens for call in server.load] == [2, 3]


@pytest.mark.parametrize("secure", [False, True])
def test_a_connection_closed_just_before_its_reuse(serve, play, transport, authority, secure):
    server, closed = serve(authority=authority if secure else None), []

    def close_unseen(progress):  # this runs in the client's loop, so the next request leaves before the next read
        if progress.ok and not closed:
            closed.append(server.hang_up())
            time.sleep(max(0.05, 0.5 - progress.elapsed_s))

    rows = [(0, 20, 2), (450, 20, 3)]
    played = play(server.url, rows, transport=transport, progress=close_unseen, ca_file=authority.file)
    assert played.outcomes == ["ok", "ok"]
    assert [call.tokens for call in server.load] == [2, 3]


def test_a_server_that_hangs_up_just_after_each_answer_loses_no_request(serve, play):
    server = serve(lambda call: (answer(call), call.tokens > 1 and (time.sleep(0.001), call.close())))
    assert play(server.url, [(i, 20, 2) for i in range(20)], concurrency=1).outcomes == ["ok"] * 20


def test_a_request_that_arrived_is_never_sent_again(serve, play, transport):
    server = serve(by_tokens({3: lambda call: call.close(), 4: lambda call: call.close(reset=True)}))
    played = play(server.url, [(50 * i, 20, n) for i, n in enumerate([2, 3, 2, 4, 2])], transport=transport)
    assert played.outcomes == ["ok", "cut", "ok", "cut", "ok"]
    assert len(server.load) == 5


def test_tls_with_a_private_authority(serve, play, transport, authority):
    def garble(call):
        call.start()
        call.write(ONE, 0.05)
        with open(call.sock.fileno(), "wb", closefd=False) as beneath:
            beneath.write(b"\x17\x03\x03\x00\x20" + bytes(32))

    server = serve(by_tokens({4: garble}), authority=authority)
    with pytest.raises(NoAnswerError, match="--ca-file"):
        play(server.url, transport=transport)
    assert not server.calls
    played = play(server.url, [(0, 20, 2), (5, 50_000, 3), (9, 20, 4)], transport=transport, ca_file=authority.file)
    assert played.outcomes == ["ok", "ok", "cut"]
    assert played.rows["prompt_tokens"][:2].tolist() == [20, 50_000]


@pytest.mark.skipif(not kernel.stamps_packets(), reason="needs Linux's receive timestamps")
@pytest.mark.parametrize("secure", [False, True])
def test_a_token_that_is_read_late_keeps_its_time(serve, play, authority, secure):
    asleep, written, read = (threading.Event() for _ in range(3))

    def during_the_stall(call):
        call.start()
        asleep.wait(10)
        call.write(ONE)
        written.set()
        read.wait(10)  # a goodbye that joins the unread token would give it its own stamp
        call.close()

    def stall(progress):  # this runs in the client's loop
        if asleep.is_set():
            read.set()
        elif server.load:
            asleep.set()
            written.wait(10)
            time.sleep(0.5)

    server = serve(by_tokens({2: during_the_stall}), authority=authority if secure else None)
    row = play(server.url, [(0, 20, 2)], progress=stall, ca_file=authority.file).rows.iloc[0]
    assert row["end_s"] - row["first_token_s"] >= 0.49


def test_tls_records_are_read_however_the_network_cuts_them(authority):
    ours, theirs = ssl.create_default_context(cafile=authority.file), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(theirs)
    rng, tls, (near, far) = random.Random(0), Tls(ours, "localhost"), socket.socketpair()
    texts = [rng.randbytes(rng.choice([1, 200, 2**14, 40_000])) for _ in range(60)]

    def serve():
        with theirs.wrap_socket(far, server_side=True) as sock:
            for text in texts:
                sock.sendall(text)

    (thread := threading.Thread(target=serve)).start()
    with near:
        near.setblocking(False)
        asyncio.run(tls.shake_hands(near))
        near.settimeout(10)
        got = [tls.decrypt(b""), *map(tls.decrypt, iter(lambda: near.recv(rng.choice([1, 7, 300, 70_000])), b""))]
    thread.join()
    assert b"".join(got) == b"".join(texts)


@pytest.mark.parametrize("secure", [False, True])
def test_long_prompts_that_are_joined_ahead_each_go_once(serve, play, authority, secure):
    server = serve(authority=authority if secure else None)
    rows = [(15 * (i // 2 * 2), 100_000 if i == 9 else 20 if i % 3 else 5000 + i, 2 + i) for i in range(30)]
    played = play(server.url, rows, ca_file=authority.file)
    assert played.rows["prompt_tokens"].tolist() == [tokens for _, tokens, _ in rows]
    assert sorted(call.tokens for call in server.load) == list(range(2, 32))
    assert (played.rows["sent_s"] >= played.rows["due_s"]).all()


def test_http2_is_spoken_by_httpx_and_a_timeout_stops_the_server(serve, play, authority):
    server = serve(by_tokens({3: lambda call: call.stream(ONE, 30.0)}), authority=authority, http2=True)
    rows = [(0, 20, 2), (0, 20, 3), (1300, 20, 4)]
    played = play(server.url, rows, transport="httpx", ca_file=authority.file, timeout="800ms")
    assert played.outcomes == ["ok", "timeout", "ok"]
    assert all(":path" in call.headers for call in server.load)
    stalled, last = sorted(server.load, key=lambda call: call.tokens)[1:]
    assert stalled.hung_up_at < last.at
    assert play(server.url, rows[:1], ca_file=authority.file).outcomes == ["ok"]
    assert ":path" not in server.load[-1].headers


def test_an_authority_is_read_however_it_was_saved(serve, play, authority, tmp_path):
    server, pem, file = serve(authority=authority), authority.cert_pem.bytes().decode(), tmp_path / "saved"
    key = authority.private_key_pem.bytes()
    for data in ssl.PEM_cert_to_DER_cert(pem), pem.replace("\n", "\r\n").encode("utf-16"), key + pem.encode():
        file.write_bytes(data)
        assert play(server.url, ca_file=str(file)).outcomes == ["ok", "ok"]
    for data, said in (key, "no certificate"), (pem.replace(" CERT", " TRUSTED CERT").encode(), "trust settings"):
        file.write_bytes(data)
        with pytest.raises(InputError, match=said):
            play(server.url, ca_file=str(file))


def test_several_urls_take_turns(serve, play, transport):
    servers = serve(), serve()
    played = play([server.url for server in servers], [(i, 20, 2 + i) for i in range(6)], transport=transport)
    assert played.rows["url_index"].tolist() == [0, 1] * 3
    assert [sorted(call.tokens for call in server.load) for server in servers] == [[2, 4, 6], [3, 5, 7]]


def test_a_caller_may_have_an_event_loop_of_its_own(serve, play):
    async def notebook():
        return play(serve().url)

    assert asyncio.run(notebook()).outcomes == ["ok", "ok"]
