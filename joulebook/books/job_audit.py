"""Checks the stored jobs themselves, for faults that leave the charges balanced."""

from collections.abc import Callable, Iterator

from sqlalchemy import Connection

from joulebook.analyzer.audit import JobFault
from joulebook.books.listed_jobs import overfull_nodes, runaways, stored_twice
from joulebook.books.ownerless import hidden_tasks, ownerless_copies
from joulebook.books.site import Site

# Each is given the period to look at, as `since_s` and `until_s`.
_CHECKS: tuple[Callable[[Connection, Site, int, int], Iterator[JobFault]], ...] = (
    ownerless_copies,
    hidden_tasks,
    stored_twice,
    runaways,
    overfull_nodes,
)


def job_faults(connection: Connection, site: Site, since_s: int, until_s: int) -> list[JobFault]:
    return [fault for check in _CHECKS for fault in check(connection, site, since_s, until_s)]
