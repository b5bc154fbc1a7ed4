"""Which nodes are heard from, and whose clock is wrong."""

from collections.abc import Callable, Iterable

from sqlalchemy import Connection

from joulebook.core.nodes import NodeInfo
from joulebook.core.wire import NodeStatus, clock_is_wrong
from joulebook.core.zones import utc_moment
from joulebook.store.nodes import manager_nodes, sampled_nodes


def node_statuses(connection: Connection, now_s: float, silent_after_s: float) -> list[NodeStatus]:
    """The nodes that have sent samples, and those that only the manager lists, by name."""
    heard = [
        NodeStatus(
            name=node.info.name,
            cluster=node.info.cluster,
            last_heard=utc_moment(node.last_received_ms // 1000),
            last_sample=utc_moment(node.last_sample_ms // 1000),
            silent=now_s - node.last_received_ms / 1000 > silent_after_s,
            clock_skew_ms=node.clock_skew_ms,
            clock_wrong=clock_is_wrong(node.clock_skew_ms),
        )
        for node in sampled_nodes(connection)
    ]
    is_heard = among_nodes((node.cluster, node.name) for node in heard)
    unheard = [
        NodeStatus(
            name=node.name,
            cluster=node.cluster,
            last_heard=None,
            last_sample=None,
            silent=True,
            clock_skew_ms=None,
            clock_wrong=False,
        )
        for node in manager_nodes(connection)
        if not is_heard(node)
    ]
    return sorted(heard + unheard, key=lambda node: (node.name, node.cluster or ""))


def among_nodes(nodes: Iterable[tuple[str | None, str]]) -> Callable[[NodeInfo], bool]:
    """Tells whether a node is among these, given by cluster and name. Either side may not know its cluster."""
    clusters: dict[str, set[str | None]] = {}
    for cluster, name in nodes:
        clusters.setdefault(name, set()).add(cluster or None)
    return lambda node: (
        node.name in clusters and not (node.cluster and clusters[node.name].isdisjoint((None, node.cluster)))
    )
