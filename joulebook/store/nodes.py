"""The nodes that collectors have spoken for, and those that the manager lists."""

import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from math import inf
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace
from sqlalchemy import Connection, select

from joulebook.analyzer.attribution.ledger import merged_node, merged_nodes
from joulebook.core.nodes import NodeInfo
from joulebook.store.history import Span, without
from joulebook.store.schema.history import former_nodes, former_sizes
from joulebook.store.schema.jobs import OPEN_END_S
from joulebook.store.schema.samples import listed_nodes, nodes
from joulebook.store.sql import (
    fields_of,
    has_rows,
    highest,
    insert_new,
    insert_rows,
    raise_version,
    read_note,
    select_in,
    upsert,
    write_note,
)

_VERSION_NOTE = "nodes_version"
LISTED_NOTE = "nodes_listed:"  # and the name of a cluster whose first list was empty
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


class FormerSize(NamedTuple):
    node_id: int
    until_s: int
    info: NodeInfo


def save_former_sizes(connection: Connection, sizes: Iterable[FormerSize]) -> None:
    insert_new(connection, former_sizes, [one._asdict() | {"info": msgspec.msgpack.encode(one.info)} for one in sizes])


def save_sampled_nodes(connection: Connection, changed: Sequence[SampledNode], *, new_hardware: bool) -> None:
    rows = [
        asdict(node) | {"cluster": node.key[0], "name": node.key[1], "info": msgspec.msgpack.encode(node.info)}
        for node in changed
    ]
    upsert(connection, nodes, rows)
    if new_hardware:
        note_new_hardware(connection)


def manager_nodes(connection: Connection, few_names: Collection[str] | None = None) -> list[NodeInfo]:
    query = select(listed_nodes.c.info).order_by(listed_nodes.c.cluster, listed_nodes.c.name)
    if few_names is not None:
        query = query.where(listed_nodes.c.name.in_(few_names))
    return [_decode(info) for info in connection.scalars(query)]


class ListChange(NamedTuple):
    is_first: bool
    names: set[str]  # that came, went or changed
    new: set[str]  # those of them that were never listed before


def save_manager_nodes(
    connection: Connection, cluster: str, listed: Sequence[NodeInfo], now_s: int | None = None
) -> ListChange | None:
    """Replaces the cluster's list from now on. The first list holds for earlier time too."""
    rows = {node.name: msgspec.msgpack.encode(node) for node in listed}
    own, past = listed_nodes.c.cluster == cluster, former_nodes.c.cluster == cluster
    before = dict(connection.execute(select(listed_nodes.c.name, listed_nodes.c.info).where(own)).all())
    is_first = not (before or has_rows(connection, past) or read_note(connection, LISTED_NOTE + cluster))
    if is_first and not rows:
        write_note(connection, LISTED_NOTE + cluster, "empty")
    if rows == before:
        return None
    connection.execute(listed_nodes.delete().where(own))
    insert_rows(connection, listed_nodes, [{"cluster": cluster, "name": n, "info": i} for n, i in rows.items()])
    note_new_hardware(connection)
    names = {name for name in rows.keys() | before.keys() if _dated(rows.get(name)) != _dated(before.get(name))}
    new = names - before.keys()
    new -= {
        name for (name,) in select_in(connection, select(former_nodes.c.name).where(past), former_nodes.c.name, new)
    }
    if not is_first:
        key = {"cluster": cluster, "until_s": int(time.time()) if now_s is None else now_s}
        insert_new(connection, former_nodes, [key | {"name": name, "info": before.get(name)} for name in names])
    return ListChange(is_first, names, new) if names else None


def _dated(info: bytes | None) -> NodeInfo | None:
    """What the figures of the past rest on."""
    return None if info is None else replace(_decode(info), time_limits_s=())


def same_clusters(connection: Connection, cluster: str, listed: Sequence[NodeInfo]) -> set[str]:
    """The other names under which some of these nodes are listed, with the same size or in another case."""
    sizes = {(node.name, node.cores, node.memory_bytes, node.gpus) for node in listed}
    query = select(listed_nodes.c.cluster, listed_nodes.c.info).where(listed_nodes.c.cluster != cluster)
    others = ((name, _decode(info)) for name, info in connection.execute(query))
    return {
        name
        for name, node in others
        if name.casefold() == cluster.casefold() or (node.name, node.cores, node.memory_bytes, node.gpus) in sizes
    }


def rename_lists(connection: Connection, former_names: Collection[str], cluster: str, now_s: int) -> None:
    """The cluster takes over the list of a former name, with its past. If it has one already, that list ends."""
    for name in sorted(former_names):
        if has_rows(connection, listed_nodes.c.cluster == cluster):
            save_manager_nodes(connection, name, [], now_s)
            continue
        for table in (listed_nodes, former_nodes):
            rows = connection.execute(select(table).where(table.c.cluster == name)).all()
            insert_new(connection, table, [row._asdict() | {"cluster": cluster} for row in rows])
            connection.execute(table.delete().where(table.c.cluster == name))
        own = connection.scalars(select(listed_nodes.c.info).where(listed_nodes.c.cluster == cluster)).all()
        if renamed := [replace(_decode(info), cluster=cluster or None) for info in own]:
            save_manager_nodes(connection, cluster, renamed, now_s)


def listed_spans(connection: Connection, cluster: str | None) -> dict[str, list[Span]]:
    """When each node that was ever listed there, or anywhere, was so. Each size that it had has a span of its own."""
    found: dict[str, list[Span]] = {}
    for own, name, versions in _versions(connection, None, with_present=True):
        if cluster is None or own in (cluster, ""):
            since_s, spans = -OPEN_END_S, found.setdefault(name, [])
            for until_s, info in versions:
                spans += without([(since_s, until_s)] if info else [], spans)
                since_s = until_s
    return found


def former_hardware(
    connection: Connection, few_names: Collection[str] | None = None, unsaved: Iterable[FormerSize] = ()
) -> list[tuple[float, NodeInfo]]:
    """What nodes were until each time, the oldest first. A retired node stays what it was last."""
    changed = [one for one in _versions(connection, few_names, with_present=False) if any(info for _, info in one[2])]
    names = {name for _, name, _ in changed}
    query = select(listed_nodes.c.cluster, listed_nodes.c.name)
    present = set(map(tuple, select_in(connection, query, listed_nodes.c.name, names)))
    sampled = {node.key: node.info for node in sampled_nodes(connection, names=names)}
    found = [one for one in _former_sizes(connection, few_names, unsaved) if one[1].name not in names]
    for cluster, name, versions in changed:
        known: list[tuple[float, NodeInfo]] = [(until_s, _decode(info)) for until_s, info in versions if info]
        if (cluster, name) not in present:
            known[-1] = (inf, known[-1][1])
        for until_s, info in known:
            seen = sampled.get((info.cluster or "", name)) or sampled.get(("", name))
            found.append((until_s, merged := merged_node(info, seen)))
            if merged.cluster != (cluster or None):  # Its jobs may go by either name of a renamed cluster.
                found.append((until_s, replace(merged, cluster=cluster or None)))
    return sorted(found, key=lambda one: one[0])


def _former_sizes(
    connection: Connection, few_names: Collection[str] | None, unsaved: Iterable[FormerSize]
) -> list[tuple[float, NodeInfo]]:
    """Of the nodes that the manager does not list."""
    query = select(former_sizes.c.until_s, former_sizes.c.info, nodes.c.cluster).join(
        nodes, nodes.c.id == former_sizes.c.node_id
    )
    rows = connection.execute(query if few_names is None else query.where(nodes.c.name.in_(few_names)))
    found = [(until_s, replace(_decode(info), cluster=cluster or None)) for until_s, info, cluster in rows]
    found += ((one.until_s, one.info) for one in unsaved)
    listed = select_in(connection, select(listed_nodes.c.name), listed_nodes.c.name, {info.name for _, info in found})
    names = {name for (name,) in listed}
    return [one for one in found if one[1].name not in names]


def _versions(
    connection: Connection, few_names: Collection[str] | None, *, with_present: bool
) -> Iterator[tuple[str, str, list[tuple[int, bytes | None]]]]:
    """Each node's cluster and name, and what was listed of it until each time."""
    query = select(former_nodes.c.cluster, former_nodes.c.name, former_nodes.c.until_s, former_nodes.c.info)
    rows = list(
        map(tuple, connection.execute(query if few_names is None else query.where(former_nodes.c.name.in_(few_names))))
    )
    if with_present:
        rows += ((cluster, name, OPEN_END_S, info) for cluster, name, info in connection.execute(select(listed_nodes)))
    for (cluster, name), own in groupby(sorted(rows, key=lambda row: row[:3]), lambda row: row[:2]):
        yield cluster, name, [(until_s, info) for _, _, until_s, info in own]


def known_hardware(connection: Connection) -> list[NodeInfo]:
    """What the manager says of each node, completed by what its collector found."""
    return merged_nodes(manager_nodes(connection), (node.info for node in sampled_nodes(connection)))


def hardware_version(connection: Connection) -> str | None:
    """Changes whenever `known_hardware` does."""
    return read_note(connection, _VERSION_NOTE)


def note_new_hardware(connection: Connection) -> None:
    raise_version(connection, _VERSION_NOTE)
