import logging
import random
from itertools import pairwise

import pytest
from msgspec.structs import replace

from joulebook.analyzer.job_records import LOST
from joulebook.books.books import Books
from joulebook.core.errors import JoulebookError
from joulebook.core.jobs import Job, Period
from joulebook.core.settings import Settings, settings_from
from joulebook.store.database import Database
from joulebook.store.jobs import jobs_by_row, next_job_id
from joulebook.watcher.following import Follower, follow_once, tell_of_job_event
from tests.support.watcher import ALONE, Watcher

NOW = 1_800_000_000
DAY = 86_400


class Simulated:
    """A manager's feed, with a clock of its own."""

    def __init__(self, books):
        self.books, self.now_s = books, NOW
        self.queued, self.accounted, self.windows, self.switch, self.down = [], [], [], None, False

    def cluster(self):
        return "lab"

    def queue(self):
        return self.queued

    def ended(self, since_s, until_s):
        self.windows.append((since_s, until_s))
        if self.down:
            raise JoulebookError("the database is down")
        return [job for job in self.accounted if job.end_s and since_s <= job.end_s <= until_s]

    def records(self, jobs):
        return [job for job in self.accounted if job.id in {one.id for one in jobs}]

    def last_switch(self, job):
        return self.switch

    def is_placeholder(self, job):
        return "[" in job.id

    def nodes(self):
        return []

    accounts = nodes

    def follow(self, at):
        self.now_s = NOW + at
        return follow_once(self.books, self, clock=lambda: self.now_s)

    def stored(self):
        with self.books.database.read() as connection:
            return [job for _, job in jobs_by_row(connection, range(next_job_id(connection)))]


@pytest.fixture
def feed(tmp_path):
    with Database(tmp_path / "db") as database:
        yield Simulated(Books(database, Settings()))


def job(job_id="1", state="RUNNING", elapsed_s=0, **fields):
    usual = {"raw_id": job_id, "submit_s": NOW - 5, "start_s": NOW, "node_list": "n1", "cpus": 2, "suspended_s": 0}
    return Job(id=job_id, cluster="lab", user="alice", state=state, elapsed_s=elapsed_s, **usual | fields)


def waiting(job_id):
    return job(job_id, "PENDING", start_s=None, node_list=None)


def spans(one):
    return [(period.start_s - NOW, period.end_s and period.end_s - NOW, period.elapsed_s) for period in one.periods]


def test_the_first_round_looks_back_a_week_in_windows_of_at_most_a_day(feed):
    feed.accounted = [
        job(str(days), "COMPLETED", 9, start_s=NOW - days * DAY, end_s=NOW - days * DAY + 9) for days in (1, 6, 8)
    ]
    feed.follow(0)
    assert {one.id for one in feed.stored()} == {"1", "6"}
    assert max(until_s - since_s for since_s, until_s in feed.windows) == DAY
    assert all(one[1] == after[0] for one, after in pairwise(feed.windows))


@pytest.mark.parametrize("is_imported", [False, True])
def test_a_cluster_that_is_renamed_during_an_outage_loses_no_job(feed, is_imported):
    feed.accounted = [earlier := job("0", "COMPLETED", 9, submit_s=NOW - 30, start_s=NOW - 20, end_s=NOW - 11)]
    feed.follow(0)
    if is_imported:
        renamed = Books(feed.books.database, settings_from({"site": {"cluster": "hydra"}}))
        renamed.import_jobs([replace(earlier, cluster="hydra")])
    feed.cluster = lambda: "hydra"
    feed.accounted = [replace(job("1", "COMPLETED", 9, end_s=NOW + 9), cluster="hydra")]
    feed.follow(30 * DAY)
    assert [one.id for one in feed.stored()] == ["0", "1"]


def test_an_outage_loses_no_job_and_the_queue_is_kept_up_meanwhile(feed):
    feed.follow(0)
    feed.down, feed.queued, feed.accounted = True, [waiting("2")], [job("1", "COMPLETED", 9, end_s=NOW + 9)]
    with pytest.raises(JoulebookError):
        feed.follow(30 * DAY)
    assert [one.id for one in feed.stored()] == ["2"]
    feed.down = False
    assert (feed.follow(30 * DAY + 1), feed.follow(30 * DAY + 2)) == (1, 0)


@pytest.mark.parametrize(("late_s", "found_by_s"), [(200, 600), (5 * 3600, 12 * 3600)])
def test_a_late_record_is_caught(feed, late_s, found_by_s):
    for at in sorted({0, 100, 190, 300, 600, 3600, 6 * 3600, 12 * 3600}):
        feed.accounted = [job("1", "COMPLETED", 9, end_s=NOW + 9)] * (at >= late_s)
        if at <= found_by_s:
            feed.follow(at)
    assert len(feed.stored()) == 1


def test_running_jobs_take_turns_to_be_refreshed_and_a_change_does_not_wait(feed):
    def queue(at):
        return [job(str(number), elapsed_s=at) for number in range(1200)]

    feed.queued = queue(0)
    feed.follow(0)
    feed.queued = [*queue(20)[:-1], job("1199", elapsed_s=20, time_limit_s=60)]
    assert feed.follow(20) == 501
    for at in (40, 60):
        feed.queued = [*queue(at)[:-1], job("1199", elapsed_s=at, time_limit_s=60)]
        assert feed.follow(at) == 500
    assert min(one.elapsed_s for one in feed.stored()) == 20


def test_a_range_of_pending_tasks_goes_once_it_is_split(feed):
    feed.queued = [waiting("5_[0-3]")]
    feed.follow(0)
    feed.queued = [waiting("5_[1-3]"), job("5_0", raw_id="6")]
    feed.follow(1)
    assert {one.id for one in feed.stored()} == {"5_[1-3]", "5_0"}


@pytest.mark.parametrize("order", [1, -1])
def test_a_task_that_is_also_listed_under_its_raw_id_counts_once(feed, order):
    task = job("5_0", "COMPLETED", 9, raw_id="6", array_id="5", end_s=NOW + 9)
    for one in [task, replace(task, id="6", array_id=None, cpu_time_s=3)][::order]:
        feed.books.put_jobs([one])
    assert feed.stored() == [replace(task, cpu_time_s=3)]


def test_a_vanished_job_is_closed_until_its_true_end_is_known(feed):
    feed.queued = [job(elapsed_s=50), waiting("2")]
    feed.follow(50)
    feed.queued, feed.accounted = [], [job(elapsed_s=9999)]
    feed.follow(60)
    assert [one.state for one in feed.stored()] == ["RUNNING", "PENDING"]
    feed.follow(1000)
    assert [(one.finished, one.end_s, one.notes) for one in feed.stored()] == [(True, NOW + 50, (LOST,))]
    feed.books.put_jobs([true := job("1", "FAILED", 55, end_s=NOW + 55)])
    assert feed.stored() == [true]


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("seed", range(12))
def test_periods_add_up_and_are_exact_when_polls_are_often_enough(feed, seed):
    rng, often = random.Random(seed), seed % 2
    edges = sorted(rng.sample(range(10, 600, 10), 6))
    runs = list(zip([0, *edges[1::2]], [*edges[::2], 600]))

    def ran_s(at):
        return sum(max(min(end, at) - start, 0) for start, end in runs)

    for at in range(3, 600, 9 if often else 170):
        passed = [edge for edge in edges if edge <= at]
        feed.switch = (NOW + passed[-1], ran_s(passed[-1])) if passed and seed % 4 < 2 else None
        feed.queued = [job("1", ("RUNNING", "SUSPENDED")[len(passed) % 2], ran_s(at), suspended_s=at - ran_s(at))]
        feed.follow(at)
        assert sum(period.elapsed_s for period in feed.stored()[0].held_periods()) == ran_s(at)
    plain = job("1", "COMPLETED", ran_s(600), suspended_s=600 - ran_s(600), end_s=NOW + 600)
    feed.queued, feed.accounted = [], [plain]
    feed.follow(601)
    found = spans(feed.stored()[0])
    assert sum(period.elapsed_s for period in feed.stored()[0].held_periods()) == ran_s(600)
    assert all(elapsed <= end - start for start, end, elapsed in found)
    assert all(one[1] <= after[0] for one, after in pairwise(found))
    if often:
        assert found == [(start, end, end - start) for start, end in runs]
    assert feed.books.put_jobs([plain]) == 0
    feed.books.put_jobs([replace(plain, cpu_time_s=7)])
    assert (spans(feed.stored()[0]), feed.stored()[0].cpu_time_s) == (found, 7)


def test_a_resize_takes_its_time_from_accounting_and_keeps_the_suspensions(feed):
    wide = {"node_list": "n[1-2]", "cpus": 4}
    for at, seen in [
        (5, job(elapsed_s=5, **wide)),
        (15, job("1", "SUSPENDED", 10, suspended_s=5, **wide)),
        (25, job(elapsed_s=15, suspended_s=10, **wide)),
        (35, job(elapsed_s=25, suspended_s=10)),
    ]:
        feed.queued = [seen]
        feed.follow(at)
    sizes = (
        Period(NOW, NOW + 30, 20, "n[1-2]", 2, 4, None, None),
        Period(NOW + 30, NOW + 50, 20, "n1", 1, 2, None, None),
    )
    feed.queued, feed.accounted = [], [job("1", "COMPLETED", 40, suspended_s=10, end_s=NOW + 50, periods=sizes)]
    feed.follow(55)
    (one,) = feed.stored()
    assert spans(one) == [(0, 10, 10), (20, 30, 10), (30, 50, 20)]
    assert [period.cpus for period in one.periods] == [4, 4, 2]
    assert feed.follow(56) == 0
    # A listing that begins after the resize, as 22.05 and as 24.11 write it.
    rest = replace(one, periods=(), submit_s=NOW + 30)
    assert feed.books.put_jobs([rest, replace(rest, start_s=NOW + 30, elapsed_s=20)]) == 0


def test_a_manager_that_is_down_is_logged_once_and_events_do_not_hurry_it(feed, caplog):
    follower, feed.down = Follower(feed.books, feed, lambda: feed.now_s), True
    for _ in range(60):
        tell_of_job_event(feed.books)
        follower.turn()
        feed.now_s += 1
    assert len(feed.windows) == 3
    assert [record.levelno for record in caplog.records if "database is down" in record.message] == [logging.WARNING]


def test_an_event_needs_the_right_token_and_stores_nothing(tmp_path):
    with Watcher(tmp_path, ALONE) as watcher:

        def status(role, **body):
            token = role and watcher.token(role, **{"user": "bob"} if role == "user" else {})
            return watcher.request("POST", "/api/v1/job-events", token, **body).status_code

        event = {"job": "7", "event": "start", "user": "bob"}
        assert [status(role, json=event) for role in ("", "user", "collector", "scheduler")] == [401, 403, 202, 202]
        assert [status("scheduler", content=body) for body in (b"", b"{}", b"\xff", b" " * 5000)] == [422] * 3 + [413]
        assert watcher.get("/api/v1/jobs").json()["jobs"] == []


def test_a_job_of_absurd_length_is_skipped_and_named(feed, caplog):
    feed.accounted = [job("7", "COMPLETED", NOW - 100, start_s=1, end_s=NOW - 99)]
    feed.queued = [job("8", elapsed_s=NOW - 1, start_s=1), job("9")]
    feed.follow(0)
    assert [one.id for one in feed.stored()] == ["9"]
    assert caplog.text.count("ran for over 2 years") == 2


@pytest.mark.parametrize(("manager", "found"), [({}, 0), ({"late_records_hours": 24}, 1)])
def test_a_site_says_how_late_a_record_may_come(feed, manager, found):
    feed.books = Books(feed.books.database, settings_from({"manager": manager | {"look_back_days": 0}}))
    for hour in range(0, 49, 6):
        feed.accounted = [job("1", "COMPLETED", 9, end_s=NOW + 9)] * (hour > 20)
        feed.follow(hour * 3600)
    assert len(feed.stored()) == found


def test_the_manager_is_asked_at_the_sites_pace(feed):
    books = Books(feed.books.database, settings_from({"manager": {"poll_s": 5}}))
    follower, feed.down = Follower(books, feed, lambda: feed.now_s), True
    for _ in range(60):
        follower.turn()
        feed.now_s += 1
    assert len(feed.windows) == 12
