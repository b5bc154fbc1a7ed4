"""Gives one job's charges to another holder, without charging their slots anew."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Connection, select

from joulebook.analyzer.attribution.draws import add_charges
from joulebook.analyzer.attribution.tally import NodeTally
from joulebook.core.ledger import Charge
from joulebook.core.units import SLOT_S
from joulebook.store import sql
from joulebook.store.schema.ledger import (
    CHARGES_EXPIRED,
    IDLE_HOLDER,
    charges,
    node_days,
    stale_node_days,
    tallies,
)

_decode_tally = msgspec.msgpack.Decoder(NodeTally).decode


class DayOnNode(NamedTuple):
    job_row: int
    node_id: int
    day_s: int
    tally: NodeTally


def days_on_nodes(connection: Connection, row_ids: Iterable[int]) -> list[DayOnNode]:
    rows = sql.select_in(connection, select(tallies), tallies.c.job_row, row_ids)
    return [DayOnNode(row_id, node_id, day_s, _decode_tally(data)) for row_id, node_id, day_s, data in rows]


def hand_over_day(connection: Connection, day: DayOnNode, holder: int) -> None:
    first_s, last_s = day.tally.use.first_ms // 1000, day.tally.use.last_ms // 1000
    slots = (charges.c.node_id == day.node_id, charges.c.slot_s > first_s - SLOT_S, charges.c.slot_s <= last_s)
    _hand_over_charges(connection, slots, day.job_row, holder)
    key = {"node_id": day.node_id, "day_s": day.day_s}
    if sql.has_rows(connection, *sql.equal_to(node_days, **key), node_days.c.expired < CHARGES_EXPIRED):
        sql.insert_new(connection, stale_node_days, [key])
    elif holder != IDLE_HOLDER:
        _hand_over_tally(connection, day, holder)


def hand_over_rows(connection: Connection, into: Mapping[int, int]) -> None:
    """From rows that are about to be dropped, each to the row that holds the same job."""
    charged = {day.job_row for day in days_on_nodes(connection, into.values())}
    for day in days_on_nodes(connection, into):
        # Where the job has charges of its own, what its copy paid without being seen was nobody's.
        is_guessed = day.tally.use.cpu_counter_ms is None and into[day.job_row] in charged
        hand_over_day(connection, day, IDLE_HOLDER if is_guessed else into[day.job_row])
    sql.change_in(connection, tallies.delete(), tallies.c.job_row, into)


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
