"""Tells what kind of database a file is, before it is replaced. This needs only the base install."""

import os
from contextlib import closing
from pathlib import Path

OWN_TABLES = frozenset({"alembic_version", "books", "node_days"})
SIDE_FILES = ("-wal", "-shm", "-journal")

_SQLITE_HEADER = b"SQLite format 3\0"
# A new database's schema lies in its first pages.
_SCHEMA_BYTES = 1 << 20


def is_sqlite(path: Path) -> bool:
    return _start_of(path, len(_SQLITE_HEADER)) == _SQLITE_HEADER


def tables_in(path: Path) -> dict[str, set[str]] | None:
    """Their columns. None for a file that SQLite cannot read. It changes nothing, and so does not see the log."""
    import sqlite3

    if not is_sqlite(path):
        return None
    query = "SELECT t.name, c.name FROM sqlite_master t LEFT JOIN pragma_table_info(t.name) c WHERE t.type = 'table'"
    tables: dict[str, set[str]] = {}
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1&mode=ro", uri=True)) as connection:
            for table, column in connection.execute(query):
                tables.setdefault(table, set()).add(column)
    except sqlite3.Error:
        return None
    return {name: columns for name, columns in tables.items() if not name.startswith("sqlite_")}


def is_joulebooks(path: Path) -> bool:
    """Whether it is a database or a backup of joulebook's, even a damaged one."""
    if tables := tables_in(path):
        return tables.keys() >= OWN_TABLES
    has_lock = path.is_file() and os.path.exists(f"{path}-books.lock")
    return has_lock or (b"\0" in (start := _start_of(path, _SCHEMA_BYTES)) and b"CREATE TABLE node_days" in start)


def has_side_files(path: Path) -> bool:
    """Whether it is or was a database in use."""
    return any(os.path.exists(f"{path}{suffix}") for suffix in (*SIDE_FILES, "-books.lock", "-restore.lock"))


def _start_of(path: Path, size: int) -> bytes:
    if not path.is_file():  # Opening a pipe would wait for its writer.
        return b""
    with path.open("rb") as stream:
        return stream.read(size)
