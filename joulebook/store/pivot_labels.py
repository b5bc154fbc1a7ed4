"""What a job's days say of it besides its sums: its nodes and its findings."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import takewhile

import msgspec
from sqlalchemy import Connection, bindparam, func, select

from joulebook.core.errors import InputError
from joulebook.core.hostlist import expand_hosts
from joulebook.core.jobs import Job
from joulebook.core.units import DAY_S
from joulebook.store.jobs import mark_their_days_stale
from joulebook.store.node_days import node_tallies
from joulebook.store.schema.jobs import job_days, jobs
from joulebook.store.sql import longest_run, select_each, select_in

# How far back failures in a row are followed.
_STREAK_S = 7 * DAY_S
_STREAK_JOBS = 50
_CHAIN_S = 14 * DAY_S


def charged_by_node(connection: Connection, row_ids: Iterable[int]) -> dict[int, Counter[str]]:
    """Each job's mJ on each node."""
    charged: dict[int, Counter[str]] = {}
    for row_id, node, tally in node_tallies(connection, row_ids):
        charged.setdefault(row_id, Counter())[node] += tally.charge.energy_mj
    return charged


def weighted_nodes(energy_by_node: Mapping[str, int]) -> str:
    return msgspec.json.encode(energy_by_node).decode()


def node_shares(label: str | None) -> dict[str | None, float]:
    """They add up to 1. `label` is from weighted_nodes, or is a host list, whose nodes have equal shares."""
    try:
        weights: dict[str | None, float] = (
            msgspec.json.decode(label)
            if label and label.startswith('{"')
            else dict.fromkeys(expand_hosts(label) if label else (), 1)
        )
        total = sum(weights.values())
    except (InputError, msgspec.DecodeError, TypeError):
        return {None: 1}
    return {node: weight / total for node, weight in weights.items()} if total else {None: 1}


def judged_together(connection: Connection, given: Mapping[int, Job]) -> set[int]:
    """The other rows of these jobs' arrays, and of the failures and the timeouts that led up to them."""
    at_hand = longest_run(given)
    others = select(jobs.c.id).where(~jobs.c.id.between(at_hand[0], at_hand[-1])) if at_hand else select(jobs.c.id)
    array_ids = {job.array_id for job in given.values() if job.array_id is not None}
    found = {row_id for (row_id,) in select_in(connection, others, jobs.c.array_id, array_ids)}
    ends_s: dict[tuple[str | None, str], float] = {}
    for job in given.values():
        if job.state == "FAILED" and job.array_id is None and job.name and job.end_s is not None:
            ends_s[job.user, job.name] = min(job.end_s, ends_s.get((job.user, job.name), job.end_s))
    if at_hand and ends_s:
        # Where few other jobs ended in that time, one look at them all spares a query for most names.
        during = jobs.c.last_s.between(int(min(ends_s.values())) - _STREAK_S, int(max(ends_s.values())) + 1)
        around = others.with_only_columns(jobs.c.user, jobs.c.name, jobs.c.state).where(during).limit(len(given))
        ended = around.subquery().c
        if connection.execute(select(func.count()).select_from(around.subquery())).scalar_one() < len(given):
            failed = set(map(tuple, connection.execute(select(ended.user, ended.name).where(ended.state == "FAILED"))))
            ends_s = {key: end_s for key, end_s in ends_s.items() if key in failed}
    earlier = (
        select(jobs.c.id, jobs.c.state)
        .where(jobs.c.user == bindparam("user"), jobs.c.name == bindparam("name"), jobs.c.array_id.is_(None))
        .where(jobs.c.last_s.between(bindparam("since_s"), bindparam("end_s")))
        .order_by(jobs.c.last_s.desc())
        .limit(_STREAK_JOBS)
    )
    wanted = [
        {"user": user, "name": name, "since_s": int(end_s) - _STREAK_S, "end_s": int(end_s) + 1}
        for (user, name), end_s in ends_s.items()
    ]
    for rows in select_each(connection, earlier, wanted):
        streak = takewhile(lambda row: row[1] != "COMPLETED", rows)
        found.update(row_id for row_id, state in streak if state == "FAILED")
    return (found | _chains_before(connection, given)) - given.keys()


def _chains_before(connection: Connection, given: Mapping[int, Job]) -> set[int]:
    """A timeout turns out to be part of a chain only when the next run has come."""
    starts_s = [int(job.start_s) for job in given.values() if job.start_s is not None and job.name]
    if not starts_s:
        return set()
    during = jobs.c.last_s.between(min(starts_s) - _CHAIN_S, max(starts_s) + _CHAIN_S)
    query = select(jobs.c.id, jobs.c.user, jobs.c.name).where(jobs.c.state == "TIMEOUT", during)
    names = {(job.user, job.name) for job in given.values() if job.name}
    rows = select_in(connection, query, jobs.c.user, {user for user, _ in names if user})
    return {row_id for row_id, user, name in rows if (user, name) in names}


def changed_findings(connection: Connection, findings: Mapping[int, str | None]) -> dict[int, str | None]:
    rows = select_in(connection, select(job_days.c.job_row, job_days.c.findings), job_days.c.job_row, findings)
    return {row_id: findings[row_id] for row_id, stored in rows if stored != findings[row_id]}


def save_findings(connection: Connection, findings: Mapping[int, str | None]) -> None:
    if findings:
        change = job_days.update().where(job_days.c.job_row == bindparam("row_id"))
        connection.execute(change, [{"row_id": row_id, "findings": found} for row_id, found in findings.items()])
        mark_their_days_stale(connection, findings)
