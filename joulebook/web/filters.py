"""`report`'s filters as query parameters."""

import asyncio
from typing import Annotated

from fastapi import Depends, Query

from joulebook.books.books import Books
from joulebook.books.site import with_known_subtrees
from joulebook.core.job_ids import kept_ids
from joulebook.core.jobs import JobQuery
from joulebook.core.zones import parse_period
from joulebook.web.bodies import RefusalError
from joulebook.web.context import TheBooks

_MAX_NAMES = 1000  # in each of user, account, cluster and job

_Names = Annotated[list[str] | None, Query(description=f"Repeated, or with commas between; {_MAX_NAMES:,} at most.")]
_Accounts = Annotated[list[str] | None, Query(description="As `user`. Each includes the accounts below it.")]
Time = Annotated[str | None, Query(max_length=64, description="ISO 8601, in the site's zone unless it has an offset.")]
Name = Annotated[str | None, Query(max_length=256)]
Cluster = Annotated[str | None, Query(max_length=64, description="Which one, where the site has several.")]


async def _job_query(
    books: TheBooks,
    user: _Names = None,
    account: _Accounts = None,
    cluster: _Names = None,
    job: _Names = None,
    name: Annotated[str | None, Query(max_length=256, description="A glob, as in train-*.")] = None,
    since: Time = None,
    until: Time = None,
) -> JobQuery:
    since_s, until_s = period_s(books, since, until)
    query = JobQuery(
        users=_names("user", user),
        accounts=_names("account", account),
        clusters=_names("cluster", cluster),
        ids=kept_ids(one.replace(" ", "+") for one in _names("job", job)),
        name_glob=name,
        since_s=since_s,
        until_s=until_s,
    )
    if not query.accounts:
        return query
    return await asyncio.to_thread(books.database.fetch, with_known_subtrees, books.site.settings, query)


TheJobQuery = Annotated[JobQuery, Depends(_job_query)]


def period_s(books: Books, since: str | None, until: str | None) -> tuple[float | None, float | None]:
    return parse_period(since and _with_plus(since), until and _with_plus(until), books.site.settings.zone)


def _names(parameter: str, given: list[str] | None) -> tuple[str, ...]:
    names = tuple(name for text in given or () for name in map(str.strip, text.split(",")) if name)
    if given and not 0 < len(names) <= _MAX_NAMES:
        raise RefusalError(422, f"{parameter} takes 1 to {_MAX_NAMES:,} names, and has {len(names):,}.")
    return names


def _with_plus(time: str) -> str:
    """A + that is typed into a URL arrives as a space."""
    before, _, offset = time.rpartition(" ")
    return f"{before}+{offset}" if ":" in before else time
