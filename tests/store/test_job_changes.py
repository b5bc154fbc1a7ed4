import json
import time
from functools import partial

import pytest
from msgspec.structs import replace

from joulebook.core.jobs import Job
from joulebook.store.accounts import EVERYTHING
from joulebook.store.database import Database
from joulebook.store.events import last_event_id, read_events
from joulebook.store.jobs import put_jobs


@pytest.fixture
def news(tmp_path):
    """Stores the jobs, and returns the events that this gave."""

    def put(connection, jobs):
        last_id = last_event_id(connection)
        put_jobs(connection, jobs)
        events = read_events(connection, EVERYTHING, last_id, 100)
        return [f"{json.loads(event.data)['job']} {event.kind.removeprefix('job.')}" for event in events]

    with Database(tmp_path / "db") as database:
        yield lambda *jobs: database.write(partial(put, jobs=jobs))


def life(job_id, ago_s, **fields):
    at_s = int(time.time()) - ago_s
    pending = Job(id=job_id, state="PENDING", submit_s=at_s, **fields)
    running = replace(pending, state="RUNNING", start_s=at_s + 10, elapsed_s=5, node_list="n1")
    return pending, running, replace(running, state="COMPLETED", end_s=at_s + 30, elapsed_s=20)


def test_each_stage_is_told_once(news):
    pending, running, ended = life("1", 100)
    records = [pending, pending, running, replace(running, elapsed_s=9), ended, replace(ended, cpu_time_s=3), running]
    assert list(map(news, records)) == [["1 submitted"], [], ["1 started"], [], ["1 ended"], [], []]


def test_a_job_between_two_polls_has_all_its_stages(news):
    assert news(life("1", 100)[2]) == ["1 submitted", "1 started", "1 ended"]


def test_history_is_no_news_but_a_known_jobs_end_is_however_late(news):
    _, running, ended = life("1", 90_000)
    assert news(running, life("2", 90_000)[2], Job(id="3", state="COMPLETED")) == []
    assert news(ended) == ["1 ended"]


def test_a_job_that_is_cancelled_while_it_waits_never_started(news):
    pending = life("1", 100)[0]
    at_s = pending.submit_s + 5
    assert news(replace(pending, state="CANCELLED", start_s=at_s, end_s=at_s, elapsed_s=0)) == [
        "1 submitted",
        "1 ended",
    ]


def test_an_array_is_submitted_once(news):
    pending, running, _ = life("7_[1-3]", 100, array_id="7")
    assert news(pending) == ["7_[1-3] submitted"]
    assert news(replace(running, id="7_1"), replace(pending, id="7_[2-3]")) == ["7_1 started"]
