"""The few statements that SQLite and PostgreSQL spell differently, and the helpers that all queries share."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cache, reduce
from operator import iadd
from typing import Any, TypeVar

import msgspec
from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    Delete,
    Insert,
    LargeBinary,
    Select,
    Table,
    Update,
    bindparam,
    exists,
    func,
    select,
)
from sqlalchemy.dialects import sqlite

from joulebook.core.grouping import chunks
from joulebook.store.schema.base import notes

Item = TypeVar("Item")
Key = TypeVar("Key", int, str)
Row = Mapping[str, Any]
Query = Select[*tuple[Any, ...]]

# Far inside either engine's limit on the parameters of one statement.
MAX_IN = 5000
# From this many small queries on, SQLAlchemy takes ten times as long to bind values as the database to use them.
_MANY = 100
_ROWS_A_STATEMENT = 50
# Their values are gone over several times, which is far quicker while they are in the CPU's cache.
_ROWS_IN_CACHE = 500
_FIRST_PAGE_ROWS, _MAX_PAGE_ROWS = 1024, 16_384


def in_groups(items: Iterable[Item]) -> Iterator[list[Item]]:
    """As many at a time as one IN may hold."""
    return chunks(items, MAX_IN)


def fields_of(table: Table, names: Iterable[str]) -> Query:
    return select(*(table.c[name] for name in names))


def equal_to(table: Table, **values: object) -> list[ColumnElement[bool]]:
    """A condition on each of these columns, but for those whose value is None."""
    return [table.c[name] == value for name, value in values.items() if value is not None]


def during(column: ColumnElement[Any], since: float, until: float) -> ColumnElement[bool]:
    return (column >= since) & (column < until)


def has_rows(connection: Connection, *conditions: ColumnElement[bool]) -> bool:
    return bool(connection.scalar(select(exists().where(*conditions))))


def highest(connection: Connection, column: Column[int], *conditions: ColumnElement[bool]) -> int | None:
    return connection.execute(select(func.max(column)).where(*conditions)).scalar_one()


def json_records(connection: Connection, table: Table, kind: type[Item], **key: object) -> Iterator[Item]:
    """Those that a table keeps as JSON in `data`, in the order of its key."""
    query = select(table.c.data).where(*equal_to(table, **key)).order_by(*table.primary_key)
    return (msgspec.json.decode(data, type=kind) for data in connection.scalars(query).all())


def select_in(connection: Connection, query: Query, column: Column[Any], values: Iterable[Any]) -> Iterator[Any]:
    """The query's rows in which the column has one of these values, however many they are."""
    for group in in_groups(values):
        yield from connection.execute(query.where(_is_in(column, group))).all()


def change_in(connection: Connection, change: Update | Delete, column: Column[Any], values: Iterable[Any]) -> int:
    """The same for a change. Returns how many rows it met."""
    return sum(connection.execute(change.where(_is_in(column, group))).rowcount for group in in_groups(values))


def _is_in(column: Column[Any], values: list[Any]) -> ColumnElement[bool]:
    """Given the list itself, SQLAlchemy would first check each value for being an expression."""
    return column.in_(bindparam(None, values, column.type, expanding=True))


def insert_rows(connection: Connection, table: Table, rows: Sequence[Row]) -> None:
    if rows:
        connection.execute(table.insert(), rows)


def insert_tuples(connection: Connection, table: Table, names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """For many new rows of numbers, text and bytes. They go straight to the driver, many to a statement."""
    for group in chunks(rows, _ROWS_IN_CACHE):
        _insert_group(connection, table, names, group)


def _insert_group(connection: Connection, table: Table, names: Sequence[str], rows: list[Sequence[Any]]) -> None:
    values, kept, count = reduce(iadd, rows, list[Any]()), list(names), len(rows)
    # A NULL is the slowest value to bind, so columns that have nothing else are left out.
    for at in reversed(range(len(kept))):
        if values[at] is None and values[at :: len(kept)].count(None) == count:
            del values[at :: len(kept)], kept[at]
        elif isinstance(table.c[kept[at]].type, LargeBinary):
            # For bytes, sqlite3 first searches long for an adapter. A bytearray it binds at once.
            values[at :: len(kept)] = [data and bytearray(data) for data in values[at :: len(kept)]]
    quote = connection.dialect.identifier_preparer.quote
    # Else SQLite journals each statement, to undo it alone. A write that fails is rolled back whole in any case.
    verb = "INSERT OR FAIL" if connection.dialect.name == "sqlite" else "INSERT"
    start = f"{verb} INTO {quote(table.name)} ({', '.join(quote(table.c[name].name) for name in kept)}) VALUES "
    marks = f"({', '.join(['?' if connection.dialect.paramstyle == 'qmark' else '%s'] * len(kept))})"
    flat, in_full = tuple(values), (count - count % _ROWS_A_STATEMENT) * len(kept)
    for size, first, last in ((_ROWS_A_STATEMENT, 0, in_full), (1, in_full, len(flat))):
        if groups := [flat[at : at + size * len(kept)] for at in range(first, last, size * len(kept))]:
            connection.exec_driver_sql(start + ", ".join([marks] * size), groups)


def insert_new(connection: Connection, table: Table, rows: Sequence[Row]) -> None:
    """Passes over rows whose key is there already."""
    if rows:
        connection.execute(ignoring_insert(connection.dialect.name, table), rows)


def insert_selected(connection: Connection, table: Table, query: Query, each: Sequence[Row] | None = None) -> None:
    """The same for a query that gives all the table's columns. `each` has sets of values for its `bindparam`s."""
    connection.execute(ignoring_insert(connection.dialect.name, table).from_select(table.c.keys(), query), each)


def upsert(connection: Connection, table: Table, rows: Sequence[Row]) -> None:
    """Replaces the given columns of rows whose primary key is there already."""
    if rows:
        connection.execute(_replacing_insert(connection.dialect.name, table, tuple(rows[0])), rows)


def delete_rows(connection: Connection, table: Table, keys: Sequence[Row]) -> None:
    """Deletes the rows that have any of these combinations of values."""
    if keys:
        connection.execute(table.delete().where(*(table.c[name] == bindparam(name) for name in keys[0])), keys)


def among(column: Column[Any], ids: Iterable[int]) -> Iterator[ColumnElement[bool]]:
    """Conditions that between them select these ids. Rows that were stored together need only a range."""
    rest = set(ids)
    if run := longest_run(rest):
        yield column.between(run[0], run[-1])
        rest.difference_update(run)
    yield from map(column.in_, in_groups(sorted(rest)))


def longest_run(ids: Collection[int]) -> range | None:
    """Of many distinct ids, those that follow one another without a gap, if most of them do."""
    if len(ids) < _MANY:
        return None
    ordered = sorted(ids)
    places, middle = range(len(ordered)), len(ordered) // 2

    def missing_before(at: int) -> int:
        return ordered[at] - at

    first = bisect_left(places, missing_before(middle), key=missing_before)
    count = bisect_right(places, missing_before(middle), key=missing_before) - first
    return range(ordered[first], ordered[first] + count) if count > middle else None


def maybe_in(connection: Connection, column: Column[Any], values: Collection[Key]) -> Collection[Key]:
    """At least those of the values that an indexed column holds. New ids mostly lie in a range that is still empty."""
    if len(values) < _MANY:
        return values
    most = len(values) // 4
    held = connection.scalars(select(column).where(column.between(min(values), max(values))).limit(most)).all()
    return values if len(held) == most else set(held).intersection(values)


def select_each(connection: Connection, query: Query, parameters: Sequence[Row]) -> Iterator[Sequence[Any]]:
    """The rows of a query on whole numbers and text, for each of many sets of values for its `bindparam`s."""
    if len(parameters) < _MANY or not connection.dialect.positional:
        yield from (connection.execute(query, values).all() for values in parameters)
        return
    compiled = query.compile(dialect=connection.dialect)
    text, constants, names = str(compiled), compiled.params, compiled.positiontup or ()
    with closing(connection.connection.cursor()) as cursor:
        for values in parameters:
            cursor.execute(text, [values[name] if name in values else constants[name] for name in names])
            yield cursor.fetchall()


def rows_by_id(connection: Connection, query: Query, row_id: Column[int]) -> Iterator[Sequence[Any]]:
    """In the order of `row_id`, which is the query's first column. It reads little more than the caller takes."""
    rest = query = query.order_by(row_id)
    if connection.dialect.name == "sqlite":
        yield from connection.execute(query)
        return
    # PostgreSQL's driver fetches a result whole.
    size = _FIRST_PAGE_ROWS
    while True:
        rows = connection.execute(rest.limit(size)).all()
        yield from rows
        if len(rows) < size:
            return
        rest, size = query.where(row_id > rows[-1][0]), min(4 * size, _MAX_PAGE_ROWS)


def read_note(connection: Connection, name: str) -> str | None:
    """One of the small facts that the database keeps about itself and its timed work."""
    value: str | None = connection.scalar(select(notes.c.value).where(notes.c.name == name))
    return value


def write_note(connection: Connection, name: str, value: str) -> None:
    upsert(connection, notes, [{"name": name, "value": value}])


def raise_version(connection: Connection, note: str) -> int:
    """Counts a change in a note, by which other processes can tell that what they hold is out of date."""
    version = int(read_note(connection, note) or 0) + 1
    write_note(connection, note, str(version))
    return version


@cache
def ignoring_insert(dialect: str, table: Table) -> Insert:
    statement: Insert = _insert(dialect, table).on_conflict_do_nothing()
    return statement


@cache
def _replacing_insert(dialect: str, table: Table, columns: tuple[str, ...]) -> Insert:
    insert = _insert(dialect, table)
    replaced = {name: insert.excluded[name] for name in columns if not table.c[name].primary_key}
    statement: Insert = insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=replaced)
    return statement


def _insert(dialect: str, table: Table) -> Any:
    if dialect == "postgresql":
        from sqlalchemy.dialects import postgresql

        return postgresql.insert(table)
    return sqlite.insert(table)
