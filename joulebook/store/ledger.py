"""Keeps the 15-minute books and their charges."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import asdict
from sqlalchemy import Connection, bindparam, exists, literal_column, select, true

from joulebook.analyzer.attribution.calibration import LoadTable
from joulebook.core.jobs import JobKey
from joulebook.core.ledger import IDLE, SYSTEM, Charge, Entry, Holder, SlotBook, StepUse, Use
from joulebook.core.units import SLOT_MS, SLOT_S
from joulebook.store import sql
from joulebook.store.partitions import make_room
from joulebook.store.schema.ledger import (
    BOOK_SUMS,
    IDLE_HOLDER,
    SYSTEM_HOLDER,
    WHOLE_SLOT,
    books,
    charges,
    stale_node_days,
    stale_slots,
)
from joulebook.store.schema.samples import nodes

decode_loads = msgspec.msgpack.Decoder(LoadTable).decode
_decode_use = msgspec.msgpack.Decoder(tuple[Use, tuple[StepUse, ...]]).decode

_UNHELD: dict[Holder, int] = {IDLE: IDLE_HOLDER, SYSTEM: SYSTEM_HOLDER}
UNHELD_BY_ID = {row_id: holder for holder, row_id in _UNHELD.items()}
# A stored entry comes with its job's row id, and this stands in for the key.
_A_JOB = JobKey(None, "", None)
_MAX_SLOT_MJ = 1_000_000 * SLOT_MS
_MAX_USED_MS = 1_000_000 * SLOT_MS
# Spelled as in its index, which is otherwise not used.
IN_PARTS = books.c.part > literal_column("0")
_SLOTS = select(books.c.node_id, books.c.slot_s, books.c.reach_ms)  # as in `stale_slots`


class Booking(NamedTuple):
    """A slot worked out anew, or a part to add to it."""

    node_id: int
    slot_s: int
    day_s: int
    book: SlotBook | None  # None where no interval falls in it any more
    loads: LoadTable
    reach_ms: int
    part: int = WHOLE_SLOT
    basis: int | None = None
    original: bytes | None = None


class StoredBook(NamedTuple):
    book: SlotBook
    holders: list[int]  # the row id of each entry's holder
    loads: LoadTable


class SlotRange(NamedTuple):
    node: str
    since_s: float
    until_s: float
    unless_watched: int | None = None  # passes over the slots in which this job was in every sample


def storable(book: SlotBook) -> SlotBook:
    """Raises OverflowError for figures that no node has, and whose sums would not fit in 64 bits."""
    if book.metered_mj + book.modelled_mj > _MAX_SLOT_MJ:
        raise OverflowError("a meter or the node's size gives over a megawatt")
    for entry in book.entries:
        if use := entry.use:
            counted_ms = (use.cpu_ms, use.system_ms, use.gpu_busy_ms, *(step.cpu_ms for step in entry.steps))
            if use.frozen_ms > use.covered_ms + SLOT_MS or max(filter(None, counted_ms), default=0) > _MAX_USED_MS:
                raise OverflowError("a job's counter leaps by more than any node can do")
            msgspec.msgpack.encode((use, entry.steps))
    return book


def save_bookings(connection: Connection, bookings: Sequence[Booking], job_ids: Mapping[JobKey, int]) -> None:
    replaced = [{"node_id": one.node_id, "slot_s": one.slot_s} for one in bookings if one.part == WHOLE_SLOT]
    for table in (books, charges, stale_slots):
        sql.delete_rows(connection, table, replaced)
    book_rows: list[dict[str, Any]] = []
    charge_rows: list[dict[str, Any]] = []
    for booking in bookings:
        if (book := booking.book) is not None:
            key = {"node_id": booking.node_id, "slot_s": booking.slot_s, "part": booking.part}
            sums = {name: getattr(book, name) for name in BOOK_SUMS}
            origin = {"reach_ms": booking.reach_ms, "basis": booking.basis, "original": booking.original}
            book_rows.append(key | sums | origin | {"loads": msgspec.msgpack.encode(booking.loads)})
            charge_rows += [key | _charge_row(entry, book, job_ids) for entry in book.entries]
    for table, rows in ((books, book_rows), (charges, charge_rows)):
        make_room(connection, table, (row["slot_s"] for row in rows))
        sql.insert_rows(connection, table, rows)
    days = {(booking.node_id, booking.day_s) for booking in bookings}
    sql.insert_new(connection, stale_node_days, [{"node_id": node_id, "day_s": day_s} for node_id, day_s in days])


def read_books(
    connection: Connection, node_id: int, node: tuple[str, str], since_s: int, until_s: int
) -> list[StoredBook]:
    def of(table: Any, *columns: Any) -> Any:
        own = (table.c.node_id == node_id, sql.during(table.c.slot_s, since_s, until_s))
        return connection.execute(select(table.c.slot_s, *columns).where(*own).order_by(table.c.slot_s)).all()

    rows = of(charges, charges.c.holder, charges.c.use, *(charges.c[name] for name in Charge.__struct_fields__))
    by_slot = {slot_s: list(own) for slot_s, own in groupby(rows, key=lambda row: row[0])}
    rows = of(books, books.c.loads, *(books.c[name] for name in BOOK_SUMS))
    parts = {slot_s: list(own) for slot_s, own in groupby(rows, key=lambda row: row[0])}
    found = []
    for slot_s in sorted(by_slot.keys() | parts.keys()):
        # Charges without a book are a fault, which an audit has to see.
        own_parts = parts.get(slot_s, [])
        figures = [sum([part[column] for part in own_parts]) for column in range(2, 2 + len(BOOK_SUMS))]
        loads = max((part[1] for part in own_parts), key=len, default=None)  # Only a whole slot has any.
        own = by_slot.get(slot_s, [])
        entries = tuple([_entry(row) for row in own])
        book = SlotBook(
            cluster=node[0] or None, node=node[1], slot_s=slot_s, entries=entries, **dict(zip(BOOK_SUMS, figures))
        )
        found.append(StoredBook(book, [row[1] for row in own], decode_loads(loads) if loads else {}))
    return found


def read_origin(connection: Connection, node_id: int, slot_s: int) -> tuple[int | None, bytes | None]:
    """The slot's `basis` and `original`."""
    own = (books.c.node_id == node_id, books.c.slot_s == slot_s)
    basis, original = connection.execute(select(books.c.basis, books.c.original).where(*own).limit(1)).one()
    return basis, original


def booked_slots(connection: Connection, node_id: int, since_s: int, until_s: int) -> list[tuple[int, int]]:
    """Each with its reach, in order."""
    query = _SLOTS.where(books.c.node_id == node_id, sql.during(books.c.slot_s, since_s, until_s))
    return sorted({(slot_s, reach_ms) for _, slot_s, reach_ms in connection.execute(query)})


def slot_reaches(
    connection: Connection, node_ids: Iterable[int], since_s: int, until_s: int
) -> dict[tuple[int, int], int]:
    """By node and slot, for the books that needed more than the neighbouring samples."""
    query = _SLOTS.where(books.c.slot_s.between(since_s, until_s), books.c.reach_ms > 0)
    rows = sql.select_in(connection, query, books.c.node_id, node_ids)
    return {(node_id, slot_s): reach_ms for node_id, slot_s, reach_ms in rows}


def read_stale_slots(
    connection: Connection, most: int | None, node_id: int | None = None
) -> Iterator[tuple[int, int, int]]:
    """Node, slot and reach."""
    query = select(stale_slots).where(*sql.equal_to(stale_slots, node_id=node_id)).limit(most)
    return iter(connection.execute(query).all())


def slots_in_parts(connection: Connection, node_id: int) -> set[int]:
    """Their meters have yet to be reconciled over the whole slot."""
    return set(connection.scalars(select(books.c.slot_s).where(books.c.node_id == node_id, IN_PARTS)))


def forget_stale_slots(connection: Connection, slots: Iterable[tuple[int, int]]) -> None:
    sql.delete_rows(connection, stale_slots, [{"node_id": node_id, "slot_s": slot_s} for node_id, slot_s in slots])


def mark_slots_stale(connection: Connection, ranges: Sequence[SlotRange]) -> None:
    if not ranges:
        return
    watched = exists().where(
        charges.c.node_id == books.c.node_id,
        charges.c.slot_s == books.c.slot_s,
        charges.c.holder == bindparam("job"),
        charges.c.watched == true(),
    )
    wanted = (nodes.c.name == bindparam("name"), books.c.slot_s.between(bindparam("since"), bindparam("until")))
    slots = _SLOTS.join(nodes, nodes.c.id == books.c.node_id).where(*wanted, ~watched)
    parameters = [
        {
            "name": one.node,
            "since": int(one.since_s // SLOT_S * SLOT_S),
            "until": math.ceil(one.until_s),
            "job": one.unless_watched or 0,
        }
        for one in ranges
    ]
    sql.insert_selected(connection, stale_slots, slots, parameters)


def mark_period_stale(
    connection: Connection, since_s: int, until_s: int, node_ids: Iterable[int] | None = None
) -> None:
    """Every slot that starts in that time, on these nodes or on all."""
    slots = _SLOTS.where(sql.during(books.c.slot_s, since_s, until_s))
    for own in [true()] if node_ids is None else map(books.c.node_id.in_, sql.in_groups(node_ids)):
        sql.insert_selected(connection, stale_slots, slots.where(own))


def mark_slots_in_parts_stale(connection: Connection, before_s: int) -> None:
    """Those that start before that time and were never completed, because their node fell silent."""
    sql.insert_selected(connection, stale_slots, _SLOTS.where(books.c.slot_s < before_s, IN_PARTS))


def _charge_row(entry: Entry, book: SlotBook, job_ids: Mapping[JobKey, int]) -> dict[str, Any]:
    use = entry.use
    return asdict(entry.charge) | {
        "holder": job_ids[entry.holder] if isinstance(entry.holder, JobKey) else _UNHELD[entry.holder],
        "watched": use is not None and use.sampled_ms >= book.covered_ms,
        "use": use and msgspec.msgpack.encode((use, entry.steps)),
    }


def _entry(row: Sequence[Any]) -> Entry:
    _, holder, use, *figures = row
    if use is None:
        return Entry(UNHELD_BY_ID.get(holder, _A_JOB), Charge(*figures))
    return Entry(_A_JOB, Charge(*figures), *_decode_use(use))
