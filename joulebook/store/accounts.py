"""Keeps the manager's account tree."""

from collections.abc import Collection, Sequence

from sqlalchemy import ColumnElement, Connection, FromClause, or_, select

from joulebook.core.accounts import Association, ClusterAccount
from joulebook.store.schema.accounts import associations, coordinators
from joulebook.store.sql import insert_new


def account_tree(connection: Connection, cluster: str | None = None) -> list[Association]:
    overseers: dict[tuple[str, str], list[str]] = {}
    for row in connection.execute(select(coordinators).order_by(coordinators.c.user)):
        overseers.setdefault((row.cluster, row.account), []).append(row.user)
    query = select(associations).order_by(*associations.primary_key)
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
        for row in connection.execute(query if cluster is None else query.where(associations.c.cluster == cluster))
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
