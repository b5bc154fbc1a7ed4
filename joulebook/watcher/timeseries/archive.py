"""Reads samples back from VictoriaMetrics, and decides which chunks may therefore leave the database.

Its reply to a write proves nothing, since it answers first and stores later, and passes over samples that are too old
or too new. One reading proves little, since it may come from memory. So the second is `settle_s` after the first.
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from sqlalchemy import Connection

from joulebook.analyzer.attribution.timeline import MAX_SPAN_MS
from joulebook.books.books import Books
from joulebook.books.node_samples import ChargedSamples, NodeExtents
from joulebook.core.errors import JoulebookError
from joulebook.core.grouping import chunks
from joulebook.core.samples import Block
from joulebook.core.settings import Settings
from joulebook.core.text import printable
from joulebook.core.units import DAY_S, HOUR_S, SLOT_MS
from joulebook.io.backoff import Seldom
from joulebook.store import nodes, samples, timeseries
from joulebook.store.chunk_codec import decode_chunk, encode_chunk
from joulebook.store.samples import Extent, NodeKey
from joulebook.store.timeseries import Receipt, Unsettled, receipts_between
from joulebook.watcher.timeseries import status
from joulebook.watcher.timeseries.lines import PROBE, digest_of, filled, outline_of, probe_line, sample_lines, selector
from joulebook.watcher.timeseries.server import BadLinesError, Server, ServerError

log = logging.getLogger(__name__)

CHUNKS_AT_A_TIME = 8
_MAX_EXPORT_MS = (CHUNKS_AT_A_TIME + 1) * SLOT_MS
# Later than any server takes, and than VictoriaMetrics lets one ask for.
_END_OF_TIME_MS = 2**63 // 10**6 - 2000
_warnings = Seldom(600, most=20)
MAX_MISSES = 3


class UnreadError(JoulebookError):
    """Samples that left the database did not come back."""


def read_back(server: Server, node: NodeKey, outlines: Sequence[Block]) -> Iterator[Block]:
    """Each outline, filled with what the server has. Neighbours share a request."""
    spans: list[list[int]] = []
    for time_ms in sorted({ms for outline in outlines for ms in outline.times_ms if ms < _END_OF_TIME_MS}):
        if spans and time_ms - spans[-1][0] <= _MAX_EXPORT_MS:
            spans[-1][1] = time_ms
        else:
            spans.append([time_ms, time_ms])
    found: dict[tuple[str, ...], dict[int, float]] = {}
    for since_ms, until_ms in spans:
        for key, values in server.read(selector(*node), since_ms, until_ms).items():
            found.setdefault(key, {}).update(values)
    return (filled(outline, found) for outline in outlines)


class ArchivedSamples(ChargedSamples):
    """For the slots from `since_ms` to `until_ms`. `view` raises UnreadError rather than use other samples."""

    def __init__(self, connection: Connection, settings: Settings, node: NodeKey, since_ms: int, until_ms: int) -> None:
        super().__init__(connection, node)
        self._settings = settings
        reach_ms = MAX_SPAN_MS + 2 * SLOT_MS
        self._receipts = receipts_between(connection, node, since_ms - reach_ms, until_ms + reach_ms)
        self._fetched: dict[int, Block | None] = {}  # by the receipt's place
        self._failure: str | None = None
        # No row has a negative id.
        archived = [
            Extent(~at, *node, one.boot_id, one.first_uptime_ms, one.last_uptime_ms, one.first_ms, one.last_ms)
            for at, one in enumerate(self._receipts)
        ]
        if archived:
            self.extents = NodeExtents([*self.extents.extents, *archived])

    @property
    def outlast_expiry(self) -> bool:
        return self._settings.timeseries.archive or bool(self._receipts)

    def _read(self, extents: list[Extent]) -> list[Block]:
        places = [~extent.id for extent in extents if extent.id < 0]
        # Slots are worked through in order, so what lies far behind is not needed again.
        first = min(places, default=0) - CHUNKS_AT_A_TIME
        self._fetched = {at: block for at, block in self._fetched.items() if at >= first}
        return [*map(self._archived, places), *super()._read([extent for extent in extents if extent.id >= 0])]

    def _archived(self, place: int) -> Block:
        if self._receipts[place].kept:
            return decode_chunk(self._receipts[place].data)
        if place not in self._fetched and self._failure is None:  # A server that is away is waited for once.
            try:
                self._fetch(range(place, min(place + CHUNKS_AT_A_TIME, len(self._receipts))))
            except JoulebookError as error:
                self._failure = str(error)
        if (block := self._fetched.get(place)) is None:
            why = self._failure or "the time-series server no longer has them as they were. Check its -retentionPeriod."
            if _warnings.due(why):
                log.warning("samples of %s cannot be charted, so charges stand in: %s", printable(self._node[1]), why)
            raise UnreadError(why)
        return block

    def _fetch(self, places: range) -> None:
        if self._settings.timeseries.url is None or self._settings.timeseries.kind != "victoriametrics":
            raise UnreadError("they were moved to VictoriaMetrics, which [timeseries] no longer names.")
        wanted = [at for at in places if not self._receipts[at].kept and at not in self._fetched]
        with Server(self._settings) as server:
            blocks = read_back(server, self._node, [decode_chunk(self._receipts[at].data) for at in wanted])
        for at, block in zip(wanted, blocks):
            self._fetched[at] = block if digest_of(block) == self._receipts[at].digest else None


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
            keys = [node.key for node in self._database.fetch(nodes.sampled_nodes)]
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
        for group in chunks(due, CHUNKS_AT_A_TIME):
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
