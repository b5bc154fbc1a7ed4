"""Removes old samples once they have been thinned, and later old charges with the thinned samples. Their sums stay.

SQLite deletes a node and a day at a time. PostgreSQL waits until a whole partition is old, and drops it. Only if some
node still needs its part of that partition are the others' rows deleted from it.
"""

from collections.abc import Callable, Sequence

from sqlalchemy import ColumnElement, Connection, String, Table, and_, cast, exists, literal, select

from joulebook.analyzer.attribution.timeline import MAX_SPAN_MS
from joulebook.core.units import DAY_S
from joulebook.store import sql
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
    thinned_samples,
)
from joulebook.store.schema.samples import batches, chunks, nodes

_DAYS_AT_A_TIME = 200
_NEXT_DAY_S = DAY_S * 3 // 2  # whichever way the clocks changed
_TABLES: dict[int, tuple[Table, ...]] = {SAMPLES_EXPIRED: (chunks,), CHARGES_EXPIRED: (books, charges)}
_day = node_days.c
_thinned = thinned_samples.c
_THIS_DAY = (_thinned.node_id == _day.node_id, _thinned.day_s == _day.day_s)
_IS_THINNED = exists().where(*_THIS_DAY, _thinned.summed_s == _day.summed_s)


def days_to_thin(connection: Connection, before_s: int, *among: tuple[int, int, int]) -> list[tuple[int, int, int]]:
    """The node, day and `summed_s` of those whose samples `expire` would remove next, of all or `among` some."""
    query = (
        select(_day.node_id, _day.day_s, _day.summed_s)
        .join(nodes, nodes.c.id == _day.node_id)
        .where(_day.day_s < before_s - DAY_S, _is_worked_out(SAMPLES_EXPIRED, before_s), ~_IS_THINNED)
    )
    if among:
        query = query.where(_day.node_id.in_({day[0] for day in among}), _day.day_s.in_({day[1] for day in among}))
    return list(connection.execute(query.order_by(_day.day_s, _day.node_id)).all())


def save_thinned(connection: Connection, days: Sequence[tuple[int, int, int, bytes]]) -> None:
    """Each as `days_to_thin` gave it, with its data."""
    sql.upsert(connection, thinned_samples, [dict(zip(_thinned.keys(), day)) for day in days])


def read_thinned(connection: Connection, node_id: int, day_s: int) -> bytes | None:
    own = (_thinned.node_id == node_id, _thinned.day_s == day_s)
    data: bytes | None = connection.scalar(select(_thinned.data).where(*own))
    return data


def read_thinned_beside(connection: Connection, node_id: int, day_s: int) -> Sequence[bytes]:
    """Of the day before and the day after."""
    beside = _thinned.day_s.between(day_s - _NEXT_DAY_S, day_s + _NEXT_DAY_S), _thinned.day_s != day_s
    return connection.scalars(select(_thinned.data).where(_thinned.node_id == node_id, *beside)).all()


def days_beside_expired(connection: Connection) -> list[tuple[int, int, int]]:
    """A node, a day that has its samples, and the day before or after it that has not."""
    other = node_days.alias().c
    beside = other.node_id == _day.node_id, other.day_s.between(_day.day_s - _NEXT_DAY_S, _day.day_s + _NEXT_DAY_S)
    query = select(_day.node_id, _day.day_s, other.day_s).where(_day.expired < SAMPLES_EXPIRED, *beside)
    return list(connection.execute(query.where(other.expired >= SAMPLES_EXPIRED)).all())


def final_days_s(connection: Connection, since_s: int, until_s: int) -> list[int]:
    """The days that start in that time, of which some node has charges and nothing to work them out from."""
    final = (sql.during(_day.day_s, since_s, until_s), _day.expired == SAMPLES_EXPIRED, ~exists().where(*_THIS_DAY))
    return list(connection.scalars(select(_day.day_s).where(*final).distinct().order_by(_day.day_s)))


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
        else:
            connection.execute(
                calibrations.delete().where(calibrations.c.subject == f"node:{node_id}", calibrations.c.day_s == day_s)
            )
            connection.execute(thinned_samples.delete().where(_thinned.node_id == node_id, _thinned.day_s == day_s))
            for table in (books, charges):
                own = (table.c.node_id == node_id, table.c.slot_s >= day_s, table.c.slot_s < end_s)
                connection.execute(table.delete().where(*own))
        connection.execute(node_days.update().where(_day.node_id == node_id, _day.day_s == day_s).values(expired=level))
    return bool(days)


def _is_settled(level: int, before_s: int) -> ColumnElement[bool]:
    """Of a row of `node_days`, joined to its node: nothing waits to be worked out from what `level` removes."""
    return and_(_is_worked_out(level, before_s), *[_IS_THINNED] * (level == SAMPLES_EXPIRED))


def _is_worked_out(level: int, before_s: int) -> ColumnElement[bool]:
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
    if level == CHARGES_EXPIRED:
        subject = literal("node:") + cast(_day.node_id, String)
        own = exists().where(*expiring, _day.day_s == calibrations.c.day_s, subject == calibrations.c.subject)
        connection.execute(calibrations.delete().where(calibrations.c.day_s < end_s, own))
        connection.execute(thinned_samples.delete().where(_thinned.day_s < end_s))
        # Away from UTC, the last day reaches into the next partition, and half a day's charges must not stay.
        for table in (books, charges):
            connection.execute(table.delete().where(table.c.slot_s < day_end_s(end_s - 1)))
    connection.execute(node_days.update().where(*expiring).values(expired=level))
    return True
