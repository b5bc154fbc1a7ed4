"""What a restore takes over from the database that it replaces, and what it counts as lost.

The books go back to the backup. What the world outside has seen must not: who may sign in, what was mailed, which
statements were issued, and what was set in the manager. Nor must the site's past, which no manager tells twice.
"""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec import Struct
from sqlalchemy import Connection, Table, select

from joulebook.core.grouping import gathered
from joulebook.core.units import HOUR_S
from joulebook.core.zones import Days, site_zone
from joulebook.store import history, job_places, jobs, migrations, nodes, rollups, summaries
from joulebook.store.backup import BACKUP_NOTE, GAP_NOTE, continue_ids
from joulebook.store.cluster_names import PLACE_NOTE
from joulebook.store.events import EXPIRED_NOTE, last_event_id, skip_events
from joulebook.store.history import FORGOTTEN_NOTE, Span, without
from joulebook.store.journal import RECONCILED_NOTE, RESTORED_NOTE
from joulebook.store.mail import ISSUED_NOTE, Issued, last_issued, note_issued
from joulebook.store.schema import control, messages, samples, site
from joulebook.store.schema.base import notes
from joulebook.store.schema.history import account_places, boot_spans, followed_spans, former_nodes, off_spans
from joulebook.store.schema.jobs import OPEN_END_S
from joulebook.store.sql import delete_rows, highest, insert_new, insert_rows, read_note, upsert, write_note
from joulebook.store.tokens import SUSPENDED_S

Row = dict[str, Any]

# The tables of a group refer to one another, so they are taken together or not at all.
_IN_THE_MANAGER = (control.claims, control.journal, control.deferrals)
_CAPS = (control.power_caps, control.power_states)
_MAILED = (messages.outbox, messages.alerts, messages.webhook_calls, messages.kept_reports, site.budget_warnings)
_UNSUBSCRIBED = (messages.unsubscribed,)
_CLOSED = (site.closed_statements,)
_TREE = (site.associations, site.coordinators, account_places)
_PAST = (*_TREE, samples.listed_nodes, former_nodes, control.powered_down, off_spans)
TAKEN = (*_IN_THE_MANAGER, *_CAPS, *_MAILED, *_UNSUBSCRIBED, *_CLOSED, *_PAST)
MERGED = (notes, site.tokens, followed_spans, boot_spans)
EMPTIED = (site.sessions, control.verdicts)
# A test holds every other table to a list of those that go back to the backup.

_JOBS_NOTE = "jobs_version"
_MAYBE_SENT = "it was waiting when a backup was taken, and may have gone since"
_SAMPLES = (
    "SELECT first_ms, last_ms, samples FROM {0}.batches UNION ALL SELECT first_ms, last_ms, samples FROM {0}.chunks"
)
# The cluster and the first and last hour of the jobs that the backup lacks, or has without their ends.
_RUNS = "SELECT cluster, job_id, first_s, last_s FROM {0}.jobs WHERE record IS NOT NULL AND state IS NOT 'PENDING'"
_LOST_HOURS = (
    f"SELECT DISTINCT cluster, first_s / {HOUR_S}, last_s / {HOUR_S} "
    f"FROM ({_RUNS.format('main')} EXCEPT {_RUNS.format('backup')}) WHERE first_s <= last_s"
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
    forgotten: Span | None  # the time whose changes to the tree and the nodes are lost


class Replaced:
    """Reads what is sound of a database that may be damaged, or of another format. With no connection, nothing is."""

    def __init__(self, connection: sqlite3.Connection | None = None) -> None:
        self._connection = connection
        self.lacking: dict[str, int | None] = {}  # in the backup, by the names in `Lost`
        self.lost_hours: list[tuple[str, int, int]] | None = None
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

    def compare_with(self, backup: Path) -> None:
        """Before the backup's copy is changed."""
        with suppress(sqlite3.DatabaseError):
            if self._connection:
                self._connection.execute("ATTACH ? AS backup", (f"{backup.as_uri()}?immutable=1",))
                self.lost_hours = self._connection.execute(_LOST_HOURS).fetchall()

        def rows(table: str, columns: str) -> int | None:
            theirs, ours = (f"SELECT {columns} FROM {schema}.{table}" for schema in ("main", "backup"))
            return self.number(f"SELECT count(*) FROM ({theirs} EXCEPT {ours})")

        # Those that have expired since are in the backup alone, and make up for none.
        later, earlier = _SAMPLES.format("main"), _SAMPLES.format("backup")
        shared = f"SELECT total(samples) FROM ({earlier}) WHERE last_ms >= (SELECT min(first_ms) FROM ({later}))"
        self.lacking = {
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


def carry_over(connection: Connection, replaced: Replaced, due: Issued, now_s: float) -> Carried:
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
        return is_later and _take(connection, replaced, tables)

    def take_notes(*starts: str) -> None:
        _take_notes(connection, later_notes, *starts)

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
    for table in EMPTIED:
        connection.execute(table.delete())
    forgotten = _carry_the_past(connection, replaced if is_later else Replaced(), later_notes, int(now_s))
    if backed_up_s := read_note(connection, BACKUP_NOTE):
        write_note(connection, GAP_NOTE, f"{backed_up_s} {now_s}")
    delete_rows(connection, notes, [{"name": BACKUP_NOTE}])
    continue_ids(connection)
    lost = Lost(**(replaced.lacking if is_later else {}), **{name: 0 for name, is_known in known.items() if is_known})
    return Carried(
        lost=lost, suspended_tokens=suspended, knows_mail=knows_mail, knows_manager=knows_manager, forgotten=forgotten
    )


def _take(connection: Connection, replaced: Replaced, tables: Sequence[Table]) -> bool:
    found = [replaced.rows(table) for table in tables]
    if None in found:
        return False
    for table, rows in zip(tables, found):
        connection.execute(table.delete())
        insert_rows(connection, table, rows or [])
    return True


def _take_notes(connection: Connection, later_notes: dict[str, str], *starts: str) -> None:
    taken = [{"name": name, "value": value} for name, value in later_notes.items() if name.startswith(starts)]
    upsert(connection, notes, taken)


def _carry_the_past(connection: Connection, replaced: Replaced, later_notes: dict[str, str], now_s: int) -> Span | None:
    """Marks what it bears on as stale. Returns the time of which it is lost."""
    since_s = int(read_note(connection, BACKUP_NOTE) or highest(connection, followed_spans.c.until_s) or now_s)
    zone = read_note(connection, rollups.ZONE_NOTE) or later_notes.get(rollups.ZONE_NOTE, "UTC")
    days = Days(site_zone(zone))
    changed = [*_carry_followed(connection, replaced, days, now_s), *_carry_boots(connection, replaced)]
    had_nodes = bool(nodes.listed_spans(connection, None))
    before = {table: set(connection.execute(select(table))) for table in (former_nodes, off_spans)}
    # One that was itself restored blindly, from an earlier backup, knows less of that time than this backup.
    blind = without(history.decode_spans(later_notes.get(FORGOTTEN_NOTE)), history.forgotten(connection))
    is_taken = all(first_s >= since_s for first_s, _ in blind) and _take(connection, replaced, _PAST)
    if is_taken:
        _take_notes(connection, later_notes, FORGOTTEN_NOTE, nodes.LISTED_NOTE)
        nodes.note_new_hardware(connection)
        former, off = (rows ^ set(connection.execute(select(table))) for table, rows in before.items())
        changed += ((row.since_s, min(row.until_s, now_s)) for row in off)
        is_first = not had_nodes and bool(nodes.listed_spans(connection, None))
        if is_first:  # A first list holds for earlier time too, and so does a new node's size.
            summaries.mark_summaries_stale(connection, -OPEN_END_S, OPEN_END_S)
        resized = gathered((row.name, (row.until_s if row.info else 0, OPEN_END_S)) for row in former)
        jobs.mark_jobs_stale(connection, job_places.rows_on(connection, resized))
        if former or is_first:
            rollups.mark_days_stale(connection, -OPEN_END_S, OPEN_END_S)
            changed += history.followed(connection, None)
    if days_s := {day[0] for span in set(changed) if span[0] < span[1] for day in days.split(*span)}:
        rollups.add_stale_days(connection, days_s)
        write_note(connection, rollups.ZONE_NOTE, zone)
    if is_taken or not had_nodes or since_s >= now_s:
        return None
    history.add_forgotten(connection, (since_s, now_s))
    return since_s, now_s


def _carry_followed(connection: Connection, replaced: Replaced, days: Days, now_s: int) -> Iterator[Span]:
    """Yields what is new. A day that has lost a job counts as followed only once the manager has listed it again."""
    if replaced.lost_hours != []:
        for name, place in connection.execute(select(notes).where(notes.c.name.startswith(PLACE_NOTE))).all():
            # As in a first look back, the time counts from the first end that the manager still has.
            write_note(connection, name, json.dumps(json.loads(place) | {"known_since_s": now_s}))
    if replaced.lost_hours is None:
        return
    lost = {
        (cluster, days.around(day[0]))
        for cluster, first_h, last_h in replaced.lost_hours
        for day in days.split(first_h * HOUR_S, min((last_h + 1) * HOUR_S, now_s))
    }
    holes = gathered(lost)
    for row in replaced.rows(followed_spans) or ():
        for span in without([(row["since_s"], row["until_s"])], holes.get(row["cluster"], ())):
            yield from history.add_followed(connection, row["cluster"], *span)


def _carry_boots(connection: Connection, replaced: Replaced) -> list[Span]:
    """Else a node would pass for off from the backup until its next boot. Returns the new spans between boots."""
    own = {(row.cluster, row.name): row.id for row in connection.execute(select(samples.nodes))}
    ids = {row["id"]: own.get((row["cluster"], row["name"])) for row in replaced.rows(samples.nodes) or ()}
    last_s = {(row.node_id, row.boot_id): row.last_s for row in connection.execute(select(boot_spans))}
    later = [
        row | {"node_id": node_id}
        for row in replaced.rows(boot_spans) or ()
        if (node_id := ids.get(row["node_id"])) and row["last_s"] > last_s.get((node_id, row["boot_id"]), 0)
    ]
    upsert(connection, boot_spans, later)
    return [(row["off_since_s"], row["booted_s"]) for row in later if row["off_since_s"]]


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
