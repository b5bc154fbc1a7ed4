"""The journal of actions on the manager, the values that they claim, and the jobs that they are about.

Commit an entry as "intended", act, then settle it as "done" or "failed". One that is still "intended" when no one is
acting marks a crash: ask the manager what became of it.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import ColumnElement, Connection, bindparam, exists, func, or_, select

from joulebook.core.feedback import Claim
from joulebook.core.jobs import Job
from joulebook.store.schema.base import notes
from joulebook.store.schema.control import claims, journal
from joulebook.store.schema.jobs import HOLDS_RESOURCES, OPEN_END_S, decode_job, jobs, stale_jobs
from joulebook.store.schema.site import budget_changes
from joulebook.store.sql import change_in, delete_rows, equal_to, has_rows, highest, select_in, upsert

State = Literal["advised", "intended", "done", "failed", "undone"]

# A restore that has lost the claims writes the first. The second, with a cluster's name, equals it once they are found.
RESTORED_NOTE, RECONCILED_NOTE = "restored_s", "reconciled:"

_FOLLOWS: dict[State, State] = {"done": "intended", "failed": "intended", "undone": "done"}
# An inner job draws on its allocation, and holding it back would only leave that idle.
_WAITING = (jobs.c.last_s == OPEN_END_S, jobs.c.state == "PENDING", jobs.c.parent_row.is_(None))


class Action(Struct, frozen=True, kw_only=True):
    actor: str  # the part of joulebook that decided, or a person
    lever: str
    target: str
    old_value: str | None  # None where nothing was set
    new_value: str | None
    reason: str


class JournalEntry(Action, frozen=True, kw_only=True):
    id: int
    time_s: int
    state: State
    settled_s: int | None
    problem: str | None


def add_entry(connection: Connection, action: Action, state: Literal["advised", "intended"], now_s: float) -> int:
    row = asdict(action) | {"state": state, "time_s": int(now_s)}
    entry_id: int = connection.execute(journal.insert().returning(journal.c.id), row).scalar_one()
    return entry_id


def settle_entry(
    connection: Connection,
    entry_id: int,
    state: Literal["done", "failed", "undone"],
    now_s: float,
    problem: str | None = None,
) -> bool:
    """False, with nothing changed, unless the entry was in the state that comes before."""
    update = journal.update().where(journal.c.id == entry_id, journal.c.state == _FOLLOWS[state])
    return connection.execute(update.values(state=state, settled_s=int(now_s), problem=problem)).rowcount > 0


def read_entries(
    connection: Connection,
    *,
    lever: str | None = None,
    target: str | None = None,
    states: Sequence[State] = (),
    since_s: float | None = None,
    last: int | None = None,
) -> list[JournalEntry]:
    """The oldest first. `last` keeps only so many of the newest."""
    query = select(journal).where(*equal_to(journal, lever=lever, target=target))
    if states:
        query = query.where(journal.c.state.in_(states))
    if since_s is not None:
        query = query.where(journal.c.time_s >= int(since_s))
    newest = connection.execute(query.order_by(journal.c.id.desc()).limit(last))
    return [JournalEntry(**row) for row in newest.mappings()][::-1]


def add_entries(
    connection: Connection, actions: Sequence[Action], state: Literal["advised", "intended"], now_s: float
) -> None:
    if actions:
        connection.execute(journal.insert(), [asdict(one) | {"state": state, "time_s": int(now_s)} for one in actions])


def settle_done(connection: Connection, lever: str, entries: Sequence[JournalEntry], now_s: float) -> None:
    """Settles intended entries on different targets, and claims their values.

    One that puts back what was found ends the claim, and marks the entries that led away from it as undone.
    """
    earlier = read_claims(connection, lever, [entry.target for entry in entries])
    claimed, restored = {}, []
    for entry in entries:
        found = earlier[entry.target].found if entry.target in earlier else entry.old_value
        if entry.new_value == found:
            restored.append({"of": entry.target, "found": found})
        else:
            claimed[entry.target] = Claim(found, entry.new_value)
    save_claims(connection, lever, claimed, [row["of"] or "" for row in restored])
    if restored:
        # The state is hidden from the planner, which could otherwise pick its index over the target's.
        led_away = (func.lower(journal.c.state) == "done", journal.c.new_value.is_distinct_from(bindparam("found")))
        undone = journal.update().where(journal.c.lever == lever, journal.c.target == bindparam("of"), *led_away)
        connection.execute(undone.values(state="undone"), restored)
    done = journal.update().values(state="done", settled_s=int(now_s))
    change_in(connection, done, journal.c.id, (entry.id for entry in entries))


def settle_failed(connection: Connection, entries: Sequence[JournalEntry], problem: str, now_s: float) -> None:
    failed = journal.update().values(state="failed", settled_s=int(now_s), problem=problem)
    change_in(connection, failed, journal.c.id, (entry.id for entry in entries))


def expire_entries(connection: Connection, lever: str, before_s: float) -> None:
    """Undoing rests on the claims, and so needs none of these."""
    settled = journal.c.state.in_(("advised", "done", "failed", "undone"))
    connection.execute(journal.delete().where(journal.c.lever == lever, settled, journal.c.time_s < int(before_s)))


def last_moves_s(connection: Connection, lever: str, targets: Iterable[str]) -> dict[str, int]:
    """When each target was last moved, for those that have been."""
    moved = (journal.c.lever == lever, func.lower(journal.c.state).in_(("done", "undone")))
    query = select(journal.c.target, func.max(journal.c.time_s)).where(*moved).group_by(journal.c.target)
    return dict(select_in(connection, query, journal.c.target, targets))


def read_claims(connection: Connection, lever: str, targets: Iterable[str] | None = None) -> dict[str, Claim]:
    query = select(claims.c.target, claims.c.found, claims.c.value, claims.c.by_hand).where(claims.c.lever == lever)
    rows = connection.execute(query) if targets is None else select_in(connection, query, claims.c.target, targets)
    return {target: Claim(*rest) for target, *rest in rows}


def save_claims(connection: Connection, lever: str, changed: Mapping[str, Claim], ended: Sequence[str]) -> None:
    upsert(connection, claims, [{"lever": lever, "target": target, **asdict(one)} for target, one in changed.items()])
    delete_rows(connection, claims, [{"lever": lever, "target": target} for target in ended])


def has_claims(connection: Connection, lever: str | None = None) -> bool:
    return has_rows(connection, claims.c.lever.is_not(None) if lever is None else claims.c.lever == lever)


class PendingJob(NamedTuple):
    id: str
    cluster: str
    user: str | None
    account: str | None
    submit_ms: int


class EndedJob(NamedTuple):
    row_id: int
    raw_id: str
    submit_ms: int


def pending_jobs(connection: Connection) -> list[PendingJob]:
    query = select(jobs.c.job_id, jobs.c.cluster, jobs.c.user, jobs.c.account, jobs.c.submit_ms).order_by(jobs.c.id)
    return list(map(PendingJob._make, connection.execute(query.where(*_WAITING))))


def started_targets(connection: Connection, cluster: str) -> set[str]:
    """The jobs that hold resources, as a lever names them."""
    started = (HOLDS_RESOURCES, jobs.c.cluster == cluster)
    names = connection.scalars(select(func.coalesce(jobs.c.raw_id, jobs.c.job_id)).where(*started))
    return {f"{cluster}/{name}" for name in names}


def has_ranked_jobs(connection: Connection, cluster: str) -> bool:
    """Whether any pending job has a site factor that joulebook set."""
    claim = (claims.c.lever == "site_factor", claims.c.target == f"{cluster}/" + jobs.c.raw_id, ~claims.c.by_hand)
    return has_rows(connection, *_WAITING, jobs.c.cluster == cluster, exists().where(*claim))


def ended_jobs(connection: Connection, cluster: str, since_s: float, until_s: float) -> list[EndedJob]:
    """Those whose totals are up to date, the latest first."""
    query = select(jobs.c.id, jobs.c.raw_id, jobs.c.submit_ms).where(
        jobs.c.last_s.between(int(since_s), int(until_s)),
        jobs.c.cluster == cluster,
        jobs.c.raw_id.is_not(None),
        jobs.c.record.is_not(None),
        jobs.c.id.not_in(select(stale_jobs.c.job_row)),
    )
    return list(map(EndedJob._make, connection.execute(query.order_by(jobs.c.last_s.desc()))))


def jobs_named(connection: Connection, names: Sequence[str], allowed: ColumnElement[bool]) -> list[Job]:
    """By id, raw id or array."""
    named = or_(*(column.in_(names) for column in (jobs.c.job_id, jobs.c.raw_id, jobs.c.array_id)))
    query = select(jobs.c.record).where(named, allowed, jobs.c.record.is_not(None))
    return list(map(decode_job, connection.scalars(query)))


def is_gated(connection: Connection, cluster: str, target: str) -> bool:
    """Whether joulebook has lifted gates in this cluster, and not this job's."""
    lifted = (journal.c.lever == "gate", journal.c.state == "done")
    in_cluster = journal.c.target.startswith(f"{cluster}/", autoescape=True)
    return has_rows(connection, *lifted, in_cluster) and not has_rows(connection, *lifted, journal.c.target == target)


def last_budget_change(connection: Connection) -> int | None:
    return highest(connection, budget_changes.c.id)


def notes_starting(connection: Connection, start: str) -> list[str]:
    return list(connection.scalars(select(notes.c.value).where(notes.c.name.startswith(start, autoescape=True))))
