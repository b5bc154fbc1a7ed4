"""A database in one SQLite file. It has one writer at a time, and its locks are files beside it."""

import errno
import fcntl
import logging
import os
import re
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event
from sqlalchemy.exc import DBAPIError

from joulebook.core.errors import UsageError
from joulebook.core.text import printable
from joulebook.io.databases import SIDE_FILES
from joulebook.io.files import create_like, sync_folder
from joulebook.store.backend import BUSY_TIMEOUT_S, DiskFullError, Hold, StoreError, Usage

MOUNTINFO = Path("/proc/self/mountinfo")
# A restored database has this after its name from when it is whole until it has taken the old one's place.
RESTORED = "-restored"

# By the kernel's name for the type, less any "fuse." before it.
_NETWORK_TYPES = {
    **dict.fromkeys(("nfs", "nfs4"), "NFS"),
    **dict.fromkeys(("cifs", "smb3", "smbfs"), "CIFS"),
    **dict.fromkeys(("ceph", "ceph-fuse"), "CephFS"),
    **dict.fromkeys(("beegfs", "fhgfs"), "BeeGFS"),
    **dict.fromkeys(("pvfs2", "orangefs"), "OrangeFS"),
    **dict.fromkeys(("daos", "dfuse"), "DAOS"),
    "lustre": "Lustre",
    "gpfs": "GPFS",
    "glusterfs": "GlusterFS",
    "panfs": "PanFS",
    "wekafs": "WekaFS",
    **{name: name.upper() for name in ("afs", "dvs", "gfs2", "ocfs2", "9p", "sshfs")},
    **{name: name for name in ("quobyte", "juicefs", "s3fs", "gcsfuse", "rclone")},
}
_SMALLEST_PAGE_BYTES = 512
_NEARLY_FULL_BYTES = 65_536
_NOT_OURS = "--db names a database of joulebook's, and `joulebook import FILE` adds a listing to one."
_PERMISSIONS = "Check the permissions of the file and its folder, and that the disk is not mounted read-only."
_NO_SIDE_FILES = (sqlite3.SQLITE_IOERR_SHMOPEN, sqlite3.SQLITE_IOERR_SHMSIZE, sqlite3.SQLITE_CANTOPEN)
_CODES_BY_ERRNO = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), sqlite3.SQLITE_FULL),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), sqlite3.SQLITE_READONLY),
}

logger = logging.getLogger(__name__)


class SqliteFile:
    is_shared = False

    def __init__(self, location: str, create: bool) -> None:
        self.path = database_path(location, create)
        self.name = str(self.path)
        self._create = create
        self._engine = _sqlite_engine(self.path, lambda: connect(self.path, must_write=create))

    @contextmanager
    def opening(self) -> Iterator[None]:
        if not self.path.stat().st_size:
            self._use_log()
        yield
        if self._create:
            self._use_log()  # A restored backup comes without one.

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with translated_errors(self.path), self._engine.connect() as connection:
            connection.exec_driver_sql("BEGIN")
            yield connection

    @contextmanager
    def writing(self, holds: Sequence[Hold], parallel: bool) -> Iterator[Connection]:
        with translated_errors(self.path), self._engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    @contextmanager
    def locked(self, work: str) -> Iterator[None]:
        with _lock_file(self.path, work) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield

    def leading(self, work: str) -> AbstractContextManager[bool]:
        """A file has one watcher."""
        return nullcontext(True)

    def usage(self) -> Usage:
        try:
            size = sum(path.stat().st_size for path in (self.path, Path(f"{self.path}-wal")) if path.exists())
            return Usage(size, shutil.disk_usage(self.path).free)
        except OSError:
            return Usage(None, None)

    def close(self) -> None:
        self._engine.dispose()

    def _use_log(self) -> None:
        with translated_errors(self.path), self._engine.connect() as connection:
            if connection.exec_driver_sql("PRAGMA journal_mode").scalar() != "wal":
                # SQLite does not wait for its turn to change this.
                with self.locked("books"):
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL").scalar()


@contextmanager
def sole_reader(path: Path) -> Iterator[Connection]:
    """Refuses a file that another program has open, and keeps others out of it meanwhile."""
    engine = _sqlite_engine(path, lambda: connect(path))
    try:
        with translated_errors(path), engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA busy_timeout = 1000")
            try:
                connection.exec_driver_sql("PRAGMA locking_mode = EXCLUSIVE")
                connection.exec_driver_sql("BEGIN EXCLUSIVE" if _is_writable(path) else "BEGIN")
            except DBAPIError as error:
                if getattr(error.orig, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_BUSY:
                    raise
                raise StoreError(
                    f"{path} is in use. Stop its watcher first. Collectors keep their samples meanwhile."
                ) from None
            yield connection
    finally:
        engine.dispose()


@contextmanager
def draft_writer(path: Path) -> Iterator[Connection]:
    """One transaction on a file that nobody else knows of, and that is thrown away if it fails."""
    engine = _sqlite_engine(path, lambda: sqlite3.connect(path, isolation_level=None))
    try:
        with translated_errors(path), engine.begin() as connection:
            connection.exec_driver_sql("PRAGMA journal_mode = MEMORY").scalar()
            connection.exec_driver_sql("BEGIN")
            yield connection
    finally:
        engine.dispose()


@contextmanager
def restoring(path: Path) -> Iterator[None]:
    """Keeps out whoever would open the database from now on."""
    with _lock_file(path, "restore") as descriptor:
        _take_turn(path, descriptor, fcntl.LOCK_EX)
        finish_restore(path)
        yield


def finish_restore(path: Path) -> Path | None:
    """Puts the restored file in place, and returns where the old one is. Whatever step a kill left undone is done."""
    restored = Path(f"{path}{RESTORED}")
    if not restored.exists():
        return None
    kept = kept_name(path, restored.stat().st_mtime)
    with translated_errors(path, of_files=True):
        for suffix in ("", *SIDE_FILES):
            with suppress(FileNotFoundError):
                os.rename(f"{path}{suffix}", f"{kept}{suffix}")
        sync_folder(path.parent)  # The old log must never be applied to the new file.
        os.rename(restored, path)
        sync_folder(path.parent)
    return kept if kept.exists() else None


def kept_name(beside: Path, time_s: float) -> Path:
    return beside.with_name(f"{beside.name}.replaced-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime(time_s))}")


@contextmanager
def _lock_file(path: Path, work: str) -> Iterator[int]:
    lock = Path(f"{path}-{work}.lock")
    with translated_errors(path, of_files=True):
        # One that root makes must not shut the watcher out.
        with suppress(FileExistsError):
            create_like(lock, path if path.exists() else path.parent)
        descriptor = os.open(lock, os.O_RDONLY | os.O_CLOEXEC)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _take_turn(path: Path, descriptor: int, kind: int) -> None:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StoreError(f"{path} is being restored. Try again once `joulebook restore` has ended.") from None


def _make_way_for_restore(path: Path) -> None:
    if os.path.exists(f"{path}{RESTORED}"):
        with restoring(path):
            logger.warning("%s", printable(f"a restore of {path} was interrupted at its last step, and is now done."))
    elif os.access(f"{path}-restore.lock", os.R_OK):
        with _lock_file(path, "restore") as descriptor:
            _take_turn(path, descriptor, fcntl.LOCK_SH)


def located(location: str) -> Path:
    if "://" in location and not location.startswith("sqlite:///"):
        raise UsageError(f"--db takes a path or a postgresql:// URL, and not {location.partition('://')[0]}://.")
    path = Path(os.path.realpath(os.path.expanduser(location.removeprefix("sqlite:///"))))
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Name a database file in it, such as {path / 'joulebook.db'}.")
    return path


def database_path(location: str, create: bool) -> Path:
    """Checks the place, and with `create` makes an empty file there."""
    path = located(location)
    _make_way_for_restore(path)
    if not create and not path.exists():
        raise StoreError(f"there is no database at {path}. `joulebook serve` or `joulebook import` makes one.")
    check_file_system(path)
    if not path.exists():
        with translated_errors(path, of_files=True), suppress(FileExistsError):
            path.parent.mkdir(parents=True, exist_ok=True)
            # It holds everyone's jobs, and SQLite gives its side files the same mode.
            create_like(path, None)
    # SQLite would take a file of one byte for an empty one, and overwrite it.
    if not path.is_file() or 0 < path.stat().st_size < _SMALLEST_PAGE_BYTES:
        raise StoreError(f"{path} is not a database. {_NOT_OURS}")
    if not create and not path.stat().st_size:
        raise StoreError(f"{path} is empty. `joulebook serve` or `joulebook import` makes a database of it.")
    if create and not _is_writable(path):
        raise StoreError(f"{path} cannot be written. {_PERMISSIONS}")
    return path


def connect(path: Path, *, must_write: bool = True) -> sqlite3.Connection:
    """Where a full disk has no room for the side files, a cleanly closed database can still be read."""
    options: dict[str, Any] = {"timeout": BUSY_TIMEOUT_S, "isolation_level": None, "check_same_thread": False}
    connection: sqlite3.Connection = sqlite3.connect(_uri(path), uri=True, **options)
    try:
        connection.execute("PRAGMA schema_version").fetchall()
    except sqlite3.Error as error:
        connection.close()
        log = Path(f"{path}-wal")
        if must_write or error.sqlite_errorcode not in _NO_SIDE_FILES or (log.exists() and log.stat().st_size):
            raise
        connection = sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True, **options)
    return connection


def _uri(path: Path) -> str:
    if _is_writable(path):
        return f"{path.as_uri()}?mode=rw"
    # With no log there is no writer. A reader must not make the side files: their owner would lock the watcher out.
    return f"{path.as_uri()}?{'mode=ro' if os.path.exists(f'{path}-wal') else 'immutable=1'}"


@contextmanager
def translated_errors(path: Path, *, of_files: bool = False) -> Iterator[None]:
    """`of_files` says that an OSError is about the database too, and not about something else of the caller's."""
    try:
        yield
    except (DBAPIError, sqlite3.Error, OSError) as error:
        translated = _translated(error.orig if isinstance(error, DBAPIError) else error, path)
        if translated is None or (isinstance(error, OSError) and not of_files):
            raise
        raise translated from error


def _is_writable(path: Path) -> bool:
    return os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)


def check_file_system(path: Path) -> None:
    if (kind := _network_file_system(path)) is None:
        return
    risk = (
        f"{path} is on {kind}, a network file system, where a database is damaged if two machines open it. "
        "Keep it on a local disk, as with --db /var/lib/joulebook/joulebook.db, and send `joulebook backup` here."
    )
    if not path.exists():
        raise StoreError(f"{risk} If only this machine will ever open it, make the empty file first, with touch.")
    logger.warning("%s", printable(risk))


def _network_file_system(path: Path) -> str | None:
    """Its name, or None for a local or unknown one. The path is absolute and free of links, and need not exist."""
    os.path.exists(path)  # An automounted folder is listed under its real type only once it has been looked into.
    try:
        lines = MOUNTINFO.read_bytes().splitlines()
    except OSError:
        return None
    found, depth = "", -1
    for line in lines:
        mount, _, source = (part.split(b" ") for part in line.partition(b" - "))
        if len(mount) > 4:
            point = Path(os.fsdecode(re.sub(rb"\\([0-3][0-7]{2})", lambda code: bytes([int(code[1], 8)]), mount[4])))
            # Of two mounts on one folder, the later hides the earlier.
            if len(point.parts) >= depth and path.is_relative_to(point):
                found, depth = os.fsdecode(source[0]), len(point.parts)
    return _NETWORK_TYPES.get(found.removeprefix("fuse."))


def _sqlite_engine(path: Path, creator: Callable[[], sqlite3.Connection]) -> Engine:
    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        creator=creator,
        pool_size=4,
        max_overflow=-1,
        pool_use_lifo=True,  # The connection that wrote last is the only one whose cached pages still hold.
        hide_parameters=True,
    )

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA case_sensitive_like = ON")  # as in PostgreSQL
        connection.execute("PRAGMA cache_size = -16384")
        connection.execute("PRAGMA journal_size_limit = 67108864")

    return engine


def _translated(error: BaseException | None, path: Path) -> StoreError | None:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if isinstance(error, OSError):
        code = _CODES_BY_ERRNO.get(error.errno or 0, 0)
    # A side file that cannot be made or grown is reported as an I/O error, or has left the database open for reading.
    may_be_full = code in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN) or (
        code == sqlite3.SQLITE_READONLY and _is_writable(path)
    )
    if code == sqlite3.SQLITE_FULL or (may_be_full and _is_full(path)):
        return DiskFullError(
            f"the disk that holds {path} is full. Nothing that was acknowledged is lost, and collectors keep their "
            "samples meanwhile. Free some space, or shorten the times in [retention]."
        )
    advice = {
        sqlite3.SQLITE_NOTADB: _NOT_OURS,
        sqlite3.SQLITE_CORRUPT: "Restore a backup, with `joulebook restore`.",
        sqlite3.SQLITE_IOERR: "Check the disk, its free space and your quota.",
        sqlite3.SQLITE_BUSY: f"Another program has held it for {BUSY_TIMEOUT_S} s.",
        sqlite3.SQLITE_READONLY: _PERMISSIONS,
        sqlite3.SQLITE_CANTOPEN: _PERMISSIONS,
    }.get(code)
    return None if advice is None else StoreError(f"{path}: {getattr(error, 'strerror', error)}. {advice}")


def _is_full(path: Path) -> bool:
    try:
        return shutil.disk_usage(path.parent).free < _NEARLY_FULL_BYTES
    except OSError:
        return False
