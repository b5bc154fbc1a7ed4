"""The account tree where no database has it: from the file that the settings name, or from the manager."""

import logging
from contextlib import closing

from joulebook.core.accounts import AccountTree, Association
from joulebook.core.errors import JoulebookError
from joulebook.core.inputs import open_input
from joulebook.core.jobs import JobQuery, Listing, in_subtree
from joulebook.core.settings import Settings
from joulebook.core.text import printable
from joulebook.managers.lookup import local_manager

logger = logging.getLogger(__name__)


def saved_tree(settings: Settings) -> list[Association]:
    if settings.fairshare.tree is None:
        return []
    from joulebook.managers.slurm.associations import read_associations

    name = str(settings.path(settings.fairshare.tree))
    with closing(open_input(name)) as stream:
        return read_associations(stream, name)


def manager_tree(settings: Settings) -> list[Association]:
    try:
        manager = local_manager(settings)
        return manager.feed().accounts() if manager else []
    except JoulebookError as error:
        logger.warning(
            "no account tree, so all shares are equal and no account is below another: %s", printable(str(error))
        )
        return []


def with_local_subtrees(query: JobQuery, settings: Settings, listing: Listing | None = None) -> JobQuery:
    """For the jobs of a saved listing, or with none, for those that the manager is about to be asked for."""
    if not query.accounts:
        return query
    if not (listed := saved_tree(settings)):
        listed = manager_tree(settings)
        # A saved listing may well come from another cluster than the local manager's.
        if listing and all(job.cluster for job in listing.jobs):
            clusters = {None, *(job.cluster for job in listing.jobs)}
            listed = [one for one in listed if one.cluster in clusters]
    wider = in_subtree(query, AccountTree(listed).subtree(*query.accounts))
    if listing and wider.accounts:
        known = {one.account for one in listed}.union(job.account for job in listing.jobs if job.account)
        if unknown := ", ".join(name for name in query.accounts if name not in known):
            why = "nor has the account tree" if listed else "and no tree says what is below it. Set tree in [fairshare]"
            logger.warning("no job has the account %s, %s.", printable(unknown), why)
    return wider
