"""Values, orders and transactions that have to come out the same on both engines."""

import random
from functools import partial

import pytest
from sqlalchemy import func, select

from joulebook.books.books import Books
from joulebook.core.codec import decode_block, encode_block
from joulebook.core.errors import JoulebookError
from joulebook.core.jobs import Job
from joulebook.core.nodes import NodeInfo
from joulebook.store.budgets import completed_runs
from joulebook.store.database import Database
from joulebook.store.samples import add_batches, batch_row, pending_backlog
from joulebook.store.schema.base import notes
from joulebook.store.schema.jobs import assumptions, stale_jobs
from joulebook.store.sql import insert_new, insert_rows, insert_tuples, read_note, rows_by_id, write_note
from tests.support.simulated_node import sampled
from tests.support.small_site import SETTINGS

TEXTS = ["", "\0", "\0a", "\1", "\1\1", "\1\2", "\2", "%", "A/1", "B", "\\", "_", "a", "a\0b", "a/1", "z", "é", "😀"]


@pytest.fixture
def database(tmp_path):
    with Database(tmp_path / "db") as opened:
        yield opened


def test_any_text_is_kept_sorted_as_in_python_and_matched_by_case(database):
    database.write(lambda one: insert_tuples(one, notes, ("name", "value"), zip(TEXTS[::-1], TEXTS[::-1])))
    with database.read() as connection:
        assert connection.scalars(select(notes.c.value).order_by(notes.c.name)).all() == sorted(TEXTS)
        assert [read_note(connection, text) for text in TEXTS] == TEXTS
        assert connection.scalars(select(notes.c.name).where(notes.c.name.startswith("A/"))).all() == ["A/1"]


def test_a_run_with_no_times_is_not_among_the_latest(database):
    ran = partial(Job, user="ann", name="train", state="COMPLETED", elapsed_s=60)
    books = Books(database, SETTINGS)
    books.put_jobs([ran(id="1"), ran(id="2", start_s=1e9, end_s=1e9 + 60), ran(id="3")])
    books.catch_up()
    with database.read() as connection:
        assert [one.job.id for one in completed_runs(connection, "ann", "train", 1)] == ["2"]


def test_a_long_text_is_stored_once(database):
    long = "".join(str(number**7) for number in range(2000))
    for _ in range(2):
        database.write(partial(insert_new, table=assumptions, rows=[{"data": long}]))
    with database.read() as connection:
        assert connection.scalars(select(assumptions.c.data)).all() == [long]


def test_the_longest_names_that_a_batch_may_have_are_stored(database):
    chance = random.Random(1)

    def block(cluster_characters):
        name, boot, cluster = ("".join(chr(chance.randrange(0x20000, 0x2A000)) for _ in range(256)) for _ in range(3))
        return sampled([0, 10], node=NodeInfo(name, cluster=cluster[:cluster_characters]), boot=boot)[0]

    data = encode_block(block(64))
    database.write(partial(add_batches, rows=[batch_row(decode_block(data), data, 0)]))
    assert database.write(pending_backlog) == (1, 0)
    with pytest.raises(JoulebookError, match="cluster's name is over 256 bytes"):
        decode_block(encode_block(block(65)))


def test_whole_numbers_have_64_bits_and_so_have_their_sums(database):
    database.write(partial(insert_rows, table=stale_jobs, rows=[{"job_row": 2**62}, {"job_row": 1}]))
    with pytest.raises(OverflowError):
        database.write(partial(insert_rows, table=stale_jobs, rows=[{"job_row": 2**63}]))
    with database.read() as connection:
        total = connection.scalar(select(func.sum(stale_jobs.c.job_row)))
    assert (type(total), total) == (int, 2**62 + 1)


@pytest.mark.parametrize("count", [0, 1024, 6000])
def test_many_rows_come_in_the_order_of_their_ids(database, count):
    database.write(lambda one: insert_tuples(one, stale_jobs, ("job_row",), zip(range(count, 0, -1))))
    with database.read() as connection:
        assert list(rows_by_id(connection, select(stale_jobs), stale_jobs.c.job_row)) == list(zip(range(1, count + 1)))


def test_a_reader_keeps_its_view_and_a_bad_write_takes_no_other_with_it(database):
    def fail(connection):
        write_note(connection, "bad", "")
        raise KeyError

    with database.read() as connection:
        assert read_note(connection, "good") is None
        bad, good = database.submit(fail, linger_s=0.1), database.submit(partial(write_note, name="good", value="1"))
        assert isinstance(bad.exception(), KeyError) and good.exception() is None
        assert read_note(connection, "good") is None
    with database.read() as connection:
        assert (read_note(connection, "good"), read_note(connection, "bad")) == ("1", None)
