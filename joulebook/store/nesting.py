"""Links each inner job to its parent, whichever of the two is stored first."""

from collections.abc import Collection, Iterable, Mapping

from sqlalchemy import ColumnElement, Connection, bindparam, or_, select

from joulebook.analyzer.breakdown import MAX_DEPTH, Nesting, parent_among
from joulebook.core.jobs import Job
from joulebook.store.schema.jobs import decode_job, inner_jobs, jobs
from joulebook.store.sql import has_rows, in_groups, select_in, upsert

_WAITS = inner_jobs.c.parent_row.is_(None)
_AWAITED = select(inner_jobs.c.parent_job_id).where(_WAITS).distinct()


def link_jobs(connection: Connection, stored: Mapping[int, Job]) -> dict[int, Job]:
    """Call it once these records are stored. Returns the earlier jobs whose parent is among them."""
    named = {row_id: job for row_id, job in stored.items() if job.parent}
    waiting: dict[int, Job] = {}
    if awaited := set(connection.scalars(_AWAITED)):
        for names in in_groups(awaited & {name for job in stored.values() for name in (job.id, job.raw_id)}):
            theirs = select(inner_jobs.c.job_row).where(_WAITS, inner_jobs.c.parent_job_id.in_(names))
            waiting |= _records(connection, jobs.c.id.in_(theirs))
    if not named and not waiting:
        return {}
    parents = _find_parents(connection, waiting | named)
    changed = named | {row_id: job for row_id, job in waiting.items() if row_id in parents}
    rows = [
        {"job_row": row_id, "parent_job_id": job.parent and job.parent.id, "parent_row": parents.get(row_id)}
        for row_id, job in changed.items()
    ]
    if rows:
        upsert(connection, inner_jobs, rows)
        change = jobs.update().where(jobs.c.id == bindparam("row_id"))
        connection.execute(change, [{"row_id": row_id, "parent_row": parents.get(row_id)} for row_id in changed])
    return {row_id: job for row_id, job in changed.items() if row_id not in named}


def unlink_jobs(connection: Connection, row_ids: Collection[int]) -> list[int]:
    """For a group of rows that are dropped. Returns the jobs that have lost their parent."""
    connection.execute(inner_jobs.delete().where(inner_jobs.c.job_row.in_(row_ids)))
    theirs = select(inner_jobs.c.job_row).where(inner_jobs.c.parent_row.in_(row_ids))
    if orphans := list(connection.scalars(theirs)):
        connection.execute(jobs.update().where(jobs.c.id.in_(theirs)).values(parent_row=None))
        connection.execute(inner_jobs.update().where(inner_jobs.c.parent_row.in_(row_ids)).values(parent_row=None))
    return orphans


def parent_rows(connection: Connection, row_ids: Iterable[int]) -> dict[int, int]:
    """Of those among these that are part of another job."""
    query = select(inner_jobs.c.job_row, inner_jobs.c.parent_row).where(~_WAITS)
    return dict(select_in(connection, query, inner_jobs.c.job_row, row_ids))


def links_above(connection: Connection, row_ids: Iterable[int]) -> dict[int, int]:
    """The same, with their parents' parents."""
    links: dict[int, int] = {}
    while found := parent_rows(connection, row_ids):
        links |= found
        row_ids = set(found.values()) - links.keys()
    return links


def nesting_below(connection: Connection, outer: Mapping[int, Job]) -> Nesting:
    """All the jobs within these, at any depth."""
    nesting = Nesting(())
    if not has_rows(connection, ~_WAITS):
        return nesting
    query = select(jobs.c.id, inner_jobs.c.parent_row, jobs.c.record).join(
        inner_jobs, inner_jobs.c.job_row == jobs.c.id
    )
    for _ in range(MAX_DEPTH):
        inner = {}
        for row_id, parent_row, record in select_in(connection, query, inner_jobs.c.parent_row, outer):
            inner[row_id] = decode_job(record)
            nesting.link(inner[row_id], outer[parent_row])
        outer = inner
    return nesting


def _find_parents(connection: Connection, inner: Mapping[int, Job]) -> dict[int, int]:
    candidates: dict[str | None, dict[int, Job]] = {}
    for names in in_groups({job.parent.id for job in inner.values() if job.parent}):
        for row_id, job in _records(connection, or_(jobs.c.job_id.in_(names), jobs.c.raw_id.in_(names))).items():
            for name in (job.id, job.raw_id):
                candidates.setdefault(name, {})[row_id] = job
    links = links_above(connection, {row_id for own in candidates.values() for row_id in own})
    links = {row_id: parent_row for row_id, parent_row in links.items() if row_id not in inner}
    for row_id, job in inner.items():
        own = candidates.get(job.parent.id, {}) if job.parent else {}
        if parent := parent_among(own.values(), job):
            above = [next(parent_row for parent_row, one in own.items() if one is parent)]
            while above[-1] in links:
                above.append(links[above[-1]])
            if row_id not in above and len(above) <= MAX_DEPTH:  # In a circle, nobody would be charged.
                links[row_id] = above[0]
    return {row_id: links[row_id] for row_id in inner if row_id in links}


def _records(connection: Connection, condition: ColumnElement[bool]) -> dict[int, Job]:
    query = select(jobs.c.id, jobs.c.record).where(condition, jobs.c.record.is_not(None))
    return {row_id: decode_job(record) for row_id, record in connection.execute(query)}
