"""What `Database` needs of an engine, and the errors that both engines raise."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from sqlalchemy import Connection

from joulebook.core.errors import JoulebookError

BUSY_TIMEOUT_S = 60
WAKE_CHANNEL = "joulebook"


class Usage(NamedTuple):
    size_bytes: int | None
    free_bytes: int | None  # on its disk, which a server does not tell


class Hold(Protocol):
    """A lock that can be lost while its holder lives on."""

    def confirm(self) -> None:
        """Raises LostLockError."""

    def fence(self, connection: Connection) -> None:
        """Raises LostLockError, or else keeps the next holder from starting until this transaction has ended."""

    def step_down(self) -> None:
        """If it is a task's lead, leaves it to the other watchers for a few seconds."""


class Backend(Protocol):
    name: str  # for messages, so with no password
    is_shared: bool  # by several watchers

    def opening(self) -> AbstractContextManager[None]:
        """Around the check of the format version."""

    def reading(self) -> AbstractContextManager[Connection]: ...

    def writing(self, holds: Sequence[Hold], parallel: bool) -> AbstractContextManager[Connection]: ...

    def locked(self, work: str) -> AbstractContextManager[Hold | None]: ...

    def leading(self, work: str) -> AbstractContextManager[Hold | bool]: ...

    def usage(self) -> Usage: ...

    def close(self) -> None: ...


class StoreError(JoulebookError):
    """The database cannot do what was asked. A failed write is kept whole or, mostly, not at all.

    It can have been kept only if the connection to a server broke during its commit.
    """


class DiskFullError(StoreError):
    pass


class LostLockError(StoreError):
    """The connection that held a lock has ended, so someone else may be doing the work by now."""
