"""A log of job and alert events, whose ids only rise."""

import time
from collections.abc import Iterable

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, func, select

from joulebook.core.units import DAY_S
from joulebook.store.accounts import Visibility, visible
from joulebook.store.schema.messages import events
from joulebook.store.sql import fields_of, highest, insert_rows, read_note, write_note

KEPT_S = 7 * DAY_S
_EXPIRED_AT_A_TIME = 20_000
EXPIRED_NOTE = "events_expired_up_to"

# The kind, the user, the account and the data.
NewEvent = tuple[str, str | None, str | None, object]


class Event(Struct, frozen=True, gc=False):
    id: int
    time_s: int
    kind: str
    user: str | None
    account: str | None
    data: bytes  # JSON


def add_event(connection: Connection, kind: str, user: str | None, account: str | None, data: object) -> None:
    """`data` is a record or a dictionary. An event with no user and no account is for administrators alone."""
    add_events(connection, [(kind, user, account, data)])


def add_events(connection: Connection, new: Iterable[NewEvent]) -> None:
    now_s = int(time.time())
    rows = [
        {"time_s": now_s, "kind": kind, "user": user, "account": account, "data": msgspec.json.encode(data)}
        for kind, user, account, data in new
    ]
    insert_rows(connection, events, rows)


def read_events(connection: Connection, visibility: Visibility, after_id: int, most: int) -> list[Event]:
    query = fields_of(events, Event.__struct_fields__)
    query = query.where(events.c.id > after_id, visible(visibility, events)).order_by(events.c.id).limit(most)
    return [Event(*row) for row in connection.execute(query)]


def last_event_id(connection: Connection) -> int:
    """0 before the first."""
    return highest(connection, events.c.id) or last_expired_id(connection)


def last_expired_id(connection: Connection) -> int:
    return int(read_note(connection, EXPIRED_NOTE) or 0)


def skip_events(connection: Connection, last_id: int) -> None:
    """Forgets them all, so that whoever resumes from an id below this one is told of a gap."""
    connection.execute(events.delete())
    write_note(connection, EXPIRED_NOTE, str(last_id))


def expire_events(connection: Connection, now_s: float) -> int:
    """Removes some of the oldest, and returns how many."""
    old = select(events.c.id).where(events.c.time_s < int(now_s) - KEPT_S).order_by(events.c.time_s)
    last_id = connection.scalar(select(func.max(old.limit(_EXPIRED_AT_A_TIME).subquery().c.id)))
    if last_id is None:
        return 0
    write_note(connection, EXPIRED_NOTE, str(last_id))
    return connection.execute(events.delete().where(events.c.id <= last_id)).rowcount
