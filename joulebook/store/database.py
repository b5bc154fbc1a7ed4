"""Opens the database, an SQLite file or PostgreSQL. Any thread may read; a process's writes pass through a queue.

On both engines writes happen one at a time, whichever process makes them. So a write may read and then decide, and ids
and versions rise in the order of their commits. The exception is a write that is submitted as `parallel`.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Self, TypeVar, TypeVarTuple

from sqlalchemy import Connection, func, select

from joulebook.io.secrets import is_postgresql
from joulebook.store import migrations
from joulebook.store.backend import WAKE_CHANNEL, Backend, DiskFullError, Hold, LostLockError, StoreError, Usage
from joulebook.store.sqlite_file import SqliteFile

__all__ = ["Database", "DiskFullError", "LostLockError", "StoreError"]

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

_MAX_WRITES_PER_COMMIT = 1000


class _Write(NamedTuple):
    change: Callable[[Connection], Any]
    future: Future[Any]
    linger_s: float
    holds: tuple[Hold, ...]


class _Held(threading.local):
    holds: tuple[Hold, ...] = ()


def open_backend(
    location: str, create: bool, password: str | None, on_wake: Callable[[str], None] = lambda _: None
) -> Backend:
    if not is_postgresql(location):
        return SqliteFile(location, create)
    if not find_spec("psycopg"):
        raise StoreError("PostgreSQL needs the library psycopg. Install joulebook with the extra [postgres].")
    from joulebook.store.postgres import Server

    return Server(location, password, create, on_wake)


class Database:
    def __init__(self, location: str | Path, *, create: bool = True, password: str | None = None) -> None:
        """`location` is a path or a URL. A database of an older format is migrated."""
        self._wake_ups: dict[str, threading.Event] = {}
        self._backend = open_backend(str(location), create, password, lambda work: self.wake_up(work).set())
        self.location, self.name = str(location), self._backend.name
        self.path = self._backend.path if isinstance(self._backend, SqliteFile) else None
        self._held = _Held()
        self._serial = _Writer(self._backend, parallel=False)
        self._parallel = _Writer(self._backend, parallel=True) if self._backend.is_shared else self._serial
        self._closed = False
        self._closing = threading.Lock()
        try:
            with self._backend.opening():
                self._bring_up_to_date(create)
        except BaseException:
            self.close()
            raise

    def _bring_up_to_date(self, create: bool) -> None:
        version = self.fetch(migrations.stored_version, self.name)
        if version is None and not create:
            raise StoreError(f"{self.name} is empty. `joulebook serve` or `joulebook import` makes a database of it.")
        if version != migrations.VERSION:
            self.write(lambda connection: migrations.upgrade(connection, self.name))

    def read(self) -> AbstractContextManager[Connection]:
        """One consistent view, which holds up no writer."""
        return self._backend.reading()

    def fetch(self, query: Callable[[Connection, *Arguments], Result], *arguments: *Arguments) -> Result:
        """For one query, in a view of its own. It is given the connection and then `arguments`."""
        with self.read() as connection:
            return query(connection, *arguments)

    def write(self, change: Callable[[Connection], Result]) -> Result:
        """Makes the change in a transaction, and returns once it is durable."""
        return self.submit(change).result()

    def submit(
        self, change: Callable[[Connection], Result], *, linger_s: float = 0, parallel: bool = False
    ) -> Future[Result]:
        """As `write`, without waiting. A change may wait `linger_s` for others to share its commit.

        It is run again if another in its transaction fails, so it must have no effect outside the database.
        A `parallel` one need not wait for other writes. It must decide nothing on what it reads, and take its rows in
        the order of their keys.
        """
        future: Future[Result] = Future()
        with self._closing:
            if self._closed:
                raise StoreError(f"the database {self.name} has been closed")
            (self._parallel if parallel else self._serial).queue.put(_Write(change, future, linger_s, self._held.holds))
        return future

    @contextmanager
    def exclusively(self, work: str) -> Iterator[None]:
        """Waits until no other thread, process or machine is doing the work of this name on this database.

        Should the lock be lost, this thread's writes fail from then on, and so does `confirm_locks`.
        """
        with self._backend.locked(work) as hold, self._holding(hold):
            yield

    @contextmanager
    def leading(self, work: str) -> Iterator[bool]:
        """Says at once whether this watcher leads the work. It keeps the lead until it fails at it, or ends."""
        with self._backend.leading(work) as lead, self._holding(None if isinstance(lead, bool) else lead):
            yield lead is not False

    def confirm_locks(self) -> None:
        """Raises LostLockError unless this thread still has its locks. Call it before acting on the outside world."""
        for hold in self._held.holds:
            hold.confirm()

    def step_down(self) -> None:
        """Offers this thread's task to the other watchers, after a failure that it does not raise."""
        for hold in self._held.holds:
            hold.step_down()

    def wake_up(self, work: str) -> threading.Event:
        """What `wake` sets. Another watcher's call arrives by the next `leading`."""
        return self._wake_ups.setdefault(work, threading.Event())

    def wake(self, work: str) -> None:
        """A hint to whichever watcher leads the work. It does not wait, and can get lost."""
        self.wake_up(work).set()
        if self._backend.is_shared:
            self.submit(lambda connection: connection.scalar(select(func.pg_notify(WAKE_CHANNEL, work))), parallel=True)

    def usage(self) -> Usage:
        return self._backend.usage()

    def close(self) -> None:
        """Finishes the writes that are queued."""
        writers = {self._serial, self._parallel}
        with self._closing:
            self._closed = True
            for writer in writers:
                writer.queue.put(None)
        for writer in writers:
            writer.thread.join()
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _holding(self, hold: Hold | None) -> Iterator[None]:
        before = self._held.holds
        self._held.holds = before if hold is None else (*before, hold)
        try:
            yield
        finally:
            self._held.holds = before


class _Writer:
    """Commits together whatever has queued up."""

    def __init__(self, backend: Backend, parallel: bool) -> None:
        self._backend, self._parallel = backend, parallel
        self.queue: SimpleQueue[_Write | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._write_until_closed, name="writer", daemon=True)
        self.thread.start()

    def _write_until_closed(self) -> None:
        while (first := self.queue.get()) is not None:
            if first.linger_s:
                time.sleep(first.linger_s)
            group = [first]
            with suppress(Empty):
                while len(group) < _MAX_WRITES_PER_COMMIT:
                    if (waiting := self.queue.get_nowait()) is None:
                        self.queue.put(None)
                        break
                    group.append(waiting)
            self._commit([write for write in group if write.future.set_running_or_notify_cancel()])

    def _commit(self, group: list[_Write]) -> None:
        try:
            with self._backend.writing([hold for write in group for hold in write.holds], self._parallel) as connection:
                results = [write.change(connection) for write in group]
        except BaseException as error:
            if len(group) > 1 and (isinstance(error, LostLockError) or not isinstance(error, StoreError)):
                # One bad write must not take the others with it.
                for write in group:
                    self._commit([write])
                return
            for write in group:
                write.future.set_exception(error)
        else:
            for write, result in zip(group, results):
                write.future.set_result(result)
