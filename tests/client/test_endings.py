"""Runs that go wrong: what finished survives, and the result says what happened."""

import errno
import json
import resource
import signal
import threading
import time

import pytest

import replayer
from replayer.results.store import load_run
from tests.helpers import command
from tests.protocols.shapes import ONE
from tests.scripted import answer, by_tokens

# Five that finish, one that hangs, and one for a time that no test waits for.
ROWS = [*((i, 20, 2) for i in range(5)), (6, 20, 3), (600_000, 20, 2)]
HANGING = by_tokens({3: lambda call: call.stream(ONE, 60.0)})


def wait_for_rows(server, out):
    until = time.time() + 60
    while len(server.load) < 6 or (load_run(out).rows["outcome"] == "ok").sum() < 5:
        assert time.time() < until
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("transport", "number"), [("fast", signal.SIGINT), ("httpx", signal.SIGINT), ("fast", signal.SIGTERM)]
)
def test_an_interrupt_ends_the_run_with_a_report(serve, launch, tmp_path, transport, number):
    server, reports = serve(HANGING), (transport, number) == ("fast", signal.SIGINT)
    process = launch(server.url, ROWS, "--transport", transport, reports=reports)
    wait_for_rows(server, tmp_path / "out")
    process.send_signal(number)
    out, err = process.communicate(timeout=20)
    result = json.loads(out)
    assert (process.returncode, result["partial"], result["ending"]) == (130, True, "interrupted")
    assert result["requests"] == {"planned": 7, "ok": 5, "failed": 0, "unfinished": 1, "not_sent": 1, "cancelled": 0}
    assert "Traceback" not in err
    assert not reports or json.loads((tmp_path / "out" / "result.json").read_text()) == result


def test_a_callers_signal_handlers_and_errors_come_back_as_they_were(serve, play):
    def stop(_):
        raise LookupError

    before = signal.signal(signal.SIGTERM, mine := lambda *_: None)
    try:
        with pytest.raises(LookupError):
            play(serve().url, progress=stop)
    finally:
        assert signal.signal(signal.SIGTERM, before) is mine


def test_rows_survive_sigkill_and_a_torn_journal(serve, launch, tmp_path):
    server, out = serve(HANGING), tmp_path / "out"
    process = launch(server.url, ROWS)
    wait_for_rows(server, out)
    process.kill()
    process.wait()
    done = command("report", out, "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["partial"], result["ending"], result["requests"]["ok"]) == (3, True, "killed", 5)
    assert result["itl_ms"]["max"] is not None and "partial" in done.stderr
    journal = out / "rows.journal"
    whole = journal.read_bytes()
    for damaged, ok in (whole[:-3], 4), (whole + bytes(99), 5), (whole + b"\xff" * 99, 5), (b"", 0):
        journal.write_bytes(damaged)
        assert replayer.report(out).requests.ok == ok
    journal.unlink()
    with pytest.raises(replayer.InputError, match="missing"):
        replayer.report(out)


@pytest.mark.parametrize("later_rows", [3, 3000])
def test_the_server_dies(serve, play, transport, monkeypatch, later_rows):
    monkeypatch.setattr("replayer.client.tally._LOST_AFTER_S", 0.2)
    server = serve(HANGING)
    rows = [*ROWS[:6], *((600 + 20 * i, 20, 3) for i in range(later_rows))]
    played = play(server.url, rows, transport=transport, progress=lambda now: now.ok == 5 and server.die())
    assert played.outcomes[:5] == ["ok"] * 5
    assert {"cut", "connect_error"} & set(played.outcomes[5:9])
    assert ("not_sent" in played.outcomes) == (later_rows == 3000)
    assert (played.result.ending, replayer.report(played.out).partial) == ("server_lost", True)


def test_one_refusal_in_a_quiet_spell_is_not_a_lost_server(serve, play, monkeypatch):
    monkeypatch.setattr("replayer.client.tally._LOST_AFTER_S", 0.1)
    server, refused = serve(), []

    def progress(now):
        if not now.failed and now.ok:
            refused.append(server.die())
        elif now.failed and refused:
            refused.clear()
            server.listen()

    played = play(server.url, [(0, 20, 2), (900, 20, 2), (1700, 20, 2)], progress=progress)
    assert (played.outcomes, played.result.ending) == (["ok", "connect_error", "ok"], "complete")


def test_the_disk_fills(serve, launch, tmp_path):
    rows = [(5 * i, 20, 2000) for i in range(40)] + [(600_000, 20, 2)]
    process = launch(serve().url, rows, RLIMIT_FSIZE=(50_000, 50_000))
    out, err = process.communicate(timeout=60)
    result, again = json.loads(out), replayer.report(tmp_path / "out")
    assert (process.returncode, result["ending"], result["requests"]["ok"]) == (3, "disk_full", 6)
    assert (again.partial, again.ending, again.requests.ok) == (True, "disk_full", 6)
    assert "Traceback" not in err


def no_space(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_the_disk_fills_at_the_last_save_or_the_first(serve, play, monkeypatch):
    server = serve()
    played = play(server.url, progress=lambda _: monkeypatch.setattr("pyarrow.parquet.ParquetWriter", no_space))
    assert played.outcomes == ["ok", "ok"]
    assert played.result.ending == replayer.report(played.out).ending == "disk_full"
    with pytest.raises(replayer.NoAnswerError, match="No space"):
        play(server.url)
    assert len(server.load) == 2


def test_a_report_that_cannot_be_written_costs_no_rows(serve, play, tmp_path):
    (tmp_path / "out-0").mkdir()
    blocker = tmp_path / "out-0" / "result.json"
    played = play(serve().url, progress=lambda _: (blocker / "a").mkdir(parents=True, exist_ok=True))
    assert "Could not write result.json" in played.notes
    assert replayer.report(played.out) == played.result and played.outcomes == ["ok", "ok"]


def test_a_low_soft_limit_on_files_is_raised(serve, play, transport):
    everyone = threading.Barrier(100, timeout=15)
    server = serve(lambda call: (call.tokens > 1 and everyone.wait(), answer(call)))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (90, limits[1]))
    try:
        assert play(server.url, [(i, 20, 2) for i in range(100)], transport=transport).outcomes == ["ok"] * 100
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_low_hard_limit_is_our_fault(serve, launch, transport):
    server = serve(by_tokens({2: lambda call: answer(call, gap_s=0.4)}))
    process = launch(server.url, [(i, 20, 2) for i in range(150)], "--transport", transport, RLIMIT_NOFILE=(40, 40))
    out, err = process.communicate(timeout=60)
    result = json.loads(out)
    assert (process.returncode, result["verdict"]) == (3, "invalid")
    assert [failure["outcome"] for failure in result["failures"]] == ["client_limit"]
    assert result["requests"]["ok"] == len(server.load) > 0
    assert "ulimit" in err and "Traceback" not in err
