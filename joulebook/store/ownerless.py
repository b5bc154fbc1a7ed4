"""Finds the jobs that only samples have named and that a manager's record may account for."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Connection, func, select

from joulebook.analyzer.attribution.draws import add_charges
from joulebook.analyzer.attribution.tally import NodeTally
from joulebook.core.ledger import Charge
from joulebook.core.units import SLOT_S
from joulebook.store import sql
from joulebook.store.jobs import has_sampled_nodes, mark_jobs_stale
from joulebook.store.schema.jobs import job_nodes, jobs, stale_jobs
from joulebook.store.schema.ledger import (
    CHARGES_EXPIRED,
    IDLE_HOLDER,
    charges,
    node_days,
    stale_node_days,
    stale_slots,
    tallies,
)

_decode_tally = msgspec.msgpack.Decoder(NodeTally).decode
_UNLISTED = select(jobs.c.id, jobs.c.job_id).where(jobs.c.record.is_(None))


class DayOnNode(NamedTuple):
    job_row: int
    node_id: int
    day_s: int
    tally: NodeTally


def may_have_copies(connection: Connection) -> bool:
    return has_sampled_nodes(connection) and connection.scalar(select(job_nodes.c.job_row).limit(1)) is not None


def unlisted_jobs(connection: Connection, since_s: int, until_s: int) -> dict[int, str]:
    """Their ids, by row."""
    during = (jobs.c.last_s >= since_s, jobs.c.first_s < until_s)
    return dict(connection.execute(_UNLISTED.where(*during)).all())


def newly_unlisted_jobs(connection: Connection) -> dict[int, str]:
    """Those whose totals are stale, or those of a listed job that has their id or, lacking its raw id, their time."""
    changed = jobs.alias()
    stale = changed.c.id.in_(select(stale_jobs.c.job_row))
    names = select(func.coalesce(changed.c.raw_id, changed.c.job_id)).where(stale)
    found = dict(connection.execute(_UNLISTED.where(jobs.c.job_id.in_(names))).all())
    tasks = (stale, changed.c.raw_id.is_(None), changed.c.array_id.is_not(None))
    first_s, last_s = connection.execute(
        select(func.min(changed.c.first_s), func.max(changed.c.last_s)).where(*tasks)
    ).one()
    return found if first_s is None or last_s is None else found | unlisted_jobs(connection, first_s, last_s)


def listed_rows_named(connection: Connection, names: Iterable[str]) -> set[int]:
    names, query = set(names), select(jobs.c.id).where(jobs.c.record.is_not(None))
    return {
        row_id
        for column in (jobs.c.raw_id, jobs.c.job_id)
        for (row_id,) in sql.select_in(connection, query, column, names)
    }


def days_on_nodes(connection: Connection, row_ids: Iterable[int]) -> list[DayOnNode]:
    rows = sql.select_in(connection, select(tallies), tallies.c.job_row, row_ids)
    return [DayOnNode(row_id, node_id, day_s, _decode_tally(data)) for row_id, node_id, day_s, data in rows]


def is_waiting(connection: Connection, node_id: int) -> bool:
    """Whether any of the node's charges or sums are about to change."""
    return any(sql.has_rows(connection, table.c.node_id == node_id) for table in (stale_slots, stale_node_days))


def hand_over(connection: Connection, days: list[DayOnNode], to_row: int, guessed: list[DayOnNode]) -> None:
    """Gives a listed job the charges of its copy's days, where no samples are left to charge anew.

    `guessed` are days for which it was charged though it was not seen. Its time was elsewhere by the node's clock, so
    that energy was nobody's.
    """
    waiting = (sql.equal_to(stale_node_days, node_id=day.node_id, day_s=day.day_s) for day in days)
    if any(sql.has_rows(connection, *conditions) for conditions in waiting):
        return  # The copy's sums are out of date, and it is looked at again once they are not.
    for own, holder in ((guessed, IDLE_HOLDER), (days, to_row)):
        for day in own:
            first_s, last_s = day.tally.use.first_ms // 1000, day.tally.use.last_ms // 1000
            slots = (charges.c.node_id == day.node_id, charges.c.slot_s > first_s - SLOT_S, charges.c.slot_s <= last_s)
            _hand_over_charges(connection, slots, day.job_row, holder)
            key = {"node_id": day.node_id, "day_s": day.day_s}
            if sql.has_rows(connection, *sql.equal_to(node_days, **key), node_days.c.expired < CHARGES_EXPIRED):
                sql.insert_new(connection, stale_node_days, [key])
            elif holder == to_row:
                _hand_over_tally(connection, day, to_row)
    mark_jobs_stale(connection, {to_row, *(day.job_row for day in days)})


def _hand_over_charges(connection: Connection, slots: tuple[ColumnElement[bool], ...], giver: int, taker: int) -> None:
    both = (*slots, charges.c.holder.in_((giver, taker)))
    merged: dict[tuple[int, int], dict[str, Any]] = {}
    # The giver's come last, and with them the use that was seen.
    for row in sorted(
        connection.execute(select(charges).where(*both)).mappings(), key=lambda row: row["holder"] == giver
    ):
        own = dict(row) | {"holder": taker} | ({"use": None, "watched": False} if taker == IDLE_HOLDER else {})
        if before := merged.get((row["slot_s"], row["part"])):
            added = add_charges(
                msgspec.convert([one[name] for name in Charge.__struct_fields__], Charge) for one in (before, own)
            )
            own |= msgspec.structs.asdict(added)
        merged[row["slot_s"], row["part"]] = own
    connection.execute(charges.delete().where(*both))
    sql.insert_rows(connection, charges, list(merged.values()))


def _hand_over_tally(connection: Connection, day: DayOnNode, to_row: int) -> None:
    key, tally = {"node_id": day.node_id, "day_s": day.day_s}, day.tally
    if data := connection.scalar(select(tallies.c.data).where(*sql.equal_to(tallies, job_row=to_row, **key))):
        other = _decode_tally(data)
        tally = NodeTally(
            add_charges([other.charge, tally.charge]), tally.use, tally.steps, other.profile + tally.profile
        )
    sql.delete_rows(connection, tallies, [key | {"job_row": day.job_row}])
    sql.upsert(connection, tallies, [key | {"job_row": to_row, "data": msgspec.msgpack.encode(tally)}])
