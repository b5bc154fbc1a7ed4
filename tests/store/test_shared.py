"""Several watchers on one PostgreSQL database."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest

from joulebook.books.audit import audit_database
from joulebook.store import postgres
from joulebook.store.database import Database, LostLockError
from joulebook.store.sql import read_note, write_note
from joulebook.watcher.service import Task, Timers
from tests.support import small_site
from tests.support.waiting import wait_for
from tests.support.watcher import Watcher


@pytest.fixture
def two(postgres_url):
    with Database(postgres_url) as one, Database(postgres_url) as other:
        yield one, other


@pytest.fixture
def advisory(postgres, postgres_url):
    """Runs a query on the advisory locks of this test's database."""
    own = (
        "FROM pg_locks JOIN pg_database ON oid = database WHERE locktype = 'advisory' AND datname = current_database()"
    )
    return lambda what, condition: postgres.sql(f"SELECT {what} {own} AND {condition}", postgres_url)


def cut(advisory, work):
    assert advisory("pg_terminate_backend(pid, 60000)", f"granted AND objid = {postgres.lock_key(work)}") == [(True,)]


def count_up(connection):
    count = int(read_note(connection, "count") or 0) + 1
    write_note(connection, "count", str(count))
    return count


def leads(database, work="mail"):
    with database.leading(work) as has_turn:
        return has_turn


def test_writes_that_read_and_then_decide_take_turns(two):
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda database: database.write(count_up), two * 40)) == list(range(1, 81))


def test_batches_wait_for_no_other_write(two):
    begun, done = threading.Event(), threading.Event()
    slow = two[0].submit(lambda _: begun.set() or done.wait(120))
    assert begun.wait(120)
    for name, database in zip("ab", two):
        database.submit(partial(write_note, name=name, value=""), parallel=True).result(120)
    assert not slow.done()
    done.set()


def test_who_has_lost_a_lock_neither_acts_nor_commits(two, advisory):
    one, other = two
    with one.exclusively("books"):
        one.confirm_locks()
        cut(advisory, "books")
        with other.exclusively("books"):
            for attempt in (partial(one.write, count_up), one.confirm_locks):
                with pytest.raises(LostLockError, match="books"):
                    attempt()
            assert other.write(count_up) == 1
    with one.exclusively("books"):
        assert one.write(count_up) == 2


def test_the_next_holder_waits_for_a_write_that_began_under_the_lost_lock(two, advisory):
    one, other = two
    begun, done = threading.Event(), threading.Event()

    def take_over():
        with other.exclusively("books"), other.read() as connection:
            return read_note(connection, "count")

    with ThreadPoolExecutor(1) as pool, one.exclusively("books"):
        one.submit(lambda connection: (count_up(connection), begun.set(), done.wait(120)))
        assert begun.wait(120)
        cut(advisory, "books")
        seen = pool.submit(take_over)
        wait_for(lambda: seen.done() or advisory("1", "NOT granted"))
        done.set()
        assert seen.result() == "1"


def test_the_server_takes_the_lead_from_a_watcher_that_has_fallen_silent(two):
    assert leads(two[0])
    driver = two[0]._backend._locks._leads.driver
    assert driver.execute("SHOW idle_session_timeout").fetchone() == ("1min",)
    driver.execute("SET idle_session_timeout = 50")
    wait_for(lambda: leads(two[1]))
    assert not leads(two[0])


def test_a_lead_is_kept_until_its_holder_fails_or_steps_down(two):
    one, other = two
    assert [leads(database) for database in two * 2] == [True, False] * 2 and leads(other, "books")
    with pytest.raises(OSError, match="no mail server"), one.leading("mail"):
        raise OSError("no mail server")
    assert leads(other) and not leads(one)
    with other.leading("mail"):
        other.step_down()
    assert leads(one)


def test_two_sites_in_schemas_of_one_database_share_nothing(postgres, postgres_url, two):
    postgres.sql("CREATE SCHEMA second AUTHORIZATION joulebook", postgres_url)
    with Database(f"{postgres_url}?options=-csearch_path%3Dsecond") as second:
        assert [(leads(site), site.write(count_up)) for site in (two[0], second)] == [(True, 1)] * 2


def test_a_wake_up_reaches_the_watcher_that_leads(two):
    one, other = two
    assert leads(one)
    other.wake("manager")
    wait_for(lambda: leads(one) and one.wake_up("manager").is_set())
    assert not one.wake_up("mail").is_set()


def test_a_task_runs_on_one_watcher_and_moves_when_that_ends(two):
    runs = []

    def timers(name, database):
        shared = Task("shared", 0.01, lambda _: runs.append(name))
        return Timers([shared, Task("own", 0.01, bool, on_every_watcher=True)], database)

    with closing(timers("one", two[0])) as first, closing(timers("other", two[1])) as second:
        first.start()
        wait_for(lambda: runs)
        second.start()
        wait_for(lambda: second.states[1].runs > 10)
        assert set(runs) == {"one"} and [state.leads for state in second.states] == [False, True]
        first.close()
        two[0].close()
        wait_for(lambda: runs[-1] == "other")


def test_two_watchers_take_the_same_nodes_batches_and_charge_them_once(postgres_url, two, tmp_path):
    with (
        Watcher(tmp_path / "a", small_site.TOML, db=postgres_url) as one,
        Watcher(tmp_path / "b", small_site.TOML, db=postgres_url) as other,
    ):
        for at, block in enumerate(small_site.blocks()):
            for watcher in [(one,), (other,), (other, one)][at % 3]:
                assert watcher.post(block).status_code == 200
        wait_for(lambda: audit_database(two[0], small_site.SETTINGS).metered_mj == 720_000_000)
        pages = [watcher.get("/metrics").text for watcher in (one, other)]
        assert sum('task_leader{task="books"} 1' in page for page in pages) == 1
        assert all("database_bytes" in page and "disk_free_bytes" not in page for page in pages)
    audit = audit_database(two[0], small_site.SETTINGS)
    assert (audit.balanced, audit.metered_mj) == (True, 720_000_000)
