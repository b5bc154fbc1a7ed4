"""Has the manager's queue read now, for callers who wait on it. However many they are, they share few rounds."""

import asyncio
import contextlib
import math
import time

from joulebook.core.errors import JoulebookError
from joulebook.watcher.books import Books
from joulebook.watcher.feedback.outlook import freshness
from joulebook.watcher.following.pace import tell_of_job_event

# On top of the follower's own rests, since any user can ask, and for ids that do not exist.
LEAST_GAP_S = 3
LONGEST_WAIT_S = 15
_CHECK_EVERY_S = 0.1


class Asker:
    """For one cluster, and one event loop."""

    def __init__(self, books: Books) -> None:
        self._books = books
        self._asked_s = -math.inf
        self._next: asyncio.Task[bool] | None = None
        self._under_way: set[asyncio.Task[bool]] = set()

    async def read_queue(self, timeout_s: float) -> bool:
        """Whether the books now hold a queue that was read after this call began."""
        if self._next is None:
            self._next = asyncio.create_task(self._look())
            self._under_way.add(self._next)
            self._next.add_done_callback(self._under_way.discard)
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(asyncio.shield(self._next), timeout_s)
        return False

    async def _look(self) -> bool:
        await asyncio.sleep(max(self._asked_s + LEAST_GAP_S - time.monotonic(), 0))
        # Whoever comes from here on may mean a job that this round is too early for.
        self._next, self._asked_s = None, time.monotonic()
        since_s, until_s = time.time(), self._asked_s + LONGEST_WAIT_S
        with contextlib.suppress(JoulebookError):
            tell_of_job_event(self._books)
            # A manager that has long been silent, or has never answered, is not waited for.
            while (read_s := await asyncio.to_thread(self._read_until_s)) and time.monotonic() < until_s:
                if read_s >= since_s:
                    return True
                await asyncio.sleep(_CHECK_EVERY_S)
        return False

    def _read_until_s(self) -> float | None:
        with self._books.database.read() as connection:
            as_of_s, stale = freshness(connection, self._books.site, time.time())
        return None if stale else as_of_s
