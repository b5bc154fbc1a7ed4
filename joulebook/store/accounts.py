"""Keeps the manager's account tree, and says whose jobs someone may see."""

import time
from collections.abc import Collection, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import ColumnElement, Connection, FromClause, Table, and_, case, false, or_, select, true, union_all

from joulebook.core.accounts import AccountTree, Association, Place, Subtree, continued, with_listing
from joulebook.core.grouping import gathered
from joulebook.store.schema.history import account_places
from joulebook.store.schema.jobs import job_days, jobs
from joulebook.store.schema.site import associations, coordinators
from joulebook.store.sql import equal_to, has_rows, insert_new, read_note, select_in, write_note

PlaceSource = Literal["manager", "file"]
_MANAGERS_TREE_NOTE = "managers_tree"


def account_tree(connection: Connection, cluster: str | None = None) -> list[Association]:
    rows = connection.execute(select(coordinators).order_by(coordinators.c.user))
    overseers = gathered(((row.cluster, row.account), row.user) for row in rows)
    query = select(associations).where(*equal_to(associations, cluster=cluster)).order_by(*associations.primary_key)
    return [
        Association(
            account=row.account,
            user=row.user or None,
            partition=row.partition or None,
            cluster=row.cluster or None,
            parent=row.parent,
            shares=row.shares,
            coordinators=() if row.user else tuple(overseers.get((row.cluster, row.account), ())),
        )
        for row in connection.execute(query)
    ]


def read_places(connection: Connection, source: PlaceSource, cluster: str | None = None) -> list[Place]:
    """The oldest first."""
    own = account_places.c
    query = select(own.since_s, own.cluster, own.account, own.parent).order_by(own.since_s)
    rows = connection.execute(query.where(*equal_to(account_places, source=source, cluster=cluster)))
    return [Place(since_s, name or None, account, parent) for since_s, name, account, parent in rows]


def note_managers_tree_in_use(connection: Connection) -> None:
    if not read_note(connection, _MANAGERS_TREE_NOTE) and not has_rows(connection, account_places.c.source == "file"):
        write_note(connection, _MANAGERS_TREE_NOTE, "used")


def with_earlier_source(connection: Connection, source: PlaceSource, own: list[Place]) -> list[Place]:
    """A site that changes between a file and the manager's tree keeps the past that it had with the other.

    The manager's is stored while a file is in use too, so it has to have been noted as in use.
    """
    if source == "file" and not read_note(connection, _MANAGERS_TREE_NOTE):
        return own
    return continued(read_places(connection, "manager" if source == "file" else "file"), own)


def save_places(
    connection: Connection, source: PlaceSource, listed: Sequence[Association], at_s: int, cluster: str | None = None
) -> None:
    """Notes what a tree of that time changes. With a cluster, the tree is that one's."""
    before = read_places(connection, source, cluster)
    own = listed if cluster is None else [replace(one, cluster=cluster or None) for one in listed]
    if set(places := with_listing(before, own, at_s)) != set(before):
        connection.execute(account_places.delete().where(*equal_to(account_places, source=source, cluster=cluster)))
        rows = [one._asdict() | {"source": source, "cluster": one.cluster or ""} for one in places]
        insert_new(connection, account_places, rows)


def jobs_in(subtree: Subtree) -> ColumnElement[bool]:
    """`Subtree.holds`, for `jobs`."""
    now = _accounts_in(subtree, jobs)
    if not subtree.earlier:
        return now
    eras = ((jobs.c.first_s < until_s, _accounts_in(then, jobs)) for until_s, then in subtree.earlier)
    return and_(jobs.c.account.in_(subtree.ever()), case(*eras, else_=now))


def sums_in(subtree: Subtree, table: Table) -> FromClause:
    """The rows of a table of rollups. These do not say when jobs started, so a moved account's are its jobs' days."""
    if subtree.accounts is None:
        return table
    moved = sorted(subtree.moved())
    steady = select(table).where(_accounts_in(subtree, table), table.c.account.not_in(moved))
    if not moved:
        return steady.subquery()
    days = select(*((job_days if column.key in job_days.c else jobs).c[column.key] for column in table.c))
    days = days.join_from(jobs, job_days, jobs.c.id == job_days.c.job_row)
    theirs = (jobs.c.account.in_(moved), jobs.c.parent_row.is_(None), jobs_in(subtree))
    return union_all(steady, days.where(*theirs)).subquery()


def starts_in(connection: Connection, accounts: Collection[str], since_s: int, before_s: int) -> dict[int, int]:
    """By row, the starts before that time of these accounts' jobs that lasted until `since_s`."""
    query = select(jobs.c.id, jobs.c.first_s).where(jobs.c.last_s >= since_s, jobs.c.first_s < before_s)
    return dict(select_in(connection, query, jobs.c.account, accounts))


def _accounts_in(subtree: Subtree, table: FromClause) -> ColumnElement[bool]:
    if subtree.accounts is None:
        return true()
    outside = gathered(subtree.outside)
    elsewhere = (or_(table.c.cluster != name, table.c.account.not_in(own)) for name, own in outside.items())
    return and_(table.c.account.in_(sorted(subtree.accounts)), *elsewhere)


def save_account_tree(
    connection: Connection, cluster: str, listed: Sequence[Association], now_s: float | None = None
) -> None:
    """Replaces the cluster's tree. An empty one is no answer, since a manager that has accounts has a root."""
    if not listed or set(listed) == set(account_tree(connection, cluster)):
        return
    save_places(connection, "manager", listed, int(time.time() if now_s is None else now_s), cluster)
    for table in (associations, coordinators):
        connection.execute(table.delete().where(table.c.cluster == cluster))
    rows = [
        {"cluster": cluster, "account": one.account, "user": one.user or "", "partition": one.partition or ""}
        | {"parent": one.parent, "shares": one.shares}
        for one in listed
    ]
    insert_new(connection, associations, rows)
    pairs = [{"user": user, "cluster": cluster, "account": one.account} for one in listed for user in one.coordinators]
    insert_new(connection, coordinators, pairs)


def clusters_with_trees(connection: Connection) -> set[str]:
    return set(connection.scalars(select(associations.c.cluster).distinct()))


def rename_tree(connection: Connection, former_names: Collection[str], cluster: str) -> None:
    """The cluster takes over the tree of a former name, with its past. If it has one already, that tree ends."""
    for name in sorted(former_names):
        has_own = bool(read_places(connection, "manager", cluster))
        for table in (account_places, associations, coordinators):
            former = equal_to(table, cluster=name, source="manager" if table is account_places else None)
            change = table.delete() if has_own else table.update().values(cluster=cluster)
            connection.execute(change.where(*former))


# Whose jobs someone may see, as a record and as SQL. `web.access.visibility` decides it for a caller.
class Visibility(Struct, frozen=True, kw_only=True):
    """With no field set, it shows nothing."""

    everything: bool = False
    user: str | None = None
    accounts: frozenset[str] = frozenset()  # those that the user coordinates, and those below them

    def allows(self, user: str | None, account: str | None) -> bool:
        return self.everything or (user is not None and user == self.user) or account in self.accounts


EVERYTHING = Visibility(everything=True)


def visible(visibility: Visibility, table: FromClause) -> ColumnElement[bool]:
    """`Visibility.allows`, for a table with the columns `user` and `account`."""
    if visibility.everything:
        return true()
    own = [] if visibility.user is None else [table.c.user == visibility.user]
    overseen = [table.c.account.in_(sorted(visibility.accounts))] if visibility.accounts else []
    return or_(false(), *own, *overseen)


def overseen_accounts(connection: Connection, user: str) -> frozenset[str]:
    """Where clusters place an account differently, it counts only if the user oversees it on all of them."""
    own = select(coordinators.c.cluster, coordinators.c.account).where(coordinators.c.user == user)
    if not (coordinated := set(map(tuple, connection.execute(own)))):
        return frozenset()
    coordinating = (Association(cluster=name or None, account=own, coordinators=(user,)) for name, own in coordinated)
    tree = AccountTree(coordinating, read_places(connection, "manager"))
    inside = tree.overseen().get(user, set())
    outside = {account for _, account in tree.parents.keys() - inside}
    return frozenset(account for _, account in inside if account) - outside
