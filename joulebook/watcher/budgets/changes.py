"""Changes to the budgets, for the command and the API alike."""

from collections.abc import Sequence
from functools import partial

from sqlalchemy import Connection

from joulebook.core.accounts import ROOT_ACCOUNT
from joulebook.core.budgets import Budget, BudgetChanges, BudgetList, holder_name
from joulebook.core.errors import UsageError
from joulebook.store import budgets as stored
from joulebook.store.database import Database
from joulebook.watcher.budgets.standing import Standing
from joulebook.watcher.site import Site

_MAX_NAMES_SHOWN = 10

_Holder = tuple[str | None, str | None, str | None]  # account, user and cluster


def save_budgets(
    database: Database, site: Site, wanted: Sequence[tuple[Budget, str | None]], by: str, now_s: float
) -> BudgetList:
    """All or none. Returns where they stand, with notes on what may be a slip."""
    for cluster in {budget.cluster for budget, _ in wanted if budget.cluster}:
        site.settings.check_cluster(cluster)
    with database.read() as connection:
        _ = Standing(connection, site, now_s).tree  # One that cannot be read must fail before anything is changed.
    database.write(partial(stored.set_budgets, wanted=wanted, by=by, now_s=now_s))
    keys = {budget.key for budget, _ in wanted}
    with database.read() as connection:
        standing = Standing(connection, site, now_s)
        budgets = standing.budgets()
        listing = standing.listing(one for one in budgets if one.key in keys)
        for column in ("account", "user"):
            names = {getattr(key, column) for key in keys} - {None, ROOT_ACCOUNT}
            if unknown := sorted(names - standing.known(column, names)):
                listing.notes.append(f"No job so far has the {column} {_some(unknown)}. Check the spelling.")
        clusters = {key.cluster for key in keys if key.cluster and not site.settings.clusters}
        if unknown := sorted(name for name in clusters if not stored.has_jobs(connection, "cluster", name)):
            listing.notes.append(f"No job so far is in the cluster {_some(unknown)}. Check the spelling.")
    if overlapping := _overlapping(budgets, {(*key[:2], key.cluster) for key in keys}):
        listing.notes.append(
            f"Budgets of {_some(overlapping)} overlap, and each applies. A top-up needs the same since and until."
        )
    return listing


def delete_budget(
    connection: Connection,
    holder: tuple[str | None, str | None],
    period: tuple[int | None, int | None],
    by: str,
    reason: str | None,
    now_s: float,
    cluster: str | None = None,
) -> bool:
    """An edge that is None matches any. Where several match, the one without an end is meant, if `since` is given."""
    found = [
        budget.key
        for budget in stored.all_budgets(connection)
        if (budget.key[:2], budget.cluster) == (holder, cluster)
        and period[0] in (None, budget.since_s)
        and period[1] in (None, budget.until_s)
    ]
    if len(found) > 1:
        found = [key for key in found if key[2:4] == period]
        if not found:
            raise UsageError(f"{holder_name(*holder, cluster)} has several budgets. Say which, with since and until.")
    return bool(found) and stored.delete_budget(connection, found[0], by, reason, now_s)


def budget_history(connection: Connection, account: str | None, user: str | None) -> BudgetChanges:
    changes = stored.all_changes(connection)
    return BudgetChanges([one for one in changes if account in (None, one.account) and user in (None, one.user)])


def _overlapping(budgets: Sequence[Budget], holders: set[_Holder]) -> list[str]:
    ends_s: dict[_Holder, float] = {}
    found = set()
    for budget in sorted(budgets, key=lambda one: one.since_s):
        holder = (budget.account, budget.user, budget.cluster)
        if holder in holders and budget.since_s < ends_s.get(holder, 0):
            found.add(holder_name(*holder))
        ends_s[holder] = max(ends_s.get(holder, 0), budget.until_s or float("inf"))
    return sorted(found)


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MAX_NAMES_SHOWN
    return ", ".join(names[:_MAX_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
