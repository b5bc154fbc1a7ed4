"""Removes old samples, and later old charges. Their sums stay.

SQLite deletes a node and a day at a time. PostgreSQL waits until a whole partition is old, and drops it. Only if some
node still needs its part of that partition are the others' rows deleted from it.
"""

from collections.abc import Callable

from sqlalchemy import ColumnElement, Connection, String, Table, and_, cast, exists, literal, select

from joulebook.analyzer.attribution.timeline import MAX_SPAN_MS
from joulebook.core.units import DAY_S
from joulebook.store.partitions import drop_partitions, partition_starts_s, partitioning
from joulebook.store.schema.ledger import (
    CHARGES_EXPIRED,
    SAMPLES_EXPIRED,
    books,
    calibrations,
    charges,
    node_days,
    stale_node_days,
    stale_slots,
)
from joulebook.store.schema.samples import batches, chunks, nodes

_DAYS_AT_A_TIME = 200
_TABLES: dict[int, tuple[Table, ...]] = {SAMPLES_EXPIRED: (chunks,), CHARGES_EXPIRED: (books, charges)}
_day = node_days.c


def expire(connection: Connection, level: int, before_s: int, day_end_s: Callable[[int], int]) -> bool:
    """Brings some of the days that ended, and were last changed, before that time to `level`. False if none was."""
    table, starts_before_s = _TABLES[level][0], before_s - DAY_S
    if by := partitioning(connection, table):
        starts_before_s = by.start_s(starts_before_s)
        for start_s in partition_starts_s(connection, table):
            end_s = start_s + by.span_s
            if end_s > starts_before_s or _is_needed(connection, level, before_s, end_s):
                break
            return _drop(connection, level, start_s, end_s, day_end_s)
    earlier = node_days.alias()
    due = (
        select(_day.node_id, _day.day_s, nodes.c.cluster, nodes.c.name)
        .join(nodes, nodes.c.id == _day.node_id)
        .where(_day.day_s < starts_before_s, _is_settled(level, before_s))
        # An earlier day's last slot leans on this one's first samples.
        .where(
            ~exists().where(earlier.c.node_id == _day.node_id, earlier.c.day_s < _day.day_s, earlier.c.expired < level)
        )
    )
    days = connection.execute(due.limit(_DAYS_AT_A_TIME)).all()
    for node_id, day_s, cluster, name in days:
        end_s = day_end_s(day_s)
        if level == SAMPLES_EXPIRED:
            # The next day's first slot leans on this one's last samples.
            old = (chunks.c.node == name, chunks.c.cluster == cluster, chunks.c.last_ms < end_s * 1000 - MAX_SPAN_MS)
            connection.execute(chunks.delete().where(*old))
            connection.execute(
                calibrations.delete().where(calibrations.c.subject == f"node:{node_id}", calibrations.c.day_s == day_s)
            )
        else:
            for table in (books, charges):
                own = (table.c.node_id == node_id, table.c.slot_s >= day_s, table.c.slot_s < end_s)
                connection.execute(table.delete().where(*own))
        connection.execute(node_days.update().where(_day.node_id == node_id, _day.day_s == day_s).values(expired=level))
    return bool(days)


def _is_settled(level: int, before_s: int) -> ColumnElement[bool]:
    """Of a row of `node_days`, joined to its node: nothing waits to be worked out from what `level` removes."""
    return and_(
        _day.expired == level - 1,
        _day.summed_s < before_s,
        ~exists().where(stale_node_days.c.node_id == _day.node_id, stale_node_days.c.day_s == _day.day_s),
        ~exists().where(stale_slots.c.node_id == _day.node_id, stale_slots.c.slot_s < _day.day_s + 2 * DAY_S),
        ~exists().where(
            batches.c.node == nodes.c.name,
            batches.c.cluster == nodes.c.cluster,
            batches.c.first_ms < (_day.day_s + DAY_S) * 1000,
        ),
    )


def _is_needed(connection: Connection, level: int, before_s: int, end_s: int) -> bool:
    """Whether any node has a day that starts before `end_s` and cannot expire yet."""
    unsettled = (
        select(_day.node_id)
        .join(nodes, nodes.c.id == _day.node_id)
        .where(_day.day_s < end_s, _day.expired < level, ~_is_settled(level, before_s))
    )
    unsummed = select(stale_node_days.c.node_id).where(stale_node_days.c.day_s < end_s)
    return any(connection.scalar(select(query.exists())) for query in (unsettled, unsummed))


def _drop(connection: Connection, level: int, start_s: int, end_s: int, day_end_s: Callable[[int], int]) -> bool:
    if not drop_partitions(connection, _TABLES[level], start_s):
        return False
    expiring = (_day.day_s < end_s, _day.expired < level)
    if level == SAMPLES_EXPIRED:
        subject = literal("node:") + cast(_day.node_id, String)
        own = exists().where(*expiring, _day.day_s == calibrations.c.day_s, subject == calibrations.c.subject)
        connection.execute(calibrations.delete().where(calibrations.c.day_s < end_s, own))
    else:
        # Away from UTC, the last day reaches into the next partition, and half a day's charges must not stay.
        for table in (books, charges):
            connection.execute(table.delete().where(table.c.slot_s < day_end_s(end_s - 1)))
    connection.execute(node_days.update().where(*expiring).values(expired=level))
    return True
