"""What PostgreSQL does differently. The tests that both engines share are run on it from tests/on_postgres."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from msgspec.structs import replace
from sqlalchemy import func, select

from joulebook.books.audit import audit_database
from joulebook.books.books import Books
from joulebook.core.errors import JoulebookError, UsageError
from joulebook.core.settings import settings_from
from joulebook.io.secrets import shown_location
from joulebook.store import partitions
from joulebook.store.database import Database, StoreError
from joulebook.store.schema.ledger import charges, node_days
from joulebook.store.schema.samples import chunks
from joulebook.store.sql import read_note, write_note
from joulebook.store.tokens import create_token
from tests.support import small_site
from tests.support.postgres import Postgres, postgres_program, url_of
from tests.support.simulated_node import NODE, START_S, every, power, sampled
from tests.support.stored import rows_of
from tests.support.waiting import wait_for

DAY_S = 86_400
PASSWORD = "s3cret/w@rd"


def put(database, name, value="here"):
    database.write(partial(write_note, name=name, value=value))


def note(database, name):
    with database.read() as connection:
        return read_note(connection, name)


def test_first_starts_at_once_make_one_database(postgres):
    url = postgres.fresh_url(empty=True)
    with pytest.raises(StoreError, match="is empty"):
        Database(url, create=False)

    def start(name):
        with Database(url) as database:
            put(database, name)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(start, "abc"))
    assert postgres.sql("SELECT (SELECT count(*) FROM notes), count(*) FROM link_secret", url) == [(3, 1)]


def test_another_programs_database_is_left_as_it_is(postgres):
    url = postgres.fresh_url(empty=True)
    postgres.sql("CREATE TABLE slurm (id int)", url)
    with pytest.raises(JoulebookError, match="not one of joulebook's"):
        Database(url)
    assert postgres.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'", url) == [("slurm",)]


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://guarded:s3cret@{}/postgres",
        "postgres://guarded@{}/postgres?password=s3cret",
        "postgresql://guarded:s3cret/x@{}/postgres",
        "postgresql://guarded:x@s3cret@{}/postgres",
        "postgresql://guarded:12/s3cret@{}/postgres",
        "postgresql://guarded:s3cret%zz@{}/postgres",
        "postgresql://guarded:s3cret@{}/postgres?colour=green",
        "postgresql://guarded@{}/postgres&password=s3cret",
        "postgresql:/guarded:s3cret@{}/postgres",
        "mysql://guarded:s3cret@{}/postgres",
        "user=guarded password=s3cret",
    ],
)
def test_no_refusal_shows_the_password(url, postgres, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((StoreError, UsageError)) as refused:
        Database(url.format(f"127.0.0.1:{postgres.port}"))
    assert "s3cret" not in f"{refused.value} {refused.value.__cause__}" and not list(tmp_path.iterdir())


def test_a_url_is_shown_with_all_its_hosts():
    assert shown_location("postgres://u:p%40@a:1,[::1]:2,b/n?password=p") == "postgresql://u@a:1,[::1]:2,b/n"


def test_the_password_comes_from_a_file_or_the_url_and_is_never_printed(postgres, postgres_url, tmp_path, joulebook):
    postgres.sql(f"CREATE ROLE guarded LOGIN PASSWORD '{PASSWORD}' IN ROLE joulebook")
    url = postgres_url.replace("joulebook@", "guarded@")
    (tmp_path / "password").write_text(PASSWORD + "\n")
    (tmp_path / "site.toml").write_text(f'[store]\ndb = "{url}"\npassword_file = "password"\n{small_site.TOML}')
    assert joulebook("token", "create", "--role", "admin", "--config", tmp_path / "site.toml").returncode == 0
    for words in (["doctor"], ["backup", tmp_path / "copy"]):
        done = joulebook(*words, "--db", url.replace("@", ":s3cret%2Fw%40rd@"))
        said = done.stdout + done.stderr
        assert url in said and "s3cret" not in said and "cannot be reached" not in said


def test_a_dump_by_postgresqls_own_tools_is_restored_in_place(postgres, postgres_url, tmp_path, joulebook):
    with Database(postgres_url) as database:
        small_site.fill(Books(database, small_site.SETTINGS))
        database.write(partial(create_token, role="admin", now_s=0))
    subprocess.run(
        [postgres_program("pg_dump"), "--format=custom", "--file", tmp_path / "a b", postgres_url], check=True
    )
    url = postgres.fresh_url(empty=True)
    subprocess.run([postgres_program("pg_restore"), "--dbname", url, tmp_path / "a b"], check=True)
    assert '"suspended_tokens":1' in joulebook("restore", "--in-place", "--db", url, "--format=json").stdout
    with Database(url, create=False) as database:
        audit = audit_database(database, small_site.SETTINGS)
    assert (audit.balanced, audit.metered_mj) == (True, 720_000_000)


def test_an_acknowledged_write_outlives_a_crash_and_a_promotion():
    with Postgres("synchronous_commit = off") as primary:
        name = primary.fresh()
        with primary.standby() as standby, Database(url_of(name, standby, primary)) as database:
            assert database.write(lambda one: one.exec_driver_sql("SHOW synchronous_commit").scalar()) == "on"
            with pytest.raises(StoreError, match="read-only"):
                Database(url_of(name, standby))

            standby.stop()
            # A repeated batch changes nothing, and must still wait for the standby.
            repeated = database.submit(lambda _: None, parallel=True)
            wait_for(lambda: primary.sql("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'"))
            assert not repeated.done()
            standby.start()
            repeated.result(120)

            put(database, "before")
            primary.kill()
            for attempt in (put, note):
                with pytest.raises(StoreError, match="cannot be reached"):
                    attempt(database, "during")
            standby.promote()
            put(database, "after")
            standby.stop()
            standby.start()
            with database.exclusively("books"):
                assert [note(database, name) for name in ("before", "during", "after")] == ["here", None, "here"]


def books_at(database, day, zone="UTC"):
    settings = settings_from({"site": {"timezone": zone}, "retention": {"samples_days": 2, "charges_days": 5}})
    return Books(database, settings, lambda: START_S + day * DAY_S)


def sample(database, days, zone="UTC", *, node="n1", on_day=None):
    """Twenty minutes at the start of each day, worked out on the next."""
    for day in days:
        books = books_at(database, on_day or day + 1, zone)
        times = [day * DAY_S + second for second in every(60, 1200)]
        books.put_blocks(sampled(times, [power("node", 400)], [], node=replace(NODE, name=node), boot=f"day {day}"))
        books.catch_up()
        books.compact(2**62, 2**62)


def days_with(database, table):
    with database.read() as connection:
        return [
            (start_s - START_S // DAY_S * DAY_S) // DAY_S
            for start_s in partitions.partition_starts_s(connection, table)
        ]


@pytest.mark.parametrize("zone", ["UTC", "America/Los_Angeles", "Asia/Tokyo"])
def test_expiry_drops_partitions_and_leaves_books_that_balance(zone, postgres_url):
    with Database(postgres_url) as database:
        sample(database, [0, 2, 3, 4, 11], zone)
        books = books_at(database, 12, zone)
        sums = [row[:-1] for row in sorted(rows_of(books, "node_days"))]
        # The samples start on a Monday, and a week's partition on a Thursday.
        assert (days_with(database, chunks), days_with(database, charges)) == ([0, 2, 3, 4, 11], [-4, 3, 10])
        books.expire()
        assert (days_with(database, chunks), days_with(database, charges)) == ([11], [3, 10])
        assert [row[:-1] for row in sorted(rows_of(books, "node_days"))] == sums
        with database.read() as connection:
            kept_mj = connection.scalar(select(func.sum(node_days.c.metered_mj)).where(node_days.c.expired < 2))
        audit = audit_database(database, books.site.settings)
        assert audit.balanced and 0 < audit.metered_mj == kept_mj < 5 * 480_000_000


def test_a_partition_stays_for_a_long_reader_and_for_a_node_that_was_late(postgres_url):
    with Database(postgres_url) as database:
        sample(database, [0, 1])
        sample(database, [1], node="late", on_day=9)
        books = books_at(database, 10)
        with database.read() as connection:
            partitions.keep_partitions(connection)
            books.expire()
            assert days_with(database, chunks) == [0, 1]
        books.expire()
        assert days_with(database, chunks) == [1] and {row.node for row in rows_of(books, "chunks")} == {"late"}
        assert audit_database(database, books.site.settings).balanced
        books_at(database, 20).expire()
        assert days_with(database, chunks) == days_with(database, charges) == []
