"""A node's samples, from the database as far as it has them and from VictoriaMetrics beyond that."""

import logging
from collections.abc import Iterator, Sequence

from sqlalchemy import Connection

from joulebook.analyzer.attribution.timeline import MAX_SPAN_MS
from joulebook.books.node_samples import ChargedSamples, NodeExtents
from joulebook.core.errors import JoulebookError
from joulebook.core.samples import Block
from joulebook.core.settings import Settings
from joulebook.core.text import printable
from joulebook.core.units import SLOT_MS
from joulebook.io.backoff import Seldom
from joulebook.store.samples import Extent, NodeKey, decode_chunk
from joulebook.store.timeseries import receipts_between
from joulebook.watcher.timeseries.lines import digest_of, filled, selector
from joulebook.watcher.timeseries.server import Server

log = logging.getLogger(__name__)

CHUNKS_AT_A_TIME = 8
_MAX_EXPORT_MS = (CHUNKS_AT_A_TIME + 1) * SLOT_MS
# Later than any server takes, and than VictoriaMetrics lets one ask for.
_END_OF_TIME_MS = 2**63 // 10**6 - 2000
_warnings = Seldom(600, most=20)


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
