"""Whose jobs someone may see, as a record and as SQL. `web.access.visibility` decides it for a caller."""

from msgspec import Struct
from sqlalchemy import ColumnElement, Connection, FromClause, false, or_, select, true

from joulebook.core.accounts import AccountTree, Association
from joulebook.store.schema.accounts import associations, coordinators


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
