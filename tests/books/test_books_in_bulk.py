"""The short cuts of an import store what the watcher's plain way stores."""

import random
from contextlib import ExitStack

import pytest
from msgspec.structs import replace
from sqlalchemy import select

from joulebook.books import books as books_module
from joulebook.books.books import Books
from joulebook.core.jobs import Job
from joulebook.core.settings import settings_from
from joulebook.store import sql
from joulebook.store.database import Database
from joulebook.store.schema import jobs as tables

START_S = 1_767_225_600
SETTINGS = {"hardware": [{"nodes": "n[1-4]", "cores": 8, "idle_watts": 100, "max_watts": 400}]}
TABLES = (tables.jobs, tables.job_nodes, tables.summaries, tables.job_days, tables.rollups, tables.finding_rollups)


@pytest.fixture
def open_books(tmp_path):
    with ExitStack() as stack:
        yield lambda name: Books(stack.enter_context(Database(tmp_path / name)), settings_from(SETTINGS))


def crowded_jobs(count):
    """Neighbours with readings, arrays, and failures in a row, any of which may lie in two imports."""
    chance = random.Random(1)
    jobs = []
    for number in range(count):
        start_s, elapsed_s = START_S + 600.0 * number, float(chance.randint(700, 30_000))
        jobs.append(
            Job(
                id=str(number),
                array_id=str(number // 70) if number % 5 == 0 else None,
                user=chance.choice(("alice", "bob")),
                name=chance.choice(("md", "dft", "cfd")),
                state=chance.choice(("COMPLETED", "FAILED", "FAILED", "FAILED")),
                submit_s=start_s,
                start_s=start_s,
                end_s=start_s + elapsed_s,
                elapsed_s=elapsed_s,
                node_list=f"n{chance.randint(1, 4)}",
                nodes=1,
                cpus=1.0,
                cpu_time_s=elapsed_s * chance.random(),
                node_energy_j=elapsed_s * 300 if chance.random() < 0.05 else None,
            )
        )
    return jobs


def stored(books):
    with books.database.read() as connection:
        return {table.name: sorted(map(repr, connection.execute(select(table)))) for table in TABLES}


@pytest.mark.sqlite_only  # It compares sums to the last bit, and PostgreSQL adds in any order.
def test_imports_store_the_same_without_the_short_cuts_for_many_rows(open_books, monkeypatch):
    jobs, quick, plain = crowded_jobs(500), open_books("quick.db"), open_books("plain.db")
    for part in (jobs[:150], jobs[150:]):
        assert quick.import_jobs(part) == len(part)
        quick.catch_up()
    monkeypatch.setattr(sql, "_MANY", 10**6)
    for part in (jobs[:150], jobs[150:]):
        plain.put_jobs([*part, part[0]])  # A job that is listed twice has them all merged one by one.
        plain.catch_up()
    assert stored(quick) == stored(plain)
    assert any("repeated" in row for row in stored(quick)["job_days"])


@pytest.mark.parametrize("changed_after", [2, 4])
def test_a_record_that_another_writer_changes_during_an_import_is_read_again(open_books, monkeypatch, changed_after):
    ended, *others = crowded_jobs(4)
    running = replace(ended, state="RUNNING", end_s=None, elapsed_s=60.0, cpu_time_s=None)
    importer, watcher, alone = open_books("shared.db"), open_books("shared.db"), open_books("alone.db")

    def listed():
        for count, job in enumerate([running, *others], 1):
            yield job
            if count == changed_after:
                assert watcher.put_jobs([ended]) == 1

    with monkeypatch.context() as patch:
        patch.setattr(books_module, "JOBS_AT_A_TIME", 2)
        importer.import_jobs(listed())
    alone.put_jobs([ended, *others])
    alone.catch_up()
    importer.catch_up()
    assert stored(importer) == stored(alone)
