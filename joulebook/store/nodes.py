"""The nodes that collectors have spoken for, and those that the manager lists."""

from collections.abc import Collection, Iterable, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import Connection, select

from joulebook.analyzer.attribution.ledger import merged_nodes
from joulebook.core.nodes import NodeInfo
from joulebook.store.schema.samples import listed_nodes, nodes
from joulebook.store.sql import fields_of, highest, insert_rows, raise_version, read_note, select_in, upsert

_VERSION_NOTE = "nodes_version"
_decode = msgspec.msgpack.Decoder(NodeInfo).decode


class SampledNode(Struct, frozen=True, gc=False):
    id: int
    info: NodeInfo
    last_sample_ms: int
    last_received_ms: int
    clock_skew_ms: int | None  # the node's clock less the watcher's

    @property
    def key(self) -> tuple[str, str]:
        return self.info.cluster or "", self.info.name


def sampled_nodes(
    connection: Connection, *, names: Iterable[str] | None = None, ids: Iterable[int] | None = None
) -> list[SampledNode]:
    query = fields_of(nodes, SampledNode.__struct_fields__)
    if names is not None:
        rows = select_in(connection, query, nodes.c.name, names)
    elif ids is not None:
        rows = select_in(connection, query, nodes.c.id, ids)
    else:
        rows = iter(connection.execute(query.order_by(nodes.c.cluster, nodes.c.name)))
    return [SampledNode(id_, _decode(info), *rest) for id_, info, *rest in rows]


def next_node_id(connection: Connection) -> int:
    """Ids are given out under the lock on the books."""
    return (highest(connection, nodes.c.id) or 0) + 1


def save_sampled_nodes(connection: Connection, changed: Sequence[SampledNode], *, new_hardware: bool) -> None:
    rows = [
        asdict(node) | {"cluster": node.key[0], "name": node.key[1], "info": msgspec.msgpack.encode(node.info)}
        for node in changed
    ]
    upsert(connection, nodes, rows)
    if new_hardware:
        raise_version(connection, _VERSION_NOTE)


def manager_nodes(connection: Connection, few_names: Collection[str] | None = None) -> list[NodeInfo]:
    query = select(listed_nodes.c.info).order_by(listed_nodes.c.cluster, listed_nodes.c.name)
    if few_names is not None:
        query = query.where(listed_nodes.c.name.in_(few_names))
    return [_decode(info) for info in connection.scalars(query)]


def save_manager_nodes(connection: Connection, cluster: str, listed: Sequence[NodeInfo]) -> None:
    """Replaces the cluster's list."""
    rows = {node.name: msgspec.msgpack.encode(node) for node in listed}
    own = listed_nodes.c.cluster == cluster
    if rows != dict(connection.execute(select(listed_nodes.c.name, listed_nodes.c.info).where(own)).all()):
        connection.execute(listed_nodes.delete().where(own))
        insert_rows(connection, listed_nodes, [{"cluster": cluster, "name": n, "info": i} for n, i in rows.items()])
        raise_version(connection, _VERSION_NOTE)


def known_hardware(connection: Connection) -> list[NodeInfo]:
    """What the manager says of each node, completed by what its collector found."""
    return merged_nodes(manager_nodes(connection), (node.info for node in sampled_nodes(connection)))


def hardware_version(connection: Connection) -> str | None:
    """Changes whenever `known_hardware` does."""
    return read_note(connection, _VERSION_NOTE)
