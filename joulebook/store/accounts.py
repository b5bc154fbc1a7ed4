"""Keeps the manager's account tree, and says whose jobs someone may see."""

from collections.abc import Collection, Sequence

from msgspec import Struct
from sqlalchemy import ColumnElement, Connection, FromClause, false, or_, select, true

from joulebook.core.accounts import AccountTree, Association, ClusterAccount
from joulebook.core.grouping import gathered
from joulebook.store.schema.site import associations, coordinators
from joulebook.store.sql import equal_to, insert_new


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


def leaving_out(outside: Collection[ClusterAccount], table: FromClause) -> list[ColumnElement[bool]]:
    """`Subtree.outside`, for a table with the columns `cluster` and `account`."""
    return [
        or_(table.c.cluster != cluster, table.c.account.not_in([name for own, name in outside if own == cluster]))
        for cluster in {cluster for cluster, _ in outside}
    ]


def save_account_tree(connection: Connection, cluster: str, listed: Sequence[Association]) -> None:
    """Replaces the cluster's tree."""
    if set(listed) == set(account_tree(connection, cluster)):
        return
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
    rows = select(associations.c.cluster, associations.c.account, associations.c.parent)
    listed = connection.execute(rows.where(associations.c.user == "")).all()
    tree = AccountTree(
        Association(
            cluster=cluster, account=account, parent=parent, coordinators=(user,) * ((cluster, account) in coordinated)
        )
        for cluster, account, parent in listed
    )
    inside = tree.overseen().get(user, set())
    outside = {account for cluster, account, _ in listed if (cluster, account) not in inside}
    return frozenset(account for _, account in inside if account) - outside
