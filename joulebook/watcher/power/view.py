"""The signal as it is shown: in the API, on pages and by the command."""

from sqlalchemy import Connection

from joulebook.books.site import Site
from joulebook.core.grouping import gathered
from joulebook.core.power import Level, NodePower, TemporaryCap
from joulebook.core.records import recast
from joulebook.core.wire.power import CapEntry, LevelEntry, NextCap, NodeEntry, PowerView
from joulebook.core.zones import utc_moment
from joulebook.store.power import standing_caps
from joulebook.watcher.power.signal import power_signal


def power_view(
    connection: Connection, site: Site, now_s: float, *, in_full: bool = True, with_nodes: bool = False
) -> PowerView:
    """Unless `in_full`, it leaves out who set a cap and why, and single nodes, whose power tells of their jobs."""
    signal = power_signal(connection, site, now_s)
    children = gathered((level.parent, level) for level in signal.levels if in_full or level.kind != "node")
    levels, waiting = [], [signal.site]
    while waiting:
        levels.append(level_entry(level := waiting.pop()))
        waiting += reversed(children.get(level.name, []))
    return recast(
        levels[0],
        PowerView,
        time=utc_moment(now_s),
        levels=levels,
        caps=[cap_entry(cap, in_full=in_full) for cap in standing_caps(connection, now_s)],
        nodes=[_node_entry(node, now_s) for node in signal.nodes.values()] if with_nodes and in_full else None,
    )


def level_entry(level: Level) -> LevelEntry:
    is_known = bool(level.nodes) or level.age_s is not None
    change = next((one for one in level.coming if one.cap_watts != level.cap_watts), None)
    return recast(
        level,
        LevelEntry,
        watts=_rounded(level.watts) if is_known else None,
        headroom_watts=_rounded(level.headroom_watts) if is_known else None,
        age_s=_rounded(level.age_s),
        cap_source=level.cap.source if level.cap else None,
        next_cap=NextCap(utc_moment(change.at_s), change.cap_watts) if change else None,
        modelled_watts=round(level.modelled_watts, 1),
        silent_watts=round(level.silent_watts, 1),
        nodes=len(level.nodes),
    )


def cap_entry(cap: TemporaryCap, *, in_full: bool = True) -> CapEntry:
    return CapEntry(
        id=cap.id,
        level=cap.level,
        watts=cap.watts,
        since=utc_moment(cap.since_s),
        until=utc_moment(cap.until_s),
        set_by=cap.set_by if in_full else None,
        reason=cap.reason or None if in_full else None,
    )


def _node_entry(node: NodePower, now_s: float) -> NodeEntry:
    return NodeEntry(
        name=node.name,
        cluster=node.cluster,
        watts=round(node.watts, 1),
        idle_watts=round(node.idle_watts, 1),
        worst_watts=round(node.worst_watts, 1),
        source=node.source,
        age_s=None if node.sampled_s is None else round(max(now_s - node.sampled_s, 0), 1),
    )


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 1)
