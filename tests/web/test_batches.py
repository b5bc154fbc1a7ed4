import http.client
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import pytest
import zstandard
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from joulebook.core.codec import MAX_ENCODED_BYTES, encode_block
from joulebook.core.wire import BAD_BATCH, CLOCK_HEADER, NEWER_FORMAT, WRONG_NODE
from joulebook.store.database import Database
from tests.support.simulated_node import NODE, every, power, sampled
from tests.support.stored import stored_blocks
from tests.support.waiting import wait_for
from tests.support.watcher import ALONE, Watcher


@pytest.fixture(scope="module")
def watcher(tmp_path_factory):
    settings = ALONE + "[watcher]\nrequest_timeout_s = 3\nsilent_after_s = 4"
    with Watcher(tmp_path_factory.mktemp("watcher"), settings) as running:
        yield running
    assert "Traceback" not in running.log


def blocks_of(name, until=50):
    return sampled(every(10, until), [power("node", 400)], node=replace(NODE, name=name))


def stored_uptimes(watcher, name):
    with Database(watcher.db) as database, database.read() as connection:
        blocks = stored_blocks(connection, (NODE.cluster or "", name))
    return sorted(uptime for block in blocks for uptime in block.uptimes_ms)


def connect(watcher):
    return socket.create_connection(("127.0.0.1", urlsplit(watcher.url).port), timeout=30)


def head(watcher, more):
    token = watcher.token("collector")
    return f"POST /api/v1/batches HTTP/1.1\r\nAuthorization: Bearer {token}\r\n{more}\r\n\r\n".encode()


def read_reply(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply.status, json.loads(reply.read())


def metrics(watcher):
    families = text_string_to_metric_families(watcher.get("/metrics").text)
    return {
        (s.name.removeprefix("joulebook_watcher_"), *s.labels.values()): s.value for f in families for s in f.samples
    }


def test_a_batch_is_in_the_database_when_it_is_acknowledged_and_counts_once(watcher):
    (block,) = blocks_of("once")
    for _ in range(2):
        assert watcher.post(block).json() == {"samples": 6, "clock_skew_ms": None, "instructions": []}
        assert stored_uptimes(watcher, "once") == block.uptimes_ms


def test_batches_that_come_together_share_commits(watcher):
    blocks, before = blocks_of("many", 6 * 10 * 64 - 10), metrics(watcher)
    watcher.token("collector")
    with ThreadPoolExecutor(16) as pool:
        assert {reply.status_code for reply in pool.map(watcher.post, blocks[::-1])} == {200}
    after = metrics(watcher)
    assert after["batches_total",] - before["batches_total",] == 64 > after["commits_total",] - before["commits_total",]
    assert stored_uptimes(watcher, "many") == [uptime for block in blocks for uptime in block.uptimes_ms]


GOOD = encode_block(blocks_of("bad")[0])


@pytest.mark.parametrize(
    ("data", "status", "kind"),
    [
        (b"", 400, BAD_BATCH),
        (GOOD[:-5], 400, BAD_BATCH),
        (GOOD + b"\0", 400, BAD_BATCH),
        (b"\x02" + GOOD[1:], 400, NEWER_FORMAT),
        (GOOD[:2] + zstandard.compress(bytes(2**25)), 413, BAD_BATCH),
        (bytes(MAX_ENCODED_BYTES + 1), 413, BAD_BATCH),
    ],
    ids=["empty", "torn", "padded", "newer", "expands", "large"],
)
def test_a_bad_batch_is_refused_with_a_problem(watcher, data, status, kind):
    reply = watcher.post(data)
    assert (reply.status_code, reply.headers["content-type"]) == (status, "application/problem+json")
    assert (reply.json()["status"], reply.json()["type"]) == (status, kind)
    assert stored_uptimes(watcher, "bad") == []


@pytest.mark.parametrize(
    ("header", "sent", "status"),
    [
        (f"Content-Length: {2**40}", b"", 413),
        ("Transfer-Encoding: chunked", b"1000000\r\n" + bytes(MAX_ENCODED_BYTES + 1), 413),
        ("Content-Length: 100", b"slow", 408),
        ("Padding: " + "x" * 66_000, b"", 431),
    ],
    ids=["declared", "chunked", "slow", "head"],
)
def test_a_request_past_a_limit_is_refused_before_its_end(watcher, header, sent, status):
    request = head(watcher, header) + sent
    with closing(connect(watcher)) as connection:
        connection.sendall(request)
        assert read_reply(connection)[0] == status


def test_a_connection_outlives_the_limit_on_a_request_but_a_mute_one_does_not(watcher):
    data = encode_block(blocks_of("kept")[0])
    request = head(watcher, f"Content-Length: {len(data)}") + data
    with closing(connect(watcher)) as kept:
        kept.sendall(request)
        assert read_reply(kept)[0] == 200
        with closing(connect(watcher)) as mute:
            assert read_reply(mute)[0] == 408
        kept.sendall(request)
        assert read_reply(kept)[0] == 200


def test_a_bound_token_sends_for_its_own_nodes_only(watcher):
    token = watcher.token("collector", nodes="r[01-02]")
    assert watcher.post(blocks_of("r02")[0], token).status_code == 200
    refused = watcher.post(blocks_of("r03")[0], token)
    assert (refused.status_code, refused.json()["type"]) == (403, WRONG_NODE)
    assert stored_uptimes(watcher, "r03") == []


def test_a_wrong_clock_is_logged_once_and_shown_and_the_node_then_falls_silent(watcher):
    name = 'la"te'
    for block in blocks_of(name, 170):
        reply = watcher.post(block, headers={CLOCK_HEADER: str(int(time.time() * 1000) - 3_600_000)})
        assert reply.json()["clock_skew_ms"] == pytest.approx(-3_600_000, abs=5000)
    assert watcher.log.count(f"the clock of {name} is 3,60") == 1

    def status():
        return next((node for node in watcher.get("/api/v1/nodes").json()["nodes"] if node["name"] == name), {})

    assert wait_for(status)["clock_wrong"]
    assert metrics(watcher)["node_clock_skew_seconds", NODE.cluster or "", name] == pytest.approx(-3600, abs=5)
    wait_for(lambda: status()["silent"])
    assert metrics(watcher)["silent_nodes",] >= 1


def test_a_token_made_by_the_command_works_at_once_and_until_it_is_revoked(watcher, joulebook):
    made = joulebook("token", "create", "--role", "scheduler", "--user", "prometheus", "--db", watcher.db)
    token = made.stdout.strip()
    assert watcher.get("/metrics", token).status_code == 200
    assert not any(token.encode() in path.read_bytes() for path in watcher.folder.glob("joulebook.db*"))

    def listed():
        rows = json.loads(joulebook("token", "list", "--db", watcher.db, "--format", "json").stdout)["tokens"]
        return next(row for row in rows if row["user"] == "prometheus")

    assert joulebook("token", "revoke", listed()["id"], "--db", watcher.db).returncode == 0
    wait_for(lambda: watcher.get("/metrics", token).status_code == 401, timeout_s=10)
    assert listed()["state"] == "revoked"
    assert "expired" in watcher.get("/metrics", watcher.token(expires_s=1)).json()["detail"]


def test_every_route_lets_in_only_its_roles(watcher):
    allowed = {
        "/api/v1/batches": {"admin", "collector"},
        "/api/v1/jobs": {"admin", "user"},
        "/api/v1/nodes": {"admin", "user", "scheduler"},
        "/metrics": {"admin", "scheduler"},
    }
    paths = watcher.get("/openapi.json", "").json()["paths"]
    assert paths.pop("/healthz") and watcher.get("/healthz", "").status_code == 200
    assert allowed.keys() <= paths.keys()
    for path, methods in paths.items():
        for method in methods:
            assert {watcher.request(method, path, token).status_code for token in ("", "jb_wrong")} == {401}, path
            if path in allowed:
                tokens = {role: watcher.token(role, user="u") for role in ("admin", "user", "collector", "scheduler")}
                let_in = {r for r, token in tokens.items() if watcher.request(method, path, token).status_code != 403}
                assert let_in == allowed[path]
    assert watcher.get("/docs").json()["status"] == 404
