"""Turns changes of the stored jobs into the events that clients can follow."""

import math
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta

from msgspec import Struct
from sqlalchemy import Connection, select

from joulebook.core.jobs import Job
from joulebook.core.records import recast
from joulebook.core.units import HOUR_S
from joulebook.store import sql
from joulebook.store.events import add_events
from joulebook.store.schema.jobs import jobs

SUBMITTED, STARTED, ENDED = "job.submitted", "job.started", "job.ended"
# What happened longer ago to a job that was not known is history, as in an import.
_NEWS_S = HOUR_S

_EPOCH = datetime.fromtimestamp(0, UTC)


class JobChange(Struct, frozen=True, kw_only=True):
    """The job as it is when the watcher learns of the change, which may be later than the change itself."""

    job: str
    array: str | None
    attempt: int
    cluster: str | None
    name: str | None
    partition: str | None
    state: str | None
    exit_code: int | None
    nodes: str | None
    happened: datetime | None


def add_job_events(connection: Connection, changes: Iterable[tuple[Job | None, Job]], now_s: float) -> None:
    """Each change is a record before and after. Call it before they are stored."""
    found = [
        (time_s, kind, job)
        for before, job in changes
        if before is not None or job.end_s is None or job.end_s >= now_s - _NEWS_S
        for kind, time_s in _news(before, job, now_s)
    ]
    arrays = _stored_arrays(connection, {job.array_id for _, kind, job in found if kind == SUBMITTED and job.array_id})
    new = []
    for time_s, kind, job in sorted(found, key=lambda news: now_s if news[0] is None else news[0]):
        if kind == SUBMITTED and job.array_id:
            # An array is submitted once, though its tasks and its shrinking range each come as a new record.
            if (array := (job.cluster or "", job.array_id, round((time_s or 0) * 1000))) in arrays:
                continue
            arrays.add(array)
        new.append((kind, job.user, job.account, _change(job, time_s)))
    add_events(connection, new)


def _news(before: Job | None, job: Job, now_s: float) -> Iterator[tuple[str, float | None]]:
    if before is None:
        yield from (stage for stage in _stages(job).items() if abs((stage[1] or math.inf) - now_s) <= _NEWS_S)
    elif not before.finished:
        passed = {SUBMITTED, *_stages(before)}
        yield from (stage for stage in _stages(job).items() if stage[0] not in passed)


def _stages(job: Job) -> dict[str, float | None]:
    """Those that it has reached, and when."""
    stages = {SUBMITTED: job.submit_s}
    # A manager may give a waiting job the start that it expects, and one that is cancelled meanwhile its end.
    never_ran = job.state == "PENDING" or (job.finished and not job.elapsed_s and not job.node_list)
    if job.start_s is not None and not never_ran:
        stages[STARTED] = job.start_s
    if job.finished:
        stages[ENDED] = job.end_s
    return stages


def _stored_arrays(connection: Connection, array_ids: set[str]) -> set[tuple[str, str, int]]:
    query = select(jobs.c.cluster, jobs.c.array_id, jobs.c.submit_ms).distinct()
    return set(map(tuple, sql.select_in(connection, query, jobs.c.array_id, array_ids)))


def _change(job: Job, time_s: float | None) -> JobChange:
    try:
        happened = None if time_s is None else _EPOCH + timedelta(seconds=round(time_s))
    except OverflowError:
        happened = None
    return recast(job, JobChange, job=job.id, array=job.array_id, nodes=job.node_list, happened=happened)
