"""The account tree of a site with a database, and what naming an account means there."""

from collections.abc import Sequence

from sqlalchemy import Connection

from joulebook.core.accounts import AccountTree, Association, Subtree, TreeSource
from joulebook.core.jobs import JobQuery, in_subtree
from joulebook.core.settings import Settings
from joulebook.managers.lookup import manager_tree, saved_tree
from joulebook.store.accounts import account_tree


def known_tree(
    connection: Connection, settings: Settings, cluster: str | None = None
) -> tuple[TreeSource, list[Association]]:
    """For filters, shares, budgets and feedback alike. `cluster` picks among the stored trees."""
    if listed := saved_tree(settings):
        return "file", listed
    if listed := account_tree(connection, cluster):
        return "stored", listed
    # The trees of several clusters come as they are followed. Asking here would let one hold up the others.
    if not settings.clusters and (listed := manager_tree(settings)):
        return "manager", listed
    return "jobs", []


def known_subtree(connection: Connection, settings: Settings, accounts: Sequence[str]) -> Subtree:
    """These accounts and those below them. With none, it holds every job."""
    return AccountTree(known_tree(connection, settings)[1] if accounts else ()).subtree(*accounts)


def with_known_subtrees(connection: Connection, settings: Settings, query: JobQuery) -> JobQuery:
    return in_subtree(query, known_subtree(connection, settings, query.accounts))
