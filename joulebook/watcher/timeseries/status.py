"""How the stream is doing. The database holds it, so every watcher says the same, before and after a restart."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from sqlalchemy import Connection

from joulebook.core.units import HOUR_S
from joulebook.store import timeseries
from joulebook.store.database import Database, StoreError

SENT, LAST_DROP_S, STREAM_FAILING = "sent", "last_drop_s", "stream_failing"
ARCHIVED, KEPT, UNSETTLED, ARCHIVE_FAILING = "archived", "kept", "unsettled", "archive_failing"
DROP_REASONS = OVERFLOW, REFUSED, EXPIRED = "overflow", "refused", "expired"

_DROP_STANDS_S = HOUR_S
_FRESH_S = _PATIENCE_S = 1


def drop(connection: Connection, ids: Iterable[int], reason: str, now_s: float) -> int:
    """Takes batches from the queue unsent, and counts them."""
    if count := timeseries.dequeue(connection, ids):
        timeseries.add_to_figure(connection, reason, count)
        timeseries.set_figure(connection, LAST_DROP_S, int(now_s))
    return count


def figure(database: Database, name: str) -> int:
    return database.fetch(timeseries.read_figures).get(name, 0)


def note(database: Database, name: str, value: int) -> None:
    if figure(database, name) != value:
        database.write(partial(timeseries.set_figure, name=name, value=value))


def problems(database: Database, archive: bool, now_s: float) -> list[str]:
    """For anyone to read, so they name no host."""
    figures = database.fetch(timeseries.read_figures)
    found = []
    if figures.get(STREAM_FAILING):
        found.append("the time-series server takes no samples, so they are queued")
    if now_s < figures.get(LAST_DROP_S, 0) + _DROP_STANDS_S:
        dropped = sum(figures.get(reason, 0) for reason in DROP_REASONS)
        found.append(f"batches for the time-series server were dropped in the last hour ({dropped} in all so far)")
    if archive and figures.get(ARCHIVE_FAILING):
        found.append("the time-series server does not give samples back, so they stay in the database")
    return found


class StreamHealth:
    """Asks the database once a second at most, and does not wait for one that is slow. It lives on the event loop."""

    def __init__(self, database: Database, archive: bool) -> None:
        self._database = database
        self._archive = archive
        self._known: list[str] = []
        self._asking: asyncio.Future[None] | None = None
        self._asked_s = 0.0

    async def problems(self) -> list[str]:
        if self._asking is None or (self._asking.done() and time.monotonic() > self._asked_s + _FRESH_S):
            self._asking, self._asked_s = asyncio.ensure_future(asyncio.to_thread(self._ask)), time.monotonic()
        await asyncio.wait([self._asking], timeout=max(self._asked_s + _PATIENCE_S - time.monotonic(), 0))
        return self._known

    def _ask(self) -> None:
        with suppress(StoreError):  # Ingest and the tasks report that.
            self._known = problems(self._database, self._archive, time.time())
