"""Keeps the outbox, each period's reports, and who has asked for no mail."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec
import zstandard
from msgspec import Struct
from sqlalchemy import ColumnElement, Connection, select

from joulebook.core.jobs import JobQuery
from joulebook.reports.mail.records import Period, UserReport
from joulebook.store import sql
from joulebook.store.outdated import count_stale_days
from joulebook.store.schema.jobs import jobs, stale_jobs
from joulebook.store.schema.messages import kept_reports, link_secret, outbox, unsubscribed
from joulebook.store.summaries import StoredReport, job_conditions, read_reports

ISSUED_NOTE = "reports_issued"
UNDER_WAY = "it is being sent"  # the problem of a mail whose attempt has no outcome yet


class Issued(Struct, frozen=True):
    """How far the schedule has come."""

    period: Period
    is_whole: bool  # False while its reports are being made


class Waiting(NamedTuple):
    key: str
    recipient: str
    created_s: int
    content: bytes
    attempts: int
    problem: str | None


def add_mail(connection: Connection, key: str, recipient: str, content: bytes, now_s: int) -> bool:
    """False if the key was used before."""
    row = {"key": key, "recipient": recipient, "content": content, "created_s": now_s, "due_s": now_s, "attempts": 0}
    return connection.execute(sql.ignoring_insert(connection.dialect.name, outbox), row).rowcount > 0


def due_keys(connection: Connection, now_s: float) -> list[str]:
    query = select(outbox.c.key).where(outbox.c.due_s <= now_s).order_by(outbox.c.due_s, outbox.c.key)
    return list(connection.scalars(query))


def waiting_mail(connection: Connection, key: str) -> Waiting | None:
    query = sql.fields_of(outbox, Waiting._fields).where(outbox.c.key == key, outbox.c.due_s.is_not(None))
    row = connection.execute(query).first()
    return None if row is None else Waiting(*row)


def mark_under_way(connection: Connection, key: str, is_under_way: bool = True) -> bool:
    """False if the mail waits no longer."""
    update = outbox.update().where(outbox.c.key == key, outbox.c.due_s.is_not(None))
    return connection.execute(update.values(problem=UNDER_WAY if is_under_way else None)).rowcount > 0


def mark_sent(connection: Connection, key: str, now_s: int) -> None:
    _note_attempt(connection, key, sent_s=now_s, due_s=None, content=None, problem=None)


def mark_deferred(connection: Connection, key: str, due_s: int, problem: str) -> None:
    _note_attempt(connection, key, due_s=due_s, problem=problem)


def mark_given_up(connection: Connection, key: str, problem: str | None) -> None:
    """`problem` is None for a mail that was no longer wanted."""
    _note_attempt(connection, key, due_s=None, content=None, problem=problem)


def _note_attempt(connection: Connection, key: str, **values: object) -> None:
    # A watcher that has lost its turn may have noted meanwhile that the mail went.
    update = outbox.update().where(outbox.c.key == key, outbox.c.sent_s.is_(None))
    connection.execute(update.values(attempts=outbox.c.attempts + 1, **values))


def read_link_secret(connection: Connection) -> bytes:
    return bytes.fromhex(connection.execute(select(link_secret.c.secret)).scalar_one())


def is_unsubscribed(connection: Connection, recipient: str, topic: str) -> bool:
    return sql.has_rows(connection, unsubscribed.c.recipient == recipient, unsubscribed.c.topic == topic)


def set_subscribed(connection: Connection, recipient: str, topic: str, subscribed: bool, now_s: int) -> None:
    if subscribed:
        sql.delete_rows(connection, unsubscribed, [{"recipient": recipient, "topic": topic}])
    else:
        sql.insert_new(connection, unsubscribed, [{"recipient": recipient, "topic": topic, "since_s": now_s}])


def recipients_sent(connection: Connection, keys: Iterable[str]) -> list[str]:
    query = select(outbox.c.recipient).where(outbox.c.sent_s.is_not(None))
    return [name for (name,) in sql.select_in(connection, query, outbox.c.key, keys)]


def recipients_given_up(connection: Connection, since_s: int, until_s: int) -> list[str]:
    """Of the mails that were written in that time."""
    failed = (outbox.c.due_s.is_(None), outbox.c.sent_s.is_(None), outbox.c.problem.is_not(None))
    query = select(outbox.c.recipient).where(*failed, outbox.c.created_s.between(since_s, until_s - 1))
    return sorted(connection.scalars(query.distinct()))


def keep_report(connection: Connection, report: UserReport) -> None:
    """The first of a user and a period stays, since it is the one that was sent."""
    data = zstandard.compress(msgspec.msgpack.encode(report))
    row = {"user": report.user, "since_s": report.period.since_s, "until_s": report.period.until_s, "data": data}
    sql.insert_new(connection, kept_reports, [row])


def kept_periods(connection: Connection, user: str | None = None) -> list[Period]:
    """Those for which this user, or anyone, has a report. The latest first."""
    edges = (kept_reports.c.since_s, kept_reports.c.until_s)
    query = select(*edges).distinct().where(*sql.equal_to(kept_reports, user=user))
    return [Period(*row) for row in connection.execute(query.order_by(edges[1].desc(), edges[0].desc()))]


def kept_users(connection: Connection, period: Period) -> list[str]:
    return sorted(connection.scalars(select(kept_reports.c.user).where(*_is_of(period))))


def kept_report(connection: Connection, user: str, period: Period) -> UserReport | None:
    data = connection.scalar(select(kept_reports.c.data).where(kept_reports.c.user == user, *_is_of(period)))
    return None if data is None else msgspec.msgpack.decode(zstandard.decompress(data), type=UserReport)


def _is_of(period: Period) -> tuple[ColumnElement[bool], ...]:
    return kept_reports.c.since_s == period.since_s, kept_reports.c.until_s == period.until_s


def last_issued(connection: Connection) -> Issued | None:
    note = sql.read_note(connection, ISSUED_NOTE)
    return None if note is None else msgspec.json.decode(note, type=Issued)


def note_issued(connection: Connection, issued: Issued) -> None:
    sql.write_note(connection, ISSUED_NOTE, msgspec.json.encode(issued).decode())


def users_between(connection: Connection, since_s: int, until_s: int) -> list[str | None]:
    """At least those who ran a job in that time. None stands for jobs whose user is unknown."""
    query = select(jobs.c.user).where(*job_conditions(JobQuery(since_s=since_s, until_s=until_s))).distinct()
    return sorted(connection.scalars(query), key=lambda user: user or "")


def jobs_of(connection: Connection, user: str | None, since_s: int, until_s: int) -> Iterator[StoredReport]:
    return read_reports(connection, JobQuery(since_s=since_s, until_s=until_s), jobs.c.user == user)


def awaits_totals(connection: Connection, period: Period) -> bool:
    """Whether a job that ended in the period has yet to be summed up, or the books to follow the settings."""
    if count_stale_days(connection):
        return True
    ended = jobs.c.last_s.between(period.since_s, period.until_s)
    return sql.has_rows(connection, jobs.c.id.in_(select(stale_jobs.c.job_row)), ended)
