"""What is known of each boot of a node, its cluster and its clock, and the rewriting of samples that had them wrong."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, bindparam, select

from joulebook.core.codec import encode_block
from joulebook.core.samples import Block
from joulebook.store import sql
from joulebook.store.nodes import SampledNode, save_sampled_nodes
from joulebook.store.partitions import make_room
from joulebook.store.samples import Extent, NodeKey, add_batches, batch_row, chunk_row
from joulebook.store.schema.ledger import stale_slots
from joulebook.store.schema.samples import batches, boots, chunks, node_aliases, nodes, series_queue, series_receipts


class ClockSetting(Struct, array_like=True):
    """A node's clock from one step to the next, within one boot, and how its times are corrected."""

    epoch_ms: int  # its time less the uptime
    uptime_ms: int  # when it was first met. A clock that drifts has several settings of one epoch.
    # What the shift rests on: the skew of a "fresh" batch, that of a "late" one, or the manager's "jobs".
    basis: Literal["late", "fresh", "jobs"] = "late"
    skew_ms: int | None = None
    shift_ms: int = 0

    @property
    def corrected_ms(self) -> int:
        return self.epoch_ms + self.shift_ms


BootKey = tuple[str, str, str]  # cluster, node, boot id

_decode_settings = msgspec.msgpack.Decoder(list[ClockSetting]).decode
_BOOTS = select(boots).where(boots.c.boot_id.in_(bindparam("ids", expanding=True)))
_ALIASES = select(node_aliases).where(node_aliases.c.node.in_(bindparam("names", expanding=True)))


def read_boots(connection: Connection, boot_ids: Iterable[str]) -> dict[BootKey, list[ClockSetting]]:
    return {
        (cluster, node, boot_id): _decode_settings(clocks) if clocks else []
        for ids in sql.in_groups(boot_ids)
        for boot_id, node, cluster, clocks in connection.execute(_BOOTS, {"ids": ids}).all()
    }


def save_boots(connection: Connection, changed: dict[BootKey, list[ClockSetting]]) -> None:
    rows = [
        {"cluster": cluster, "node": node, "boot_id": boot_id, "clocks": msgspec.msgpack.encode(settings)}
        for (cluster, node, boot_id), settings in changed.items()
    ]
    sql.upsert(connection, boots, rows)


def boots_in_two_clusters(connection: Connection) -> list[tuple[BootKey, str]]:
    """Each with the other cluster, whose name sorts after its own."""
    other = boots.alias()
    same = (other.c.boot_id == boots.c.boot_id) & (other.c.node == boots.c.node) & (other.c.cluster > boots.c.cluster)
    query = select(boots.c.cluster, boots.c.node, boots.c.boot_id, other.c.cluster).join(other, same)
    return [((cluster, node, boot_id), second) for cluster, node, boot_id, second in connection.execute(query)]


def forget_boot(connection: Connection, boot: BootKey) -> None:
    sql.delete_rows(connection, boots, [dict(zip(("cluster", "node", "boot_id"), boot))])


def read_aliases(connection: Connection, names: Iterable[str]) -> dict[NodeKey, str]:
    """The cluster that a node is kept under, by another name for that and the node's name."""
    return {
        (alias, node): cluster
        for group in sql.in_groups(names)
        for node, alias, cluster in connection.execute(_ALIASES, {"names": group}).all()
    }


def save_aliases(connection: Connection, aliases: dict[NodeKey, str]) -> None:
    rows = [{"node": node, "alias": alias, "cluster": cluster} for (alias, node), cluster in aliases.items()]
    sql.upsert(connection, node_aliases, rows)


def recent_skews_ms(connection: Connection, since_ms: int) -> dict[NodeKey, int]:
    heard = (nodes.c.last_received_ms >= since_ms, nodes.c.clock_skew_ms.is_not(None))
    query = select(nodes.c.cluster, nodes.c.name, nodes.c.clock_skew_ms).where(*heard)
    return {(cluster, name): skew_ms for cluster, name, skew_ms in connection.execute(query)}


def rename_cluster(connection: Connection, node: SampledNode, cluster: str) -> None:
    """Of one node, which has no samples under the new name that have been charged."""
    old, name = node.key
    save_sampled_nodes(connection, [replace(node, info=replace(node.info, cluster=cluster))], new_hardware=True)
    for table in (batches, series_queue):
        kept = table.alias()
        same = (
            kept.c[column] == table.c[column] for column in ("node", "boot_id", "first_uptime_ms", "last_uptime_ms")
        )
        again = select(kept.c.id).where(kept.c.cluster == old, *same).exists()
        connection.execute(table.delete().where(table.c.node == name, table.c.cluster == cluster, again))
    connection.execute(node_aliases.delete().where(node_aliases.c.node == name, node_aliases.c.alias == cluster))
    for table in (batches, chunks, series_queue, boots, node_aliases):
        connection.execute(table.update().where(table.c.node == name, table.c.cluster == old).values(cluster=cluster))
    # The time-series server has those under the old name, so the archive writes the chunks that are left anew.
    save_aliases(connection, {(old, name): cluster})


class Rewrite(NamedTuple):
    """A batch or a chunk, and the columns of what takes its place."""

    old: Extent
    row: dict[str, Any]

    @property
    def new(self) -> Extent:
        return self.old._replace(**{name: self.row[name] for name in ("cluster", "first_ms", "last_ms")})


def rewrite_of(old: Extent, block: Block) -> Rewrite:
    if old.compacted:
        return Rewrite(old, chunk_row(block))
    row = batch_row(block, encode_block(block), old.received_ms, old.clock_skew_ms)
    shift_ms = (old.shift_ms or 0) + row["last_ms"] - old.last_ms
    is_raw = old.shift_ms is None and row["cluster"] != old.cluster
    return Rewrite(old, row | {"pending": old.pending, "shift_ms": None if is_raw else shift_ms})


def save_rewrites(connection: Connection, rewrites: Sequence[Rewrite]) -> None:
    """The caller sees to the charges."""
    compacted = [one for one in rewrites if one.old.compacted]
    sql.change_in(connection, chunks.delete(), chunks.c.id, (one.old.id for one in compacted))
    make_room(connection, chunks, (one.row["last_ms"] for one in compacted))
    sql.insert_rows(connection, chunks, [one.row for one in compacted])
    sql.delete_rows(connection, series_receipts, [_identity(one.old) for one in compacted])

    loose = [one for one in rewrites if not one.old.compacted]
    # Ids follow arrival, which the live power signal relies on.
    sql.upsert(
        connection, batches, [one.row | {"id": one.old.id} for one in loose if one.new.cluster == one.old.cluster]
    )
    moved = [one for one in loose if one.new.cluster != one.old.cluster]
    sql.change_in(connection, batches.delete(), batches.c.id, (one.old.id for one in moved))
    add_batches(connection, [one.row for one in moved])
    if connection.scalar(select(series_queue.c.id).limit(1)) is not None:
        for one in rewrites:
            _requeue(connection, one.old, one.new)


def _requeue(connection: Connection, old: Extent, new: Extent) -> None:
    queue = series_queue.c
    own = (
        *sql.equal_to(series_queue, node=old.node, cluster=old.cluster, boot_id=old.boot_id),
        queue.first_uptime_ms.between(old.first_uptime_ms, old.last_uptime_ms),
    )
    rows = connection.execute(select(series_queue).where(*own)).mappings().all()
    connection.execute(series_queue.delete().where(*own))
    first_epoch_ms, last_epoch_ms = new.first_ms - new.first_uptime_ms, new.last_ms - new.last_uptime_ms
    times = (
        {"first_ms": first_epoch_ms + row["first_uptime_ms"], "last_ms": last_epoch_ms + row["last_uptime_ms"]}
        for row in rows
    )
    sql.insert_new(connection, series_queue, [{**row, **own, "cluster": new.cluster} for row, own in zip(rows, times)])


def _identity(extent: Extent) -> dict[str, Any]:
    return {name: getattr(extent, name) for name in ("node", "cluster", "boot_id", "first_uptime_ms", "last_uptime_ms")}


def mark_slots(connection: Connection, slots: Iterable[tuple[int, int]]) -> None:
    """By node and start, as stale, whether or not they have books yet."""
    rows = [{"node_id": node_id, "slot_s": slot_s, "reach_ms": 0} for node_id, slot_s in slots]
    sql.insert_new(connection, stale_slots, rows)
