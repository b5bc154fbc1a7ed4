"""Copies a database: to a backup while others go on writing, or from SQLite to PostgreSQL."""

import hashlib
import math
import os
import shlex
import sqlite3
import stat
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import BigInteger, Connection, Table, cast, func, select

from joulebook.core.errors import UsageError
from joulebook.io.files import draft_beside, replacing, sync_folder
from joulebook.io.secrets import is_postgresql, shown_location
from joulebook.store.backend import BUSY_TIMEOUT_S, StoreError
from joulebook.store.dashboard import Overview, read_overview
from joulebook.store.database import Database
from joulebook.store.events import last_event_id
from joulebook.store.partitions import make_room
from joulebook.store.schema import all_tables
from joulebook.store.schema.base import partitioning_of
from joulebook.store.schema.messages import events, link_secret
from joulebook.store.sql import highest
from joulebook.store.sqlite_file import database_path, sole_reader, sqlite_uri, translated_errors

_SQLITE_HEADER = b"SQLite format 3\0"
_SIDE_FILES = ("-wal", "-shm", "-journal", "-books.lock")
_ROWS_AT_A_TIME = 2000
Rows = Sequence[Sequence[Any]]


def back_up(location: str | Path, target: Path) -> Path:
    """Returns the database's path. It is not migrated, so that a copy can be taken before an upgrade."""
    if is_postgresql(str(location)):
        raise UsageError(
            "PostgreSQL has its own tool for this, which is safe while the watchers run:\n"
            f"  pg_dump --format=custom --file={shlex.quote(str(target))} {shlex.quote(shown_location(str(location)))}"
        )
    path, target = database_path(str(location), create=False), Path(os.path.realpath(target))
    _check_target(target, path)
    draft = draft_beside(target)
    try:
        with closing(sqlite3.connect(sqlite_uri(path), uri=True, timeout=BUSY_TIMEOUT_S)) as source:
            with translated_errors(path):
                tables = {name for (name,) in source.execute("SELECT name FROM sqlite_master")}
            if not tables >= {"alembic_version", "books"}:
                raise StoreError(f"{path} is a database, but not one of joulebook's. Name another file with --db.")
            with replacing(target, draft=draft, mode=stat.S_IMODE(path.stat().st_mode) | 0o600):
                _copy(source, draft, path, target)
        sync_folder(target.parent)
    except OSError as error:
        raise StoreError(f"{target} cannot be written: {error.strerror}. Name another file.") from None
    finally:
        for suffix in _SIDE_FILES:
            if os.path.exists(leftover := f"{draft}{suffix}"):
                os.unlink(leftover)
    return path


def _check_target(target: Path, path: Path) -> None:
    if str(target) in (f"{path}{suffix}" for suffix in _SIDE_FILES) or (target.exists() and target.samefile(path)):
        raise UsageError(f"{target} is the database itself, or a part of it. Name another file for the copy.")
    if not target.parent.is_dir():
        raise StoreError(f"{target} cannot be written: its folder does not exist. Create it first.")
    if target.is_dir():
        raise UsageError(f"{target} is a folder. Name a file in it, such as {target / 'joulebook-backup.db'}.")
    if any(os.path.exists(f"{target}{suffix}") for suffix in _SIDE_FILES):
        raise UsageError(
            f"{target} is or was a database in use, and is not replaced. FILE names the copy, and --db the database."
        )
    if target.exists() and not (target.is_file() and _start_of(target) in (b"", _SQLITE_HEADER)):
        raise UsageError(f"{target} is there already and is no earlier backup, so it is not replaced.")


def _start_of(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(len(_SQLITE_HEADER))


def _copy(source: sqlite3.Connection, draft: Path, path: Path, target: Path) -> None:
    try:
        with closing(sqlite3.connect(draft)) as copy:
            # With exclusive locking the draft needs no shared memory, which a network file system may lack.
            copy.execute("PRAGMA locking_mode = EXCLUSIVE")
            source.backup(copy)  # In one step, since a copy in several starts again after each write.
            copy.execute("PRAGMA journal_mode = DELETE")
            (verdict,) = copy.execute("PRAGMA integrity_check(1)").fetchone()
    except sqlite3.OperationalError as error:
        raise StoreError(f"{target} cannot be written: {error}. Free some space, or name another file.") from None
    except sqlite3.DatabaseError as error:
        verdict = str(error)
    if verdict != "ok":
        raise StoreError(f"the copy of {path} is damaged, so {target} was left as it was: {' '.join(verdict.split())}")


class Moved(NamedTuple):
    rows: dict[str, int]  # by table
    totals: Overview


def move_site(source: Path, target: Database) -> Moved:
    """The source is of today's format, and is left as it is."""
    abandoned = threading.Event()
    with sole_reader(source) as old:
        copying = target.submit(lambda new: _Move(old, new, target.name, abandoned).run())
        try:
            return copying.result()
        finally:
            abandoned.set()  # by Ctrl-C, which the writer's thread does not see
            copying.exception()


class _Move:
    def __init__(self, old: Connection, new: Connection, name: str, abandoned: threading.Event) -> None:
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
        for table in tables:
            self._continue_ids(table)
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
            if self._abandoned.is_set():
                raise StoreError("the move was interrupted")
            count += len(rows)
            for row in rows:
                checksum += int.from_bytes(hashlib.blake2b(msgspec.msgpack.encode(tuple(row)), digest_size=16).digest())
        return count, checksum

    def _continue_ids(self, table: Table) -> None:
        if (column := table.autoincrement_column) is not None:
            last = last_event_id(self._new) if table is events else highest(self._new, column)
            if last:
                self._new.execute(select(func.setval(func.pg_get_serial_sequence(table.name, column.name), last)))

    def _differs(self, what: str) -> StoreError:
        return StoreError(f"{what} is not the same in {self._name} as in the source, so nothing was moved.")


def _are_close(one: Any, other: Any) -> bool:
    """The engines add floats in different orders."""
    if isinstance(one, dict) and isinstance(other, dict):
        return all(_are_close(one[name], other[name]) for name in one)
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-9)
    return bool(one == other)
