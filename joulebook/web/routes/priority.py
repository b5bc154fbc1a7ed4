"""The priority feed, and what delays one job."""

import asyncio
import time
from typing import Annotated

import msgspec
from fastapi import APIRouter, Path, Query, Request, Response
from msgspec.structs import asdict

from joulebook.books.clusters import books_of, cluster_books
from joulebook.books.green_starts import savings
from joulebook.books.invalidation import refuse_while_reworking
from joulebook.core.feedback import DEFERRALS_PATH, PRIORITY_PATH, PriorityFeed, Savings, Why
from joulebook.core.jobs import Job
from joulebook.core.units import DAY_S
from joulebook.store.accounts import visible
from joulebook.store.schema.jobs import jobs
from joulebook.watcher.feedback.outlook import priority_feed
from joulebook.watcher.feedback.why import find_job, why
from joulebook.web.access import FACTOR_READERS, Caller, factor_visibility, visibility
from joulebook.web.bodies import RefusalError, answers, json_response, polled_response
from joulebook.web.context import (
    LEAST_GAP_S,
    LONGEST_WAIT_S,
    Cluster,
    JobReader,
    TheBooks,
    TheContext,
    current_reading,
    encoded_jobs,
    require,
)

router = APIRouter()

# For a job that is known, the last poll's reason will do if the manager is slow.
_REFRESH_WAIT_S = LEAST_GAP_S + 2


@router.get(PRIORITY_PATH, responses=answers(PriorityFeed) | {304: {"description": "Nothing has changed."}})
def list_priorities(
    request: Request, books: TheBooks, caller: Annotated[Caller, require(*FACTOR_READERS)], cluster: Cluster = None
) -> Response:
    """A factor from 0 to 1 for each pending job, with its reasons. Send the ETag back as If-None-Match to poll."""
    if cluster is not None:
        books.site.settings.check_cluster(cluster)
    reading = current_reading(books_of(books, cluster))
    encoded, digest = reading.encoded, reading.digest
    with books.database.read() as connection:
        allowed = factor_visibility(caller, connection)
    if cluster is not None or not allowed.everything:
        seen = (job for job in reading.jobs if allowed.allows(job.user, job.account))
        encoded, digest = encoded_jobs([job for job in seen if cluster in (None, job.cluster)])

    def feed() -> bytes:
        without_jobs = asdict(priority_feed(reading.outlook, [], time.time()))
        return msgspec.json.encode(without_jobs | {"jobs": msgspec.Raw(encoded)})

    # Weak, since the age moves on while the factors stay.
    return polled_response(request, f'W/"{digest}-{int(reading.outlook.stale)}"', feed)


@router.get(PRIORITY_PATH + "/{job_id}", responses=answers(Why))
async def explain_job(
    context: TheContext,
    caller: JobReader,
    job_id: Annotated[str, Path(max_length=1000)],
    cluster: Cluster = None,
) -> Response:
    """Why the job waits: the manager's own reason, and any budget, malus, power cap or green start.

    For a job that is pending or unknown, the watcher reads the manager's queue first, which can take some seconds.
    """
    books = context.books

    def find() -> Job | None:
        with books.database.read() as connection:
            return find_job(connection, job_id, visibility(caller, connection), cluster)

    def explained(job: Job) -> Why:
        books.database.fetch(refuse_while_reworking)
        own = books_of(books, job.cluster)
        return books.database.fetch(why, current_reading(own).outlook, job, own.site)

    found, is_current = await asyncio.to_thread(find), True
    # Someone else's job takes the same way as one that does not exist.
    if found is None or found.state == "PENDING":
        named = cluster_books(books_of(books, found.cluster if found else cluster))
        timeout_s = _REFRESH_WAIT_S if found else LONGEST_WAIT_S
        if askers := [context.askers[own] for own in named if own in context.askers]:
            is_current = all(await asyncio.gather(*(asker.read_queue(timeout_s) for asker in askers)))
            found = await asyncio.to_thread(find)
    if found is None:
        doubt = "" if is_current else " The manager has not answered, so a new one may be missing."
        raise RefusalError(404, f"no job {job_id} is known among those that you may see.{doubt}")
    return json_response(await asyncio.to_thread(explained, found))


@router.get(DEFERRALS_PATH, responses=answers(Savings))
def list_deferrals(
    books: TheBooks,
    caller: JobReader,
    days: Annotated[float, Query(gt=0, le=3660, description="Those deferred within so many days.")] = 30,
) -> Response:
    """Green starts, each with the CO₂e that it saved. That is modelled, against the same run begun at once."""
    with books.database.read() as connection:
        allowed = visible(visibility(caller, connection), jobs)
        found = savings(connection, books.site, allowed, since_s=time.time() - days * DAY_S)
    return json_response(found)
