"""Keeps the alerts that were raised, and the calls that the webhook is still owed."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sqlalchemy import Connection, func, or_, select

from joulebook.analyzer.alerts import Alert, Idleness
from joulebook.core.jobs import Job, JobQuery
from joulebook.store.schema.jobs import OPEN_END_S, decode_job, jobs
from joulebook.store.schema.messages import alerts, outbox, webhook_calls
from joulebook.store.sql import change_in, fields_of, highest, select_in
from joulebook.store.summaries import StoredReport, read_reports


class WebhookCall(NamedTuple):
    id: int
    body: bytes
    created_s: int
    attempts: int


def attempt_name(job: Job) -> str:
    """As in "lab/812_3@1772445600", with the time of its submission."""
    return f"{job.cluster or ''}/{job.id}@{job.key.submit_s or 0:.0f}"


def running_reports(connection: Connection, started_before_s: float) -> Iterator[StoredReport]:
    """Of the jobs that the manager last listed as running."""
    listed = (jobs.c.last_s == OPEN_END_S, jobs.c.state == "RUNNING", jobs.c.record.is_not(None))
    return read_reports(connection, JobQuery(), *listed, jobs.c.first_s <= int(started_before_s))


def add_alert(connection: Connection, row_id: int, idleness: Idleness, now_s: float) -> Alert:
    job = idleness.job
    row = {"attempt": attempt_name(job), "job_row": row_id, "kind": idleness.kind, "raised_s": int(now_s)}
    insert = alerts.insert().values(**row, user=job.user, array=_array_name(job)).returning(alerts.c.id)
    return Alert(id=connection.execute(insert).scalar_one(), kind=idleness.kind)


def read_alerts(connection: Connection, attempts: Iterable[str]) -> dict[str, list[Alert]]:
    """By attempt, the oldest first."""
    columns = (alerts.c.attempt, alerts.c.id, alerts.c.kind, alerts.c.mail_key, alerts.c.grace_s, outbox.c.sent_s)
    query = select(*columns).outerjoin(outbox, outbox.c.key == alerts.c.mail_key).order_by(alerts.c.id)
    found: dict[str, list[Alert]] = {}
    for row in select_in(connection, query, alerts.c.attempt, attempts):
        alert = Alert(id=row.id, kind=row.kind, mail_key=row.mail_key, grace_s=row.grace_s, delivered_s=row.sent_s)
        found.setdefault(row.attempt, []).append(alert)
    return found


def mark_mailed(
    connection: Connection, alert_ids: Iterable[int], mail_key: str, mailed_s: int | None, grace_s: float | None
) -> None:
    mailed = alerts.update().values(mail_key=mail_key, mailed_s=mailed_s, grace_s=grace_s)
    change_in(connection, mailed, alerts.c.id, alert_ids)


def count_mails(connection: Connection, user: str, since_s: float) -> int:
    query = select(func.count(alerts.c.mail_key.distinct())).where(alerts.c.user == user)
    return connection.scalar(query.where(alerts.c.mailed_s > int(since_s))) or 0


def array_mail(connection: Connection, job: Job) -> str | None:
    """The key of a mail about the job's array. One from before its submission was about another with that id."""
    if job.array_id is None:
        return None
    query = select(alerts.c.mail_key).join(outbox, outbox.c.key == alerts.c.mail_key)
    query = query.where(alerts.c.user == job.user, alerts.c.array == _array_name(job))
    not_given_up = or_(outbox.c.sent_s.is_not(None), outbox.c.due_s.is_not(None))
    key: str | None = connection.scalar(query.where(alerts.c.mailed_s >= int(job.submit_s or 0), not_given_up).limit(1))
    return key


def alerted_job(connection: Connection, attempt: str) -> Job | None:
    """The manager's latest record of it."""
    query = select(jobs.c.record).join(alerts, alerts.c.job_row == jobs.c.id).where(alerts.c.attempt == attempt)
    record = connection.scalar(query.limit(1))
    job = None if record is None else decode_job(record)
    return job if job and attempt_name(job) == attempt else None


def expire_alerts(connection: Connection, raised_before_s: float) -> None:
    """Those of a running job stay. So does the newest: SQLite would give its id, and with it its mail's key, again."""
    running = select(jobs.c.id).where(jobs.c.last_s == OPEN_END_S)
    newest = highest(connection, alerts.c.id) or 0
    old = (alerts.c.raised_s < int(raised_before_s), alerts.c.id < newest, alerts.c.job_row.not_in(running))
    connection.execute(alerts.delete().where(*old))


def add_webhook_call(connection: Connection, body: bytes, now_s: float) -> None:
    connection.execute(webhook_calls.insert().values(body=body, created_s=int(now_s), due_s=int(now_s), attempts=0))


def due_webhook_calls(connection: Connection, now_s: float, most: int) -> list[WebhookCall]:
    query = fields_of(webhook_calls, WebhookCall._fields).where(webhook_calls.c.due_s <= now_s)
    query = query.order_by(webhook_calls.c.due_s, webhook_calls.c.id).limit(most)
    return [WebhookCall(*row) for row in connection.execute(query)]


def defer_webhook_call(connection: Connection, call: WebhookCall, due_s: float) -> None:
    update = webhook_calls.update().where(webhook_calls.c.id == call.id)
    connection.execute(update.values(due_s=int(due_s), attempts=call.attempts + 1))


def drop_webhook_call(connection: Connection, call: WebhookCall) -> None:
    connection.execute(webhook_calls.delete().where(webhook_calls.c.id == call.id))


def drop_webhook_calls_before(connection: Connection, created_s: float) -> int:
    return connection.execute(webhook_calls.delete().where(webhook_calls.c.created_s < int(created_s))).rowcount


def _array_name(job: Job) -> str | None:
    return job.array_id and f"{job.cluster or ''}/{job.array_id}"
