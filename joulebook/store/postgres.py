"""PostgreSQL, which any number of watchers share. Only this module imports psycopg."""

import os
import secrets
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any, NamedTuple

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import AdaptersMap, Dumper, Loader
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import Column, Connection, PrimaryKeyConstraint, String, Table, create_engine
from sqlalchemy.dialects.postgresql.base import PGDDLCompiler
from sqlalchemy.exc import DBAPIError

from joulebook.core.errors import UsageError
from joulebook.io.secrets import FORM, libpq_url, shown_location
from joulebook.store.backend import BUSY_TIMEOUT_S, WAKE_CHANNEL, DiskFullError, Hold, LostLockError, StoreError, Usage
from joulebook.store.schema.base import partitioning_of

Driver = psycopg.Connection[Any]

_OLDEST_VERSION = 14
# With these, either side gives up within half a minute on one that has vanished. The URL can set others.
_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "25000",
    "fallback_application_name": "joulebook",
}
_SESSION = """
SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
SET tcp_user_timeout = 25000; SET jit = off; SET extra_float_digits = 3; SET plan_cache_mode = force_custom_plan;
SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') <> 'remote_apply'
"""
_RETRIED = "A watcher tries again by itself."
_ADVICE = {
    "25006": "It is a standby, or read-only. Name the primary, or all of the servers: postgresql://one,two/NAME.",
    "42501": "Make joulebook's role the owner of the database.",
    "3F000": "Create the schema, or take it out of search_path.",
    "55P03": f"Another program has held it for {BUSY_TIMEOUT_S} s.",
    "53200": "Give the server more memory, or raise its max_locks_per_transaction.",
    "54000": "A name is too long to be indexed.",
    "XX001": "Restore a backup into a new database, with `joulebook restore`.",
    "XX002": "Run REINDEX.",
    "25P03": _RETRIED,
}

# Advisory locks. Each lasts as long as its connection, so a holder has to show that it still has it.
# The server ends a connection that has been silent for so long, and so frees the locks of a process that is frozen.
_LEASE_S = 60
_HEARTBEAT_S = 5
# Longer than a watcher that stands by waits between two tries.
_STEPPED_DOWN_S = 3
# The first half of every key, so that two sites in different schemas of one database share no lock.
_SPACE = "(SELECT oid::int FROM pg_namespace WHERE nspname = current_schema())"
# Every connection shares this lock, and a restore needs it alone.
_IN_USE = "the database"


class _TextDumper(Dumper):
    """PostgreSQL's text cannot hold NUL. This escape keeps both the order of texts and their prefixes."""

    def dump(self, text: str) -> bytes:
        return text.encode().replace(b"\1", b"\1\2").replace(b"\0", b"\1\1")


class _TextLoader(Loader):
    def load(self, data: Buffer) -> str:
        text = str(data, "utf-8")
        return text.replace("\1\1", "\0").replace("\1\2", "\1") if "\1" in text else text


class _NumericLoader(Loader):
    """The sum of whole numbers has this type, which would come as a Decimal."""

    def load(self, data: Buffer) -> int | float:
        digits = bytes(data)
        return int(digits) if digits.lstrip(b"-").isdigit() else float(digits)


@cache
def adapters() -> AdaptersMap:
    own = AdaptersMap(psycopg.adapters)
    own.register_dumper(str, _TextDumper)
    own.register_loader("varchar", _TextLoader)
    own.register_loader("text", _TextLoader)
    own.register_loader("numeric", _NumericLoader)
    return own


class _Address:
    def __init__(self, location: str, password: str | None, must_write: bool) -> None:
        self.name = shown_location(location)
        try:
            given = {name: str(value) for name, value in conninfo_to_dict(libpq_url(location)).items()}
        except (psycopg.Error, UnicodeError):
            # libpq's own message quotes the URL.
            raise UsageError(f"the database's URL has a wrong parameter or escape. {FORM}") from None
        self._parameters: dict[str, Any] = _DEFAULTS | given | {"client_encoding": "utf8"}
        if password is not None:
            self._parameters.setdefault("password", password)
        if must_write or "," in given.get("host", os.environ.get("PGHOST", "")):
            self._parameters.setdefault("target_session_attrs", "read-write")

    def connect(self) -> Driver:
        """Transactions are begun by hand."""
        try:
            driver = psycopg.connect(autocommit=True, context=adapters(), **self._parameters)
        except (psycopg.Error, UnicodeError) as error:
            raise StoreError(
                f"{self.name} cannot be reached: {_one_line(error)}. Check the server, the URL and the password."
            ) from None
        try:
            if driver.info.server_version < _OLDEST_VERSION * 10_000:
                raise StoreError(f"{self.name} is older than PostgreSQL {_OLDEST_VERSION}. Upgrade the server.")
            if (encoding := driver.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
                raise StoreError(f"{self.name} is in {encoding}. Make one with createdb -E UTF8 -T template0.")
            driver.execute(f"{_SESSION}; SELECT pg_advisory_lock_shared({_SPACE}, {lock_key(_IN_USE)})")
        except BaseException:
            driver.close()
            raise
        return driver

    @contextmanager
    def translated_errors(self) -> Iterator[None]:
        try:
            yield
        except (DBAPIError, psycopg.Error) as error:
            cause = error.orig if isinstance(error, DBAPIError) else error
            if not isinstance(cause, psycopg.Error) or (translated := self._translated(cause)) is None:
                raise
            raise translated from error

    def _translated(self, error: psycopg.Error) -> Exception | None:
        state, said = error.sqlstate or "", error.diag.message_primary or _one_line(error)
        if state == "22003":
            return OverflowError(said)  # as from SQLite
        if state == "53100":
            return DiskFullError(
                f"the disk of {self.name} is full. Nothing that was acknowledged is lost, and collectors keep their "
                "samples meanwhile. Free some space, or shorten the times in [retention]."
            )
        advice = _ADVICE.get(state, _RETRIED if isinstance(error, psycopg.OperationalError) else None)
        return None if advice is None else StoreError(f"{self.name}: {said}. {advice}")


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".")


def lock_key(name: str) -> int:
    return zlib.crc32(name.encode()) >> 1


class _Session:
    """A connection that is used for nothing but locks."""

    def __init__(self, address: _Address) -> None:
        self.database_name = address.name
        self.driver = address.connect()
        self.held: set[str] = set()
        self.left_until_s: dict[str, float] = {}
        self.pid = self.driver.info.backend_pid
        # After a restart, or on a promoted standby, another connection can have the same process id.
        self.mark = secrets.randbits(31)
        self.driver.execute(
            f"SET idle_session_timeout = '{_LEASE_S}s'; SET statement_timeout = 0; SET lock_timeout = 0; "
            f"SELECT pg_advisory_lock_shared(0, {self.mark})"
        )

    def take(self, work: str, wait: bool) -> bool:
        try:
            call = "pg_advisory_lock" if wait else "pg_try_advisory_lock"
            if self.driver.execute(f"SELECT {call}({_SPACE}, {lock_key(work)})").fetchone() == (False,):
                return False
            # One who has lost the lock may still be committing.
            self.driver.execute(f"SELECT pg_advisory_xact_lock({_SPACE}, {_fence_key(work)})")
        except BaseException:
            self.close()  # It may have the lock.
            raise
        self.held.add(work)
        return True

    def wants(self, work: str) -> bool:
        return time.monotonic() >= self.left_until_s.get(work, 0)

    def release(self, work: str) -> None:
        self.held.discard(work)
        self._answers(f"SELECT pg_advisory_unlock({_SPACE}, {lock_key(work)})")

    def is_alive(self) -> bool:
        return self._answers("SELECT")

    def _answers(self, statement: str) -> bool:
        try:
            self.driver.execute(statement)
        except psycopg.Error:
            self.close()
        return not self.driver.closed

    def close(self) -> None:
        with self.driver.lock:  # Another thread may be using it.
            self.driver.close()


class _AdvisoryLock(NamedTuple):
    session: _Session
    work: str

    def confirm(self) -> None:
        if not self.session.is_alive():
            raise self._lost()

    def fence(self, connection: Connection) -> None:
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock_shared({_SPACE}, {_fence_key(self.work)})")
        held = connection.exec_driver_sql(
            f"SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND granted AND pid = {self.session.pid} "
            f"AND objid IN ({lock_key(self.work)}, {self.session.mark})"
        )
        if held.scalar_one() < 2:
            raise self._lost()

    def step_down(self) -> None:
        self.session.left_until_s[self.work] = time.monotonic() + _STEPPED_DOWN_S

    def _lost(self) -> LostLockError:
        return LostLockError(
            f"the lock on {self.work} was lost with its connection to {self.session.database_name}, so that work has "
            "stopped here. A watcher takes it up again by itself; a command has to be run again."
        )


class _Locks:
    def __init__(self, address: _Address, on_wake: Callable[[str], None]) -> None:
        self._address, self._on_wake = address, on_wake
        self._idle: list[_Session] = []
        self._busy: set[_Session] = set()
        self._leads: _Session | None = None  # They share one, since none of them waits for its lock.
        self._leading = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._keep_alive, name="locks", daemon=True).start()

    @contextmanager
    def locked(self, work: str) -> Iterator[_AdvisoryLock]:
        with self._address.translated_errors():
            session = self._spare_session()
            session.take(work, wait=True)
        self._busy.add(session)
        try:
            yield _AdvisoryLock(session, work)
        finally:
            self._busy.discard(session)
            session.release(work)
            self._idle.append(session)
            if self._closed.is_set():
                session.close()

    @contextmanager
    def leading(self, work: str) -> Iterator[_AdvisoryLock | bool]:
        with self._address.translated_errors():
            session = self._lead_session()
            leads = work in session.held or (session.wants(work) and session.take(work, wait=False))
        has_failed = True
        try:
            yield _AdvisoryLock(session, work) if leads else False
            has_failed = False
        finally:
            if leads and (has_failed or not session.wants(work)):
                session.release(work)  # Another watcher may do better.

    def close(self) -> None:
        self._closed.set()
        for session in filter(None, (self._leads, *self._idle, *self._busy)):
            session.close()

    def _spare_session(self) -> _Session:
        with suppress(IndexError):
            while not (session := self._idle.pop()).is_alive():
                pass
            return session
        return self._new_session()

    def _lead_session(self) -> _Session:
        with self._leading:
            if self._leads is None or not self._leads.is_alive():
                session = self._new_session()
                session.driver.add_notify_handler(lambda notice: self._on_wake(notice.payload))
                session.driver.execute(f"LISTEN {WAKE_CHANNEL}")
                self._leads = session
            return self._leads

    def _new_session(self) -> _Session:
        if self._closed.is_set():
            raise StoreError(f"the database {self._address.name} has been closed")
        return _Session(self._address)

    def _keep_alive(self) -> None:
        while not self._closed.wait(_HEARTBEAT_S):
            for session in filter(None, (self._leads, *self._busy)):
                # One that is in use is not silent, and must not hold up the others.
                if not session.driver.lock.locked():
                    session.is_alive()


def _fence_key(work: str) -> int:
    return lock_key(f"writes under {work}")


_KEPT_CONNECTIONS = 6
_BEGIN_WRITE = (
    f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '{BUSY_TIMEOUT_S}s'; "
    # A process that freezes in the middle of a write must not hold up the others for ever.
    f"SET LOCAL idle_in_transaction_session_timeout = '{2 * BUSY_TIMEOUT_S}s'; "
)
_ONE_AT_A_TIME = f"SELECT pg_advisory_xact_lock({_SPACE}, {lock_key('the writer')})"
# A repeated batch changes nothing, and a commit that changes nothing waits for no standby. Yet the first copy may not
# have reached the standby. This puts a few bytes in the log, behind that copy.
_WAIT_FOR_THE_LOG = "SELECT pg_logical_emit_message(true, 'joulebook', '')"


def take_alone(connection: Connection) -> bool:
    """False while anyone else is connected. Whoever comes later waits for the end of this transaction."""
    try:
        with connection.begin_nested():
            # The connections of a process that has just ended take a moment to go.
            connection.exec_driver_sql(
                f"SET LOCAL lock_timeout = '2s'; SELECT pg_advisory_xact_lock({_SPACE}, {lock_key(_IN_USE)}); "
                f"SET LOCAL lock_timeout = '{BUSY_TIMEOUT_S}s'"
            )
    except DBAPIError as error:
        if not isinstance(error.orig, psycopg.errors.LockNotAvailable):
            raise
        return False
    return True


class Server:
    is_shared = True

    def __init__(self, location: str, password: str | None, create: bool, on_wake: Callable[[str], None]) -> None:
        self._address = _Address(location, password, must_write=create)
        self.name = self._address.name
        self._engine = create_engine(
            "postgresql+psycopg://",
            creator=self._address.connect,
            pool_size=_KEPT_CONNECTIONS,
            max_overflow=-1,
            pool_use_lifo=True,
            pool_pre_ping=True,
            hide_parameters=True,
            use_native_hstore=False,
            execution_options={"preserve_rowcount": True},  # Else an INSERT does not say whether it added a row.
        )
        self._engine.dialect.ddl_compiler = _Definitions
        self._locks = _Locks(self._address, on_wake)

    def opening(self) -> AbstractContextManager[None]:
        return nullcontext()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._address.translated_errors(), self._engine.connect() as connection:
            connection.exec_driver_sql("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            yield connection

    @contextmanager
    def writing(self, holds: Sequence[Hold], parallel: bool) -> Iterator[Connection]:
        with self._address.translated_errors(), self._engine.begin() as connection:
            connection.exec_driver_sql(_BEGIN_WRITE + (_WAIT_FOR_THE_LOG if parallel else _ONE_AT_A_TIME))
            for hold in dict.fromkeys(holds):
                hold.fence(connection)
            yield connection

    def locked(self, work: str) -> AbstractContextManager[Hold]:
        return self._locks.locked(work)

    def leading(self, work: str) -> AbstractContextManager[Hold | bool]:
        return self._locks.leading(f"the task {work}")

    def usage(self) -> Usage:
        with self.reading() as connection:
            return Usage(connection.exec_driver_sql("SELECT pg_database_size(current_database())").scalar(), None)

    def close(self) -> None:
        self._locks.close()
        self._engine.dispose()


class _Definitions(PGDDLCompiler):
    """Whatever makes a table, be it a first start or a migration, makes it like this."""

    def get_column_specification(self, column: Column[Any], **options: Any) -> str:
        text: str = super().get_column_specification(column, **options)  # type: ignore[no-untyped-call]
        # Text then sorts as in SQLite and Python, whatever the server's locale.
        return f'{text} COLLATE "C"' if isinstance(column.type, String) else text

    def visit_primary_key_constraint(self, constraint: PrimaryKeyConstraint, **options: Any) -> str:
        text: str = super().visit_primary_key_constraint(constraint, **options)  # type: ignore[no-untyped-call]
        by = partitioning_of(constraint.table)
        return text if by is None or by.column in constraint.columns else f"{text.removesuffix(')')}, {by.column})"

    def post_create_table(self, table: Table) -> str:
        by = partitioning_of(table)
        return "" if by is None else f" PARTITION BY RANGE ({by.column})"
