import logging
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
import pytest
from msgspec.structs import replace

from joulebook.collector import spool as spooling
from joulebook.collector.sender import MAX_BACKOFF_S, Sender, retry_wait_s
from joulebook.collector.spool import Spool
from joulebook.core import wire
from joulebook.core.codec import decode_block, encode_block
from joulebook.core.errors import JoulebookError
from joulebook.io.remote import WatcherClient
from tests.support.simulated_node import NODE, every, sampled
from tests.support.waiting import wait_for

RECEIPT = 200, wire.Receipt(samples=1, clock_skew_ms=0, instructions=[])


def drained(spool):
    taken = []
    while batch := spool.oldest():
        taken.append(batch[1])
        spool.remove(batch[0])
    return taken


def problem(status, kind="about:blank"):
    return status, wire.Problem(type=kind, title="", status=status, detail="no")


def test_batches_outlast_a_restart_in_order_and_an_unfinished_file_does_not(tmp_path):
    with closing(Spool(tmp_path, 2**20)) as spool:
        for number in range(20):
            spool.add(b"%d" % number, f"n{number}")
    (tmp_path / f"{2**40:016x}.part").write_bytes(b"torn")
    (tmp_path / "notes.txt").touch()
    with closing(Spool(tmp_path, 2**20)) as spool:
        spool.add(b"20", "n1")
        assert drained(spool) == [b"%d" % number for number in range(21)]
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_full_spool_drops_what_was_refused_and_then_the_oldest(tmp_path, caplog):
    with closing(Spool(tmp_path, 3 * 4096)) as spool:
        spool.add(b"bad", "n1")
        spool.set_aside(spool.oldest()[0], "it is bad")
        for number in range(8):
            spool.add(b"%d" % number, "n1")
        assert (spool.dropped, len(list(tmp_path.iterdir()))) == (5, 3)
        assert drained(spool) == [b"5", b"6", b"7"]
    assert caplog.text.count("the spool is full") == 1 and "5 batches were dropped" in caplog.text


def test_batches_that_the_disk_refuses_wait_in_bounded_memory_until_it_takes_them(tmp_path):
    folder, large = tmp_path / "spool", bytes(spooling.MAX_MEMORY_BYTES // 2)
    with closing(Spool(folder, 2**24)) as spool:
        folder.rmdir()
        folder.touch()
        for data in (b"1" + large, b"2", b"3" + large):
            spool.add(data, "n1")
        folder.unlink()
        spool.add(b"4", "n1")
    with closing(Spool(folder, 2**24)) as spool:
        assert [data[:1] for data in drained(spool)] == [b"2", b"3", b"4"]


def test_a_second_collector_is_refused_the_spool(tmp_path):
    with closing(Spool(tmp_path, 2**20)), pytest.raises(JoulebookError, match="another collector"):
        Spool(tmp_path, 2**20)


def test_backoff_grows_to_a_limit_and_is_never_the_same():
    assert max(retry_wait_s(1) for _ in range(50)) < min(retry_wait_s(5) for _ in range(50))
    waits_s = {retry_wait_s(10**6) for _ in range(50)}
    assert len(waits_s) == 50 and max(waits_s) <= MAX_BACKOFF_S


@pytest.fixture
def send(tmp_path):
    """Spools (data, node) pairs, sends them to a server that gives `answer(data)`, and returns what is left."""

    def run(batches, answer, on_instructions=None, until=lambda: True, written=()):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                status, body = answer(self.rfile.read(int(self.headers["Content-Length"])))
                self.send_response(status)
                self.end_headers()
                self.wfile.write(msgspec.json.encode(body))

        (tmp_path / "token").write_text("jb_secret")
        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, closing(Spool(tmp_path, 2**20)) as spool:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            for batch in batches:
                spool.add(*batch)
            client = WatcherClient(f"http://127.0.0.1:{server.server_port}", tmp_path / "token")
            with closing(Sender(spool, client, on_instructions)) as sender:
                for block in written:
                    sender.write(block)
                wait_for(until)
            server.shutdown()
            return drained(spool)

    return run


@pytest.mark.parametrize(
    "reply",
    [*map(problem, (401, 403, 404, 429, 503, 507)), problem(400, wire.NEWER_FORMAT), (400, "a proxy"), (200, {})],
    ids=lambda reply: str(reply[0]),
)
def test_a_reply_that_is_no_receipt_and_no_verdict_on_the_batch_keeps_everything(send, reply):
    assert send([(b"\1a", "n1"), (b"\1b", "n1")], lambda _: reply) == [b"\1a", b"\1b"]


@pytest.mark.parametrize("reply", [problem(400, wire.BAD_BATCH), problem(400, wire.NEWER_FORMAT), (413, "a proxy")])
def test_a_bad_batch_is_set_aside_and_the_next_is_sent(send, tmp_path, reply):
    assert send([(b"bad", "n1"), (b"\1b", "n1")], lambda data: reply if data == b"bad" else RECEIPT) == []
    assert [path.read_bytes() for path in tmp_path.glob("*.refused")] == [b"bad"]


def test_batches_under_a_former_name_are_kept_and_hold_up_no_others(send):
    wrong = problem(403, wire.WRONG_NODE)
    assert send([(b"old", "old"), (b"new", "n1")], lambda data: wrong if data == b"old" else RECEIPT) == [b"old"]


def test_batches_under_the_clusters_former_name_are_sent_under_its_present_one(send):
    old, new = (sampled(every(10, 110), node=replace(NODE, cluster=name)) for name in ("lab", "hpc"))
    taken = []

    def reply(data):
        if (block := decode_block(data)).node.cluster != "hpc":
            return problem(403, wire.WRONG_NODE)
        taken.append(block)
        return RECEIPT

    assert send([(encode_block(old[0]), "n1")], reply, until=lambda: len(taken) == 2, written=new[1:]) == []
    assert taken == new


def test_the_sender_retries_and_then_hands_on_instructions_and_reports_a_wrong_clock(send, caplog):
    limit, given = wire.Instruction("limit", {"watts": 100}), []
    replies = [problem(503), (200, wire.Receipt(samples=1, clock_skew_ms=90_000, instructions=[limit]))]
    with caplog.at_level(logging.INFO):
        assert send([(b"a", "n1")], lambda _: replies.pop(0), given.extend, until=lambda: given) == []
    assert given == [limit]
    assert "90 s ahead of the watcher's" in caplog.text
