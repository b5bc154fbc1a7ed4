import json
import time
from contextlib import ExitStack, contextmanager
from functools import partial

import httpx
import pytest

from joulebook.store.database import Database
from joulebook.store.events import KEPT_S, add_event, add_events, expire_events
from tests.support.departments import departments, job_name
from tests.support.waiting import wait_for
from tests.support.watcher import ALONE, Watcher

EVENTS = "/api/v1/events"


@pytest.fixture(scope="module")
def watcher(tmp_path_factory):
    with departments(tmp_path_factory.mktemp("watcher"), "[web]\nmax_streams = 18") as running:
        yield running


def events_in(lines):
    return (json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: "))


def stored(watcher, token=None, after=0, **options):
    return list(events_in(watcher.get(f"{EVENTS}?follow=false&after={after}", token, **options).text.split("\n")))


@contextmanager
def following(watcher, token):
    headers = {"Authorization": f"Bearer {token}"}
    with httpx.stream("GET", watcher.url + EVENTS, headers=headers, timeout=60, trust_env=False) as reply:
        yield reply


def write(watcher, change, **arguments):
    with Database(watcher.db) as database:
        return database.write(partial(change, **arguments))


def test_a_user_gets_their_own_jobs_events_and_can_resume(watcher):
    token = watcher.token("user", user="alice")
    events = stored(watcher, token)
    assert [event["kind"] for event in events] == ["job.submitted", "job.started", "job.ended"]
    assert {event["data"]["name"] for event in events} == {job_name("alice")}
    assert stored(watcher, token, headers={"Last-Event-ID": str(events[0]["id"])}) == events[1:]
    assert {event["user"] for event in stored(watcher, watcher.token("user", user="prof"))} == {"alice", "bobby"}
    assert "alert.node" in [event["kind"] for event in stored(watcher)]


def test_a_stream_is_live_beats_while_idle_and_ends_with_its_token(watcher, joulebook):
    with following(watcher, watcher.token("user", user="dora")) as reply:
        lines = reply.iter_lines()
        for user in ("erin", "dora"):
            write(watcher, add_event, kind="alert.idle", user=user, account=None, data={"name": "a\n\ndata: b"})
        event = next(events_in(lines))
        assert (event["user"], event["data"]) == ("dora", {"name": "a\n\ndata: b"})
        assert next(filter(None, lines)) == ": heartbeat"
        joulebook("token", "revoke", "--db", watcher.db, "--token-file", watcher.token_file("user", user="dora"))
        assert list(events_in(lines)) == []


def test_a_long_backlog_comes_whole_and_in_order(watcher):
    write(watcher, add_events, new=[("alert.idle", ("fred", "gina")[n % 2], None, {"n": n}) for n in range(2400)])
    assert [e["data"]["n"] for e in stored(watcher, watcher.token("user", user="fred"))] == list(range(0, 2400, 2))


def test_streams_are_bounded_and_a_closed_one_frees_its_place(watcher):
    def all_closed():
        return "joulebook_watcher_event_streams 0.0" in watcher.get("/metrics").text

    wait_for(all_closed)
    with ExitStack() as held:
        tokens = [watcher.token("user", user=user) for user in ["alice"] * 17 + ["bobby"] * 3]
        statuses = [held.enter_context(following(watcher, token)).status_code for token in tokens]
    assert statuses == [200] * 16 + [429, 200, 200, 429]
    wait_for(all_closed)


def test_missed_events_are_told_and_a_stop_ends_streams_cleanly(tmp_path):
    alert = partial(add_event, kind="alert.idle", user=None, account=None, data={})
    with Watcher(tmp_path, ALONE) as watcher:
        for _ in range(3):
            write(watcher, alert)
        assert write(watcher, expire_events, now_s=time.time()) == 0
        assert write(watcher, expire_events, now_s=time.time() + KEPT_S + 1) == 3
        write(watcher, alert)
        ids = {after: [event.get("id", "gap") for event in stored(watcher, after=after)] for after in (0, 2, 3, 9)}
        assert ids == {0: [4], 2: ["gap", 4], 3: [4], 9: ["gap"]}
        with following(watcher, watcher.token()) as reply:
            assert watcher.stop() == 0
            assert reply.read() == b"retry: 3000\nid: 4\n\n"  # A stream that was cut off would raise.
