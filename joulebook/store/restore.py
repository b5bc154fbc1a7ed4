"""Puts a backup in a database's place. Whenever it is killed, the database is the old one or the new one, and whole."""

import fcntl
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from glob import iglob
from pathlib import Path

from msgspec import Struct
from sqlalchemy import Connection, select

from joulebook.core.errors import JoulebookError, UsageError
from joulebook.io.databases import SIDE_FILES, is_joulebooks
from joulebook.io.files import create_like, draft_beside, tidying_up
from joulebook.io.secrets import is_postgresql
from joulebook.store import migrations
from joulebook.store import sqlite_file as files
from joulebook.store.backend import Backend, StoreError
from joulebook.store.backup import BACKUP_NOTE, backup_draft, copy_file, copy_site, remove_side_files, write_copy
from joulebook.store.carrying import Carried, Replaced, carry_over, read_replaced
from joulebook.store.database import open_backend
from joulebook.store.mail import Issued
from joulebook.store.schema import all_tables
from joulebook.store.schema.messages import link_secret
from joulebook.store.sql import read_note

_STOP_THEM = "so nothing was restored. Stop the watcher, and any command that uses it. Collectors keep their samples."


class Restored(Struct, frozen=True):
    database: str
    backed_up_s: int | None  # None for a backup that does not say
    kept: Path | None  # the database that it replaced
    carried: Carried


def restore(backup: Path, location: str, password: str | None, keep_in: Path | None, due: Issued) -> Restored:
    """`keep_in` is the folder for what a PostgreSQL database held. `due` is as for `carry_over`."""
    backup = Path(os.path.realpath(backup))
    _check_backup(backup)
    with tidying_up():
        if is_postgresql(location):
            with closing(open_backend(location, True, password)) as server:
                return _restore_server(backup, server, Path(os.path.realpath(keep_in or backup.parent)), due)
        return _restore_file(backup, files.located(location), due)


def restore_in_place(location: str, password: str | None, due: Issued) -> Restored:
    """For a database that was put back by other means."""
    if is_postgresql(location):
        with closing(open_backend(location, False, password)) as server, _alone_on(server) as connection:
            return _distrust(connection, server.name, due)
    with closing(files.SqliteFile(location, create=False)) as file, files.restoring(file.path):
        _check_unused(file.path)
        with file.writing((), parallel=False) as connection:
            return _distrust(connection, file.name, due)


def _distrust(connection: Connection, name: str, due: Issued) -> Restored:
    if migrations.stored_version(connection, name) is None:
        raise StoreError(f"{name} is empty. Name the backup to put there.")
    migrations.upgrade(connection, name)
    return Restored(name, _backed_up_s(connection), None, carry_over(connection, Replaced(), due, time.time()))


def _check_backup(backup: Path) -> None:
    if not backup.is_file():
        raise JoulebookError(f"there is no file at {backup}. Name one that `joulebook backup` has made.")
    if not is_joulebooks(backup):
        raise JoulebookError(
            f"{backup} is not a backup of joulebook's, so nothing was restored. Unpack a compressed one first. Load a "
            "dump of PostgreSQL's with pg_restore, and then run `joulebook restore --in-place`."
        )


def _restore_file(backup: Path, path: Path, due: Issued) -> Restored:
    if path.exists() and path.samefile(backup):
        raise UsageError(f"{backup} is the database itself. If you have copied a backup there, give --in-place alone.")
    if path.exists() and not (path.is_file() and (not path.stat().st_size or is_joulebooks(path))):
        raise StoreError(
            f"{path} is not a database of joulebook's, so it is not replaced. Name another with --db. If it is what "
            "is left of one, move it away first."
        )
    if not path.exists():
        files.check_file_system(path)
    with files.translated_errors(path, of_files=True):
        path.parent.mkdir(parents=True, exist_ok=True)
    with files.restoring(path):
        _check_unused(path)
        with _checked_copy(backup, Path(f"{path}-restoring"), path if path.exists() else path.parent) as draft:
            backed_up_s, carried = _complete(draft, path, due)
            with files.translated_errors(draft, of_files=True):
                with closing(sqlite3.connect(draft)) as connection:
                    connection.execute("PRAGMA journal_mode = WAL")
                if path.exists():
                    shutil.copystat(path, draft)  # for its access list
                now_s = _free_time_s(path)
                os.utime(draft, (now_s, now_s))  # The name of the kept file follows from it.
                _check_unused(path)  # One may have been starting while the lock was taken.
                os.rename(draft, f"{path}{files.RESTORED}")
        return Restored(str(path), backed_up_s, files.finish_restore(path), carried)


def _restore_server(backup: Path, server: Backend, folder: Path, due: Issued) -> Restored:
    if not os.access(folder, os.W_OK):
        raise StoreError(f"the folder {folder} cannot be written. Name one for the replaced database, with --keep-in.")
    tables, beside = all_tables().sorted_tables, folder / "joulebook.db"
    with _alone_on(server) as connection, _checked_copy(backup, draft_beside(beside), None) as draft:
        migrations.upgrade(connection, server.name)
        kept = None
        if any(connection.scalar(select(select(table).exists())) for table in tables if table is not link_secret):
            kept = files.kept_name(beside, _free_time_s(beside))
            with backup_draft(kept) as copy:
                write_copy(connection, server.name, copy)
        backed_up_s, carried = _complete(draft, kept, due)
        # With RESTART IDENTITY the sequences too go back to what they were, should this fail.
        connection.exec_driver_sql(f"TRUNCATE {', '.join(table.name for table in tables)} RESTART IDENTITY")
        with files.sole_reader(draft) as restored:
            copy_site(restored, connection, server.name)
    return Restored(server.name, backed_up_s, kept, carried)


@contextmanager
def _alone_on(server: Backend) -> Iterator[Connection]:
    from joulebook.store.postgres import take_alone

    with server.writing((), parallel=False) as connection:
        if not take_alone(connection):
            raise StoreError(f"{server.name} is in use, {_STOP_THEM}")
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        yield connection


@contextmanager
def _checked_copy(backup: Path, draft: Path, model: Path | None) -> Iterator[Path]:
    """Of today's format. The backup stays as it is."""

    def remove() -> None:
        with suppress(OSError):
            draft.unlink()
        remove_side_files(draft)

    remove()
    try:
        with files.translated_errors(draft, of_files=True):
            create_like(draft, model)
        try:
            with closing(files.connect(backup, must_write=False)) as source:
                damage = copy_file(source, draft, draft)
        except sqlite3.DatabaseError as error:
            damage = str(error)
        if damage:
            raise StoreError(f"{backup} is damaged, so nothing was restored: {damage}. Take another backup.")
        with files.draft_writer(draft) as connection:
            migrations.upgrade(connection, str(backup))
        yield draft
    finally:
        remove()


def _complete(draft: Path, replaced_path: Path | None, due: Issued) -> tuple[int | None, Carried]:
    with read_replaced(replaced_path) as replaced:
        replaced.compare_with(draft)
        with files.draft_writer(draft) as connection:
            return _backed_up_s(connection), carry_over(connection, replaced, due, time.time())


def _backed_up_s(connection: Connection) -> int | None:
    note = read_note(connection, BACKUP_NOTE)
    return None if note is None else int(note)


def _free_time_s(beside: Path) -> int:
    time_s = int(time.time())
    while any(os.path.lexists(f"{files.kept_name(beside, time_s)}{suffix}") for suffix in ("", *SIDE_FILES)):
        time_s += 1
    return time_s


def _check_unused(path: Path) -> None:
    """SQLite's own locks show whoever has it open, of whichever release, even if it is too damaged to be read."""
    for name in (str(path), f"{path}-shm"):
        with files.translated_errors(path, of_files=True), suppress(FileNotFoundError), open(name, "r+b") as stream:
            try:
                fcntl.lockf(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise StoreError(f"{path} is in use, {_STOP_THEM}") from None
    # A watcher goes on writing to a file that was deleted under it.
    for link in iglob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            if os.readlink(link) == f"{path} (deleted)":
                raise StoreError(f"{path} was deleted, but is in use by process {link.split('/')[2]}, {_STOP_THEM}")
