"""Keeps raw samples. A batch is stored as it came, and merged with its slot's others into a chunk later."""

from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, func, select, true

from joulebook.analyzer.attribution.timeline import merge_blocks
from joulebook.core.codec import decode_checked_block
from joulebook.core.samples import Block, in_cluster_named
from joulebook.core.units import SLOT_MS
from joulebook.store.partitions import make_room
from joulebook.store.schema.samples import batches, chunks
from joulebook.store.sql import change_in, fields_of, ignoring_insert, in_groups, insert_rows, select_in

NodeKey = tuple[str, str]  # cluster, name

# Clocks drift and are slewed by less than this within a slot.
_STEADY_CLOCK_MS = 2000
# Batches from a clock that is further ahead are compacted by when they came, or they would pile up.
_CLOCK_AHEAD_MS = 4 * SLOT_MS

_UNIQUE = itemgetter("node", "cluster", "boot_id", "first_uptime_ms", "last_uptime_ms", "samples")
_DATA_BY_ID = {
    table is chunks: select(table.c.id, table.c.data).where(table.c.id.in_(bindparam("ids", expanding=True)))
    for table in (batches, chunks)
}


class Extent(NamedTuple):
    """Where a batch or a chunk lies in time."""

    id: int
    cluster: str
    node: str
    boot_id: str
    first_uptime_ms: int
    last_uptime_ms: int
    first_ms: int
    last_ms: int
    compacted: bool = True
    pending: bool = False
    received_ms: int = 0
    clock_skew_ms: int | None = None
    shift_ms: int | None = None

    @property
    def key(self) -> tuple[bool, int]:
        return self.compacted, self.id


EXTENT_COLUMNS = Extent._fields[:8]  # those that batches, chunks and the time-series queue all have
_OF_NODE = (chunks.c.cluster == bindparam("cluster")) & (chunks.c.node == bindparam("node"))
_CHUNKS = fields_of(chunks, EXTENT_COLUMNS).where(_OF_NODE, chunks.c.last_ms >= bindparam("ms"))


def batch_row(block: Block, data: bytes, received_ms: int, clock_skew_ms: int | None = None) -> dict[str, Any]:
    """`data` is the block as `core.codec` encodes it."""
    return _extent_of(block) | {
        "received_ms": received_ms,
        "clock_skew_ms": clock_skew_ms,
        "pending": True,
        "data": data,
    }


def chunk_row(block: Block) -> dict[str, Any]:
    from joulebook.store.chunk_codec import encode_chunk

    return _extent_of(block) | {"data": encode_chunk(block)}


def add_batches(connection: Connection, rows: Sequence[dict[str, Any]]) -> None:
    """A repeated batch is dropped here, or, if the first has been compacted, when it is compacted in its turn."""
    if connection.dialect.name == "postgresql":
        rows = sorted(rows, key=_UNIQUE)  # Two watchers that are given the same batches would otherwise deadlock.
    if rows:
        connection.execute(ignoring_insert(connection.dialect.name, batches), rows)


def nodes_of_pending_batches(connection: Connection, most_batches: int) -> list[NodeKey]:
    """The node of each of the batches that have waited longest."""
    oldest = select(batches.c.cluster, batches.c.node).where(batches.c.pending == true()).order_by(batches.c.id)
    return [(cluster, node) for cluster, node in connection.execute(oldest.limit(most_batches))]


def pending_backlog(connection: Connection) -> tuple[int, int | None]:
    """How many batches are not charged yet, and when the oldest of them came."""
    query = select(func.count(), func.min(batches.c.received_ms)).where(batches.c.pending == true())
    count, oldest_ms = connection.execute(query).one()
    return count, oldest_ms


def batch_extents(connection: Connection, nodes: Iterable[NodeKey]) -> dict[NodeKey, list[Extent]]:
    found: dict[NodeKey, list[Extent]] = {node: [] for node in nodes}
    query = fields_of(batches, (*EXTENT_COLUMNS, "pending", "received_ms", "clock_skew_ms", "shift_ms"))
    for row in select_in(connection, query, batches.c.node, {name for _, name in found}):
        if (row[1], row[2]) in found:
            found[row[1], row[2]].append(Extent._make((*row[:8], False, *row[8:])))
    return found


def chunk_extents(connection: Connection, node: NodeKey, since_ms: int = 0) -> list[Extent]:
    return [Extent(*row) for row in connection.execute(_CHUNKS, {"cluster": node[0], "node": node[1], "ms": since_ms})]


def nodes_compacted_since(connection: Connection, nodes: Iterable[NodeKey], since_ms: int) -> dict[NodeKey, int]:
    """The time of each node's last compacted sample, where it is this late."""
    query = select(chunks.c.cluster, chunks.c.node, func.max(chunks.c.last_ms)).where(chunks.c.last_ms >= since_ms)
    return {
        (cluster, node): last_ms
        for group in in_groups(nodes)
        for cluster, node, last_ms in connection.execute(
            query.where(
                chunks.c.node.in_([name for _, name in group]), chunks.c.cluster.in_({cluster for cluster, _ in group})
            ).group_by(chunks.c.node, chunks.c.cluster)
        )
    }


def read_blocks(
    connection: Connection, extents: Iterable[Extent], *, brief: bool = False
) -> dict[tuple[bool, int], Block]:
    """By each extent's key. For `brief`, see `decode_checked_block`."""
    from joulebook.store.chunk_codec import decode_chunk  # It loads numpy, which work without samples is spared.

    keys = {extent.key: extent.cluster for extent in extents}
    return {
        # When a node's cluster is renamed, the rows get the new name and their data keeps the old.
        (compacted, row_id): in_cluster_named(
            decode_chunk(data) if compacted else decode_checked_block(data, brief=brief), keys[compacted, row_id]
        )
        for compacted, query in _DATA_BY_ID.items()
        for ids in in_groups([row_id for is_compacted, row_id in keys if is_compacted == compacted])
        for row_id, data in connection.execute(query, {"ids": ids}).all()
    }


def mark_charged(connection: Connection, extents: Iterable[Extent]) -> None:
    change_in(connection, batches.update().values(pending=False), batches.c.id, (extent.id for extent in extents))


def nodes_to_compact(connection: Connection, before_ms: int, received_before_ms: int) -> list[NodeKey]:
    old = (batches.c.first_ms < before_ms) | (batches.c.received_ms < before_ms - _CLOCK_AHEAD_MS)
    ready = (~batches.c.pending, old, batches.c.received_ms < received_before_ms)
    query = select(batches.c.cluster, batches.c.node).where(*ready).distinct()
    return [(cluster, node) for cluster, node in connection.execute(query)]


def is_ready(batch: Extent, before_ms: int) -> bool:
    return not batch.pending and min(batch.first_ms, batch.received_ms + _CLOCK_AHEAD_MS) < before_ms


class Compaction(NamedTuple):
    """A chunk, and the rows that it replaces."""

    row: dict[str, Any]
    replaced: list[Extent]


def prepare_compaction(connection: Connection, node: NodeKey, ready: list[Extent]) -> list[Compaction]:
    """Merges the batches of each slot with one another, and with the chunk that it may have already."""
    groups: list[list[Extent]] = []
    by_slot: dict[tuple[str, int], list[list[Extent]]] = {}
    stored = chunk_extents(connection, node, min(min(e.first_ms, e.last_ms) for e in ready) - SLOT_MS)
    # A chunk whose times were corrected reaches into the next slot, and a repeat from there has to join it.
    last_ms = max(extent.last_ms for extent in ready)
    astride = [one for one in stored if one.first_ms // SLOT_MS < one.last_ms // SLOT_MS and one.first_ms <= last_ms]
    next_slots = {(one.boot_id, one.last_ms // SLOT_MS): one for one in astride}
    for extent in ready + stored:
        slot = extent.first_ms // SLOT_MS
        earlier = None if extent.compacted else next_slots.get((extent.boot_id, slot))
        if earlier and earlier.first_uptime_ms <= extent.first_uptime_ms <= earlier.last_uptime_ms:
            slot = earlier.first_ms // SLOT_MS
        candidates = by_slot.setdefault((extent.boot_id, slot), [])
        group = next((group for group in candidates if same_clock(group[0], extent)), None)
        if group is not None:
            group.append(extent)
        elif not extent.compacted:
            candidates.append([extent])
            groups.append(candidates[-1])
    compactions = []
    for group in groups:
        block = merge_blocks(list(read_blocks(connection, group).values()))
        compactions.append(Compaction(chunk_row(block), group))
    return compactions


def compact(connection: Connection, compactions: Sequence[Compaction]) -> None:
    replaced = [extent for compaction in compactions for extent in compaction.replaced]
    for compacted, table in ((False, batches), (True, chunks)):
        change_in(connection, table.delete(), table.c.id, (one.id for one in replaced if one.compacted == compacted))
    make_room(connection, chunks, (compaction.row["last_ms"] for compaction in compactions))
    insert_rows(connection, chunks, [compaction.row for compaction in compactions])


def same_clock(one: Extent, other: Extent) -> bool:
    """Whether the wall clock was not stepped between them. Only then does their joint extent give their slots."""
    return abs(one.first_ms - one.first_uptime_ms - other.first_ms + other.first_uptime_ms) <= _STEADY_CLOCK_MS and (
        abs(one.last_ms - one.last_uptime_ms - other.last_ms + other.last_uptime_ms) <= _STEADY_CLOCK_MS
    )


def _extent_of(block: Block) -> dict[str, Any]:
    return {
        "cluster": block.node.cluster or "",
        "node": block.node.name,
        "boot_id": block.boot_id,
        "first_uptime_ms": block.uptimes_ms[0],
        "last_uptime_ms": block.uptimes_ms[-1],
        "first_ms": block.times_ms[0],
        "last_ms": block.times_ms[-1],
        "samples": len(block.times_ms),
    }
