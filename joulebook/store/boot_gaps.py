"""The time between a node's last sample and its next boot, in which it was off unless its collector alone had died."""

from collections.abc import Collection, Iterable, Iterator
from functools import cache

from sqlalchemy import Connection, Executable, bindparam, func, select

from joulebook.analyzer.attribution.presence import POWERING_UP_MS
from joulebook.analyzer.attribution.timeline import MAX_SPAN_MS
from joulebook.core.grouping import gathered
from joulebook.core.jobs import Job
from joulebook.core.units import DAY_S
from joulebook.core.zones import Days, site_zone
from joulebook.store import sql
from joulebook.store.history import Span
from joulebook.store.job_places import places_of
from joulebook.store.ledger import SlotRange, mark_slots_stale
from joulebook.store.rollups import ZONE_NOTE, add_stale_days
from joulebook.store.schema.history import boot_spans
from joulebook.store.schema.jobs import job_nodes, jobs
from joulebook.store.schema.samples import nodes

_GAPS = (
    select(boot_spans.c.off_since_s, boot_spans.c.booted_s)
    .join(nodes, nodes.c.id == boot_spans.c.node_id)
    .where(boot_spans.c.off_since_s < boot_spans.c.booted_s)
    .where(boot_spans.c.booted_s > bindparam("since"), boot_spans.c.off_since_s < bindparam("until"))
)
_GAPS_OF_NODE = _GAPS.where(nodes.c.name == bindparam("node"), boot_spans.c.last_s > bindparam("since"))


def seen_off(connection: Connection, cluster: str | None, since_s: int, until_s: int) -> Iterator[tuple[str, Span]]:
    """Each node's name with a span from its last sample or job to its next boot, cut to that time."""
    rows = connection.execute(_gaps_with_last_job(cluster), {"since": since_s, "until": until_s})
    for sampled_s, booted_s, name, busy_s in rows:
        first_s, last_s = max(busy_s or sampled_s, since_s), min(booted_s, until_s)
        if first_s < last_s:
            yield name, (first_s, last_s)


@cache
def _gaps_with_last_job(cluster: str | None) -> Executable:
    held, gap = job_nodes.c, boot_spans.c
    last_end_s = (
        select(func.max(held.last_s))
        .join(jobs, jobs.c.id == held.job_row)
        .where(held.node == nodes.c.name, held.last_s > gap.off_since_s, *sql.equal_to(jobs, cluster=cluster))
    )
    ended = last_end_s.where(held.last_s <= gap.booted_s)
    # One that a crash cut short may end only when the node is back.
    cut_short = last_end_s.where(held.last_s.between(gap.booted_s, gap.booted_s + DAY_S))
    cut_short = cut_short.where(held.first_s < gap.booted_s - POWERING_UP_MS // 1000)
    own = [] if cluster is None else [(nodes.c.cluster == cluster) | (nodes.c.cluster == "")]
    busy_s = func.coalesce(cut_short.scalar_subquery(), ended.scalar_subquery())
    return _GAPS.add_columns(nodes.c.name, busy_s).where(*own)


def mark_gaps_stale(connection: Connection, changes: Iterable[tuple[Job | None, Job | None]]) -> None:
    """A job that comes, goes or moves bears on the whole of each gap that it touches."""
    moved = (
        place
        for before, after in changes
        for place in set(places_of(before) if before else ()) ^ set(places_of(after) if after else ())
    )
    spans = gathered((name, (first_s, last_s)) for name, first_s, last_s in moved)
    asked = [{"node": name, "since": min(own)[0], "until": max(b for _, b in own)} for name, own in spans.items()]
    touched = [
        SlotRange(name, sampled_s, booted_s)
        for (name, own), gaps in zip(spans.items(), sql.select_each(connection, _GAPS_OF_NODE, asked))
        for sampled_s, booted_s in gaps
        if any(first_s < booted_s and last_s > sampled_s for first_s, last_s in own)
    ]
    if touched and (zone := sql.read_note(connection, ZONE_NOTE)):
        days = Days(site_zone(zone))
        add_stale_days(connection, {day_s for gap in touched for day_s, _, _ in days.split(gap.since_s, gap.until_s)})
        _mark_slots_stale(connection, touched)


def mark_new_gaps_stale(connection: Connection, spans: Collection[Span]) -> None:
    """Those with a job, which may have come after their slots were charged and before the gap was noted."""
    if boots_s := {booted_s for _, booted_s in spans}:
        rows = connection.execute(_gaps_with_last_job(None), {"since": min(boots_s) - 1, "until": max(boots_s)})
        gaps = [SlotRange(name, sampled_s, booted_s) for sampled_s, booted_s, name, busy_s in rows if busy_s]
        _mark_slots_stale(connection, [gap for gap in gaps if gap.until_s in boots_s])


def _mark_slots_stale(connection: Connection, gaps: Iterable[SlotRange]) -> None:
    """Only a short gap has books."""
    mark_slots_stale(connection, [gap for gap in gaps if gap.until_s - gap.since_s <= MAX_SPAN_MS // 1000])
