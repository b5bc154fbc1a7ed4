"""Admission's verdicts and deferrals, and the jobs that its predictions learn from."""

from collections.abc import Iterable, Sequence

import msgspec
from msgspec.structs import asdict
from sqlalchemy import ColumnElement, Connection, and_, select

from joulebook.core.feedback import LONGEST_GREEN_S, Deferral, Verdicts
from joulebook.core.jobs import Job
from joulebook.store.schema.control import deferrals, verdicts
from joulebook.store.schema.jobs import jobs, submit_ms_of
from joulebook.store.sql import delete_rows, during, equal_to, select_in, upsert

_decode = msgspec.msgpack.Decoder(Verdicts).decode


def read_verdicts(connection: Connection, cluster: str) -> Verdicts | None:
    data = connection.scalar(select(verdicts.c.data).where(verdicts.c.cluster == cluster))
    return None if data is None else _decode(data)


def others_verdicts(connection: Connection, cluster: str) -> list[Verdicts]:
    return list(map(_decode, connection.scalars(select(verdicts.c.data).where(verdicts.c.cluster != cluster))))


def save_verdicts(connection: Connection, cluster: str, found: Verdicts | None) -> None:
    if found is None:
        delete_rows(connection, verdicts, [{"cluster": cluster}])
    else:
        upsert(connection, verdicts, [{"cluster": cluster, "data": msgspec.msgpack.encode(found)}])


def deferrals_of(connection: Connection, cluster: str, job_ids: Iterable[str]) -> list[Deferral]:
    own = select(deferrals).where(deferrals.c.cluster == cluster)
    return [Deferral(**row._mapping) for row in select_in(connection, own, deferrals.c.job_id, job_ids)]


def deferrals_to_come(connection: Connection, cluster: str, now_s: float) -> list[Deferral]:
    since_s = now_s - LONGEST_GREEN_S
    coming = (deferrals.c.decided_s >= since_s, deferrals.c.cluster == cluster, deferrals.c.start_s > now_s)
    return [Deferral(**row) for row in connection.execute(select(deferrals).where(*coming)).mappings()]


def save_deferrals(connection: Connection, new: Sequence[Deferral], dropped: Sequence[Deferral]) -> None:
    keys = [{"job_id": one.job_id, "submit_ms": one.submit_ms, "cluster": one.cluster} for one in dropped]
    delete_rows(connection, deferrals, keys)
    upsert(connection, deferrals, list(map(asdict, new)))


def deferred_jobs(
    connection: Connection, since_s: float, until_s: float, *conditions: ColumnElement[bool]
) -> list[tuple[int, Deferral]]:
    """Those deferred in that time, the oldest first, each with its job's row. `conditions` are on `jobs`."""
    same = and_(*(jobs.c[name] == deferrals.c[name] for name in ("job_id", "submit_ms", "cluster")))
    query = select(jobs.c.id, *(deferrals.c[name] for name in Deferral.__struct_fields__)).join(deferrals, same)
    query = query.where(during(deferrals.c.decided_s, since_s, until_s), *conditions)
    rows = connection.execute(query.order_by(deferrals.c.decided_s, jobs.c.id))
    return [(row_id, Deferral(**dict(zip(Deferral.__struct_fields__, rest)))) for row_id, *rest in rows]


def same_job(job: Job) -> list[ColumnElement[bool]]:
    return [jobs.c.cluster == (job.cluster or ""), jobs.c.job_id == job.id, jobs.c.submit_ms == submit_ms_of(job)]


def ended_within(user: str, since_s: float, until_s: float) -> list[ColumnElement[bool]]:
    return [jobs.c.user == user, jobs.c.last_s > int(since_s), jobs.c.last_s <= int(until_s)]


def last_ended_rows(connection: Connection, now_s: float, most: int, cluster: str | None = None) -> list[int]:
    """The latest first."""
    own = equal_to(jobs, cluster=cluster)
    ran = (jobs.c.last_s <= int(now_s) + 1, jobs.c.record.is_not(None), jobs.c.parent_row.is_(None))
    return list(connection.scalars(select(jobs.c.id).where(*ran, *own).order_by(jobs.c.last_s.desc()).limit(most)))
