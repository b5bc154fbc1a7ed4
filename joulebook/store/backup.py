"""Copies a database: to a backup while others go on writing, or from SQLite to PostgreSQL.

A backup is an SQLite file, whichever engine it was taken from.
"""

import hashlib
import math
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import BigInteger, Connection, Table, cast, func, select

from joulebook.core.errors import UsageError
from joulebook.io.databases import OWN_TABLES, SIDE_FILES, has_side_files, is_joulebooks
from joulebook.io.files import PRIVATE, draft_beside, replacing, sync_folder, tidying_up
from joulebook.io.secrets import is_postgresql
from joulebook.store import migrations
from joulebook.store.backend import DiskFullError, StoreError
from joulebook.store.dashboard import Overview, read_overview
from joulebook.store.database import Database, open_backend
from joulebook.store.events import last_event_id
from joulebook.store.partitions import keep_partitions, make_room
from joulebook.store.schema import all_tables
from joulebook.store.schema.base import notes, partitioning_of
from joulebook.store.schema.messages import events, link_secret
from joulebook.store.sql import highest, insert_new, insert_tuples, read_note
from joulebook.store.sqlite_file import connect, database_path, draft_writer, sole_reader, translated_errors

# When a backup was taken. A database that has this note is a backup that has not been through `restore`.
BACKUP_NOTE = "backed_up_s"
GAP_NOTE = "restored_over_s"  # the times of the backup and of its restore

_ROWS_AT_A_TIME = 2000
Rows = Sequence[Sequence[Any]]


@tidying_up()
def back_up(location: str | Path, target: Path, password: str | None = None) -> str:
    """Returns the database's name. It is not migrated, so that a copy can be taken before an upgrade."""
    target, started_s = Path(os.path.realpath(target)), time.time()
    if is_postgresql(str(location)):
        with closing(open_backend(str(location), False, password)) as server, server.reading() as connection:
            _begin_view(connection, server.name)
            with backup_draft(target) as draft:
                write_copy(connection, server.name, draft)
                _date(draft, started_s)
        return server.name
    path = database_path(str(location), create=False)
    if str(target) in (f"{path}{suffix}" for suffix in SIDE_FILES) or (target.exists() and target.samefile(path)):
        raise UsageError(f"{target} is the database itself, or a part of it. Name another file for the copy.")
    with translated_errors(path), closing(connect(path, must_write=False)) as source:
        if not {name for (name,) in source.execute("SELECT name FROM sqlite_master")} >= OWN_TABLES:
            raise StoreError(f"{path} is a database, but not one of joulebook's. Name another file with --db.")
        with backup_draft(target) as draft:
            if damage := copy_file(source, draft, target):
                raise StoreError(f"the copy of {path} is damaged, so {target} was left as it was: {damage}")
            _date(draft, started_s)
    return str(path)


def _date(draft: Path, started_s: float) -> None:
    with draft_writer(draft) as copy:
        insert_new(copy, notes, [{"name": BACKUP_NOTE, "value": str(int(started_s))}])


def look_back_from_s(connection: Connection, now_s: float, look_back_s: float) -> float:
    """Where to begin with a manager that was never followed, or only in the time that a restore has just lost."""
    backed_up_s, restored_s = map(float, (read_note(connection, GAP_NOTE) or f"{now_s} {now_s}").split())
    return (min(backed_up_s, now_s) if restored_s >= now_s - look_back_s else now_s) - look_back_s


def refuse_a_backup(connection: Connection, name: str) -> None:
    """For a watcher. One that was copied into place would honour tokens that have been revoked since."""
    if read_note(connection, BACKUP_NOTE) is not None:
        raise UsageError(
            f"{name} is a backup, which knows nothing of tokens that were revoked or limits that were set since. "
            "Run `joulebook restore --in-place` on it first."
        )


def _begin_view(connection: Connection, name: str) -> None:
    if migrations.stored_version(connection, name) is None:
        raise StoreError(f"{name} is empty, so there is nothing to back up.")
    connection.rollback()  # The partitions must be locked before the view begins.
    connection.exec_driver_sql("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
    keep_partitions(connection)


def write_copy(source: Connection, name: str, draft: Path) -> None:
    """Of a PostgreSQL database, in the format that it has."""
    with draft_writer(draft) as copy:
        for table in migrations.create_as_in(source, copy):
            with source.execute(select(table).execution_options(yield_per=_ROWS_AT_A_TIME)) as rows:
                insert_tuples(copy, table, table.c.keys(), rows)
    with closing(sqlite3.connect(draft)) as written:
        if damage := _damage_in(written):
            raise StoreError(f"the copy of {name} is damaged, and was not kept: {damage}")


@contextmanager
def backup_draft(target: Path) -> Iterator[Path]:
    """An empty file that takes the target's place if the block ends well."""
    draft = draft_beside(target)
    try:
        _check_target(target)
        with replacing(target, draft=draft, mode=PRIVATE):
            draft.chmod(PRIVATE)
            yield draft
        sync_folder(target.parent)
    except DiskFullError:
        raise StoreError(
            f"{target} cannot be written: its disk is full. Free some space, or name another file."
        ) from None
    except OSError as error:
        raise StoreError(f"{target} cannot be written: {error.strerror}. Name another file.") from None
    finally:
        remove_side_files(draft)


def remove_side_files(draft: Path) -> None:
    for suffix in SIDE_FILES:
        with suppress(OSError):
            os.unlink(f"{draft}{suffix}")


def _check_target(target: Path) -> None:
    if not target.parent.is_dir():
        raise StoreError(f"{target} cannot be written: its folder does not exist. Create it first.")
    if target.is_dir():
        raise UsageError(f"{target} is a folder. Name a file in it, such as {target / 'joulebook-backup.db'}.")
    if has_side_files(target):
        raise UsageError(
            f"{target} is or was a database in use, and is not replaced. FILE names the copy, and --db the database."
        )
    if target.exists() and not (target.is_file() and (not target.stat().st_size or is_joulebooks(target))):
        raise UsageError(f"{target} is there already and is no earlier backup, so it is not replaced.")


def copy_file(source: sqlite3.Connection, draft: Path, target: Path) -> str | None:
    """Returns what is wrong with the copy."""
    try:
        with closing(sqlite3.connect(draft)) as copy:
            # With exclusive locking the draft needs no shared memory, which a network file system may lack.
            copy.execute("PRAGMA locking_mode = EXCLUSIVE")
            source.backup(copy)  # In one step, since a copy in several starts again after each write.
            copy.execute("PRAGMA journal_mode = DELETE")
            return _damage_in(copy)
    except sqlite3.OperationalError as error:
        raise StoreError(f"{target} cannot be written: {error}. Free some space, or name another file.") from None
    except sqlite3.DatabaseError as error:
        return str(error)


def _damage_in(copy: sqlite3.Connection) -> str | None:
    (verdict,) = copy.execute("PRAGMA integrity_check(1)").fetchone()
    return None if verdict == "ok" else " ".join(verdict.split())


class Moved(NamedTuple):
    rows: dict[str, int]  # by table
    totals: Overview


def move_site(source: Path, target: Database) -> Moved:
    """The source is of today's format, and is left as it is."""
    abandoned = threading.Event()
    with sole_reader(source) as old:
        copying = target.submit(lambda new: copy_site(old, new, target.name, abandoned.is_set))
        try:
            return copying.result()
        finally:
            abandoned.set()  # by Ctrl-C, which the writer's thread does not see
            copying.exception()


def copy_site(old: Connection, new: Connection, name: str, abandoned: Callable[[], bool] = bool) -> Moved:
    """From SQLite into PostgreSQL's empty tables."""
    return _Move(old, new, name, abandoned).run()


class _Move:
    def __init__(self, old: Connection, new: Connection, name: str, abandoned: Callable[[], bool]) -> None:
        self._old, self._new, self._name, self._abandoned = old, new, name, abandoned

    def run(self) -> Moved:
        old, new, tables = self._old, self._new, all_tables().sorted_tables
        new.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        new.execute(link_secret.delete())  # The links in mail that was sent rest on the old one.
        if used := [table.name for table in tables if new.scalar(select(select(table).exists()))]:
            raise StoreError(
                f"{self._name} has rows in {', '.join(used)} already, so nothing was moved. "
                "Make a new database, and start no watcher on it before the move."
            )
        rows = {}
        for table in tables:
            written = self._digest(self._copied(table))
            with new.execute(select(table).execution_options(yield_per=_ROWS_AT_A_TIME)) as back:
                if self._digest(back.partitions()) != written:
                    raise self._differs(f"the table {table.name}")
            rows[table.name] = written[0]
            new.exec_driver_sql(f"ANALYZE {table.name}")
        continue_ids(new)
        before, after = read_overview(old), read_overview(new)
        if not _are_close(msgspec.to_builtins(before), msgspec.to_builtins(after)):
            raise self._differs("the sum of the energy")
        return Moved(rows, after)

    def _copied(self, table: Table) -> Iterator[Rows]:
        # SQLite keeps a fraction even in a column of whole numbers.
        columns = [cast(column, BigInteger) if isinstance(column.type, BigInteger) else column for column in table.c]
        names = ", ".join(map(self._new.dialect.identifier_preparer.quote, (column.name for column in table.c)))
        driver: Any = self._new.connection.driver_connection
        for rows in self._old.execute(select(*columns)).partitions(_ROWS_AT_A_TIME):
            if by := partitioning_of(table):
                at = table.c.keys().index(by.column)
                make_room(self._new, table, (row[at] for row in rows))
            with driver.cursor() as cursor, cursor.copy(f"COPY {table.name} ({names}) FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)
            yield rows

    def _digest(self, groups: Iterable[Rows]) -> tuple[int, int]:
        """The number of rows, and a checksum of all their values that does not depend on their order."""
        count = checksum = 0
        for rows in groups:
            if self._abandoned():
                raise StoreError("the move was interrupted")
            count += len(rows)
            for row in rows:
                checksum += int.from_bytes(hashlib.blake2b(msgspec.msgpack.encode(tuple(row)), digest_size=16).digest())
        return count, checksum

    def _differs(self, what: str) -> StoreError:
        return StoreError(f"{what} is not the same in {self._name} as in the source, so nothing was moved.")


def continue_ids(connection: Connection) -> None:
    """Has new rows numbered on from those that were written with their ids."""
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("DELETE FROM sqlite_sequence WHERE name = 'events'")
        connection.exec_driver_sql("INSERT INTO sqlite_sequence VALUES ('events', ?)", (last_event_id(connection),))
        return
    for table in all_tables().sorted_tables:
        if (column := table.autoincrement_column) is not None:
            last = last_event_id(connection) if table is events else highest(connection, column)
            if last:
                connection.execute(select(func.setval(func.pg_get_serial_sequence(table.name, column.name), last)))


def _are_close(one: Any, other: Any) -> bool:
    """The engines add floats in different orders."""
    if isinstance(one, dict) and isinstance(other, dict):
        return all(_are_close(one[name], other[name]) for name in one)
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-9)
    return bool(one == other)
