"""What a restore takes over from the database that it replaces, and what it counts as lost.

The books go back to the backup. What the world outside has seen must not: who may sign in, what was mailed, which
statements were issued, and what was set in the manager.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec import Struct
from sqlalchemy import Connection, Table, select

from joulebook.store import migrations
from joulebook.store.backup import BACKUP_NOTE, GAP_NOTE, continue_ids
from joulebook.store.events import EXPIRED_NOTE, last_event_id, skip_events
from joulebook.store.journal import RECONCILED_NOTE, RESTORED_NOTE
from joulebook.store.mail import ISSUED_NOTE, Issued, last_issued, note_issued
from joulebook.store.schema import control, messages, site
from joulebook.store.schema.base import notes
from joulebook.store.sql import delete_rows, highest, insert_new, insert_rows, read_note, upsert, write_note
from joulebook.store.tokens import SUSPENDED_S

Row = dict[str, Any]

# The tables of a group refer to one another, so they are taken together or not at all.
_IN_THE_MANAGER = (control.claims, control.journal, control.deferrals)
_CAPS = (control.power_caps, control.power_states)
_MAILED = (messages.outbox, messages.alerts, messages.webhook_calls, messages.kept_reports, site.budget_warnings)
_UNSUBSCRIBED = (messages.unsubscribed,)
_CLOSED = (site.closed_statements,)

_JOBS_NOTE = "jobs_version"
_MAYBE_SENT = "it was waiting when a backup was taken, and may have gone since"
_SAMPLES = (
    "SELECT first_ms, last_ms, samples FROM {0}.batches UNION ALL SELECT first_ms, last_ms, samples FROM {0}.chunks"
)


class Lost(Struct, frozen=True, kw_only=True):
    """What the replaced database had and the restored one lacks. None where that cannot be known."""

    jobs: int | None = None
    samples: int | None = None
    budget_changes: int | None = None
    meter_readings: int | None = None
    closed_statements: int | None = None
    tokens: int | None = None
    unsubscriptions: int | None = None
    power_caps: int | None = None


class Carried(Struct, frozen=True, kw_only=True):
    lost: Lost
    suspended_tokens: int
    knows_mail: bool  # what was sent since the backup
    knows_manager: bool  # what was set there since


class Replaced:
    """Reads what is sound of a database that may be damaged, or of another format. With no connection, nothing is."""

    def __init__(self, connection: sqlite3.Connection | None = None) -> None:
        self._connection = connection
        if (self.number("SELECT max(version_num) <= ? FROM alembic_version", migrations.VERSION)) != 1:
            self._connection = None

    def rows(self, table: Table) -> list[Row] | None:
        with suppress(sqlite3.DatabaseError):
            if self._connection and self._connection.execute(f"PRAGMA integrity_check({table.name})").fetchone() == (
                "ok",
            ):
                cursor = self._connection.execute(f"SELECT * FROM {table.name}")
                names = [column[0] for column in cursor.description]
                return [dict(zip(names, row)) for row in cursor]
        return None

    def number(self, query: str, *values: object) -> int | None:
        with suppress(sqlite3.DatabaseError):
            if self._connection:
                return int(self._connection.execute(query, values).fetchone()[0] or 0)
        return None

    def lacking_in(self, backup: Path) -> dict[str, int | None]:
        """By the names in `Lost`."""
        with suppress(sqlite3.DatabaseError):
            if self._connection:
                self._connection.execute("ATTACH ? AS backup", (f"{backup.as_uri()}?immutable=1",))

        def rows(table: str, columns: str) -> int | None:
            theirs, ours = (f"SELECT {columns} FROM {schema}.{table}" for schema in ("main", "backup"))
            return self.number(f"SELECT count(*) FROM ({theirs} EXCEPT {ours})")

        # Those that have expired since are in the backup alone, and make up for none.
        later, earlier = _SAMPLES.format("main"), _SAMPLES.format("backup")
        shared = f"SELECT total(samples) FROM ({earlier}) WHERE last_ms >= (SELECT min(first_ms) FROM ({later}))"
        return {
            "jobs": rows("jobs", "cluster, job_id, submit_ms"),
            "samples": self.number(f"SELECT max(0, total(samples) - ({shared})) FROM ({later})"),
            "budget_changes": rows("budget_changes", "data"),
            "meter_readings": rows("facility_readings", "meter, start_s, end_s, energy_j"),
        }


@contextmanager
def read_replaced(path: Path | None) -> Iterator[Replaced]:
    """With its log, and without changing either."""
    if path is None or not path.exists() or not path.stat().st_size:
        yield Replaced()
        return
    how = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
    with closing(sqlite3.connect(f"{path.as_uri()}?{how}", uri=True)) as connection:
        yield Replaced(connection)


def carry_over(
    connection: Connection, replaced: Replaced, lacking: dict[str, int | None], due: Issued, now_s: float
) -> Carried:
    """Into the backup's copy. `due` is the last period whose reports the watcher would have mailed by now."""
    later_notes = {row["name"]: row["value"] for row in replaced.rows(notes) or ()}
    secrets = [row["secret"] for row in replaced.rows(messages.link_secret) or ()]
    is_same_site = secrets == [connection.scalar(select(messages.link_secret.c.secret))]
    last_event = max(replaced.number("SELECT max(id) FROM events") or 0, int(later_notes.get(EXPIRED_NOTE, 0)))
    jobs_version = int(read_note(connection, _JOBS_NOTE) or 0)
    # One that a watcher has made afresh, or that came back with a machine's snapshot, has not seen what followed.
    is_later = (
        is_same_site
        and replaced.rows(notes) is not None
        and BACKUP_NOTE not in later_notes
        and int(later_notes.get(_JOBS_NOTE, 0)) >= jobs_version
        and (replaced.number("SELECT max(id) FROM tokens") or 0) >= (highest(connection, site.tokens.c.id) or 0)
    )

    def take(tables: tuple[Table, ...]) -> bool:
        found = [replaced.rows(table) for table in tables] if is_later else [None]
        if None in found:
            return False
        for table, rows in zip(tables, found):
            connection.execute(table.delete())
            insert_rows(connection, table, rows or [])
        return True

    def take_notes(*starts: str) -> None:
        taken = [{"name": name, "value": value} for name, value in later_notes.items() if name.startswith(starts)]
        upsert(connection, notes, taken)

    knows_manager, knows_mail = take(_IN_THE_MANAGER), take(_MAILED)
    known = {"power_caps": take(_CAPS), "unsubscriptions": take(_UNSUBSCRIBED)}
    if not known["unsubscriptions"]:
        insert_new(connection, messages.unsubscribed, replaced.rows(messages.unsubscribed) or [])
    known["closed_statements"] = take(_CLOSED)
    if knows_manager:
        take_notes(RESTORED_NOTE, RECONCILED_NOTE)
    else:
        upsert(connection, control.claims, [] if is_same_site else replaced.rows(control.claims) or [])
        write_note(connection, RESTORED_NOTE, repr(now_s))
    if knows_mail:
        take_notes(ISSUED_NOTE)
    else:
        _mail_nothing_twice(connection, due, now_s)
    if is_later:
        take_notes(_JOBS_NOTE)
    later_tokens = replaced.rows(site.tokens)
    known["tokens"] = is_later and later_tokens is not None
    suspended = _carry_tokens(connection, later_tokens or [], known["tokens"], is_same_site)
    knows_events = is_later and replaced.number("SELECT max(id) FROM events") is not None
    last_event = max(last_event, last_event_id(connection), 0 if knows_events else _beyond_any_id(now_s))
    skip_events(connection, last_event + 1)
    connection.execute(site.sessions.delete())
    connection.execute(control.verdicts.delete())
    if backed_up_s := read_note(connection, BACKUP_NOTE):
        write_note(connection, GAP_NOTE, f"{backed_up_s} {now_s}")
    delete_rows(connection, notes, [{"name": BACKUP_NOTE}])
    continue_ids(connection)
    lost = Lost(**(lacking if is_later else {}), **{name: 0 for name, is_known in known.items() if is_known})
    return Carried(lost=lost, suspended_tokens=suspended, knows_mail=knows_mail, knows_manager=knows_manager)


def _carry_tokens(connection: Connection, later: list[Row], is_trusted: bool, is_same_site: bool) -> int:
    """A token works on only if a database that would know of its revocation vouches for it."""
    own = {row["sha256"]: dict(row) for row in connection.execute(select(site.tokens)).mappings()}
    vouched = {row["sha256"] for row in later if is_trusted or not (is_same_site or row["sha256"] in own)}
    merged = {row["sha256"]: dict.fromkeys(site.tokens.c.keys()) | row for row in later}
    ids = {row["id"] for row in later}
    last_id = max([0, *ids, *(row["id"] for row in own.values())])
    for digest, row in own.items():
        if digest not in merged:
            last_id += row["id"] in ids
            merged[digest] = row | ({"id": last_id} if row["id"] in ids else {})
        elif row["revoked_s"] not in (None, SUSPENDED_S):
            merged[digest]["revoked_s"] = row["revoked_s"]
    for digest, row in merged.items():
        if digest not in vouched and row["revoked_s"] is None:
            row["revoked_s"] = SUSPENDED_S
    connection.execute(site.tokens.delete())
    insert_rows(connection, site.tokens, list(merged.values()))
    return sum(row["revoked_s"] == SUSPENDED_S for row in merged.values())


def _mail_nothing_twice(connection: Connection, due: Issued, now_s: float) -> None:
    outbox = messages.outbox
    connection.execute(
        outbox.update().where(outbox.c.due_s.is_not(None)).values(due_s=None, content=None, problem=_MAYBE_SENT)
    )
    connection.execute(messages.webhook_calls.delete())
    if (last := last_issued(connection)) is None or last.period.until_s <= due.period.until_s:
        note_issued(connection, due)
    # Ids follow on from the highest, and a webhook's receiver drops a call whose id it has seen.
    spacer = {"attempt": "", "job_row": 0, "kind": "", "raised_s": int(now_s)}
    insert_new(connection, messages.alerts, [spacer | {"id": _beyond_any_id(now_s)}])


def _beyond_any_id(now_s: float) -> int:
    """No site has a thousand events a second, so this also passes the ids that followed an earlier restore."""
    return int(now_s * 1000)
