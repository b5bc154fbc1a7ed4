"""The short cuts for many rows give what the plain statements give."""

import sqlite3

import pytest
from sqlalchemy import Boolean, Column, LargeBinary, MetaData, String, Table, bindparam, select

from joulebook.store.database import Database
from joulebook.store.schema.base import key, optional
from joulebook.store.sql import (
    among,
    insert_new,
    insert_rows,
    insert_tuples,
    longest_run,
    maybe_in,
    select_each,
    upsert,
)

_METADATA = MetaData()
THINGS = Table("things", _METADATA, key("id"), optional("name", String), optional("data", LargeBinary))
FLAGS = Table("flags", _METADATA, key("id"), Column("on", Boolean), Column("kind", String, default="usual"))


@pytest.fixture
def connection(tmp_path):
    with Database(tmp_path / "db") as database, database._backend.writing([], parallel=False) as connection:
        _METADATA.create_all(connection)
        yield connection


def fill(connection, ids):
    insert_rows(connection, THINGS, [{"name": f"n{id_}", "id": id_} for id_ in ids])


@pytest.mark.parametrize("count", [3, 300])
def test_rows_are_inserted_passed_over_and_replaced_by_name(connection, count):
    insert_rows(connection, THINGS, [{"data": b"\0x", "name": None, "id": id_} for id_ in range(count)])
    insert_new(connection, THINGS, [{"id": id_} for id_ in range(count + 1)])
    upsert(connection, THINGS, [{"name": "é", "id": id_} for id_ in range(1, count)])
    assert connection.execute(select(THINGS).order_by(THINGS.c.id)).all() == [
        (0, None, b"\0x"),
        *((id_, "é", b"\0x") for id_ in range(1, count)),
        (count, None, None),
    ]


def test_many_rows_still_get_their_defaults(connection):
    insert_rows(connection, FLAGS, [{"id": id_, "on": True} for id_ in range(300)])
    assert connection.execute(select(FLAGS.c.on, FLAGS.c.kind).distinct()).all() == [(True, "usual")]


@pytest.mark.parametrize("ids", [[], [7], range(50, 400), [*range(50, 200), *range(201, 400), 50]])
def test_among_selects_those_ids_and_no_others(connection, ids):
    fill(connection, range(500))
    found = [id_ for theirs in among(THINGS.c.id, ids) for id_ in connection.scalars(select(THINGS.c.id).where(theirs))]
    assert sorted(found) == sorted(set(ids))


@pytest.mark.parametrize("stored", [[], [100, 499], range(0, 600, 7), range(600)])
def test_maybe_in_keeps_every_value_that_is_stored(connection, stored):
    fill(connection, stored)
    names = {f"n{id_}" for id_ in range(100, 500)}
    kept = set(maybe_in(connection, THINGS.c.name, names))
    assert names & {f"n{id_}" for id_ in stored} <= kept <= names
    assert len(stored) > 2 or len(kept) == len(stored)


@pytest.mark.parametrize("count", [3, 300])
def test_select_each_answers_in_order_and_keeps_the_constants_of_the_query(connection, count):
    fill(connection, range(400))
    query = select(THINGS.c.id).where(THINGS.c.name != "n2", THINGS.c.id > bindparam("after"))
    answers = select_each(connection, query.order_by(THINGS.c.id).limit(2), [{"after": n} for n in range(count)])
    assert [[id_ for (id_,) in rows] for rows in answers] == [
        [id_ for id_ in range(after + 1, after + 4) if id_ != 2][:2] for after in range(count)
    ]


@pytest.mark.parametrize("count", [0, 1, 50, 173])
def test_tuples_keep_their_columns_where_one_is_all_or_partly_null(connection, count):
    rows = [(None, id_, b"\0x" if id_ % 7 == 3 else None) for id_ in range(count)]
    insert_tuples(connection, THINGS, ("name", "id", "data"), iter(rows))
    assert connection.execute(select(THINGS.c.name, THINGS.c.id, THINGS.c.data).order_by(THINGS.c.id)).all() == rows


@pytest.mark.parametrize(
    ("ids", "run"),
    [
        (range(5, 50), None),
        (range(5, 500), range(5, 500)),
        ([900, 1, 3, *range(5, 500), 501], range(5, 500)),
        ([*range(200), *range(201, 401), *range(402, 602)], None),
    ],
)
def test_a_run_of_ids_counts_if_it_holds_most_of_many(ids, run):
    assert longest_run(set(ids)) == run


def test_a_library_users_own_connections_get_no_adapters(connection):
    insert_tuples(connection, THINGS, ("id", "data"), [(1, b"x"), (2, None)])
    assert not {bytes, type(None)} & {kind for kind, _ in sqlite3.adapters}
