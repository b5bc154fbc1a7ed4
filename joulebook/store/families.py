"""Finds the other runs of some jobs' families, and keeps which GPUs the manager can read."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

import msgspec
from sqlalchemy import Connection, distinct, func, select

from joulebook.core.jobs import Job
from joulebook.store.schema.jobs import decode_job, jobs
from joulebook.store.sql import in_groups, read_note, write_note

_READABLE = "readable"
_MOST_WAITING = 1000


def family_rows(connection: Connection, of: Iterable[Job]) -> set[int]:
    """At least the rows of these jobs' families."""
    names: defaultdict[tuple[str | None, str | None], set[str | None]] = defaultdict(set)
    array_ids = set()
    for job in of:
        if job.name is not None or job.script is not None:
            names[job.cluster, job.user].add(job.name)
        elif job.array_id is not None:
            array_ids.add(job.array_id)
    outer = select(jobs.c.id).where(jobs.c.parent_row.is_(None))
    queries = [outer.where(jobs.c.array_id.in_(group)) for group in in_groups(array_ids)]
    for (cluster, user), own in names.items():
        theirs = outer.where(jobs.c.cluster == (cluster or ""), jobs.c.user == user)
        queries += [theirs.where(jobs.c.name.in_(group)) for group in in_groups(own - {None})]
        queries += [theirs.where(jobs.c.name.is_(None))] if None in own else []
    return {row_id for query in queries for row_id in connection.scalars(query)}


def user_jobs(connection: Connection, cluster: str | None, user: str | None, at_hand: Collection[int]) -> Iterator[Job]:
    """The manager's records, but for those of the rows that are at hand."""
    theirs = select(jobs.c.id).where(
        jobs.c.cluster == (cluster or ""), jobs.c.user == user, jobs.c.parent_row.is_(None), jobs.c.record.is_not(None)
    )
    for group in in_groups([row_id for row_id in connection.scalars(theirs) if row_id not in at_hand]):
        yield from map(decode_job, connection.scalars(select(jobs.c.record).where(jobs.c.id.in_(group))))


def names_in_several_accounts(connection: Connection, user: str | None) -> set[tuple[str | None, str | None]]:
    """Each with its cluster."""
    theirs = select(jobs.c.cluster, jobs.c.name).where(jobs.c.user == user, jobs.c.parent_row.is_(None))
    several = func.count(distinct(func.coalesce(jobs.c.account, ""))) > 1
    found = connection.execute(theirs.group_by(jobs.c.cluster, jobs.c.name).having(several))
    return {(cluster or None, name) for cluster, name in found}


def readable_kinds(connection: Connection, kinds: Iterable[str]) -> set[str]:
    return {kind for kind in kinds if read_note(connection, _note(kind)) == _READABLE}


def note_gpu_readings(connection: Connection, readable: Iterable[str], at_zero: Mapping[str, list[int]]) -> list[int]:
    """`at_zero` has the rows that wait for a reading of their kind. Returns those for which one has now come."""
    woken: list[int] = []
    for kind in readable:
        if (waiting := read_note(connection, _note(kind))) != _READABLE:
            woken += msgspec.json.decode(waiting or "[]", type=list[int])
            write_note(connection, _note(kind), _READABLE)
    for kind, row_ids in at_zero.items():
        if (waiting := read_note(connection, _note(kind))) != _READABLE:
            latest = sorted({*msgspec.json.decode(waiting or "[]", type=list[int]), *row_ids})[-_MOST_WAITING:]
            write_note(connection, _note(kind), msgspec.json.encode(latest).decode())
    return woken


def _note(kind: str) -> str:
    return f"gpu_readings {kind[:200]}"
