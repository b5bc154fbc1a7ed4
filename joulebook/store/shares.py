"""Keeps each job's fair-share usage and each owner's sum, and finds the summaries that have changed since."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple
from zlib import crc32

import msgspec
from msgspec import Struct
from msgspec.structs import astuple
from sqlalchemy import Connection, bindparam, func, or_, select

from joulebook.budget.fairshare.factors import Owner
from joulebook.budget.fairshare.usage import Usage
from joulebook.store import sql
from joulebook.store.schema.jobs import job_days, jobs, rollups, summaries
from joulebook.store.schema.site import OWNER, USAGE, share_jobs, share_totals

_NOTE = "shares"
_DIGESTED = ("jobs", "energy_mj", "wasted_mj", "cpu_hours_used", "gpu_hours_used")
_LONGEST_DAY_S = 26 * 3600
_HAS_RUN = or_(jobs.c.state.is_(None), jobs.c.state != "PENDING")


class Progress(Struct, frozen=True):
    """How far the stored usage had got at the end of the last round."""

    method: str  # stands for the settings that it rests on
    checked_s: float = 0.0
    last_job_id: int = 0
    swept_job_id: int = 0
    days: dict[int, int] = {}  # a checksum of each day's rollups


class Counted(NamedTuple):
    stamp: int
    owner: Owner
    usage: Usage
    weight: float | None


class Total(NamedTuple):
    usage: Usage
    jobs: int


def read_progress(connection: Connection) -> Progress | None:
    note = sql.read_note(connection, _NOTE)
    return None if note is None else msgspec.json.decode(note, type=Progress)


def save_progress(connection: Connection, progress: Progress) -> None:
    sql.write_note(connection, _NOTE, msgspec.json.encode(progress).decode())


def start_over(connection: Connection, method: str) -> None:
    for table in (share_jobs, share_totals):
        connection.execute(table.delete())
    save_progress(connection, Progress(method))


def last_job_id(connection: Connection) -> int:
    return sql.highest(connection, summaries.c.job_row) or 0


def day_checksums(connection: Connection) -> dict[int, int]:
    sums = (func.sum(rollups.c[name]) for name in _DIGESTED)
    query = select(rollups.c.day_s, func.count(), *sums).group_by(rollups.c.day_s)
    return {row[0]: crc32(repr(tuple(row)).encode()) for row in connection.execute(query)}


def jobs_after(connection: Connection, row_id: int, most: int | None = None) -> list[int]:
    return list(
        connection.scalars(select(jobs.c.id).where(jobs.c.id > row_id, _HAS_RUN).order_by(jobs.c.id).limit(most))
    )


def jobs_since(connection: Connection, since_s: float) -> set[int]:
    """Those that run, ended since then or have no times, and those that were counted as such."""
    queries = (
        select(jobs.c.id).where(jobs.c.last_s >= int(since_s), _HAS_RUN),
        select(jobs.c.id).where(jobs.c.last_s.is_(None), _HAS_RUN),
        select(share_jobs.c.job_row).where(share_jobs.c.at_s >= since_s),
    )
    return {row_id for query in queries for row_id in connection.scalars(query)}


def jobs_of_days(connection: Connection, days_s: Iterable[int]) -> set[int]:
    """Those that ran on these days, and those that were counted as having ended on them."""
    found: set[int] = set()
    for day_s in days_s:
        found.update(connection.scalars(select(job_days.c.job_row).where(job_days.c.day_s == day_s)))
        ended = share_jobs.c.at_s.between(day_s, day_s + _LONGEST_DAY_S)
        found.update(connection.scalars(select(share_jobs.c.job_row).where(ended)))
    return found


def read_stamps(connection: Connection, job_ids: Iterable[int]) -> dict[int, int]:
    """Of the jobs that count. A nested job's energy is part of its allocation's."""
    query = (
        select(jobs.c.id, jobs.c.record, summaries.c.data)
        .join(summaries, summaries.c.job_row == jobs.c.id)
        .where(jobs.c.parent_row.is_(None), jobs.c.user.is_not(None), _HAS_RUN)
    )
    return {
        row_id: crc32(data, crc32(record or b""))
        for condition in sql.among(jobs.c.id, job_ids)
        for row_id, record, data in connection.execute(query.where(condition))
    }


def read_counted(connection: Connection, job_ids: Iterable[int]) -> dict[int, Counted]:
    return {
        row[0]: Counted(row[1], Owner(*row[2:5]), Usage(*row[5:9]), row[9])
        for condition in sql.among(share_jobs.c.job_row, job_ids)
        for row in connection.execute(select(share_jobs).where(condition))
    }


def read_totals(connection: Connection) -> dict[Owner, Total]:
    return {Owner(*row[:3]): Total(Usage(*row[3:7]), row[7]) for row in connection.execute(select(share_totals))}


def heaviest_jobs(connection: Connection, wanted: Mapping[Owner, int]) -> Iterator[tuple[Owner, int, Usage]]:
    """For each owner, that many of the jobs with the most malus left."""
    query = (
        select(share_jobs.c.job_row, *(share_jobs.c[name] for name in USAGE))
        .where(*(share_jobs.c[name] == bindparam(name) for name in OWNER), share_jobs.c.weight.is_not(None))
        .order_by(share_jobs.c.weight.desc(), share_jobs.c.job_row.desc())
        .limit(bindparam("most"))
    )
    parameters = [owner._asdict() | {"most": most} for owner, most in wanted.items()]
    for owner, rows in zip(wanted, sql.select_each(connection, query, parameters)):
        for row_id, *usage in rows:
            yield owner, row_id, Usage(*usage)


def save_changes(
    connection: Connection,
    changes: Mapping[int, Counted | None],
    totals: Mapping[Owner, Total],
    touched: Collection[Owner],
) -> None:
    """None stands for a job that no longer counts."""
    gone = (row_id for row_id, one in changes.items() if one is None)
    sql.change_in(connection, share_jobs.delete(), share_jobs.c.job_row, gone)
    rows: Sequence[dict[str, object]] = [
        {"job_row": row_id, "stamp": one.stamp, "weight": one.weight} | _columns(one.owner, one.usage)
        for row_id, one in changes.items()
        if one is not None
    ]
    sql.upsert(connection, share_jobs, rows)
    sql.delete_rows(connection, share_totals, [owner._asdict() for owner in touched if owner not in totals])
    rows = [_columns(owner, totals[owner].usage) | {"jobs": totals[owner].jobs} for owner in touched if owner in totals]
    sql.upsert(connection, share_totals, rows)


def _columns(owner: Owner, usage: Usage) -> dict[str, object]:
    return dict(zip((*OWNER, *USAGE), (*owner, *astuple(usage))))
