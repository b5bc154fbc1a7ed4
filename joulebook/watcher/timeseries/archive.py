"""Decides which chunks may leave the database: those that VictoriaMetrics has given back exactly, twice.

Its reply to a write proves nothing, since it answers first and stores later, and passes over samples that are too old
or too new. One reading proves little, since it may come from memory. So the second is `settle_s` after the first.
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from sqlalchemy import Connection

from joulebook.books.books import Books
from joulebook.core.samples import Block
from joulebook.core.text import printable
from joulebook.core.units import DAY_S, HOUR_S
from joulebook.io.backoff import Seldom
from joulebook.store import nodes, samples, timeseries
from joulebook.store.samples import NodeKey, encode_chunk
from joulebook.store.sql import in_groups
from joulebook.store.timeseries import Receipt, Unsettled
from joulebook.watcher.timeseries import status
from joulebook.watcher.timeseries.lines import PROBE, digest_of, outline_of, probe_line, sample_lines
from joulebook.watcher.timeseries.reading import CHUNKS_AT_A_TIME, read_back
from joulebook.watcher.timeseries.server import BadLinesError, Server, ServerError

log = logging.getLogger(__name__)

MAX_MISSES = 3


class Archive:
    def __init__(self, books: Books, clock: Callable[[], float] = time.time) -> None:
        self._database = books.database
        self._settings = books.site.settings
        self._clock = clock
        self._warnings = Seldom(HOUR_S, most=20)
        self._given_back = self._lost = 0  # in this turn

    def check(self, stopping: Callable[[], bool] = bool) -> None:
        """Looks at each chunk that is due, and writes those that the server lacks. Raises ServerError."""
        with self._database.exclusively("timeseries-archive"), Server(self._settings) as server:
            with self._database.read() as connection:
                keys = [node.key for node in nodes.sampled_nodes(connection)]
            self._given_back = self._lost = waiting = 0
            try:
                for key in keys:
                    waiting += self._check_node(server, key, stopping)
                    if stopping():
                        return
                status.note(self._database, status.UNSETTLED, waiting)
                if self._lost:
                    raise ServerError(
                        "the time-series server took samples and does not give them back, so they were written again "
                        "and stay in the database. Unless it has crashed, check read_url and tenant under [timeseries]."
                    )
            except ServerError:
                status.note(self._database, status.ARCHIVE_FAILING, 1)
                raise
            if self._given_back or not waiting:
                status.note(self._database, status.ARCHIVE_FAILING, 0)

    def _check_node(self, server: Server, key: NodeKey, stopping: Callable[[], bool]) -> int:
        """Returns how many of its chunks are still unsettled."""
        kept_days = self._settings.retention.samples_days
        old_ms = int((self._clock() - kept_days * DAY_S) * 1000)
        with self._database.read() as connection:
            unsettled = timeseries.unsettled_chunks(connection, key)
            has_old = kept_days and timeseries.has_receipts_before(connection, key, old_ms)
        if has_old:
            self._database.write(partial(timeseries.drop_receipts, node=key, before_ms=old_ms))
        due_ms = (self._clock() - self._settings.timeseries.settle_s) * 1000
        due = [chunk for chunk in unsettled if chunk.checked_ms is None or chunk.checked_ms <= due_ms]
        waiting = len(unsettled)
        for group in in_groups(due, CHUNKS_AT_A_TIME):
            if stopping():
                break
            receipts = list(self._checked(server, key, group))
            self._database.write(partial(_save, receipts=receipts))
            waiting -= sum(receipt.settled for receipt in receipts)
        return waiting

    def _checked(self, server: Server, key: NodeKey, group: list[Unsettled]) -> Iterator[Receipt]:
        with self._database.read() as connection:
            # One may have been merged with a late batch since, and its id given to another.
            current = set(timeseries.unsettled_chunks(connection, key))
            group = [chunk for chunk in group if chunk in current]
            by_key = samples.read_blocks(connection, [chunk.extent for chunk in group])
        blocks = [by_key[chunk.extent.key] for chunk in group]
        for chunk, block, read in zip(group, blocks, read_back(server, key, list(map(outline_of, blocks)))):
            digest, now_ms, misses = digest_of(block), int(self._clock() * 1000), chunk.misses
            seen = digest_of(read) == digest
            self._given_back += seen
            if not seen and chunk.checked_ms is not None and not chunk.seen:
                # The probe that went with it tells a server that will not hold this chunk from one that holds nothing.
                if server.read(f"{PROBE}_up", chunk.checked_ms, chunk.checked_ms):
                    misses += 1
                else:
                    self._lost += 1
            kept = misses >= MAX_MISSES
            if kept and self._warnings.due(key):
                log.warning(
                    "the time-series server does not give back some samples of %s as they were, so the database keeps "
                    "them. Check the node's clock, and the server's -retentionPeriod and -dedup.minScrapeInterval.",
                    printable(key[1]),
                )
            if not seen and not kept:
                _write(server, block, now_ms)
            extent = chunk.extent
            yield Receipt(
                *(extent.node, extent.cluster, extent.boot_id, extent.first_uptime_ms, extent.last_uptime_ms),
                *(chunk.chunk_bytes, extent.first_ms, extent.last_ms),
                checked_ms=now_ms,
                misses=misses,
                seen=seen,
                settled=kept or (seen and chunk.seen),
                kept=kept,
                digest=digest,
                data=encode_chunk(block if kept else outline_of(block)),
            )


def _write(server: Server, block: Block, now_ms: int) -> None:
    server.write([probe_line(now_ms)])
    with suppress(BadLinesError):  # It will be found missing.
        server.write(sample_lines(block, exact=True))


def _save(connection: Connection, receipts: Sequence[Receipt]) -> None:
    timeseries.save_receipts(connection, receipts)
    timeseries.add_to_figure(connection, status.ARCHIVED, sum(one.settled and not one.kept for one in receipts))
    timeseries.add_to_figure(connection, status.KEPT, sum(one.kept for one in receipts))
