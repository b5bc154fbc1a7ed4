"""Copies a database as it stood at one moment, while others go on writing to it."""

import os
import shlex
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

from joulebook.core.database_url import is_postgresql, shown_location
from joulebook.core.errors import UsageError
from joulebook.core.files import draft_beside, replacing, sync_folder
from joulebook.store.errors import BUSY_TIMEOUT_S, StoreError
from joulebook.store.sqlite_file import database_path, sqlite_uri, translated_errors

_SQLITE_HEADER = b"SQLite format 3\0"
_SIDE_FILES = ("-wal", "-shm", "-journal", "-books.lock")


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
