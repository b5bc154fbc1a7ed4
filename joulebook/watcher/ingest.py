"""Stores batches, many to a commit. It lives on the event loop, and keeps nothing that a restart would miss."""

import asyncio
import logging
import time
from concurrent.futures import Future
from typing import Any

from sqlalchemy import Connection

from joulebook.core.samples import Block
from joulebook.core.units import HOUR_S, MIB
from joulebook.core.wire import Receipt, clock_is_wrong, skew_in_words
from joulebook.io.backoff import Seldom
from joulebook.store.database import Database, DiskFullError, StoreError
from joulebook.store.power import save_offers
from joulebook.store.samples import add_batches, batch_row
from joulebook.store.timeseries import enqueue

log = logging.getLogger(__name__)

# A commit costs far more than a row, so a batch waits this long for others.
_LINGER_S = 0.02
_MAX_WAITING_BYTES = 128 * MIB
_MOST_CLOCKS_LOGGED = 20
_FAILURE_STANDS_S = 120


class Ingest:
    def __init__(self, database: Database, *, streamed: bool = False) -> None:
        """`streamed` also queues each batch for the time-series server, in the same commit."""
        self._streamed = streamed
        self.batches = self.samples = self.bytes = self.commits = 0
        self._failure: str | None = None
        self._failed_s = 0.0
        self._database = database
        self._rows: list[dict[str, Any]] = []
        self._offers: dict[tuple[str, str], tuple[int, bytes]] = {}
        self._waiters: list[asyncio.Future[None]] = []
        self._waiting_bytes = 0
        self._commit_is_on_its_way = False
        self._clock_warnings = Seldom(HOUR_S, _MOST_CLOCKS_LOGGED)
        self._failure_warnings = Seldom(60)

    @property
    def failure(self) -> str | None:
        """Why the last commit failed. It lapses, since a load balancer that heeds it would send no more to try."""
        return self._failure if time.monotonic() < self._failed_s + _FAILURE_STANDS_S else None

    async def store(
        self, block: Block, data: bytes, received_ms: int, clock_skew_ms: int | None, offer: bytes | None = None
    ) -> Receipt:
        """Returns once the batch is durable. `data` is the block as it came. Raises StoreError.

        `offer` is what the node says of its power limits, which shares the batch's commit.
        """
        if self._waiting_bytes > _MAX_WAITING_BYTES:
            raise StoreError(f"over {_MAX_WAITING_BYTES // MIB} MiB of batches are waiting for the database's disk.")
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        self._rows.append(batch_row(block, data, received_ms, clock_skew_ms))
        node = block.node.cluster or "", block.node.name
        if offer is not None:
            self._offers[node] = received_ms, offer
        self._waiters.append(waiter)
        self._waiting_bytes += len(data)
        if not self._commit_is_on_its_way:
            self._commit_is_on_its_way = True
            loop.call_later(_LINGER_S, self._commit, loop)
        if clock_skew_ms and clock_is_wrong(clock_skew_ms) and self._clock_warnings.due(node):
            log.warning(
                "the clock of %s is %s. Check the time service of both.",
                block.node.name,
                skew_in_words(clock_skew_ms),
            )
        await waiter
        return Receipt(samples=len(block.times_ms), clock_skew_ms=clock_skew_ms, instructions=[])

    def _commit(self, loop: asyncio.AbstractEventLoop) -> None:
        # Gathered here, a group takes one statement and one wake-up of the loop, whatever its size.
        rows, waiters, self._rows, self._waiters = self._rows, self._waiters, [], []
        offers, self._offers = self._offers, {}

        def write(connection: Connection) -> None:
            add_batches(connection, rows=rows)
            if self._streamed:
                enqueue(connection, rows)
            if offers:
                save_offers(connection, offers)

        def written(done: Future[None]) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(self._settle, loop, rows, waiters, done.exception())

        try:
            self._database.submit(write, parallel=True).add_done_callback(written)
        except StoreError as error:
            self._settle(loop, rows, waiters, error)

    def _settle(
        self,
        loop: asyncio.AbstractEventLoop,
        rows: list[dict[str, Any]],
        waiters: list[asyncio.Future[Any]],
        error: BaseException | None,
    ) -> None:
        size = sum([len(row["data"]) for row in rows])
        self._waiting_bytes -= size
        if error is None:
            if self._failure is not None and self._failure_warnings.due("over"):
                log.info("batches are being stored again")
            self._failure = None
            self.commits += 1
            self.batches += len(rows)
            self.samples += sum([row["samples"] for row in rows])
            self.bytes += size
        else:
            expected = isinstance(error, StoreError)
            if self._failure_warnings.due():
                log.error("batches cannot be stored: %s", error, exc_info=None if expected else error)
            error = error if expected else StoreError("the batch could not be stored. The watcher's log says why.")
            self._failed_s = time.monotonic()
            self._failure = "the disk is full" if isinstance(error, DiskFullError) else "the database cannot be written"
        for waiter in waiters:
            if waiter.cancelled():
                continue
            if error is None:
                waiter.set_result(None)
            else:
                waiter.set_exception(type(error)(str(error)))
        if self._rows:
            loop.call_later(_LINGER_S, self._commit, loop)
        else:
            self._commit_is_on_its_way = False
